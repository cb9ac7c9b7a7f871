"""The contract of every saver, blocking and inside `with`."""

import copy
import pickle
import tracemalloc
from collections import namedtuple
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from stopwatch_es import FileSaver, MemorySaver, Monitor, NoCheckpointError, TopKSaver
from tests.support import TwoMethodSaver, get_marker, get_status, make_weights, observe_values

SAVER_FACTORIES = {
    "memory": lambda store: MemorySaver(),
    "file": lambda store: FileSaver("best.npz", if_exists="overwrite"),
    "top-k": lambda store: TopKSaver("top", 2),
    "user": TwoMethodSaver,
}


def make_pickle_saver():
    def write(weights, path):
        with path.open("wb") as file:
            pickle.dump(weights, file, protocol=5)  # which copies no array

    def read(path):
        with path.open("rb") as file:
            return pickle.load(file)

    return FileSaver("best.pkl", write=write, read=read)


@pytest.fixture(params=SAVER_FACTORIES)
def make_monitor(request):
    store = {}
    return lambda: Monitor(patience=3, saver=SAVER_FACTORIES[request.param](store))


@pytest.fixture(params=["blocking", "in a context"])
def monitor(request, make_monitor):
    monitor = make_monitor()
    with monitor if request.param == "in a context" else nullcontext():
        yield monitor


def test_load_raises_before_first_save(monitor):
    with pytest.raises(NoCheckpointError):
        monitor.load()


def test_load_returns_best_weights(monitor):
    assert observe_values(monitor, [5, 4, 6, 2, 2, 3, 7]) == 6
    assert get_marker(monitor.load()) == 3


def test_load_shares_no_memory(monitor):
    live = make_weights(1)
    monitor.should_stop(3, live)
    live["a"][:] = 9
    earlier = monitor.load()
    assert get_marker(earlier) == 1
    observe_values(monitor, [2, 1, 0], start=5)
    monitor.load()["b"][0][:] = 9
    assert (get_marker(earlier), get_marker(monitor.load())) == (1, 7)


def test_save_accepts_changed_shapes_and_dtypes(monitor):
    arrays = [np.ones(3), np.ones(3), np.ones(3, "i2"), np.ones(3, "i2"), np.ones((1, 3)), np.ones(1)]
    for index, array in enumerate(arrays):
        monitor.should_stop(-index, array * index)
        if index > 1:
            np.testing.assert_array_equal(monitor.load(), array * index, strict=True)


def test_failed_save_changes_nothing(monitor):
    observe_values(monitor, [3, 2])
    before = get_status(monitor)
    with pytest.raises(TypeError):
        monitor.should_stop(1, {**make_weights(9), "z": (n for n in ())})
    assert (get_status(monitor), get_marker(monitor.load())) == (before, 1)


def test_reset_starts_new_run(monitor):
    observe_values(monitor, [1])
    monitor.reset()
    with pytest.raises(NoCheckpointError):
        monitor.load()
    observe_values(monitor, [9], start=5)
    assert get_marker(monitor.load()) == 5


def test_resume_continues_run(monitor, make_monitor):
    observe_values(monitor, [3, 2, 4])
    resumed = make_monitor()
    resumed.load_state_dict(monitor.state_dict())
    assert observe_values(resumed, [5, 5, 5], start=3) == 4
    assert get_marker(resumed.load()) == 1


def test_monitor_survives_pickle_and_deepcopy(monitor):
    observe_values(monitor, [3, 2])
    for clone in (pickle.loads(pickle.dumps(monitor)), copy.deepcopy(monitor)):
        assert (get_status(clone), get_marker(clone.load())) == (get_status(monitor), 1)


@pytest.mark.parametrize(
    ("name", "as_object", "in_context", "copies"),
    [
        ("memory", False, False, 2),
        ("file", False, False, 0),
        ("file", False, True, 2),
        ("top-k", False, True, 2),
        ("memory", True, False, 2),
        ("pickle", True, False, 1),
        ("pickle", True, True, 2),
        ("pickle", False, True, 2),
    ],
)
def test_peak_memory_is_bounded(name, as_object, in_context, copies):
    live = [np.ones(250_000) for _ in range(8)]
    size = sum(array.nbytes for array in live)
    if as_object:  # it gets no buffers, and is deep-copied
        live = SimpleNamespace(arrays=live)
    monitor = Monitor(saver=make_pickle_saver() if name == "pickle" else SAVER_FACTORIES[name](None))
    tracemalloc.start()
    try:
        with monitor if in_context else nullcontext():
            for value in range(10):
                monitor.should_stop(-value, live)
            if copies:
                monitor.load()
        peak = tracemalloc.get_traced_memory()[1]
        monitor.__exit__(None, None, None)
        remaining = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert peak / size < copies + 0.2
    assert remaining / size < (name == "memory") + 0.2


def test_memory_saver_accepts_any_deep_copyable_tree():
    tied, inner = np.ones(2), [1]
    live = {
        "pair": namedtuple("Pair", "x y")(tied, inner),
        "tied": [tied, tied],
        "objects": np.array([inner, None], object),
    }
    monitor = Monitor()
    monitor.should_stop(1, live)
    tied[:], inner[0] = 0, 0
    loaded = monitor.load()
    assert (loaded["pair"].x.tolist(), loaded["pair"].y, loaded["objects"][0]) == ([1, 1], [1], [1])
    assert loaded["tied"][0] is loaded["tied"][1]


@pytest.mark.parametrize("base", [MemorySaver, FileSaver])
def test_subclass_overrides_are_not_bypassed(base):
    class NegatingSaver(base):
        def save(self, weights, record):
            super().save([-array for array in reversed(weights)], record)

        def load(self):
            return [-array for array in reversed(super().load())]

    saver = NegatingSaver() if base is MemorySaver else NegatingSaver("best.npz")
    with Monitor(saver=saver) as monitor:
        monitor.should_stop(1, saver._stage_weights([np.array(1), np.array(2)]))
        assert saver._view_weights() == monitor.load() == [1, 2]
