"""JAX arrays and the pytrees of flax, equinox and optax, under the plain Monitor."""

import gc
import json
import pickle
import weakref
import zipfile
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.core import FrozenDict
from flax.training.train_state import TrainState

from stopwatch_es import FileSaver, Monitor, Saver, TopKSaver
from tests.support import run_python

DENSE, ADAM = linen.Dense(2), optax.chain(optax.clip(1), optax.adam(0.1))


def make_train_state(seed):
    params = DENSE.init(jax.random.key(seed), jnp.ones(3))
    state = TrainState.create(apply_fn=DENSE.apply, params=params, tx=ADAM)
    return state.apply_gradients(grads=params)


def make_nnx_model(seed):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(nnx.Linear(3, 2, rngs=rngs), nnx.relu, nnx.Dropout(0.5, rngs=rngs))


class CopyingSaver(Saver):
    def save(self, weights, record):
        self.snapshot = self.format.copy(weights)

    def load(self):
        return self.format.copy(self.snapshot)


TREE_FACTORIES = {
    "array": lambda seed: jnp.full(3, seed, jnp.bfloat16),
    "keys": lambda seed: [jax.random.key(seed), jax.random.split(jax.random.key(seed, impl="rbg"))],
    "committed": lambda seed: {"w": jax.device_put(jnp.full(2, seed), jax.devices()[0])},
    "TrainState": make_train_state,
    "FrozenDict": lambda seed: FrozenDict(make_train_state(seed).params),
    "optax": lambda seed: make_train_state(seed).opt_state,
    "nnx State": lambda seed: nnx.state(make_nnx_model(seed)),
    "equinox": lambda seed: eqx.nn.MLP(3, 2, 4, 1, activation=jax.nn.relu, key=jax.random.key(seed)),
}
if not jax.tree_util.all_leaves([make_nnx_model(0)]):  # in an old flax, a module is no pytree
    TREE_FACTORIES["nnx Module"] = make_nnx_model
SAVER_FACTORIES = {
    "memory": lambda: None,
    "file": lambda: FileSaver("best.npz"),
    "top-k": lambda: TopKSaver("top", 2),
    "user": CopyingSaver,
}


def assert_trees_equal(loaded, expected):
    assert jax.tree.structure(loaded) == jax.tree.structure(expected)
    for loaded_leaf, expected_leaf in zip(jax.tree.leaves(loaded), jax.tree.leaves(expected), strict=True):
        assert type(loaded_leaf) is type(expected_leaf)
        if isinstance(expected_leaf, jax.Array):
            assert loaded_leaf.dtype == expected_leaf.dtype and (loaded_leaf == expected_leaf).all()
            assert getattr(loaded_leaf, "weak_type", None) == getattr(expected_leaf, "weak_type", None)
        else:
            assert loaded_leaf == expected_leaf or loaded_leaf.__name__ == expected_leaf.__name__


@pytest.mark.parametrize("saver", SAVER_FACTORIES)
@pytest.mark.parametrize("tree", TREE_FACTORIES)
def test_load_returns_saved_tree(tree, saver):
    with Monitor(saver=SAVER_FACTORIES[saver]()) as monitor:
        for seed, value in enumerate([3, 2, 1, jnp.array([2.0])]):
            monitor.should_stop(value, TREE_FACTORIES[tree](seed))
        assert_trees_equal(monitor.load(), TREE_FACTORIES[tree](2))
    assert_trees_equal(monitor.load(), TREE_FACTORIES[tree](2))


@pytest.mark.parametrize("tree", TREE_FACTORIES)
def test_template_supplies_structure_to_new_saver(tree):
    Monitor(saver=FileSaver("best.npz")).should_stop(1, TREE_FACTORIES[tree](2))
    assert_trees_equal(FileSaver("best.npz").load(like=TREE_FACTORIES[tree](7)), TREE_FACTORIES[tree](2))
    with np.load("best.npz", allow_pickle=False) as file, zipfile.ZipFile("best.npz") as archive:
        assert all(isinstance(file[name], np.ndarray) for name in file)
        containers = {step[0] for info in archive.infolist() for step in json.loads(info.comment)[0]}
    assert containers <= {"dict", "list", "tuple"}


@pytest.mark.parametrize("tree", ["keys", "TrainState", "nnx State"])
def test_template_may_hold_only_shapes(tree):
    Monitor(saver=FileSaver("best.npz")).should_stop(
        1, weights := jax.jit(partial(TREE_FACTORIES[tree], 2))()
    )
    assert_trees_equal(
        FileSaver("best.npz").load(like=jax.eval_shape(partial(TREE_FACTORIES[tree], 7))), weights
    )


@pytest.mark.parametrize("saver", ["memory", "file"])
def test_resume_preserves_tree_structure(saver):
    (monitor := Monitor(saver=SAVER_FACTORIES[saver]())).should_stop(1, TREE_FACTORIES["nnx State"](2))
    (resumed := Monitor(saver=SAVER_FACTORIES[saver]())).load_state_dict(monitor.state_dict())
    if saver == "file":
        resumed.should_stop(5, TREE_FACTORIES["nnx State"](7))
    assert_trees_equal(resumed.load(), TREE_FACTORIES["nnx State"](2))


def test_snapshot_holds_no_device_array_and_survives_donation():
    monitor, weights = Monitor(), TREE_FACTORIES["committed"](1)
    initial_pointers = {array.unsafe_buffer_pointer() for array in jax.live_arrays()}
    monitor.should_stop(1, weights)
    assert {array.unsafe_buffer_pointer() for array in jax.live_arrays()} <= initial_pointers
    array_reference = weakref.ref(weights["w"])
    weights = jax.jit(lambda tree: {"w": tree["w"] + 1}, donate_argnums=0)(weights)
    gc.collect()
    assert array_reference() is None
    loaded = pickle.loads(pickle.dumps(monitor)).load()
    monitor.should_stop(0, weights), monitor.should_stop(-1, weights)
    assert jax.vmap(lambda index: loaded["w"][index])(jnp.arange(2)).tolist() == [1, 1]


def test_load_preserves_sharding():
    script = """
import jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from stopwatch_es import FileSaver, Monitor
split = NamedSharding(Mesh(np.array(jax.devices()), "x"), PartitionSpec("x"))
weights = [jax.device_put(np.arange(4.0), split), jax.device_put(np.ones(2), jax.devices()[1])]
for saver in (None, FileSaver("best.npz")):
    (monitor := Monitor(saver=saver)).should_stop(1, weights)
    assert saver or weights[0]._npy_value is None  # JAX's own host copy would be a third copy
    assert [(a.sharding, a.tolist()) for a in monitor.load()] == [(a.sharding, a.tolist()) for a in weights]
"""
    run_python("-c", script, XLA_FLAGS="--xla_force_host_platform_device_count=2", JAX_PLATFORMS="cpu")


def test_load_returns_static_data_of_best_step():
    (model := make_nnx_model(0)).settings = {"temperature": 1}
    (monitor := Monitor()).should_stop(1, model)
    model.settings["temperature"] = 2
    assert monitor.load().settings == {"temperature": 1}


def test_node_that_converts_its_children_round_trips():
    @jax.tree_util.register_pytree_node_class
    class ConvertingNode:
        def __init__(self, w):
            self.w = jnp.array(w)

        def tree_flatten(self):
            return [self.w], None

        @classmethod
        def tree_unflatten(cls, _, children):
            return cls(*children)

    (monitor := Monitor()).should_stop(1, ConvertingNode([1.5, 2.5]))
    assert monitor.load().w.tolist() == [1.5, 2.5]


def test_bfloat16_is_stored_exactly_and_averaged_in_float32():
    monitor = Monitor(saver=(saver := TopKSaver("top", 3)))
    for value, element in enumerate([256, 1, 4]):  # in bfloat16, 256 + 1 is 256
        monitor.should_stop(
            value, [np.full(1, element, ml_dtypes.bfloat16), jnp.full(1, element, jnp.bfloat16)]
        )
    assert np.load(saver.paths[0])["arr_0"].tolist() == [256]
    on_host, on_device = saver.average()
    assert on_host.dtype == on_device.dtype == jnp.bfloat16 and isinstance(on_device, jax.Array)
    assert on_host.tolist() == on_device.tolist() == [87]
