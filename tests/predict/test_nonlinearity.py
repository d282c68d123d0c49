"""A prediction that comes with no warning is within a fifth of the truth."""

import math
import warnings

import numpy as np
import pytest
import torch
from fedbias.noise import Gaussian, Rademacher, TwoPoint
from fedbias.objectives import FromGradient, LogCosh
from scalar_truths import Case, family

import fedbias
from fedbias._analysis.predict.validity import stands

ONE = {"algorithm": "fedavg", "clients": 1, "local_steps": 1}


def two_scales(small):
    scale = torch.tensor([1, small], dtype=torch.float64)
    return FromGradient(lambda x: scale * LogCosh()(x / scale), 2)


class Undeclared(TwoPoint):
    def tail(self, objective, chance):
        return None


POOR = {
    "a rare value": {"noise": TwoPoint(1e-5), "step_size": 1 / 24},
    "a rare value that is not declared": {"noise": Undeclared(1e-8), "step_size": 1 / 24},
    "a small coordinate": {
        "objective": two_scales(1e-6),
        "noise": Gaussian(covariance=np.diag([0.5, 1e-5]) ** 2),
        "step_size": 0.2,
    },
    "a cubic": Case("cubic", "normal", 0.6, 0.3).settings(),
    "skew with no bend": {
        "objective": FromGradient(lambda x: x + x.tanh() ** 3, 1),
        "noise": TwoPoint(0.1, 0.3),
        "step_size": 0.1,
    },
    "one coordinate of many": {
        "objective": FromGradient(LogCosh(), 40),
        "noise": Gaussian(covariance=np.diag([0.01] * 39 + [36])),
        "step_size": 0.2,
    },
    "a rare value among countless clients": {
        "noise": TwoPoint(1e-5),
        "step_size": 1 / 24,
        "clients": math.inf,
        "local_steps": 4,
    },
}


@pytest.mark.parametrize("name", POOR)
def test_a_poor_prediction_warns(name):
    with pytest.warns(fedbias.ApproximationWarning, match="too large for a second-order"):
        fedbias.predict(**ONE | POOR[name])


def test_the_truths_are_those_of_a_separate_program():
    assert Case("logcosh", "skewed 1e-05", 1, 1 / 24).truth() == pytest.approx(-2.273e-3, rel=2e-3)
    assert Case("cubic", "normal", 0.6, 0.3).truth() == pytest.approx(-2.379e-2, rel=2e-3)


@pytest.mark.slow
def test_the_calibration_on_a_part_of_the_family():
    found = []
    for case in family(40):
        if not math.isnan(truth := case.truth()):
            with warnings.catch_warnings(action="ignore", category=fedbias.ApproximationWarning):
                predicted = fedbias.predict(**case.settings())
            shift = truth - predicted.optimum[0] - predicted.drift[0]
            found.append((predicted.nonlinearity > 0.1, abs(predicted.noise_shift[0] / shift - 1)))
    warned, errors = np.array(found).T
    assert errors[warned == 0].max() < 0.2 < errors.max()
    assert warned[errors < 0.05].mean() < 0.25


def test_coordinates_of_any_scale_have_the_rescaled_answer():
    plain = fedbias.predict(objective=two_scales(1), noise=Gaussian(), step_size=0.1)
    noise = Gaussian(covariance=np.diag([1, 1e-12]))
    scaled = fedbias.predict(objective=two_scales(1e-6), noise=noise, step_size=0.1)
    np.testing.assert_allclose(scaled.bias, plain.bias * [1, 1e-6], rtol=1e-8)
    assert scaled.nonlinearity == pytest.approx(plain.nonlinearity, rel=0.2)


class OneSign(Rademacher):
    """One sign for a client's whole round."""

    def sample(self, stream, shape):
        return stream.signs((*shape[:-3], 1, *shape[-2:])).expand(shape)


def test_noise_that_is_correlated_between_local_steps_is_measured_but_not_predicted():
    problem = {"algorithm": "fedavg", "noise": OneSign(), "clients": 8, "local_steps": 4}
    with pytest.raises(fedbias.PredictionError, match="correlated between local steps"):
        fedbias.predict(**problem, step_size=1 / 24)
    result = fedbias.run(**problem, step_size=1 / 24, rounds=300)
    assert result.prediction is None
    assert abs(result.bias[0] + 3.79e-3) < 4 * math.hypot(result.stderr[0], 3e-5)


def test_a_measurement_can_refute_a_prediction():
    predicted = fedbias.predict()
    assert stands(predicted, 1.1 * predicted.bias, np.zeros(1))
    assert stands(predicted, 2 * predicted.bias, abs(predicted.bias) / 4)
    assert not stands(predicted, 2 * predicted.bias, abs(predicted.bias) / 100)
