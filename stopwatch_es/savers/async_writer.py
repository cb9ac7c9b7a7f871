"""Writes snapshots in a background thread, with at most two in memory.

The holder of `_write_lock` writes the queued jobs: a new thread after each job, or the caller of `wait`. That
caller may be a signal handler, so `wait` neither starts nor joins a thread, and `submit` takes no lock. The
threads are not daemons, so the file is still completed after Ctrl-C.

A job is removed from `jobs` before its memory is reused. So a temporary file is valid if its job is still in
`jobs` after the write.
"""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, override
from weakref import WeakMethod

from ..storage.record import Record
from ..weights.copier import Copier, Snapshot
from ..weights.tree import Weights

# The last argument returns whether the snapshot is still valid, so that the file may be committed.
WriteCallback = Callable[[Weights, Record, Callable[[], bool]], None]


@dataclass(eq=False)
class WriteJob:
    """A snapshot, and the status of its write."""

    snapshot: Snapshot
    record: Record | None  # None for weights that are only staged
    is_done: bool
    has_failed: bool = False  # the next `flush` retries it


class AsyncWriter:
    """Queues snapshots, and passes them to a saver's bound `write` method in the background."""

    def __init__(self, write: WriteCallback, is_latest_only: bool) -> None:
        self._write: Any = WeakMethod(write)  # weak, since the saver owns this writer
        self._is_latest_only = is_latest_only  # whether a new job supersedes the earlier one
        self.jobs: list[WriteJob] = []  # oldest first; only the training thread assigns it
        self._active_job: WriteJob | None = None
        self._error: BaseException | None = None  # until it has been raised
        self._process_id = os.getpid()
        self._threads: set[threading.Thread] = set()
        self._write_lock = threading.RLock()
        self._waiter_lock = threading.Lock()

    @override
    def __reduce__(self) -> tuple[object, ...]:
        """Pickle an idle writer, for a user's subclass of the saver that pickles all its attributes."""
        self.flush()
        return AsyncWriter, (self._write(), self._is_latest_only)

    def get_pending_jobs(self) -> list[WriteJob]:
        """Return the jobs that are not yet written, including failed ones."""
        return [job for job in self.jobs if not job.is_done]

    def submit(self, copier: Copier, weights: Weights, record: Record | None) -> Weights:
        """Copy `weights` and return the copy. Queue it for writing, unless `record` is None."""
        self._reset_after_fork()
        pending_jobs = self.get_pending_jobs()
        can_skip = record and self._is_latest_only and all(job.snapshot.buffers for job in pending_jobs)
        if len(pending_jobs) == 2 and not can_skip:
            self.flush()
        reused_job = self._select_reusable_job(keep_latest=record is None)
        if reused_job and reused_job.is_done and not reused_job.snapshot.has_weights(weights):
            self.jobs = [job for job in self.jobs if job is not reused_job]
            reused_job.snapshot.release_weights()
        job = WriteJob(
            copier.make_snapshot(weights, reused_job.snapshot if reused_job else None),
            record,
            is_done=record is None,
        )
        try:
            self.jobs = [*(queued_job for queued_job in self.jobs if queued_job is not reused_job), job]
            job.snapshot.fill()
        finally:
            try:
                self._finish_copy()
            finally:
                if record:
                    self._start_thread()
        return job.snapshot.weights

    def store_failed_job(self, copier: Copier, weights: Weights, record: Record) -> None:
        """Replace all jobs with a copy of `weights`, whose write has failed, for `flush` to retry."""
        self.jobs = []
        snapshot = copier.make_snapshot(weights, None)
        snapshot.fill()
        self.jobs = [WriteJob(snapshot, record, is_done=False, has_failed=True)]

    def _select_reusable_job(self, keep_latest: bool) -> WriteJob | None:
        """Return the job whose buffers the next snapshot reuses, or None to allocate new ones."""
        for job in sorted(self.jobs, key=lambda job: job.record is not None):  # staged jobs first
            if job.is_done and not (keep_latest and job.record and self.jobs == [job]):
                return job
        if len(self.jobs) < 2:
            return None
        older, newer = self.jobs
        return newer if self._active_job is older else older

    def _finish_copy(self) -> None:
        """Complete any interrupted copy, and drop the jobs whose snapshots remain unfilled.

        The copy may have partially overwritten the previous best, so only the new snapshot can be completed.
        """
        try:
            for job in self.jobs:
                job.snapshot.fill()
        finally:
            self.jobs = [job for job in self.jobs if job.snapshot.is_filled]

    def _start_thread(self) -> None:
        thread = threading.Thread(
            target=self._run_thread, args=[self._write()], name="stopwatch_es", daemon=False
        )
        thread.start()
        self._threads = self._threads.intersection(threading.enumerate()) | {thread}

    def _run_thread(self, write: WriteCallback) -> None:
        """Write the pending jobs with `write` once the lock is free, unless another thread awaits it."""
        if not self._waiter_lock.acquire(blocking=False):
            return  # the thread that is already waiting will write these jobs too
        with self._write_lock:
            self._waiter_lock.release()
            self._write_pending_jobs(write, BaseException)

    def _write_pending_jobs(self, write: WriteCallback, caught_type: type[BaseException]) -> None:
        """Write the pending jobs, storing any error of `caught_type`. The caller holds `_write_lock`."""
        for job in self.get_pending_jobs():
            latest = [job, *self.jobs][-1]
            if self._is_latest_only and latest is not job and latest.record and latest.snapshot.is_filled:
                job.is_done = True  # superseded before it was written
            if job.record and job.snapshot.is_filled and not (job.is_done or job.has_failed):
                self._active_job = job
                try:
                    write(job.snapshot.weights, job.record, partial(self._has_job, job))
                    job.is_done = True
                except caught_type as error:
                    self._error = error
                    job.has_failed = True
                finally:
                    self._active_job = None

    def _has_job(self, job: WriteJob) -> bool:
        return job in self.jobs

    def _reset_after_fork(self) -> None:
        """In a forked child, which has no writer threads, reinitialize and leave the jobs to the parent."""
        if self._process_id != os.getpid():
            jobs = [
                WriteJob(job.snapshot, job.record, is_done=True)
                for job in self.jobs
                if job.snapshot.is_filled
            ]
            AsyncWriter.__init__(self, self._write(), self._is_latest_only)
            self.jobs = jobs

    def wait(self) -> None:
        """Block until each job has been attempted and the threads have exited."""
        self._reset_after_fork()
        if self.get_pending_jobs():
            acquired: list[bool] = []
            try:
                self._finish_copy()
                # One call acquires and records the lock. In Python 3.14, Ctrl-C can leak a `with` lock.
                acquired.extend(map(self._write_lock.acquire, [True]))
                self._write_pending_jobs(self._write(), Exception)
            except BaseException:
                self._start_thread()  # the file must still be written after Ctrl-C
                raise
            finally:
                if acquired:
                    self._write_lock.release()
        deadline = time.monotonic() + 1  # the threads have no work left
        while not self._threads.isdisjoint(threading.enumerate()) and time.monotonic() < deadline:
            time.sleep(0.0001)

    def raise_pending_error(self) -> None:
        """Raise the error of a failed write, once."""
        error, self._error = self._error, None
        if error is not None:
            raise error

    def flush(self, retry: bool = True) -> None:
        """Wait for all jobs and raise any write error. With `retry`, retry failures already reported."""
        if retry and self._error is None:
            for job in self.jobs:
                job.has_failed = False
        self.wait()
        self.raise_pending_error()

    def release_snapshots(self, keep: WriteJob | None) -> None:
        """Drop the finished jobs, except `keep`, to free their memory."""
        self.jobs = [job for job in self.jobs if job is keep or not job.is_done]
