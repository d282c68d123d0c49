"""`explain` on problems that were built to have one cause, and its rows against forecasts."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from fedbias.noise import Gaussian, Minibatch
from fedbias.objectives import FromModule, LeastSquares, Quadratic
from finite_runs import LOGISTIC, QUADRATIC
from job_support import assert_same

import fedbias

UNLIKE = Quadratic([[[1.0]], [[3.0]]], [[0.0], [4.0]])
SPREAD = Quadratic(1.0, np.linspace(-3, 3, 9)[:, None])
USUAL = {"algorithm": "fedavg", "local_steps": 3, "rounds": 24, "step_size": 0.15, "tail": 1}
USUAL |= {"noise": Gaussian(0.02), "chains": 200}
PLANTED = {
    "unlike clients": {"objective": UNLIKE},
    "sampling": {"objective": SPREAD, "participation": 2},
    "noise": {"objective": "quadratic", "noise": Gaussian(2), "tail": 12},
    "the last iterate": {"objective": "quadratic", "noise": Gaussian(2)},
    "too few rounds": {"objective": "quadratic", "start": 5.0, "step_size": 0.01},
}


@pytest.mark.parametrize("cause", PLANTED)
def test_the_planted_cause_is_named(cause):
    e = fedbias.explain(**USUAL | PLANTED[cause])
    assert e.cause == cause
    assert f"What costs most is {cause}:" in repr(e)
    assert ("everyone" in e.table.index) == (cause == "sampling")
    assert ("averaged" in e.table.index) == (cause != "noise")
    assert ("like clients" in e.table.index) == (cause in ("unlike clients", "sampling"))


def test_without_noise_the_rows_are_exact(tmp_path):
    e = fedbias.explain(**USUAL | {"objective": UNLIKE, "noise": "none", "rounds": 4})
    kept = (1 - 0.15 * np.array([1, 3])) ** 3  # of a client's distance from its own minimum
    end = ((1 - kept) * [0, 4]).sum() / (1 - kept).sum()
    path = end * (1 - kept.mean() ** np.arange(9)) - 3
    pooled = 3 * (1 - 0.15 * 2) ** 12
    wanted = {"as run": path[4], "centralised": pooled, "like clients": pooled}
    wanted |= {"averaged": path[3:5].mean(), "twice as long": path[8]}
    assert e.table.value.to_dict() == pytest.approx({k: abs(v) for k, v in wanted.items()})
    assert not e.table.difference_stderr.any()
    e.save(tmp_path / "e")
    assert_same(fedbias.load(tmp_path / "e").table, e.table)
    assert json.loads(json.dumps(e.to_dict(), allow_nan=False))["cause"] == "unlike clients"


def test_nothing_is_blamed_on_a_run_that_ends_at_the_optimum():
    e = fedbias.explain(objective=UNLIKE, noise="none", step_size=0.2, rounds=200, tail=1)
    assert e.cause is None
    assert "No change clearly improves" in repr(e)


@pytest.mark.slow
def test_the_errors_of_the_differences_are_those_between_seeds():
    settings = QUADRATIC | {"step_size": 0.2, "rounds": 6, "tail": 1, "chains": 50}
    tables = [fedbias.explain(**settings, seed=seed).table.iloc[1:] for seed in range(24)]
    spread = np.std([table.difference for table in tables], 0, ddof=1)
    claimed = np.sqrt(np.mean([table.difference_stderr**2 for table in tables], 0))
    np.testing.assert_allclose(spread / claimed, 1, atol=4 / 46**0.5)


@pytest.mark.slow
def test_a_tables_rows_are_forecasts_of_the_changed_runs():
    settings = {"algorithm": "fedavg", "objective": LOGISTIC, "noise": Minibatch(3), "chains": 40}
    settings |= {"local_steps": 4, "step_size": 0.3, "rounds": 6, "tail": 1, "participation": 2}
    table = fedbias.explain(**settings).table
    changes = {"as run": {}, "everyone": {"participation": None}, "averaged": {"tail": 3}}
    changes |= {"double batch": {"noise": Minibatch(6)}, "twice as long": {"rounds": 12}}
    for name, change in changes.items():
        f = fedbias.forecast(**settings | change, parts=False)
        assert table.loc[name, ["value", "stderr"]].tolist() == pytest.approx(
            [f.rmse, f.rmse_stderr]
        )
    pooled = {"participation": None, "local_steps": 1, "rounds": 24, "chains": 1000}
    f = fedbias.forecast(**settings | pooled, parts=False)
    assert abs(table.value["centralised"] - f.rmse) < 4 * table.stderr["centralised"]


def sites(sizes, rng):
    """Rows whose slope and spread differ from site to site."""
    site = np.repeat(np.arange(len(sizes)), sizes)
    x = rng.normal(size=len(site)) * (1 + site)
    return pd.DataFrame({"site": site, "x": x, "y": x * (site - 1) + rng.normal(size=len(site))})


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["rows", "equal"])
def test_like_clients_are_the_rows_dealt_at_random(weights):
    rng, settings = np.random.default_rng(0), USUAL | {"noise": "none", "local_steps": 6}
    frame = sites([30, 45, 80], rng)

    def run(verb, table, **more):
        objective = LeastSquares(table, client="site", target="y", weights=weights)
        return verb(**settings, objective=objective, **more)

    e = run(fedbias.explain, frame)
    deals = [frame.assign(site=rng.permutation(frame.site)) for _ in range(20)]
    squares = np.square([run(fedbias.forecast, deal, parts=False).rmse for deal in deals])
    error = squares.std(ddof=1) * (1 / 8 + 1 / 20) ** 0.5
    assert abs(e.table.value["like clients"] ** 2 - squares.mean()) < 4 * error
    assert (e.cause, e.table.stderr["like clients"] > 0) == ("unlike clients", True)


@pytest.mark.slow
def test_a_network_whose_clients_have_one_class_each_suffers_from_drift():
    torch.manual_seed(0)
    centres, labels = 1.5 * torch.randn(3, 4), torch.arange(3).repeat_interleave(60)
    inputs, held = (centres[labels] + torch.randn(180, 4) for _ in range(2))
    module = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
    data = [(inputs[labels == k], labels[labels == k]) for k in range(3)]
    objective = FromModule(module, torch.nn.functional.cross_entropy, data)
    e = fedbias.explain(
        **USUAL | {"noise": Minibatch(8), "local_steps": 20, "rounds": 3, "chains": 16},
        objective=objective,
        evaluate=lambda m: {"likelihood": m(held).log_softmax(1)[range(180), labels].mean()},
        maximize=True,
    )
    assert (e.cause, e.table.difference["centralised"] > 0) == ("unlike clients", True)


def test_dropout_is_not_taken_for_the_noise_of_a_batch():
    module = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(3, 1))
    objective = FromModule(module, torch.nn.MSELoss(), [(torch.ones(5, 3), torch.ones(5, 1))])
    settings = USUAL | {"noise": "none", "rounds": 1, "chains": 2, "objective": objective}
    e = fedbias.explain(**settings, evaluate=lambda m: m(torch.ones(3)))
    assert "double batch" not in e.table.index


def test_a_change_that_blows_up_or_is_refused_is_reported():
    unstable = {"objective": "quadratic", "noise": "none", "start": 1, "local_steps": 1}
    with pytest.warns(fedbias.DiagnosticWarning, match="'twice as long' is empty"):
        e = fedbias.explain(**unstable, step_size=3, rounds=15, tail=1)
    assert np.isnan(e.table.value["twice as long"])
    assert "blew up" in repr(e)
    noise = Minibatch(30, replace=False)
    e = fedbias.explain(objective=LOGISTIC, noise=noise, local_steps=1, rounds=1, chains=2)
    assert "double batch" not in e.table.index
    assert "larger than the smallest client" in e.message
