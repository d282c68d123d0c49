import numpy as np
import pytest
from cases import LocalMomentum, Transformed, toy, uneven, z_scores

import fedbias

MANY = {"step_size": 1 / 64, "clients": 128, "local_steps": 4, "compile": True}
# The bias at γ, 2γ and 4γ with its standard error, and its second-order part, from logcosh.csv.
LEVELS = np.array([-1.556544156e-04, -5.784175771e-04, -2.149491577e-03])
ERRORS = np.array([1.1e-10, 6.8e-10, 7.4e-09])
SECOND_ORDER = -1.557120366551e-04


def agrees(result, weights, offset=0.0):
    weights = np.pad(weights, (0, 3 - len(weights)))
    return z_scores(result, weights @ LEVELS - offset, np.linalg.norm(weights * ERRORS)) < 4


@pytest.mark.slow
def test_two_levels_make_it_worse_and_say_so():
    with pytest.warns(fedbias.ApproximationWarning, match="make the bias worse"):
        result = fedbias.debias(**MANY, orders=(1,))
    assert agrees(result.plain, [1])
    assert agrees(result, [2, -1])
    assert result.bias[0] == pytest.approx(2.6711e-4, rel=1e-4)


@pytest.mark.slow
def test_three_levels():
    result = fedbias.debias(**MANY, orders=(1, 2))
    assert agrees(result, [8 / 3, -2, 1 / 3])
    np.testing.assert_allclose(result.weights, [8 / 3, -2, 1 / 3])
    assert [level.settings["step_size"] for level in result.levels] == [1 / 64, 1 / 32, 1 / 16]
    assert result.total_rounds == 3 * (result.burn_in + result.rounds)
    assert result.gradients == result.total_rounds * result.chains * 3 * 128 * 4
    assert result.mean == result.optimum + result.bias


@pytest.mark.slow
def test_subtracting_the_prediction():
    result = fedbias.debias(**MANY, method="prediction")
    assert agrees(result, [1], SECOND_ORDER)
    assert result.bias[0] == pytest.approx(5.8e-8, rel=0.03)
    assert len(result.levels) == 1


@pytest.mark.slow
@pytest.mark.parametrize("clients", [1, 128])
def test_the_chosen_orders_help_and_are_explained(clients):
    result = fedbias.debias(**MANY | {"clients": clients}, method="richardson")
    assert abs(result.bias) < abs(result.plain.bias) / 5
    assert (1 in result.orders) == (clients == 1)
    assert f"orders={result.orders}" in result.reason


@pytest.mark.slow
def test_a_further_level_is_taken_where_the_prediction_is_rough_but_the_gain_is_clear():
    problem = {"algorithm": "fedavg", "step_size": 1 / 16, "clients": 16}
    result = fedbias.debias(**problem, method="richardson", rtol=0.01)
    assert abs(result.bias) < abs(result.plain.bias) / 10


def test_only_stable_levels_are_chosen():
    problem = {"algorithm": "fedavg", "objective": toy(), "noise": "none", "step_size": 0.22}
    assert len(fedbias.debias(**problem).levels) == 2
    with pytest.raises(fedbias.DivergenceError, match=r"Level 3 .* step_size=0\.88"):
        fedbias.debias(**problem, orders=(1, 2))


@pytest.mark.slow
def test_levels_share_their_noise():
    result = fedbias.debias(estimator="direct", orders=(1, 2), rounds=1500, chains=32, clients=4)
    independent = np.linalg.norm(result.weights * [level.stderr[0] for level in result.levels])
    assert result.stderr[0] < independent / 2
    combined = np.tensordot(result.weights, [level.per_chain for level in result.levels], 1)
    np.testing.assert_allclose(result.per_chain, combined)


@pytest.mark.study_beyond(1)
@pytest.mark.parametrize(
    "problem",
    [
        {"algorithm": "scaffold", "clients": 1, "noise": fedbias.noise.Rademacher(0.1)},
        {"algorithm": "fedavg", "objective": uneven(), "noise": fedbias.noise.Rademacher(0.1)},
        {
            "algorithm": LocalMomentum(0.2),
            "objective": uneven(),
            "noise": fedbias.noise.Gaussian(0.1),
        },
    ],
    ids=["scaffold", "heterogeneous fedavg", "own plugin"],
)
@pytest.mark.slow
def test_the_remaining_bias_has_slopes_one_two_and_three(problem):
    sizes = []
    for step_size in (0.01, 0.005):
        settings = {"step_size": step_size, "local_steps": 2, "chains": 64, "compile": True}
        result = fedbias.debias(**problem, **settings, orders=(1, 2), rounds=20_000)
        two = 2 * result.levels[0].bias - result.levels[1].bias
        sizes.append(np.linalg.norm([result.plain.bias, two, result.bias], axis=1))
        assert np.linalg.norm(result.stderr) < 0.03 * sizes[-1][2]
    np.testing.assert_allclose(np.log2(sizes[0] / sizes[1]), [1, 2, 3], atol=0.2)


@pytest.mark.slow
def test_a_round_that_cannot_be_predicted_is_still_extrapolated():
    problem = {"algorithm": Transformed(lambda g: g.detach()), "step_size": 0.04, "clients": 2}
    result = fedbias.debias(**problem, method="richardson", rounds=2000)
    assert (result.orders, result.estimator) == ((1, 2), "balance")
    assert abs(result.bias) < abs(result.plain.bias) / 5
    with pytest.raises(fedbias.NotSmoothError):
        fedbias.debias(**problem, method="prediction")


def test_nothing_is_cancelled_where_there_is_no_bias():
    assert fedbias.debias(objective="quadratic").orders == ()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"orders": (1, 1)}, "orders"),
        ({"orders": (0,)}, "order"),
        ({"ratio": 1}, "repeat the step size"),
        ({"method": "romberg"}, "method must be one of"),
        ({"method": "prediction", "orders": (1,)}, "orders belongs to"),
    ],
)
def test_bad_input(settings, words):
    with pytest.raises(ValueError, match=words):
        fedbias.debias(**settings)
