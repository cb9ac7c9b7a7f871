"""A stopper that multiprocessing pickles for a child process."""

import multiprocessing

import torch

from stopwatch_es.adapters.torch import EarlyStopping


def observe_new_bests(stopper):
    assert all(tensor.tolist() == [0] for tensor in stopper.load().values())
    for value in (-1, -2):
        stopper.should_stop(value, {key: torch.ones(1) for key in stopper.load()})


def test_child_process_gets_private_copy_of_more_tensors_than_forkserver_has_descriptors():
    stopper = EarlyStopping()
    stopper.should_stop(0, {str(index): torch.zeros(1) for index in range(300)})
    child = multiprocessing.get_context("forkserver").Process(target=observe_new_bests, args=[stopper])
    child.start()
    child.join()
    assert child.exitcode == 0
    assert all(tensor.tolist() == [0] for tensor in stopper.load().values())
