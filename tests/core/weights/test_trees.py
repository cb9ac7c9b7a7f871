"""Trees other than plain containers, `like`, and the mean of the top k."""

import copy
import dataclasses
import threading
import tracemalloc
from collections import defaultdict
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pytest

from stopwatch_es import FileSaver, Monitor, NoCheckpointError, TopKSaver


class Pair(NamedTuple):
    w: Any
    b: Any


@dataclasses.dataclass(frozen=True)
class Layer:
    pair: Pair
    activation: Any = np.tanh
    extras: Any = dataclasses.field(default_factory=lambda: defaultdict(list))


def make_layer(marker, width=2):
    return Layer(Pair(np.full(width, marker), float(marker)))


@pytest.mark.parametrize("path", [None, "best.npz"])
def test_load_rebuilds_named_tuples_and_dataclasses(path):
    monitor, live = Monitor(saver=path and FileSaver(path)), make_layer(1)
    monitor.should_stop(1, live)
    live.pair.w[:] = 9
    assert repr(monitor.load()) == repr(make_layer(1))
    assert monitor.load(like={"pair": {"w": np.ones(2), "b": 0}, "activation": max})["pair"]["b"] == 1


def test_file_omits_classes_and_functions():
    Monitor(saver=FileSaver("best.npz")).should_stop(1, make_layer(1))
    assert repr(FileSaver("best.npz").load()) == repr(
        {"pair": {"w": np.array([1, 1]), "b": 1.0}, "activation": None, "extras": {}}
    )
    loaded = FileSaver("best.npz").load(like=dataclasses.replace(make_layer(7), activation=np.sin))
    assert (loaded.pair.b, loaded.activation) == (1, np.sin)


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (make_layer(0, width=3), r"'pair/w' was saved with shape \(2,\), and `like` has \(3,\)"),
        (Layer(Pair(np.ones(2), 0), extras={"v": 0}), "`like` has 'extras/v'"),
        (Layer({"w": np.ones(2)}), "the weights have 'pair/b'"),
        (Layer(Pair(np.ones(2), 0), activation=np.ones(1)), "data at 'activation'"),
    ],
)
def test_like_mismatch_names_leaf(like, message):
    (monitor := Monitor(saver=FileSaver("best.npz"))).should_stop(1, make_layer(1))
    for load in (monitor.load, FileSaver("best.npz").load):
        with pytest.raises(ValueError, match=message):
            load(like=like)


def test_callable_with_weights_is_not_omitted():
    class Model:
        def __call__(self, x):
            return x

    (named := Model()).__name__ = "model"
    for model in (Model(), named, named.__call__, partial(np.dot, np.ones(2))):
        with pytest.raises(TypeError, match="write= and read="):
            Monitor(saver=FileSaver("best.npz")).should_stop(1, {"model": model})
    assert not Monitor(saver=FileSaver("best.npz")).should_stop(1, {"activation": partial(max, 0.1)})


def test_memory_copy_matches_deepcopy_for_dataclasses():
    @dataclasses.dataclass
    class Locked:
        lock: Any

        def __getstate__(self):
            return {"lock": None}

    w, dense = np.ones(1), []
    for _ in range(40):  # each layer holds all the earlier ones
        dense.append(Layer(Pair(np.ones(1), list(dense))))
    for tree, is_expected in [
        (
            Layer(Pair(w, SimpleNamespace(params=[w]))),
            lambda clone: clone.pair.w is clone.pair.b.params[0] is not w,
        ),
        (Locked(threading.Lock()), lambda clone: clone.lock is None),
        (dense, lambda clone: clone[-1].pair.b[0] is clone[0] is not dense[0]),
    ]:
        (monitor := Monitor()).should_stop(1, tree)
        assert is_expected(monitor.load())


def test_memory_copy_preserves_cycles_and_shared_containers():
    class Holder:
        pass

    shared, holder = [np.ones(1)], Holder()
    holder.shared = shared
    tree = {"a": shared, "b": (shared,), "holder": holder, "children": []}
    tree["children"].append((tree,))
    (monitor := Monitor()).should_stop(1, tree)
    for clone in (copy.deepcopy(tree), monitor.load()):
        assert clone["a"] is clone["b"][0] is clone["holder"].shared is not shared
        assert clone["children"][0][0] is clone


def test_file_rejects_cycle_and_excessive_depth():
    cycle, deep = [1.0], 1.0
    cycle.append(cycle)
    for _ in range(600):
        deep = {"k": deep}
    for tree, message in [(cycle, "contains itself"), (deep, "more than 100 levels")]:
        with pytest.raises(ValueError, match=message):
            Monitor(saver=FileSaver("best.npz")).should_stop(1, tree)


def test_average_takes_non_float_leaves_from_best():
    monitor = Monitor(saver=(saver := TopKSaver("top", 3)))
    with pytest.raises(NoCheckpointError):
        saver.average()
    with monitor:
        for value, n in [(9, 99), (2, 1), (1, 2), (3, 6)]:
            constant = np.array([0.1, -np.inf], "f4")
            floats = Pair(np.full(2, 10_000 * n % 65_000, "f2"), [float(n), np.float32(n), np.array(n, "f4")])
            monitor.should_stop(
                value, {"floats": floats, "constant": constant, "count": np.array([n]), "name": str(n)}
            )
        mean = saver.average()
    floats = Pair(
        np.full(2, 30_000, "f2"), [3.0, np.float32(3), np.array(3, "f4")]
    )  # their sum is past float16
    assert repr(mean) == repr({"floats": floats, "constant": constant, "count": np.array([2]), "name": "2"})


def test_average_reads_one_file_at_a_time():
    live, monitor = [np.ones(100_000) for _ in range(40)], Monitor(saver=(saver := TopKSaver("top", 5)))
    for value in range(5):
        monitor.should_stop(value, live)
    tracemalloc.start()
    saver.average()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.3 * sum(array.nbytes for array in live)


def test_average_rejects_different_shapes():
    monitor = Monitor(saver=(saver := TopKSaver("top", 2)))
    monitor.should_stop(1, {"w": np.ones(2)}), monitor.should_stop(2, {"w": np.ones(1)})
    with pytest.raises(ValueError, match="cannot average 'w'"):
        saver.average()
