"""Pickles of this release name only public classes, and those of every earlier release load whole."""

import copy
import importlib
import io
import pickle
import shutil
import types
from abc import ABCMeta
from pathlib import Path

import numpy as np
import pytest
import torch

from stopwatch_es import FileSaver, Monitor
from tests.samples import make_pickles
from tests.samples.make_pickles import FACTORIES, ArrayModel, Weights

SAMPLE_DIRECTORY = Path(__file__).parent / "samples/pickles"
SAMPLES = [(path.parent.name, path.stem) for path in sorted(SAMPLE_DIRECTORY.glob("*/*.pickle"))]
OPTION_NAMES = """
    mode patience min_delta relative baseline warmup min_evals target divergence monitor path_to_save verbose
    strict judge_start restore_best_weights start_from_epoch trainable_only distributed timeout check_finite
    divergence_threshold check_on_train_epoch_end log_rank_zero_only early_stopping_patience
"""
RESULT_NAMES = "best best_step counter kept reason history best_epoch stopped_epoch"

pytestmark = pytest.mark.filterwarnings("ignore")


class GlobalRecorder(pickle.Unpickler):
    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.globals = set()

    def find_class(self, module_name, name):
        if module_name.startswith("stopwatch_es"):
            self.globals.add((module_name, name))
        return super().find_class(module_name, name)


def get_attributes(value):
    """Return the public options and results of a monitor, or of a callback and its stopper."""
    owners = [value, getattr(value, "stopper", None)]
    names = (OPTION_NAMES + RESULT_NAMES).split()
    return [{name: getattr(owner, name, None) for name in names} for owner in owners]


def get_best_bias(name, value):
    if name == "keras-file":  # only a model can read this format
        import keras

        value.restore(model := keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]))
        return model.get_weights()[1].item()
    weights = getattr(value, "stopper", value).load()
    return (weights["bias"] if isinstance(weights, dict) else weights[-1]).item()


def assert_equivalent(name, loaded, expected):
    assert type(loaded) is type(expected)
    assert type(loaded.saver) is type(expected.saver)
    expected_attributes = get_attributes(expected)
    if loaded.__dict__.get("fit") and loaded.restore_best_weights:
        assert loaded.best_metrics.get(loaded.monitor) == expected.best
    assert get_attributes(loaded) == expected_attributes
    if name != "replay" and not name.endswith("unused"):
        assert get_best_bias(name, loaded) == 2
    if name.startswith("monitor") and name not in ("monitor-own-saver", "monitor-slot-saver"):
        assert (type(loaded.load()), type(loaded.load().bias)) == (Weights, type(expected.load().bias))


@pytest.mark.parametrize("name", FACTORIES)
def test_pickle_names_only_public_classes(name):
    original = FACTORIES[name]()
    recorder = GlobalRecorder(pickle.dumps(original))
    assert_equivalent(name, recorder.load(), original)
    assert_equivalent(name, copy.deepcopy(original), original)
    assert recorder.globals
    for module_name, class_name in recorder.globals:
        assert "._" not in module_name and class_name in importlib.import_module(module_name).__all__


@pytest.mark.parametrize(("release", "name"), SAMPLES)
def test_pickle_of_earlier_release_loads(release, name, monkeypatch):
    expected = FACTORIES[name]()
    shutil.copytree(SAMPLE_DIRECTORY / release, "stored")
    monkeypatch.chdir("stored")
    loaded = pickle.loads(Path(f"{name}.pickle").read_bytes())
    assert_equivalent(name, loaded, expected)
    recorder = GlobalRecorder(pickle.dumps(loaded))
    assert_equivalent(name, recorder.load(), expected)
    assert all(name in importlib.import_module(module).__all__ for module, name in recorder.globals)


@pytest.mark.parametrize("release", ["0.3", "0.4"])
@pytest.mark.parametrize(
    "name", ["monitor-memory", "monitor-file", "monitor-top-k", "monitor-saver-subclass"]
)
def test_pickle_of_earlier_release_continues_its_run(release, name):
    shutil.copytree(SAMPLE_DIRECTORY / release, ".", dirs_exist_ok=True)
    files = sorted(Path().glob("*"))
    monitor = pickle.loads(Path(f"{name}.pickle").read_bytes())
    assert monitor.should_stop(0.875, Weights(np.array([4.0])))  # a new best, but within min_delta
    assert (monitor.best_step, monitor.load().bias.item(), sorted(Path().glob("*"))) == (3, 4, files)
    assert getattr(monitor.saver, "label", None) == ("fold 3" if "subclass" in name else None)


@pytest.mark.parametrize("release", ["0.3", "0.4"])
def test_pickled_callback_of_earlier_release_runs_new_fit(release):
    callback = pickle.loads((SAMPLE_DIRECTORY / release / "callback.pickle").read_bytes())
    callback.set_model(model := ArrayModel())
    callback.on_train_begin()
    for epoch, value in enumerate([9, 7, 8]):
        model.bias = np.array([epoch])
        callback.on_epoch_end(epoch, {"val_loss": value})
    callback.on_train_end()
    assert (callback.best, model.bias.item()) == (7, 1)


@pytest.mark.parametrize("name", FACTORIES)
def test_subclass_that_copies_all_attributes_can_be_deep_copied(name):
    def add_pickling_methods(instance):
        methods = {
            "__getstate__": lambda self: dict(vars(self)),
            "__setstate__": lambda self, state: vars(self).update(state),
        }
        instance.__class__ = type("Subclass", (type(instance),), methods)

    original = FACTORIES[name]()
    add_pickling_methods(original)
    if isinstance(original.saver, FileSaver) and name != "monitor-locking-saver":
        add_pickling_methods(original.saver)
    assert_equivalent(name, copy.deepcopy(original), original)


def test_subclass_stored_by_value_gets_current_base_class():
    """cloudpickle recreates a class of `__main__` from its bases, which it imports by their old paths."""
    from stopwatch_es.savers.files import FileSaver as Placeholder

    assert types.new_class("Subclass", (Placeholder,), {"metaclass": ABCMeta}).__bases__ == (FileSaver,)


@pytest.mark.parametrize("release", ["0.3", "0.4"])
def test_migration_keeps_user_attribute_with_name_private_to_another_adapter(release):
    callback = pickle.loads((SAMPLE_DIRECTORY / release / "callback-attributes.pickle").read_bytes())
    assert (callback._threshold, callback._best_path) == (0.5, "best.npz")


def test_pickle_loads_without_its_directory():
    data = pickle.dumps(make_pickles.make_monitor(lambda: FileSaver("run/best.npz")))
    shutil.rmtree("run")
    assert (pickle.loads(data).best, list(Path().iterdir())) == (1, [])


def test_pickle_of_torch_stopper_omits_model():
    stopper = make_pickles.make_torch_stopper(None)
    assert b"Linear" not in pickle.dumps(stopper)
    pickle.loads(pickle.dumps(stopper)).restore(model := torch.nn.Linear(1, 1))
    assert model.bias.item() == 2


def test_pickle_from_newer_release_raises():
    state = Monitor().__getstate__()
    state["stopwatch_es"]["version"] += 1
    with pytest.raises(ValueError, match="upgrade stopwatch_es"):
        Monitor.__new__(Monitor).__setstate__(state)


def test_removed_module_gives_no_working_class():
    from stopwatch_es.savers.files import FileSaver as Placeholder

    assert Placeholder is not FileSaver and not hasattr(Placeholder("best.npz"), "save")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("stopwatch_es.savers.never_existed")
