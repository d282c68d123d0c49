"""Richardson extrapolation of plain numbers and of summaries."""

import math
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import binomtest

from fedbias import FedbiasError, richardson, summarize

STEPS = [0.1, 0.2, 0.4]


def weights(steps):
    return richardson(np.eye(len(steps)), step_sizes=steps)


def levels(seed, *, shared, chains=6, dim=2):
    """Return summaries of 5 + γ + γ² plus noise, of which the levels have `shared` in common."""
    rng = np.random.default_rng(seed)
    common, *own = rng.normal(size=(4, chains, 100, dim))
    return [
        summarize(5 + step + step**2 + shared * common + noise, burn_in=0)
        for step, noise in zip(STEPS, own, strict=True)
    ]


@pytest.mark.parametrize("scale", [1, 1e-150, 1e150])
def test_the_textbook_weights_at_any_scale(scale):
    assert_allclose(weights([scale, 2 * scale]), [2, -1])
    assert_allclose(weights(scale * np.array([4, 1, 2])), [1 / 3, 8 / 3, -2])


@pytest.mark.parametrize("ratio", [1.5, 2, 10])
def test_whole_orders_give_lagranges_weights(ratio):
    steps = 1e-3 * ratio ** np.arange(6)
    exact = [
        math.prod(other / (other - step) for other in steps if other != step) for step in steps
    ]
    assert_allclose(weights(steps), exact, rtol=1e-9)


def test_any_positive_orders_cancel():
    steps, orders = np.array([0.3, 0.01, 0.07, 0.11]), (2.5, 0.5, 1)
    values = 7 + sum(steps**order * (index + 2) for index, order in enumerate(orders))
    assert_allclose(richardson(values, step_sizes=steps, orders=orders), 7, rtol=1e-12)


def test_two_levels_turn_the_second_order_into_minus_twice_itself():
    value = richardson([0.1**2, 0.2**2], step_sizes=[0.1, 0.2])
    assert isinstance(value, np.float64)
    assert_allclose(value, -2 * 0.1**2)


def test_arrays_keep_their_shape():
    limit = np.arange(8.0).reshape(2, 4)
    value = richardson([limit + step - step**2 for step in STEPS], step_sizes=STEPS)
    assert value.shape == (2, 4)
    assert_allclose(value, limit, atol=1e-12)


def test_whole_orders_stay_ints():
    result = richardson(levels(0, shared=0), step_sizes=STEPS, orders=np.array([1, 1.5]))
    assert [type(order) for order in result.orders] == [int, float]


def test_independent_errors_add_in_quadrature():
    summaries = levels(0, shared=0)
    result = richardson(summaries, step_sizes=STEPS)
    first, second, third = (summary.stderr for summary in summaries)
    assert_allclose(result.stderr**2, (8 / 3 * first) ** 2 + (2 * second) ** 2 + (third / 3) ** 2)
    assert (abs(result.value - 5) < 4 * result.stderr).all()
    assert result.orders == (1, 2)
    assert "±" in repr(result)
    assert list(result.to_frame()) == ["coordinate", "value", "stderr", "low", "high"]


def test_pairing_cancels_the_shared_noise():
    result = richardson(levels(0, shared=3, chains=200), step_sizes=STEPS, paired=True)
    exact = math.sqrt((3**2 + (result.weights**2).sum()) / (200 * 100))
    assert_allclose(result.stderr, exact, rtol=4 / math.sqrt(2 * 199))


@pytest.mark.filterwarnings("ignore::fedbias.DiagnosticWarning")
@pytest.mark.parametrize("paired", [False, True])
def test_intervals_cover(paired):
    summaries = levels(1, shared=3 * paired, chains=4, dim=400)  # 400 independent trials
    low, high = richardson(summaries, step_sizes=STEPS, paired=paired).interval()
    assert binomtest(int(((low < 5) & (high > 5)).sum()), 400, 0.95).pvalue > 1e-3


def test_levels_without_error_give_no_nan():
    exact = [replace(summary, stderr=np.zeros(2)) for summary in levels(0, shared=0)]
    result = richardson(exact, step_sizes=STEPS)
    assert_allclose(result.interval(), [result.value] * 2)
    unknown = replace(result, stderr=None, degrees_of_freedom=None)
    assert "±" not in repr(unknown)
    with pytest.raises(ValueError, match="no standard error"):
        unknown.interval()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step_sizes": [0.1, 0.2, 0.1]}, "step_sizes must be distinct"),
        ({"step_sizes": [0.1, 0.2, 0]}, "step_sizes must be positive"),
        ({"step_sizes": [0.1]}, "at least two"),
        ({"step_sizes": [1, 1 + 1e-12, 2]}, "too close"),
        ({"orders": (1, 1.0)}, "orders must be distinct"),
        ({"orders": (0, 1)}, "orders must be positive"),
        ({"orders": ()}, "orders is empty"),
        ({"orders": 2}, "sequence"),
        ({"orders": "12"}, "sequence"),
        ({"orders": (1,)}, "exactly 2 step sizes"),
        ({"values": [1, 2]}, "one entry for each"),
        ({"values": 1}, "one entry for each"),
        ({"values": [[], [], []]}, "empty"),
        ({"values": [[1], [2], [3, 4]]}, "ragged"),
        ({"values": [1, 2, math.inf]}, "finite"),
        ({"paired": True}, "summarize"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    with pytest.raises(FedbiasError, match=message):
        richardson(**{"values": [1, 2, 3], "step_sizes": STEPS, **change})


def test_summaries_that_do_not_match_are_refused():
    usual, wide = levels(0, shared=0)[0], levels(0, shared=0, dim=3)[0]
    single = levels(0, shared=0, chains=1)[0]
    for values, message in [
        ([usual, 1.0], "mixture"),
        ([usual, wide], "dimension"),
        ([usual, single], "same chains"),
        ([single, single], "at least two chains"),
        ([usual] * 3, "one entry for each"),
    ]:
        with pytest.raises(FedbiasError, match=message):
            richardson(values, step_sizes=[1, 2], paired=True)
