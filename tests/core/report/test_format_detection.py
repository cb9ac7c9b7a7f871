"""The logs of common tools, and logs that resemble another format."""

import json

import pytest

from tests.core.report.helpers import read_curve

TRAINER_STATE = {
    "global_step": 20,
    "log_history": [
        {"epoch": 0.5, "loss": 9, "step": 10},
        {"epoch": 0.5, "eval_loss": 0.5, "step": 10},
        {"epoch": 1.0, "eval_loss": 0.25, "step": 20},
    ],
}

WANDB_EXPORT = (
    '"Step","a - val/loss","a - val/loss__MIN","a - val/loss__MAX"\n"5","0.5","0","1"\n"9","0.25","0","1"\n'
)

LOGS = {
    "keras": ("epoch,loss,val_loss\r\n0,9,NA\r\n1,8,0.5\r\n2,7,NA\r\n3,6,0.25\r\n", None, [1, 3]),
    "lightning": ("train_loss,epoch,step,valid_loss\n9,0,0,\n,0,4,0.5\n8,1,5,\n,1,9,0.25\n", None, [0, 1]),
    "twice an epoch": ("epoch,step,val_loss\n0,4,0.5\n0,9,0.25\n", None, [4, 9]),
    "ultralytics": (
        "  epoch,  val/box_loss,  val/cls_loss\n  1,  0.5, 3\n  2,  0.25, 3\n",
        "val/box_loss",
        [1, 2],
    ),
    "timm": ("epoch,train_loss,eval_loss,eval_top1\n0,9,0.5,1\n1,8,0.25,2\n", None, [0, 1]),
    "tensorboard": ("Wall time,Step,Value\n1.7e9,100,0.5\n1.8e9,200,0.25\n", "value", [100, 200]),
    "wandb": (WANDB_EXPORT, None, [5, 9]),
    "wandb by metric": (WANDB_EXPORT, "val/loss", [5, 9]),
    "json lines": (
        '{"loss": 9}\n\n{"test_loss": 0.5, "epoch": 3}\n{"test_loss": 0.25, "epoch": 4}',
        None,
        [3, 4],
    ),
    "trainer state": (json.dumps(TRAINER_STATE, indent=2), None, [10, 20]),
    "trainer state on a line": (json.dumps(TRAINER_STATE), "eval_loss", [10, 20]),
    "log_history alone": (json.dumps(TRAINER_STATE["log_history"], indent=2), None, [10, 20]),
    "a cell names the metric": ("epoch,val_loss,by\n1,0.5,val_loss\n2,,val_loss\n3,0.25,\n", None, [1, 3]),
    "classes as columns": ("epoch,val_loss,0,1\n1,0.5,9,9\n2,0.25,9,9\n", None, [1, 2]),
    "a title in JSON": ('{"lr": 0.1}\nepoch,val_loss\n1,0.5\n2,0.25\n', None, [1, 2]),
    "steps in thousands": ("step;val_loss\n1.000;0,5\n2.000;0,25\n", None, [1000, 2000]),
    "one column": ("val_loss\n0,5\n0,25\n", None, [0, 1]),
    "appended run": ("epoch,val_loss\n1,0.5\nval_loss,lr,epoch\n0.25,9,1\n", None, [0, 1]),
    "fastai": (
        "epoch,train_loss,valid_loss,time\n0,9,#na#,00:01\n1,8,0.5,00:01\n2,7,0.25,00:01\n",
        None,
        [1, 2],
    ),
    "keras history": (json.dumps({"loss": [9, 8, 7], "val_loss": [0.5, 0.25]}), None, [0, 1]),
    "keras history, indented": (
        json.dumps({"loss": [9, 8], "val_loss": [0.5, 0.25]}, indent=1),
        None,
        [0, 1],
    ),
    "mmengine": (
        '{"loss":1,"iter":5,"step":5}\n{"acc":0.5,"step":10}\n{"loss":1,"iter":15,"step":15}\n{"acc":0.25,"step":20}',
        "acc",
        [10, 20],
    ),
    "a huge cell": ("epoch,val_loss,sample\n1,0.5," + "x" * 200_000 + "\n2,0.25,b\n", None, [1, 2]),
    "one metric": ("epoch,lr,Wall time,acc,note\n1,0.1,5,0.5,warm\n2,0.1,6,0.25,\n", None, [1, 2]),
    "one metric in JSON": ('{"step": 1, "wer": 0.5, "on": "dev"}\n{"step": 2, "wer": 0.25}', None, [1, 2]),
    "steps within an epoch": ("epoch,step,val_loss\n0,9,0.5\n1,4,0.25\n", None, [0, 1]),
    "short rows and no last line end": ("epoch,val_loss,note\n1,0.5\n2,0.25", None, [1, 2]),
    "plainest loss": ("val_aux_loss,val_loss,test_loss\n9,0.5,9\n9,0.25,9\n", None, [0, 1]),
    "settings above": ("lr,0.1\nepochs,2\nepoch,val_loss\n1,0.5\n2,0.25\n", None, [1, 2]),
}


@pytest.mark.parametrize(("text", "metric", "steps"), LOGS.values(), ids=LOGS)
def test_reader_parses_log_of_each_tool(text, metric, steps):
    assert read_curve(text, metric) == (steps, [0.5, 0.25])


@pytest.mark.parametrize(
    "log",
    [
        "step,val_loss,seen_steps\n1,3,100\n2,1,200\n3,2,300\n",
        "step,val_loss,epochs_to_go,remaining_epochs\n1,3,9,9\n2,1,8,8\n3,2,7,7\n",
        "Step Count,val_loss,num_bad_epochs\n1,3,0\n2,1,1\n3,2,2\n",
        '#{"t_start": 1.5, "env_id": "a"}\nepoch,val_loss\n1,3\n2,1\n3,2\n',
        '"Run 3" of today\nepoch,val_loss\n1,3\n2,1\n"Run 3" of today\n3,2\n',
        "time,epoch,val_loss\n[10:00],1,3\n[10:01],2,1\n[10:02],3,2\n",
        "[run 3] of today\nepoch,val_loss\n1,3\n2,1\n3,2\n",
        '{"epoch": [1, 2, 3],\n"val_loss": [3, 1, 2]}',
        '{"epoch": [1, 2, 3]\n, "val_loss": [3, 1, 2]}',
        '[{"epoch": 1, "val_loss": 3},\n{"epoch": 2, "val_loss": 1},\n{"epoch": 3, "val_loss": 2}]',
        "epoch,val_loss,loss,note\n1,3,0,\n,,,loss\n2,1,0,\n3,2,0,\n",
        "lr,batch_size,num_epochs\n0.1,32,3\nepoch,val_loss\n1,3\n2,1\n3,2\n",
        "epoch;val_loss;top 1, 3, 5, 10\n1;3;0\n2;1;0\n3;2;0\n",
    ],
)
def test_reader_ignores_false_counters_headers_and_json(log):
    assert read_curve(log) == ([1, 2, 3], [3, 1, 2])
