"""The specification, as properties.

`compute_expected` restates the rule over a whole sequence, with no state and none of the package's code.
The state machine checks a Monitor against it through everything that can happen to a run.
"""

import json
import math
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from stopwatch_es import FileSaver, Monitor, NoCheckpointError, TopKSaver, replay
from stopwatch_es._rule import (
    Options,
    State,
    advance_state,
    get_stop_reason,
    make_initial_state,
    replace_best,
    reset_counter,
)
from tests.core.strategies import curves, option_sets, tied_values, values
from tests.support import get_marker, make_weights, observe_values


def compute_expected(
    curve, mode, patience, min_delta=0, relative=False, baseline=None, warmup=0, min_evals=0, **limits
):
    """Return (index of the best, counter, reason) after all of `curve`."""
    sign = 1 if mode == "min" else -1
    costs = {index: sign * value for index, value in enumerate(curve) if index >= warmup}
    finite = [index for index, cost in costs.items() if math.isfinite(cost)]
    best = min(finite, key=costs.get, default=None)  # min() takes the earliest of equals

    def find_last_improvement(index, reference):
        """Follow the improvements after `index`: each is the first value that beats the previous one."""
        margin = min_delta * abs(reference or 0) if relative else min_delta
        later = [i for i in finite if i > index and (reference is None or reference - costs[i] > margin)]
        return find_last_improvement(later[0], costs[later[0]]) if later else index

    improvement = find_last_improvement(-1, None if baseline is None else sign * baseline)
    counter = sum(index > improvement for index in costs)

    last = costs.get(len(curve) - 1)
    applies = {
        "divergence": "divergence" in limits
        and last is not None
        and not -math.inf < last <= sign * limits["divergence"],
        "target": "target" in limits and best is not None and costs[best] <= sign * limits["target"],
        "patience": patience is not None and counter >= max(patience, 1) and len(curve) >= min_evals,
    }
    return best, counter, next((reason for reason in applies if applies[reason]), None)


class Unsavable:
    def __deepcopy__(self, memo):
        raise TypeError("cannot be copied")


class MonitorMachine(RuleBasedStateMachine):
    """`curve` is what the monitor has observed since the last reset; `markers`, the weights at each value."""

    monitor = None  # Hypothesis may tear a machine down before it has started

    @initialize(
        options=option_sets, saver_type=st.sampled_from(["memory", "file", "top-k"]), in_context=st.booleans()
    )
    def initialize_run(self, options, saver_type, in_context):
        self.directory = tempfile.TemporaryDirectory()
        self.options, self.saver_type, self.in_context = options, saver_type, in_context
        self.live, self.curve, self.markers = make_weights(0), [], []
        self.checkpoint = self.later_best = self.monitor = None
        self.start_process()

    def start_process(self):
        if self.monitor:
            self.monitor.__exit__(None, None, None)
        saver = {
            "memory": lambda: None,
            "file": lambda: FileSaver(Path(self.directory.name, "best.npz"), if_exists="overwrite"),
            "top-k": lambda: TopKSaver(self.directory.name, 2),
        }[self.saver_type]()
        self.monitor = Monitor(saver=saver, **self.options)
        if self.in_context:
            self.monitor.__enter__()

    def teardown(self):
        if self.monitor:
            with self.directory:
                self.monitor.__exit__(None, None, None)

    def get_best(self):
        """Return the best (value, step, marker). A file that was ahead at a resume counts too."""
        index = compute_expected(self.curve, **self.options)[0]
        curve_best = None if index is None else (self.curve[index], index, self.markers[index])
        sign = 1 if self.options["mode"] == "min" else -1
        return min(filter(None, [self.later_best, curve_best]), key=lambda best: sign * best[0], default=None)

    @rule(value=values)
    def observe_value(self, value):
        before = self.get_best()
        stop = self.monitor.should_stop(value, self.live)
        self.curve.append(value)
        self.markers.append(get_marker(self.live))
        assert stop is self.monitor.stopped
        assert self.monitor.is_best == (self.get_best() != before)

    @rule()
    def modify_live_weights(self):
        self.live["a"] += 1
        self.live["b"][0] += 1

    @precondition(lambda self: self.get_best())
    @rule()
    def modify_loaded_weights(self):
        self.monitor.load()["a"][:] = -1

    @precondition(lambda self: len(self.curve) >= self.options.get("warmup", 0) and not self.get_best())
    @rule(value=tied_values)
    def fail_first_save(self, value):
        with pytest.raises(TypeError):
            self.monitor.should_stop(value, {**self.live, "z": Unsavable()})

    @precondition(lambda self: self.get_best() and abs(self.get_best()[0]) < 1e9)
    @precondition(lambda self: len(self.curve) >= self.options.get("warmup", 0))
    @rule()
    def fail_later_save(self):
        better = self.get_best()[0] + (-1 if self.options["mode"] == "min" else 1)
        with pytest.raises(TypeError):
            self.monitor.should_stop(better, {**self.live, "z": Unsavable()})

    @rule(value=st.sampled_from([None, "1", True, [1.0]]))
    def observe_invalid_value(self, value):
        with pytest.raises(TypeError):
            self.monitor.should_stop(value, self.live)

    @precondition(lambda self: len(self.curve) > 4)
    @rule()
    def reset_monitor(self):
        self.monitor.reset()
        self.curve, self.markers, self.checkpoint, self.later_best = [], [], None, None

    @rule()
    def save_checkpoint(self):
        state = self.monitor.state_dict()
        if self.saver_type != "memory":
            state = json.loads(json.dumps(state, allow_nan=False))
        self.checkpoint = state, len(self.curve)

    @precondition(lambda self: self.checkpoint)
    @rule(patience=st.none() | st.integers(0, 4))
    def resume_in_new_process(self, patience):
        state, length = self.checkpoint
        self.later_best = None if self.saver_type == "memory" else self.get_best()
        self.options["patience"] = patience
        self.start_process()
        self.monitor.load_state_dict(state)
        del self.curve[length:], self.markers[length:]

    @invariant()
    def check_best_matches_weights(self):
        if self.get_best():
            assert (
                self.monitor.best,
                self.monitor.best_step,
                get_marker(self.monitor.load()),
            ) == self.get_best()
        else:
            assert self.monitor.best is self.monitor.best_step is None
            with pytest.raises(NoCheckpointError):
                self.monitor.load()

    @invariant()
    def check_counter_and_reason(self):
        _, counter, reason = compute_expected(self.curve, **self.options)
        assert self.monitor.counter == counter
        assert str(self.monitor.history) == str(list(enumerate(self.curve)))  # as text, since NaN != NaN
        if not (self.later_best and "target" in self.options):  # a file that is ahead may have met the target
            assert (self.monitor.reason, self.monitor.stopped) == (reason, reason is not None)


TestMonitorMachine = MonitorMachine.TestCase


def trace_decisions(monitor, curve):
    return [
        (monitor.should_stop(value), monitor.reason, monitor.counter, monitor.best_step) for value in curve
    ]


@given(curves, option_sets)
def test_decisions_match_oracle(curve, options):
    for length, (stop, reason, counter, best) in enumerate(trace_decisions(Monitor(**options), curve), 1):
        assert (best, counter, reason) == compute_expected(curve[:length], **options)
        assert stop is (reason is not None)


@given(curves, option_sets)
def test_mode_max_mirrors_min(curve, options):
    mirrored = {**options, "mode": "max" if options["mode"] == "min" else "min"}
    mirrored |= {name: -options[name] for name in ("baseline", "target", "divergence") if name in options}
    assert trace_decisions(Monitor(**options), curve) == trace_decisions(
        Monitor(**mirrored), [-value for value in curve]
    )


@given(curves, option_sets, st.integers(0, 5), st.integers(1, 5))
def test_larger_patience_never_stops_sooner_or_keeps_worse_best(curve, options, patience, more):
    shorter, longer = (replay(curve, **{**options, "patience": n}) for n in (patience, patience + more))
    assert len(longer.history) >= len(shorter.history)
    if shorter.best is not None:
        assert longer.best <= shorter.best if options["mode"] == "min" else longer.best >= shorter.best


@given(curves, curves, option_sets)
def test_resume_at_any_point_changes_nothing(before, after, options):
    uninterrupted, resumed = Monitor(**options), Monitor(**options)
    trace_decisions(uninterrupted, before)
    resumed.load_state_dict(json.loads(json.dumps(uninterrupted.state_dict(), allow_nan=False)))
    assert (str(resumed), resumed.is_best) == (str(uninterrupted), uninterrupted.is_best)
    assert trace_decisions(resumed, after) == trace_decisions(uninterrupted, after)


@given(curves.filter(lambda curve: any(map(math.isfinite, curve))), tied_values.map(abs))
def test_stored_weights_belong_to_best_finite_value(curve, min_delta):
    monitor = Monitor(patience=None, min_delta=min_delta)
    observe_values(monitor, curve)
    assert get_marker(monitor.load()) == curve.index(min(filter(math.isfinite, curve)))


def advance_through(options, state, curve):
    for value in curve:
        state = advance_state(Options(**options), state, value, state.evaluation_count)
    return state


@given(curves, curves, option_sets)
def test_reset_counter_counts_as_new_run_and_keeps_best(before, after, options):
    options |= {"warmup": 0}
    state = reset_counter(advance_through(options, State(), before))
    assert get_stop_reason(Options(**options), state) is None
    state = advance_through(options, state, after)
    assert state.counter == compute_expected(after, **options)[1]
    assert state.best_step == compute_expected(before + after, **options)[0]


@given(curves, curves, option_sets)
def test_replace_best_does_not_affect_counter(before, after, options):
    unbeatable = -math.inf if options["mode"] == "min" else math.inf
    state = replace_best(advance_through(options, State(), before), unbeatable, -7)
    state = advance_through(options, state, after)
    assert (state.best_step, state.counter) == (-7, compute_expected(before + after, **options)[1])


@given(values, option_sets)
def test_initial_state_can_be_best_and_never_stops(value, options):
    state = make_initial_state(Options(**options), value, -1)
    assert state.best_step == (-1 if math.isfinite(value) else None)
    assert (state.evaluation_count, state.counter, get_stop_reason(Options(**options), state)) == (0, 0, None)
