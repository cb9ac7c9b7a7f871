"""Times saving a new best and loading it, once the buffers are warm."""

import copy
import os
import time
from functools import partial

import fsspec
import jax
import joblib
import numpy as np
import optax
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from flax import nnx

from stopwatch_es import FileSaver, Monitor
from stopwatch_es.adapt import Fit
from stopwatch_es.adapters.torch import EarlyStopping

from .models import MODELS, count_bytes, format_model_title
from .timing import make_improving_metric, print_timings, time_interleaved


def make_best_step(monitor, weights):
    """Return a function that gives `monitor` a new best value with `weights`."""
    value = make_improving_metric()
    return lambda: monitor.should_stop(value(), weights)


def make_flat_copy(nbytes):
    """Return the lower bound in memory: one memcpy between buffers whose pages are all mapped."""
    return partial(np.copyto, np.ones(nbytes, np.uint8), np.ones(nbytes, np.uint8))


def make_bare_copies(model):
    """Return the lower bound for copying a state dict: no checks, and only the model's own traversal."""
    buffers = [value.clone() for value in model.state_dict().values()]
    return lambda: torch._foreach_copy_(buffers, list(model.state_dict().values()))


def make_bare_write(nbytes):
    """Return the lower bound for a blocking save: a write, an fsync and a rename of `nbytes` bytes."""
    data = np.ones(nbytes, np.uint8)

    def write():
        with open("bare.tmp", "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace("bare.tmp", "bare")

    return write


def make_flush(*monitors):
    """Return a function that waits for the writers and the disk, as the next epoch would."""
    return lambda: ([monitor.state_dict() for monitor in monitors], os.sync())


def benchmark_torch_models():
    for name, factory in MODELS.items():
        time_torch_model(name, factory())


def time_torch_model(name, model):
    title, calls = format_model_title(name, model), 20 if name == "small" else 1
    candidates = {
        "flat copy": make_flat_copy(count_bytes(model)),
        "bare copies": make_bare_copies(model),
        "deepcopy": lambda: copy.deepcopy(model.state_dict()),
        "stopwatch_es": make_best_step(EarlyStopping(), model),
    }
    print_timings(
        f"{title}: a new best, in memory",
        time_interleaved(candidates, 21, calls),
        "flat copy",
        "bare copies",
        "deepcopy",
    )

    blocking = EarlyStopping(path_to_save=f"{name}.pt")
    with EarlyStopping(path_to_save=f"{name}-background.pt") as background:
        candidates = {
            "torch.save": lambda: torch.save(model.state_dict(), "peer.pt"),
            "bare write": make_bare_write(count_bytes(model)),
            "stopwatch_es, blocking": make_best_step(blocking, model),
            "stopwatch_es, background": make_best_step(background, model),
        }
        print_timings(
            f"{title}: a new best, to a file",
            time_interleaved(candidates, after_each=make_flush(background)),
            "torch.save",
            "bare write",
        )
    candidates = {
        "torch.load": partial(torch.load, "peer.pt", weights_only=True),
        "stopwatch_es": blocking.load,
    }
    print_timings(f"{title}: load", time_interleaved(candidates, calls=calls), "torch.load")


def benchmark_remote(rounds=5):
    """Time a new best of 100 MB at an S3 URL. moto's server runs in this process, on 127.0.0.1."""
    from tests.remote.server import run_s3_server  # the other sections run without moto

    model = MODELS["resnet-50"]()
    with (
        run_s3_server() as server,
        server.create_bucket() as bucket,
        EarlyStopping(path_to_save=f"{bucket.url}/background.pt") as background,
    ):

        def save_with_torch():
            with fsspec.open(f"{bucket.url}/peer.pt", "wb") as file:
                torch.save(model.state_dict(), file)

        blocking = EarlyStopping(path_to_save=f"{bucket.url}/blocking.pt")
        candidates = {
            "torch.save": save_with_torch,
            "stopwatch_es, blocking": make_best_step(blocking, model),
            "stopwatch_es, background": make_best_step(background, model),
        }
        times = time_interleaved(candidates, rounds, after_each=make_flush(background))
    print_timings(f"{format_model_title('resnet-50', model)}: a new best, to S3", times, "torch.save")


def time_format(title, weights, save_baseline, factory):
    with factory("background") as background:
        candidates = {
            "built-in": save_baseline,
            "stopwatch_es, blocking": make_best_step(factory("blocking"), weights),
            "stopwatch_es, background": make_best_step(background, weights),
        }
        print_timings(title, time_interleaved(candidates, after_each=make_flush(background)), "built-in")


def benchmark_other_formats():
    for name in ("small", "convnext-t", "bert-base"):
        model = MODELS[name]()
        arrays = {key: value.numpy() for key, value in model.state_dict().items()}
        title = format_model_title(name, model)
        time_format(
            f"{title}: safetensors",
            model,
            partial(safetensors.torch.save_model, model, "peer.safetensors"),
            lambda write_mode, name=name: EarlyStopping(path_to_save=f"{name}-{write_mode}.safetensors"),
        )
        time_format(
            f"{title}: joblib",
            arrays,
            partial(joblib.dump, arrays, "peer.joblib"),
            lambda write_mode, name=name: Monitor(
                saver=FileSaver(f"{name}-{write_mode}.joblib", write=joblib.dump, read=joblib.load)
            ),
        )
        time_format(
            f"{title}: npz",
            arrays,
            partial(np.savez, "peer.npz", **arrays),
            lambda write_mode, name=name: Monitor(saver=FileSaver(f"{name}-{write_mode}.npz")),
        )


def benchmark_pytrees():
    for width, layers in [(64, 3), (400, 50)]:
        rngs = nnx.Rngs(0)
        params = nnx.state(nnx.Sequential(*(nnx.Linear(width, width, rngs=rngs) for _ in range(layers))))
        tree = {"params": params, "optimizer": optax.adam(0.1).init(params)}
        leaves = jax.tree.leaves(tree)
        nbytes = sum(leaf.nbytes for leaf in leaves)
        candidates = {
            "flat copy": make_flat_copy(nbytes),
            "bare copies": partial(jax.tree.map, np.copyto, jax.tree.map(np.array, tree), tree),
            "jax.tree.map(np.array)": partial(jax.tree.map, np.array, tree),
            "stopwatch_es": make_best_step(Monitor(), tree),
        }
        title = f"flax nnx and optax ({nbytes / 1e6:.3g} MB, {len(leaves)} arrays): a new best, in memory"
        print_timings(
            title, time_interleaved(candidates, 21), "flat copy", "bare copies", "jax.tree.map(np.array)"
        )


def benchmark_non_improving():
    """Time a non-improving validation under a callback, and in a plain loop."""
    for name in ("small", "convnext-t", "bert-base"):
        model, fit, steps = (
            MODELS[name](),
            Fit(EarlyStopping, "val_loss", patience=None),
            make_improving_metric(),
        )
        fit.begin(model)

        def validate(fit=fit, steps=steps):
            step = -int(steps())
            fit.before_validation()
            fit.during_validation()
            fit.observe({"val_loss": 1.0}, step)

        plain = partial(EarlyStopping(None).should_stop, 1.0, model)
        candidates = {"flat copy": make_flat_copy(count_bytes(model)), "callback": validate, "loop": plain}
        print_timings(
            f"{format_model_title(name, model)}: no improvement",
            time_interleaved(candidates, 21),
            "flat copy",
        )


def benchmark_cuda():
    if not torch.cuda.is_available():
        return print("\nNo GPU: the CUDA snapshot was not timed.")
    for name in ("resnet-50", "gpt-2"):
        time_on_gpu(name, MODELS[name]().cuda())


def time_on_gpu(name, model):
    host = torch.ones(count_bytes(model), dtype=torch.uint8, pin_memory=True)
    in_memory = make_best_step(EarlyStopping(), model)
    start = time.perf_counter()
    in_memory()
    first = time.perf_counter() - start
    writer, pending = dcp.FileSystemWriter(name, cache_staged_state_dict=True, overwrite=True), []
    with EarlyStopping(path_to_save=f"{name}.pt") as background:
        candidates = {
            "one pinned copy": partial(host.copy_, host.cuda()),
            "torch.save": lambda: torch.save(model.state_dict(), "peer.pt"),
            "dcp.async_save": lambda: pending.append(
                dcp.async_save(model.state_dict(), storage_writer=writer)
            ),
            "stopwatch_es, in memory": in_memory,
            "stopwatch_es, background": make_best_step(background, model),
        }
        times = time_interleaved(
            candidates, after_each=lambda: (pending and pending.pop().result(), make_flush(background)())
        )
    print_timings(
        f"{format_model_title(name, model)} on CUDA: a new best",
        times | {"stopwatch_es, the first": first},
        "one pinned copy",
    )
