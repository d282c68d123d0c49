"""A pilot sample that stands for larger sites."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from fedbias.noise import Minibatch, Reshuffle
from fedbias.objectives import LeastSquares, Logistic, Poisson, Softmax
from plugin_problems import clinics

import fedbias

ROLES = {"client": "site", "features": ["age", "dose"]}
PILOT = clinics((40, 75, 30))
TRUE_ROWS = {"site 000": 200, "site 001": 75, "site 002": 480}
COPIES = PILOT.site.map({"site 000": 5, "site 001": 1, "site 002": 16})


def fitted(objective):
    problem = {"algorithm": "fedavg", "noise": "none", "local_steps": 1}
    return fedbias.predict(objective=objective, **problem).in_units("original")


@pytest.mark.parametrize(
    ("kind", "target"), [(Logistic, "ill"), (Poisson, "visits"), (Softmax, "ill")]
)
def test_a_pilot_is_fitted_as_the_sites_that_repeat_its_rows(kind, target):
    named = {"site 002": 480, "site 000": 200}
    pilot = fitted(kind(PILOT, **ROLES, target=target, site_rows=named))
    whole = fitted(kind(PILOT.loc[PILOT.index.repeat(COPIES)], **ROLES, target=target))
    np.testing.assert_allclose(pilot.optimum, whole.optimum, rtol=1e-8)
    np.testing.assert_allclose(pilot.fit.covariance, whole.fit.covariance, rtol=1e-7)
    if kind is not Softmax:
        np.testing.assert_allclose(pilot.fit.robust_stderr, whole.fit.robust_stderr, rtol=1e-7)
    assert pilot.fit.clustered_stderr is None
    assert pilot.fit.report["site_rows"] == TRUE_ROWS
    assert "site_rows" not in whole.fit.report


def test_the_residual_variance_has_the_pilots_degrees_of_freedom():
    result = fitted(LeastSquares(PILOT, **ROLES, target="pressure", site_rows=[200, 75, 480]))
    exact = sm.WLS(PILOT.pressure, sm.add_constant(PILOT[ROLES["features"]]), COPIES).fit()
    np.testing.assert_allclose(result.optimum, exact.params, rtol=1e-8)
    np.testing.assert_allclose(result.fit.stderr, exact.bse * np.sqrt(145 / 755), rtol=1e-8)


def test_epochs_count_the_true_rows():
    objective = Logistic(PILOT, **ROLES, target="ill", site_rows=pd.Series(TRUE_ROWS))
    problem = {"objective": objective, "noise": Minibatch(100), "step_size": 0.1}
    by_epochs = fedbias.predict(**problem, local_steps=fedbias.Epochs(1))
    by_steps = fedbias.predict(**problem, local_steps=fedbias.PerClient(2, 1, 5))
    np.testing.assert_allclose(by_epochs.bias, by_steps.bias, rtol=1e-12)


@pytest.mark.parametrize("noise", [Reshuffle(5), Minibatch(5, replace=False)])
def test_noise_that_feels_the_size_of_a_site_is_refused(noise):
    objective = Logistic(PILOT, **ROLES, target="ill", site_rows=TRUE_ROWS)
    with pytest.raises(fedbias.SettingError, match=r"site_rows.*with replacement"):
        fedbias.run(objective=objective, noise=noise, rounds=20, compile=False)


@pytest.mark.parametrize(
    ("site_rows", "message"),
    [
        ({"site 000": 39}, "'site 000' 39 rows.*from 40"),
        ({"site 000": 99.5}, "whole number"),
        ({"site 7": 100}, "names 'site 7', which the data lacks"),
        (2600, "by name"),
        ([200, 75], "all 3"),
    ],
)
def test_counts_that_cannot_be_true_are_refused(site_rows, message):
    with pytest.raises(fedbias.SettingError, match=message):
        Logistic(PILOT, **ROLES, target="ill", site_rows=site_rows)
