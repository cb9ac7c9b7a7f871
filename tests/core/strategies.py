"""Hypothesis strategies for values, curves and options."""

import math

from hypothesis import strategies as st

tied_values = st.integers(-8, 8).map(lambda quarters: quarters / 4)
extremes = st.sampled_from([math.nan, math.inf, -math.inf, 1.7e308, -1.7e308, 5e-324, -5e-324, -0.0])
values = st.one_of(tied_values, tied_values, st.floats(), extremes)
curves = st.lists(values, max_size=30)
option_sets = st.fixed_dictionaries(
    {"mode": st.sampled_from(["min", "max"]), "patience": st.none() | st.integers(0, 4)},
    optional={
        "min_delta": tied_values.map(abs),
        "relative": st.booleans(),
        "baseline": tied_values,
        "warmup": st.integers(0, 3),
        "min_evals": st.integers(0, 8),
        "target": tied_values,
        "divergence": tied_values,
    },
)
