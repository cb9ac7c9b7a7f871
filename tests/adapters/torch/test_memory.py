"""Snapshots in blocks of host memory. Without a GPU, a fake CUDA runtime records each block's lifetime."""

import gc
import io
import mmap
import multiprocessing
import os
import weakref
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from stopwatch_es import Monitor
from stopwatch_es.adapters.torch import EarlyStopping, host_memory
from stopwatch_es.adapters.torch.formats import COPIER
from tests.adapters.torch.helpers import SAVER_OPTIONS, TiedModel, get_markers, set_marker
from tests.support import (
    disable_garbage_collection,
    measure_peak_memory,
    run_python,
)

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def make_large_state(marker):
    shared = torch.full((1500, 1000), float(marker))
    return {
        "odd": torch.full((3,), marker, dtype=torch.int8),
        "a": shared,
        "tied": shared[:],
        "image": torch.full((2, 3, 4, 5), marker, dtype=torch.bfloat16).to(memory_format=torch.channels_last),
        "empty": torch.ones(0, 2),
        "scalar": torch.tensor(marker + 0j),
    }


def get_vm_flags(address):
    """Return the kernel's `VmFlags` for the mapping that contains `address`, or None if it is unmapped."""
    is_in_mapping = False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        first_field, *other_fields = line.split()
        if not first_field.endswith(":"):
            start, end = (int(bound, 16) for bound in first_field.split("-"))
            is_in_mapping = start <= address < end
        elif is_in_mapping and first_field == "VmFlags:":
            return other_fields
    return None


@pytest.fixture
def cuda(monkeypatch):
    """Pin every block through a fake CUDA runtime that records its calls, and return that runtime."""
    runtime = SimpleNamespace(
        registered={}, error=0, mapped_when_freed=[], current_device="cuda:0", used_devices=set()
    )

    @contextmanager
    def use_device(device):
        runtime.current_device = device
        yield
        runtime.current_device = "cuda:0"

    def register_block(address, size, flags):
        runtime.used_devices.add(runtime.current_device)
        if not runtime.error:
            runtime.registered[address] = size
        return runtime.error

    def unregister_block(address):
        runtime.used_devices.add(runtime.current_device)
        del runtime.registered[address]
        runtime.mapped_when_freed.append("dc" in get_vm_flags(address))

    runtime.cudaHostRegister, runtime.cudaHostUnregister = register_block, unregister_block
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "device", use_device)
    monkeypatch.setattr(
        host_memory,
        "allocate_in_block",
        lambda likes, gpu, real=host_memory.allocate_in_block: real(likes, "cuda:1"),
    )
    return runtime


def run_in_forked_child(action):
    (child := multiprocessing.get_context("fork").Process(target=action)).start()
    child.join(60)
    return child.exitcode


@pytest.mark.parametrize("path", [None, "best.pt"])
def test_snapshot_preserves_values_ties_and_layouts(path):
    with pytest.warns(UserWarning, match="no model to restore"), EarlyStopping(path_to_save=path) as stopper:
        for marker in range(3):
            with torch.inference_mode(marker == 0):
                stopper.should_stop(-marker, make_large_state(marker))
        snapshot = stopper.saver._view_weights()
        assert all(value.data_ptr() % 64 == 0 for value in snapshot.values())
        torch.save(snapshot["odd"], file := io.BytesIO())
        assert file.tell() < 5000
    torch.testing.assert_close(stopper.load(), make_large_state(2), check_stride=True)
    assert (loaded := stopper.load())["a"].data_ptr() == loaded["tied"].data_ptr()


def test_pinned_spare_block_is_freed_on_exit(cuda):
    model = nn.Linear(1500, 1000)
    with EarlyStopping() as stopper:
        for marker in range(5):
            stopper.should_stop(-marker, set_marker(model, marker))
        assert len(cuda.registered) == 2 and sum(cuda.registered.values()) < 2.001 * 4 * 1501 * 1000
    assert len(cuda.registered) == 1
    returned_tensors = [stopper.load()["bias"], stopper.state_dict()["saver"]["weights"]["bias"], model.bias]
    assert ["dc" in get_vm_flags(tensor.data_ptr()) for tensor in returned_tensors] == [False] * 3
    del stopper
    gc.collect()
    assert (cuda.registered, cuda.mapped_when_freed) == ({}, [True, True])
    assert cuda.used_devices == {"cuda:1"}  # a call with GPU 0 current would open a context there


def test_pinned_block_is_neither_read_nor_freed_by_forked_child(cuda):
    def check_child():
        with pytest.raises(RuntimeError, match="forked process"):
            stopper.load()
        stopper.reset()
        gc.collect()
        assert len(cuda.registered) == 2

    stopper, model = EarlyStopping(), nn.Linear(1500, 1000)
    stopper.should_stop(2, model), stopper.should_stop(1, set_marker(model, 1))
    assert (run_in_forked_child(check_child), stopper.load()["bias"][0]) == (0, 1)


def test_pinning_failure_falls_back_to_pageable_memory(cuda):
    cuda.error = 2
    (stopper := EarlyStopping()).should_stop(1, set_marker(nn.Linear(1500, 1000), 1))
    assert run_in_forked_child(lambda: os._exit(int(stopper.load()["bias"][0]) + 6)) == 7
    stopper.reset()
    assert cuda.mapped_when_freed == []


@requires_gpu
@pytest.mark.parametrize("saver", ["memory", "file", "top-k"])
def test_cuda_snapshot_allocates_no_gpu_memory(saver):
    stopper, model = EarlyStopping(**SAVER_OPTIONS[saver]()), TiedModel().cuda()
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.max_memory_allocated()
    with stopper:
        for epoch, loss in enumerate([3, 2, 1, 5]):
            stopper.should_stop(loss, set_marker(model, epoch))
        assert stopper.saver._view_weights()["first.weight"].is_pinned()
    assert get_markers(model) == {2}
    assert stopper.load()["first.weight"].is_cpu
    assert torch.cuda.max_memory_allocated() == initial_bytes


@requires_gpu
@pytest.mark.parametrize("saver", SAVER_OPTIONS)
def test_cuda_loop_with_forked_loaders_restores_best_weights(saver):
    """The last write before each `should_stop` is still queued on the GPU, behind a matrix product."""
    model, large_matrix = (
        nn.Sequential(nn.Linear(2048, 2048), nn.BatchNorm1d(2048)).cuda(),
        torch.ones(8192, 8192).cuda(),
    )
    loader = torch.utils.data.DataLoader(range(2), num_workers=2, multiprocessing_context="fork")
    with EarlyStopping(**SAVER_OPTIONS[saver]()) as stopper:
        for epoch, loss in enumerate([4, 3, 5, 2, 1, 5]):
            assert len(list(loader)) == 2
            large_matrix @ large_matrix
            stopper.should_stop(loss, set_marker(model, epoch))
            set_marker(model, 99)
    for state in (model.state_dict(), stopper.load()):
        assert all((value == 4).all() for value in state.values())


@requires_gpu
def test_cuda_state_in_plain_monitor_allocates_no_gpu_memory():
    monitor, state = Monitor(), set_marker(nn.Linear(9, 9).cuda(), 1).state_dict()
    initial_bytes = torch.cuda.memory_allocated()
    monitor.should_stop(2, state), monitor.should_stop(1, state)
    assert torch.cuda.memory_allocated() == initial_bytes
    assert monitor.load()["bias"].is_cuda


@pytest.mark.parametrize("constant_name", ["MADV_HUGEPAGE", "MADV_DONTFORK", "MADV_DOFORK"])
def test_allocation_works_without_madvise_constant(constant_name, cuda, monkeypatch):
    monkeypatch.delattr(mmap, constant_name, raising=False)
    cuda.error = 2
    (stopper := EarlyStopping()).should_stop(1, set_marker(nn.Linear(1500, 1000), 1))
    assert stopper.load()["bias"][0] == 1


@pytest.mark.parametrize("saver", SAVER_OPTIONS)
@pytest.mark.parametrize("ending", ["no context", "context", "exception"])
def test_stopper_and_model_are_freed_without_garbage_collection(saver, ending):
    def train_fold():
        model, stopper = TiedModel(), EarlyStopping(1, **SAVER_OPTIONS[saver]())
        with suppress(KeyError), nullcontext() if ending == "no context" else stopper:
            stopper.should_stop(1, model), stopper.should_stop(2, model)
            if ending == "exception":
                raise KeyError
        return [weakref.ref(referent) for referent in (model, stopper, stopper.saver)]

    with disable_garbage_collection():
        assert [reference() for reference in train_fold()] == [None] * 3


def test_stopper_alive_at_interpreter_exit_prints_nothing():
    script = (
        "import os, torch; from stopwatch_es.adapters.torch import EarlyStopping\n"
        "os.stopper = EarlyStopping(); os.stopper.should_stop(1, torch.nn.Linear(1500, 1000))"
    )
    assert run_python("-c", script).stderr == ""


def test_buffer_is_not_resident_before_use_in_deterministic_mode():
    torch.use_deterministic_algorithms(True)
    try:
        added_bytes = measure_peak_memory(
            lambda: host_memory.allocate_pageable(torch.empty(1, 1).expand(5000, 5000))
        )
    finally:
        torch.use_deterministic_algorithms(False)
    assert added_bytes < 10e6


@pytest.mark.parametrize("index", [np.s_[:], np.s_[:, 1:], np.s_[1:], np.s_[0, :3], np.s_[0, 0]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_copy_equals_source_until_last_element_changes(index, dtype):
    source = torch.ones(4, 7, dtype=dtype)[index]
    snapshot = COPIER.copy({"w": source})
    assert COPIER.is_equal(snapshot, {"w": source}) and not COPIER.is_equal(snapshot, {"w": source[None]})
    source[(-1,) * source.dim()] = 0
    assert not COPIER.is_equal(snapshot, {"w": source})
