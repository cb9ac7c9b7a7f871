"""SIGKILL, in each format and storage."""

import pytest

from benchmarks.kills import CASES, kill_while_saving


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_sigkill_preserves_best_checkpoint(case):
    assert [kill_while_saving(case, seed, megabytes=4).error for seed in range(3)] == [None] * 3
