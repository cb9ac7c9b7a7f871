"""The plots."""

from math import nan
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure

from stopwatch_es import Monitor, replay
from stopwatch_es.report.cli import main


@pytest.fixture
def log_file():
    Path("log.csv").write_text("epoch,val_loss,$\\acc$\n1,4,4\n2,3,3\n3,5,5\n")


def test_plot_does_not_parse_metric_name_as_math(log_file, capsys):
    assert main(["replay", "log.csv", "--metric", "$\\acc$", "--plot", "out.svg"]) == 0
    assert "(max)" in capsys.readouterr().out
    assert "$\\acc$" in Path("out.svg").read_text()


@pytest.mark.parametrize(
    ("path", "cause"), [("no/such.png", "no/such.png"), ("log.csv", "'csv' is not supported")]
)
def test_plot_save_error_is_one_line(log_file, capsys, path, cause):
    assert main(["replay", "log.csv", "--plot", path]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n"), cause in err) == ("", 1, True)


def get_x_range(patch):
    xs = patch.get_patch_transform().transform(patch.get_path().vertices)[:, 0]
    return xs.min(), xs.max()


def draw_plot(monitor):
    ax = monitor.plot(Figure().subplots())
    ax.figure.savefig("plot.png")
    return ax, {artist.get_label(): artist for artist in [*ax.lines, *ax.patches]}


def test_plot_shows_best_counter_and_stop():
    _, artists = draw_plot(replay([4, 3, 2.75, nan, 5], patience=3, min_delta=0.5))
    assert artists["best: 2.75 at step 2"].get_xydata().tolist() == [[2, 2.75]]
    assert get_x_range(artists["3 without improvement"]) == (1, 4)
    assert list(artists["stop at step 4: patience"].get_xdata()) == [4, 4]
    assert list(artists["not finite"].get_xdata()) == [3]


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_plot_excludes_outliers_from_scale(mode, sign):
    ax, artists = draw_plot(replay(sign * np.array([1e6, 1e3, 1.2, 1.1, 1.0, 1.05, 1.1, 1.2]), mode=mode))
    low, high = sorted(sign * np.array(ax.get_ylim()))
    assert 0.8 < low < 1.0 < 1.2 < high < 3
    assert list(artists["off the scale"].get_xdata()) == [0, 1]


EPOCHS = np.arange(80)


@pytest.mark.parametrize(
    ("values", "mode", "scale"),
    [
        (0.3 + 2 * np.exp(-EPOCHS / 3), "min", "linear"),
        ([2.3, 0.3, 0.29, 0.28, 0.3], "min", "linear"),
        (1e-4 + 100 * np.exp(-EPOCHS / 4), "min", "log"),
        ([*np.geomspace(1e8, 1, 12), 0.5, 0.4, 0.42, 0.45, 0.5], "min", "log"),
        (np.geomspace(1, 1e-15, 6), "min", "log"),
        ([1, 0.1, 0.01, 0.001, 0], "min", "symlog"),
        (-np.geomspace(1e4, 1, 30), "max", "symlog"),
        ([0.001, 0.5, 0.9, 0.91], "max", "linear"),
        ([5, 0.001, -1, -1.1], "min", "linear"),
    ],
)
def test_plot_shows_all_points_without_outliers(values, mode, scale):
    ax, artists = draw_plot(replay(values, mode=mode, patience=None))
    low, high = ax.get_ylim()
    assert low <= min(values) and max(values) <= high and "off the scale" not in artists
    assert ax.get_yscale() == scale


def test_plot_shows_baseline_target_and_warmup():
    ax, artists = draw_plot(replay([5, 4, 3, 2, 2.5], baseline=9, target=1, warmup=2))
    assert (artists["baseline: 9"].get_ydata()[0], artists["target: 1"].get_ydata()[0]) == (9, 1)
    assert ax.get_ylim()[0] < 1 and ax.get_ylim()[1] > 9 and get_x_range(artists["warm-up"]) == (0, 1.5)


def test_plot_shows_trade_off_for_multiple_runs(log_file):
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert main(["replay", "log.csv", "log.csv", "--metric", "$\\acc$", "--plot", "out.svg"]) == 0
    assert all(text in Path("out.svg").read_text() for text in ("$\\acc$, 2 runs<", "evaluations saved<"))


@pytest.mark.parametrize("values", [[], [nan], [1], [1, 1, 1], np.linspace(1, 0, 100_000)], ids=len)
def test_plot_accepts_degenerate_curves(values):
    ax, _ = draw_plot(replay(values))
    assert sum(len(line.get_xdata()) for line in ax.lines[:1]) == len(values)


def test_plot_creates_axes_by_default():
    assert Monitor().plot().get_xlabel() == "step"


@pytest.mark.parametrize(
    ("first_step", "expected_x", "unit"), [(7, [5, 6, 7, 8], "step"), (0, [0, 1, 2, 3], "evaluation")]
)
def test_plot_after_resume_shows_whole_run(first_step, expected_x, unit):
    monitor = Monitor()
    monitor.load_state_dict(replay([4, 3], steps=[5, 6]).state_dict())
    for step, value in enumerate([1, 2], first_step):
        monitor.should_stop(value, step=step)
    ax = monitor.plot(Figure().subplots())
    curve, best_marker = ax.lines[:2]
    assert (list(curve.get_xdata()), list(curve.get_ydata())) == (expected_x, [4, 3, 1, 2])
    assert (best_marker.get_xdata()[0], ax.get_xlabel()) == (expected_x[2], unit)
