"""The life of a fit, against an oracle that keeps a list of evaluations and shares none of its code."""

import copy
import tempfile
import warnings
from pathlib import Path

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from stopwatch_es import FileSaver
from tests.core.adapt.helpers import PATIENCE, FakeModel, make_fit


class FitMachine(RuleBasedStateMachine):
    """`run` is the (step, value) pairs that count. The weights at a step are that step."""

    directory = None

    @initialize(on_file=st.booleans())
    def start(self, on_file):
        self.directory = tempfile.TemporaryDirectory()
        self.on_file = on_file
        self.checkpoint = None
        self.step = 0
        self.start_process()

    def start_process(self):
        path = Path(self.directory.name, "best.npz")
        self.fit = make_fit(saver=FileSaver(path, "overwrite") if self.on_file else None)
        self.model = FakeModel()
        self.run = []
        self.in_fit = self.loaded = False

    def teardown(self):
        if self.directory:
            with self.directory:
                self.fit.fail(KeyboardInterrupt())

    def get_best(self):
        return min(self.run, key=lambda pair: pair[1], default=(None, None))

    def get_counter(self):
        return len(self.run) - 1 - self.run.index(self.get_best()) if self.run else 0

    @rule()
    def begin_fit(self):
        """Also while one is running: some frameworks do not say that a fit has failed."""
        self.fit.begin(self.model)
        if not self.loaded:
            self.run = []
        assert self.fit.should_stop == (self.get_counter() >= PATIENCE)
        self.in_fit, self.loaded = True, False

    @rule(value=st.integers(0, 5))
    def observe_evaluation(self, value):
        self.step += 1
        self.model.w[:] = self.step
        stop = self.fit.observe({"val_loss": value}, self.step, epoch=10 * self.step)
        if self.in_fit:
            self.run.append((self.step, value))
            self.loaded = False
        assert stop == (self.in_fit and self.get_counter() >= PATIENCE)

    @precondition(lambda self: self.in_fit and self.run)
    @rule()
    def repeat_last_evaluation(self):
        assert self.fit.observe({"val_loss": -1}, self.run[-1][0]) == (self.get_counter() >= PATIENCE)
        self.loaded = False

    @rule()
    def save_checkpoint(self):
        state = self.fit.state_dict()
        files = {path: path.read_bytes() for path in Path(self.directory.name).glob("*.npz")}
        self.checkpoint = copy.deepcopy((state, self.run, files))

    @precondition(lambda self: self.checkpoint)
    @rule(how=st.sampled_from(["early", "late", "in the same process"]))
    def resume_run(self, how):
        state, run, files = copy.deepcopy(self.checkpoint)
        self.fit.state_dict()  # so that nothing is being written
        if how != "in the same process":
            self.fit.fail(KeyboardInterrupt())
            self.start_process()
        if how == "late":
            self.begin_fit()
        for path in Path(self.directory.name).glob("*.npz"):
            path.unlink()
        for path, contents in files.items():
            path.write_bytes(contents)
        self.fit.load_state_dict(state)
        self.run, self.loaded = run, True
        assert self.fit.should_stop == (self.get_counter() >= PATIENCE)

    @rule()
    def end_fit(self):
        self.model.w[:] = -1
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.fit.end()
        assert self.model.w[0] == (self.get_best()[0] if self.in_fit and self.run else -1)
        assert bool(caught) == (self.in_fit and not self.run)
        self.mark_fit_ended()

    @rule()
    def fail_fit(self):
        self.model.w[:] = -1
        self.fit.fail(KeyboardInterrupt())
        assert self.model.w[0] == -1
        self.mark_fit_ended()

    def mark_fit_ended(self):
        self.loaded = self.loaded and not self.in_fit
        self.in_fit = False

    @invariant()
    def check_stopper_matches_run(self):
        stopper = self.fit.stopper
        step, value = self.get_best()
        assert (stopper.best_step, stopper.best, stopper.counter) == (step, value, self.get_counter())
        if self.run:
            assert (stopper.load()[0][0], self.fit.best_epoch) == (step, 10 * step)


TestFitMachine = FitMachine.TestCase
