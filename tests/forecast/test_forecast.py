"""The error of one finite run, against exact values, trajectories and a plain loop."""

import json
import math

import numpy as np
import pytest
import torch
from fedbias.noise import Minibatch
from finite_runs import HESSIANS, LOGISTIC, QUADRATIC, PlainScaffold, exact, rmse_of
from job_support import assert_same

import fedbias
from fedbias import SettingError, SettingTypeError
from fedbias._base.settings import ForecastSettings
from fedbias._verbs.forecast import forecast as verb, runs

SHORT = QUADRATIC | {"step_size": 0.06, "rounds": 12}
TABLE = {"objective": LOGISTIC, "noise": Minibatch(6), "local_steps": 5, "step_size": 0.3}
TABLE |= {"rounds": 14, "compile": False}


@pytest.fixture(scope="module")
def on_table():
    return fedbias.forecast(**TABLE, chains=1500)


@pytest.mark.slow_beyond(1)
@pytest.mark.parametrize("tail", [1, 5, 12])
def test_a_quadratic_has_its_exact_values(tail):
    f = fedbias.forecast(**SHORT, tail=tail)
    mean, covariance, lasting = exact(0.06, 12, tail)
    assert abs(f.rmse - math.sqrt(mean @ mean + np.trace(covariance))) < 4 * f.rmse_stderr
    assert (abs(f.bias - mean) < 4 * f.bias_stderr).all()
    assert (abs(f.stationary_bias - lasting) < 4 * f.stationary_stderr).all()
    assert (
        abs(f.transient - mean + lasting) < 4 * np.hypot(f.bias_stderr, f.stationary_stderr)
    ).all()
    np.testing.assert_allclose(f.std, np.diag(covariance) ** 0.5, rtol=4 / (2 * f.chains) ** 0.5)
    assert f.rmse**2 == pytest.approx(f.bias @ f.bias + f.std @ f.std, rel=1e-12)
    loss = np.sum(HESSIANS.mean(0) * (covariance + np.outer(mean, mean))) / 2
    assert abs(f.excess_loss - loss) < 4 * f.excess_loss_stderr
    assert (f.gradients, f.rows, f.worst_se, f.models) == (12 * 4 * 3, None, None, 1)


def test_without_noise_one_run_is_exact_at_every_length():
    f = fedbias.forecast(**SHORT | {"noise": "none", "rounds": 300}, tail=90, chains=50)
    curve = f.curve()
    assert (f.chains, f.rmse_stderr, curve.rounds.iloc[-1], curve["tail"].iloc[-1]) == (
        1,
        0,
        300,
        90,
    )
    for row in curve.itertuples():
        mean, _, lasting = exact(0.06, row.rounds, row.tail)
        assert row.tail == max(1, row.rounds * 3 // 10)
        wanted = np.linalg.norm([mean, mean - lasting, lasting], axis=1)
        assert [row.rmse, row.transient, row.stationary_bias] == pytest.approx(wanted, abs=1e-12)


@pytest.mark.slow
def test_intervals_cover_the_exact_rmse():
    mean, covariance, _ = exact(0.2, 8, 4)
    truth = math.sqrt(mean @ mean + np.trace(covariance))
    settings = SHORT | {"step_size": 0.2, "rounds": 8, "chains": 200}
    found = [fedbias.forecast(**settings, seed=seed, parts=False) for seed in range(40)]
    scores = np.array([(f.rmse - truth) / f.rmse_stderr for f in found])
    assert abs(scores.mean()) < 4 / 40**0.5
    assert abs(scores.std() - 1) < 4 / 80**0.5


class Branching(fedbias.Algorithm):
    """It can be neither vectorised nor differentiated."""

    def forward(self, state, round_):
        update = round_.average(round_.descend(state["x"])) - state["x"]
        return {"x": state["x"] + (update.round(decimals=2) if update.sum() > 0 else update)}


@pytest.mark.slow_beyond(4)
@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": fedbias.algorithms.ProxSkip(p=0.4), "local_steps": 1},
        {"algorithm": fedbias.algorithms.FedAdam(server_step_size=0.3)},
        {"algorithm": "scaffold", "participation": fedbias.Availability([0.9, 0.3, 0.6])},
        {"algorithm": Branching()},
        {"noise": fedbias.noise.Autoregressive(0.7), "rounds": 270},
        {"objective": "logcosh", "clients": 300, "participation": 3, "start": 1.0},
        TABLE | {"noise": "reshuffle", "local_steps": fedbias.Epochs(1), "start": 0},
    ],
    ids=["proxskip", "fedadam", "availability", "branching", "memory", "cohort", "epochs"],
)
def test_any_plugin_gives_what_its_trajectories_do(settings):
    settings = SHORT | {"chains": 7, "seed": 3} | settings
    f, path = fedbias.forecast(**settings, parts=False), fedbias.trajectory(**settings)
    for row in f.curve().itertuples():
        errors = path[:, row.rounds - row.tail + 1 : row.rounds + 1].mean(1) - f.optimum
        assert row.rmse == pytest.approx(rmse_of(errors)[0], rel=1e-10)
    assert f.tail == settings["rounds"] // 2
    np.testing.assert_allclose([f.bias, f.std], [errors.mean(0), errors.std(0)], atol=1e-12)


@pytest.mark.slow
def test_extrapolation_combines_runs_on_the_same_noise():
    f = fedbias.forecast(**SHORT | {"rounds": 30}, orders=(1,), ratio=1.5)
    mean, covariance, lasting = exact(0.06, 30, 15, levels=((1, 3), (1.5, -2)))
    assert (abs(f.bias - mean) < 4 * f.bias_stderr).all()
    assert (abs(f.stationary_bias - lasting) < 4 * f.stationary_stderr).all()
    np.testing.assert_allclose(f.std, np.diag(covariance) ** 0.5, rtol=4 / (2 * f.chains) ** 0.5)
    assert (f.models, f.gradients) == (2, 2 * 30 * 4 * 3)


@pytest.mark.slow
def test_a_table_agrees_with_a_plain_loop(on_table):
    f, plain = on_table, PlainScaffold()
    errors = plain.errors(0.3, 5, 6, rounds=14, tail=7, runs=3000)
    rmse, error = rmse_of(errors)
    assert abs(f.rmse - rmse) < 4 * math.hypot(f.rmse_stderr, error)
    losses = plain.excess_loss(errors)
    error = math.hypot(f.excess_loss_stderr, losses.std() / 3000**0.5)
    assert abs(f.excess_loss - losses.mean()) < 4 * error
    assert (f.gradients, f.rows) == (14 * 5 * 3, 14 * 5 * 3 * 6)
    own = f.in_units("original")
    rmse, error = rmse_of(errors @ f.fit.to_original.T)
    assert abs(own.rmse - rmse) < 4 * math.hypot(own.rmse_stderr, error)
    ratios = [np.hypot(each.bias, each.std) / each.fit.stderr for each in (f, own)]
    assert f.worst_se == pytest.approx(np.max(ratios))
    np.testing.assert_allclose(own.transient, f.fit.to_original @ f.transient, atol=1e-12)
    assert own.in_units("working").rmse == f.rmse


@pytest.mark.study
def test_the_jackknife_agrees_with_a_plain_loop_and_removes_the_bias():
    settings = TABLE | {"noise": Minibatch(2), "step_size": 0.5, "rounds": 40, "chains": 2000}
    f, cured = fedbias.forecast(**settings), fedbias.forecast(**settings, method="jackknife")
    plain, parts = PlainScaffold(), (slice(None), slice(1), slice(1, None))
    whole, first, second = (plain.errors(0.5, 5, 2, 40, 20, 2000, part) for part in parts)
    errors = 2 * whole - (first + second) / 2
    rmse, error = rmse_of(errors)
    assert abs(cured.rmse - rmse) < 4 * math.hypot(cured.rmse_stderr, error)
    assert (abs(cured.bias - errors.mean(0)) < 4 * 2**0.5 * cured.bias_stderr).all()
    assert np.linalg.norm(f.bias) > 8 * np.linalg.norm(f.bias_stderr)
    assert np.linalg.norm(cured.stationary_bias) < np.linalg.norm(f.stationary_bias) / 3
    assert (cured.models, cured.rows) == (3, 2 * f.rows)


@pytest.mark.parametrize(
    ("settings", "rows"),
    [
        ({"noise": "none"}, 5 * 185),
        ({"noise": "none", "method": "jackknife"}, 5 * 185),
        ({"noise": "none", "local_steps": fedbias.PerClient(1, 2, 3)}, 60 + 2 * 35 + 3 * 90),
        ({"participation": 2}, 5 * 2 * 6),
        ({"algorithm": "jackknife_scaffold"}, 2 * 5 * 3 * 6),
        ({"method": "jackknife", "orders": (1,)}, 4 * 5 * 3 * 6),
    ],
)
def test_rows_are_counted_as_a_federation_reads_them(settings, rows):
    assert (
        fedbias.forecast(**TABLE | {"rounds": 2, "parts": False} | settings, chains=2).rows
        == 2 * rows
    )


def test_memory_does_not_grow_with_rounds():
    settings = ForecastSettings(**QUADRATIC, rounds=10**9)
    request = verb.read_request(settings, verb.resolve(settings))
    sizes = [verb._lengths(request, rounds) for rounds in (10**3, 10**6, 10**9)]
    assert max(map(len, sizes)) <= 48
    assert runs._most_open(sizes[0]) >= runs._most_open(sizes[1]) >= runs._most_open(sizes[2])


@pytest.mark.slow
def test_compiled_runs_are_the_eager_ones():
    settings = TABLE | {"chains": 9, "method": "jackknife", "rounds": 300, "parts": False}
    eager, fused = (fedbias.forecast(**settings | {"compile": flag}) for flag in (False, True))
    np.testing.assert_allclose(fused.curve().rmse, eager.curve().rmse, rtol=1e-9)


def test_a_run_without_a_stationary_law_still_has_an_error():
    settings = {"objective": "quadratic", "noise": "none", "local_steps": 1, "start": 1}
    f = fedbias.forecast(**settings, step_size=2.5, rounds=6, tail=1)
    assert f.rmse == pytest.approx(1.5**6)
    assert np.isnan(f.transient).all()
    assert "not split" in f.message
    assert "diverge" in f.message
    assert "unknown" in repr(f)
    with pytest.raises(fedbias.DivergenceError, match=r"step_size=2\.5.*lower step_size"):
        fedbias.forecast(**settings, step_size=2.5, rounds=10**9)


class Rare(fedbias.Noise):
    """One gradient in 2,000 is thrown far, and the others not at all."""

    def sample(self, stream, shape):
        return stream.normal(shape)

    def forward(self, objective, theta, innovation):
        return objective(theta) + torch.where(innovation.abs() > 3.5, 100 * innovation, 0)


def test_rare_draws_are_not_taken_for_none():
    settings = {"objective": "quadratic", "noise": Rare(), "clients": 1, "local_steps": 1}
    settings |= {"step_size": 0.5, "rounds": 2, "parts": False}
    with pytest.warns(fedbias.DiagnosticWarning, match="rare runs"):
        assert fedbias.forecast(**settings).rmse > 1
    assert "rarer draw" in fedbias.forecast(**settings, chains=3).message


def test_it_is_saved_and_printed(on_table, tmp_path):
    for f in (on_table, on_table.in_units("original")):
        f.save(tmp_path / "f")
        assert_same(fedbias.load(tmp_path / "f"), f)
    fields = json.loads(json.dumps(on_table.to_dict(), allow_nan=False))
    assert (fields["rmse"], fields["tail"]) == (on_table.rmse, 7)
    assert fields["curve"]["rounds"] == list(range(1, 15))
    text = repr(on_table)
    assert f"{on_table.rmse:.3f}"[:4] in text
    assert f"{on_table.in_units('original').optimum[1]:.3g}" in text
    assert on_table.to_frame().coordinate.tolist() == ["intercept", "age", "dose", "weight"]


@pytest.mark.parametrize(
    ("settings", "error", "cause"),
    [
        ({"tail": 13}, SettingError, "tail=13 is longer than the run"),
        ({"tail": 0}, SettingError, "tail must be at least 1"),
        ({"rounds": None}, SettingError, "needs rounds"),
        ({"rounds": 2.5}, SettingError, "whole number"),
        ({"chains": 1}, SettingError, "at least 2"),
        ({"chains": 10**12}, SettingError, "lower chains"),
        ({"method": "jacknife"}, SettingError, "did you mean 'jackknife'"),
        ({"method": "none", "orders": (1,)}, SettingError, "orders belongs to a cure"),
        ({"orders": (1,), "ratio": 1}, SettingError, "ratio must not be 1"),
        (
            TABLE | {"noise": Minibatch(1), "start": 0, "method": "jackknife"},
            SettingError,
            "one row",
        ),
        ({"burn_in": 3}, SettingTypeError, "no setting 'burn_in'"),
    ],
)
def test_bad_input_is_refused(settings, error, cause):
    with pytest.raises(error, match=cause):
        fedbias.forecast(**SHORT | settings)
