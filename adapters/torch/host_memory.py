"""Host memory for a snapshot: one block of huge pages, pinned if the weights are on a GPU.

The first copy into regular pages costs several times the later ones. torch's own pinned allocator is slower
still, rounds each size up to a power of two, and never releases memory.
"""

import ctypes
import mmap
import os
import sys
from contextlib import suppress
from weakref import WeakSet

import torch

ALIGNMENT = 64
CUDA_HOST_REGISTER_PORTABLE = 1  # pins the memory for all GPUs
_pinned_blocks: WeakSet[_MemoryBlock] = WeakSet()
_inherited_blocks: list[_MemoryBlock] = []
# `PyDLL` holds the GIL during the call, so no other thread can free the memory.
_memcmp = ctypes.PyDLL("msvcrt" if os.name == "nt" else None).memcmp
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


class _MemoryBlock(mmap.mmap):
    """An anonymous memory mapping that lives as long as any tensor in it, and is then unpinned."""

    address = 0
    gpu: torch.device
    pinning_pid: int | None = None
    _is_shutting_down = staticmethod(sys.is_finalizing)  # this module's names may be gone by then

    def __del__(self) -> None:
        """Unregister the pinned memory. A forked child cannot, so it keeps the block alive instead."""
        if self.pinning_pid is None or self._is_shutting_down():
            return
        if self.pinning_pid == os.getpid():
            with suppress(Exception), torch.cuda.device(self.gpu):  # after a fault, every call to CUDA fails
                torch.cuda.cudart().cudaHostUnregister(self.address)
        else:
            # A forked child may have mapped other memory at the address, so it must never unmap the block.
            _inherited_blocks.append(self)


def allocate_pageable(template: torch.Tensor) -> torch.Tensor:
    """Allocate an uninitialized, pageable host tensor with the shape, dtype and layout of `template`."""
    with torch.inference_mode(False):  # else it could not be written again outside inference mode
        # In deterministic mode, `torch.empty` would fill the memory.
        storage = torch.UntypedStorage(template.nbytes, device="cpu")
        return torch.empty(0, dtype=template.dtype, device="cpu").set_(
            storage, 0, template.shape, _get_dense_strides(template)
        )


def allocate_in_block(templates: list[torch.Tensor], gpu: torch.device | None) -> list[torch.Tensor]:
    """Allocate an uninitialized host tensor like each tensor in `templates`, in one block if possible.

    If `gpu` is given, the block is pinned for fast copies from that device.
    """
    if not (hasattr(mmap, "MADV_DONTFORK") and hasattr(mmap, "MADV_DOFORK")):
        return [allocate_pageable(template) for template in templates]
    sizes = [-(-template.nbytes // ALIGNMENT) * ALIGNMENT for template in templates]
    block = _MemoryBlock(-1, max(sum(sizes), 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError, AttributeError):  # a kernel without huge pages, or a Python built on one
        block.madvise(mmap.MADV_HUGEPAGE)
    if gpu is not None:
        _pin_block(block, gpu)
    tensors = []
    offset = 0
    with torch.inference_mode(False):
        for template, size in zip(templates, sizes, strict=True):
            tensors.append(
                _make_tensor_in_block(block, offset, template) if size else allocate_pageable(template)
            )
            offset += size
    return tensors


def is_any_pinned(tensors: list[torch.Tensor]) -> bool:
    """Return whether any of `tensors` is in a pinned block.

    Such a tensor must never be returned to the user, since a forked child does not inherit its memory.
    """
    return any(
        0 <= tensor.data_ptr() - block.address < len(block) for block in _pinned_blocks for tensor in tensors
    )


def is_contiguous_on_host(tensor: torch.Tensor) -> bool:
    """Return whether the values of a dense `tensor` are the `nbytes` bytes of host memory at its address."""
    return (
        tensor.is_cpu
        and tensor.is_contiguous()
        and tensor.data_ptr() != 0
        and not (tensor.is_conj() or tensor.is_neg())
    )


def has_equal_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Return whether two tensors that satisfy `is_contiguous_on_host` are bitwise equal.

    `torch.equal` is not vectorized, and takes twice as long even on views of eight bytes per element.
    """
    size = first.nbytes
    return size == second.nbytes and not _memcmp(first.data_ptr(), second.data_ptr(), size)


def _make_tensor_in_block(block: _MemoryBlock, offset: int, template: torch.Tensor) -> torch.Tensor:
    """Create a tensor like `template` that uses the memory of `block` from byte `offset`."""
    # Each has a storage of its own, since torch.save writes a view's whole storage.
    flat = torch.frombuffer(block, dtype=template.dtype, count=template.numel(), offset=offset)
    return flat.as_strided_(template.shape, _get_dense_strides(template))


def _get_dense_strides(template: torch.Tensor) -> tuple[int, ...]:
    """Return the strides of a dense tensor with the shape and memory format of `template`."""
    return (template if template.is_contiguous() else torch.empty_like(template, device="meta")).stride()


def _pin_block(block: _MemoryBlock, gpu: torch.device) -> None:
    """Page-lock `block` through CUDA, for fast copies from `gpu`. If that fails, it stays pageable."""
    block.gpu = gpu
    block_bytes = torch.frombuffer(block, dtype=torch.uint8)
    block.address = block_bytes.data_ptr()
    try:
        block.madvise(mmap.MADV_DONTFORK)  # else each fork of a data loader copies every pinned page
        block_bytes[:: mmap.PAGESIZE] = 0  # CUDA would fault the pages in more slowly
        with torch.cuda.device(gpu):  # else the call would open a context on GPU 0
            has_failed = int(
                torch.cuda.cudart().cudaHostRegister(block.address, len(block), CUDA_HOST_REGISTER_PORTABLE)
            )
    except Exception:
        has_failed = True
    if not has_failed:
        block.pinning_pid = os.getpid()
        _pinned_blocks.add(block)
        return
    with suppress(OSError):
        block.madvise(mmap.MADV_DOFORK)
    with suppress(Exception):  # CUDA reports the failure again at the next kernel, so trigger it here
        torch.ones(1, device=gpu)
