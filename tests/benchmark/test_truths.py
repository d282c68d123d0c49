"""The collocation that other tests take their truths from is right, or says that it is not."""

import math

import numpy as np
import pytest
from collocation import Unresolved, chebyshev, equally, splines, stationary_mean
from scalar_truths import GRADIENTS, Case

# For x⁺ = x − 0.3 (x + x²/2 + x³ + ε), with ε normal of deviation 0.6. A separate program gave it,
# from the transition density on uniform grids that agree to 1e-11.
CUBIC = -0.02378785
SIGNS = equally([-1, 1])


def test_the_truths_are_those_of_a_separate_program():
    assert Case("logcosh", "skewed 1e-05", 1, 1 / 24).truth() == pytest.approx(-2.273e-3, abs=5e-7)
    assert Case("cubic", "normal", 0.6, 0.3).truth() == pytest.approx(CUBIC, abs=1e-8)


@pytest.mark.parametrize("reach", [2, 4, 20])
def test_the_axis_may_reach_where_the_map_points_outwards(reach):
    def step(x, error):
        return x - 0.3 * (GRADIENTS["cubic"](x) + 0.6 * error)

    values, weights = np.polynomial.hermite_e.hermegauss(31)
    law = zip(values, weights / weights.sum(), strict=True)
    assert stationary_mean(step, law, splines(0.3, reach)) == pytest.approx(CUBIC, abs=1e-8)


@pytest.mark.parametrize(
    ("step", "axis", "cause"),
    [
        # Two wells, which the noise is too weak to join.
        (lambda x, e: x - 0.1 * (x**3 - x + 0.1 * e), splines(1, 2), "round-off"),
        (lambda x, e: 0.9 * x + 0.01 + 0.3 * e, splines(1, 1), "leave the axes"),
        (lambda x, e: x / 2 + np.cos(9 * x) / 4 + e, chebyshev(-2.5, 2.5, 12), "coarser grid"),
    ],
)
def test_what_cannot_be_resolved_is_refused(step, axis, cause):
    with pytest.raises(Unresolved, match=cause):
        stationary_mean(step, SIGNS, axis)


def test_a_chain_that_diverges_has_no_truth():
    assert math.isnan(Case("cubic", "normal", 3, 0.3).truth())
