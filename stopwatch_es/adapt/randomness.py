"""Keeps an added validation from changing the random numbers that training draws."""

import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import ModuleType


@contextmanager
def preserve_random_state(loaders: Iterable[object]) -> Iterator[None]:
    """Save the RNG states of Python, numpy, torch and the data `loaders`, and restore them on exit."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.enter_context(_fork_torch_rng(torch))
            for loader in loaders:
                if isinstance(generator := getattr(loader, "generator", None), torch.Generator):
                    stack.callback(generator.set_state, generator.get_state())
        yield


def _fork_torch_rng(torch: ModuleType) -> AbstractContextManager[None]:
    """Return a context manager that restores torch's CPU and current accelerator RNG states on exit.

    An accelerator that is not yet in use is skipped, so that it is not initialized.
    """
    indices, device_type = [], "cpu"
    if (accelerator := torch.accelerator.current_accelerator()) is not None:
        device_module = torch.get_device_module(accelerator)
        if getattr(device_module, "is_initialized", device_module.is_available)():  # MPS has no lazy init
            indices, device_type = [torch.accelerator.current_device_index()], accelerator.type
    context: AbstractContextManager[None] = torch.random.fork_rng(indices, device_type=device_type)
    return context
