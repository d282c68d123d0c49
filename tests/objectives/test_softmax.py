"""`Softmax`, against scikit-learn, statsmodels and `Logistic`."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from fedbias.objectives import Logistic, Softmax
from sklearn.linear_model import LogisticRegression
from typer.testing import CliRunner

import fedbias
from fedbias._cli.commands import app
from fedbias._model.optimum.search import find_optimum

KINDS = np.array(["ash", "elm", "fir", "oak"])
COLUMNS = {"client": "site", "target": "kind"}


def trees(rows=330, width=2):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(rows, width))
    scores = features @ rng.normal(size=(width, 4)) + rng.gumbel(size=(rows, 4))
    table = pd.DataFrame(5 + 3 * features).add_prefix("f")
    sites = rng.choice([*"abcde"], rows, p=[0.6, 0.02, 0.08, 0.1, 0.2])
    return table.assign(site=sites, kind=KINDS[scores.argmax(1)])


def fitted(objective):
    return find_optimum(objective, torch.device("cpu"), None)


@pytest.mark.parametrize("l2", [0, 0.05])
def test_the_optimum_is_scikit_learns(l2):
    table = trees()
    objective = Softmax(table, **COLUMNS, l2=l2, standardize=False)
    strength = 1 / (l2 * len(table)) if l2 else np.inf
    model = LogisticRegression(C=strength, tol=1e-13, solver="newton-cg")
    model.fit(table[["f0", "f1"]], table.kind)
    assert objective.classes == tuple(model.classes_)
    expected = np.column_stack([model.intercept_, model.coef_])
    np.testing.assert_allclose(fitted(objective).point.reshape(4, 3), expected, atol=1e-7)


def test_the_fit_in_the_tables_units_is_statsmodels():
    table = trees()
    optimum = fitted(Softmax(table, **COLUMNS))
    model = sm.MNLogit(table.kind, sm.add_constant(table[["f0", "f1"]])).fit(disp=0)
    against_first = np.kron(np.eye(4)[1:] - np.eye(4)[0], np.eye(3)) @ optimum.fit.to_original
    np.testing.assert_allclose(against_first @ optimum.point.numpy(), model.params.T.stack(), 1e-7)
    covariance = against_first @ optimum.fit.covariance @ against_first.T
    np.testing.assert_allclose(covariance, model.cov_params(), 1e-6)


def test_batches_weights_and_selections_give_one_gradient():
    objective = Softmax(trees(900), **COLUMNS, l2=0.1)
    theta = torch.from_numpy(np.random.default_rng(1).normal(size=(5, 12)))
    rows = objective.first_row[:, None] + torch.arange(0, 210, 30) % objective.sizes[:, None]
    shares = rows.flatten().bincount(minlength=900).double() / 7
    batch, some = objective.batch_gradient(theta, rows), torch.tensor([[4, 1, 4], [0, 2, 3]])
    torch.testing.assert_close(batch, objective.weighted_gradient(theta, shares))
    few = torch.vmap(lambda c: objective.select(c).batch_gradient(theta[c], rows[c]))(some)
    torch.testing.assert_close(few, batch[some])
    whole = torch.vmap(lambda c: objective.select(c)(theta[c]))(some)
    torch.testing.assert_close(whole, objective(theta)[some])
    slopes = torch.func.grad(lambda t: objective.loss(t).sum())(theta)
    torch.testing.assert_close(slopes, objective(theta))


@pytest.mark.slow
def test_two_classes_have_the_bias_of_logistic_regression():
    # The classes' difference takes twice the step, and has half the penalty.
    table = trees(60).assign(
        kind=lambda t: np.where(t.kind == "ash", "yes", "no"), site=[0, 1] * 30
    )
    two = fedbias.predict(
        objective=Softmax(table, **COLUMNS, l2=0.2), step_size=0.05, local_steps=2
    )
    one = fedbias.predict(
        objective=Logistic(table, **COLUMNS, l2=0.1), step_size=0.1, local_steps=2
    )
    np.testing.assert_allclose(two.bias[3:] - two.bias[:3], one.bias, 1e-6)


ANGLES = np.linspace(0.01, 2 * np.pi, 60, endpoint=False)
RADII = np.tile([1, 9], 30)
WHEEL = {"u": RADII * np.cos(ANGLES), "v": RADII * np.sin(ANGLES), "site": [0, 1, 2] * 20}


@pytest.mark.slow_beyond(4)
@pytest.mark.parametrize(
    ("table", "words"),
    [
        (trees().assign(kind="ash"), "two classes or more"),
        (trees().assign(kind=lambda t: t.f0 + t.f1), "too many to be classes"),
        (trees().assign(kind=lambda t: t.kind.where(t.f0 < 8, "yew")), "'yew' does not.*l2=0.01"),
        *((WHEEL | {"kind": np.arange(60) // n}, "minimiser.*l2=0.01") for n in (20, 15, 12)),
    ],
)
def test_a_table_that_has_no_fit_is_refused(table, words):
    with pytest.raises(fedbias.FedbiasError, match=words):
        fitted(Softmax(table, **COLUMNS))


def test_a_large_model_has_no_standard_errors_but_keeps_the_tables_units():
    table, short = trees(300, 101), {"step_size": 0.1, "rounds": 2, "noise": "none", "parts": False}
    small, large = (
        fedbias.forecast(objective=Softmax(rows, **COLUMNS, l2=0.5), **short)
        for rows in (table, table.assign(f3=table.f3 * 8))
    )
    assert np.isnan(large.fit.stderr).all()
    ratios = (small.to_frame().optimum / large.to_frame().optimum).tolist()
    assert ratios == pytest.approx([8 if n.endswith(":f3") else 1 for n in large.coordinates])
    assert "nan" not in str(large).split()


@pytest.mark.slow
def test_a_very_large_model_has_no_matrix_and_still_tells_of_dropped_rows():
    table = trees(600, 501)
    table.loc[7, "f3"] = np.nan
    with pytest.warns(fedbias.DataWarning, match="dropped 1 incomplete row"):
        assert fitted(Softmax(table, **COLUMNS, l2=0.5)).fit is None


@pytest.mark.slow
def test_the_command_line(tmp_path):
    trees(90).to_csv(tmp_path / "trees.csv", index=False)
    words = [
        "predict",
        "--data",
        str(tmp_path / "trees.csv"),
        "--client",
        "site",
        "--target",
        "kind",
    ]
    words += ["--l2", "0.3", "--local-steps", "2", "--json"]
    unnamed = CliRunner().invoke(app, words)
    assert "softmax" in unnamed.output + str(unnamed.exception)
    named = CliRunner().invoke(app, [*words, "--objective", "softmax"])
    assert json.loads(named.stdout)["coordinates"][4] == "elm:f0"
