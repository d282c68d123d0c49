"""The settings that `tune` picks, judged by exact values and by a plain loop."""

import json
import multiprocessing
from concurrent.futures import Executor, Future, ProcessPoolExecutor

import numpy as np
import pytest
from fedbias.noise import Gaussian, Minibatch
from finite_runs import LOGISTIC, QUADRATIC, PlainScaffold, exact_rmse, rmse_of
from job_support import assert_same

import fedbias
from fedbias import SettingError, SettingTypeError

STEPS = np.geomspace(0.005, 0.7, 150)
STILL = QUADRATIC | {"noise": "none"}
CHOICES = QUADRATIC | {"rounds": 10, "step_size": [0.05, 0.2, 5.0], "local_steps": [1, 4]}
CHOICES |= {"chains": 50}


@pytest.fixture(scope="module")
def chosen():
    return fedbias.tune(**CHOICES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rounds", "tail"), [(24, 1), pytest.param(60, 30, marks=pytest.mark.slow)]
)
def test_the_step_for_a_budget_is_near_the_best(rounds, tail):
    t = fedbias.tune(**QUADRATIC, rounds=rounds, tail=tail)
    found = exact_rmse(t.settings["step_size"], rounds, tail)
    assert found < 1.03 * min(exact_rmse(step, rounds, tail) for step in STEPS)
    assert abs(t.forecast.rmse - found) < 4 * t.forecast.rmse_stderr
    assert t.status == "completed"
    assert t.table.rmse[0] == t.table.rmse.min()


@pytest.mark.slow
def test_the_rounds_for_a_target_are_near_the_fewest():
    t = fedbias.tune(**QUADRATIC, target=0.25)
    rounds, step_size = t.settings["rounds"], t.settings["step_size"]
    assert t.status == "reached"
    assert max(t.forecast.rmse, exact_rmse(step_size, rounds, rounds // 2)) <= 0.25
    fewer = int(0.9 * rounds) - 1
    assert min(exact_rmse(step, fewer, fewer // 2) for step in STEPS) > 0.25
    assert_same(fedbias.forecast(**t.settings), t.forecast)


def test_the_winner_is_confirmed_on_fresh_noise(chosen):
    assert_same(fedbias.forecast(**chosen.settings), chosen.forecast)
    assert chosen.table.chains[0] == chosen.forecast.chains
    assert chosen.table.rmse[0] != pytest.approx(chosen.forecast.rmse, rel=1e-6)


def test_every_choice_is_a_row_and_a_diverging_one_too(chosen):
    table = chosen.table
    assert table.status.tolist() == ["completed"] * 4 + ["diverged"] * 2
    assert table.message[5].startswith("The iterates diverge at step_size=5")
    for row in table[:4].itertuples():
        wanted = exact_rmse(row.step_size, 10, 5, steps=row.local_steps)
        assert abs(row.rmse - wanted) < 4 * row.rmse_stderr
        assert row.gradients == 10 * 3 * row.local_steps
    best = min(
        table[:4].itertuples(), key=lambda r: exact_rmse(r.step_size, 10, 5, steps=r.local_steps)
    )
    assert chosen.settings["step_size"] == best.step_size
    assert chosen.settings["local_steps"] == best.local_steps


@pytest.mark.slow
def test_close_choices_are_scored_again_on_more_runs():
    noises = [Gaussian(3.0), Gaussian(2.9), Gaussian(6.0)]
    t = fedbias.tune(**QUADRATIC | {"noise": noises}, step_size=0.2, rounds=30)
    assert t.settings["noise"] is noises[1]
    assert t.table.chains[0] == t.table.chains[1] > t.table.chains[2]


@pytest.mark.slow
def test_the_usual_choices_are_ranked_in_standard_errors():
    t = fedbias.tune(objective=LOGISTIC, rounds=4, choices="usual", parts=False)
    best = t.table[t.table.best]
    assert set(best.algorithm) == {"fedavg", "scaffold"}
    assert set(best.local_steps) == {1, 3, 10, "Epochs(1)"}
    assert set(best.batch_size.fillna(0)) == {8, 32, 0}
    assert set(best.method) == {"none", "richardson", "jackknife"}
    assert best.worst_se.is_monotonic_increasing
    alone = {k: v for k, v in t.settings.items() if k != "step_size"}
    steps = t.settings["step_size"] * np.geomspace(0.5, 2, 9)
    assert t.forecast.worst_se < 1.1 * min(
        fedbias.forecast(**alone, step_size=step).worst_se for step in steps
    )
    assert set(t.deployment["scales"]) == {"age", "dose", "weight"}


def test_what_is_given_is_not_varied_among_the_usual_choices():
    given = {"algorithm": "proxskip", "noise": "none", "step_size": 0.1, "method": "none"}
    t = fedbias.tune(objective=LOGISTIC, **given, rounds=2, choices="usual", chains=2, parts=False)
    assert sorted(t.table.local_steps) == [1, 3, 10]


def test_plugin_options_and_cures_are_choices():
    algorithms = [fedbias.algorithms.FedProx(mu=mu) for mu in (0.1, 3.0)]
    settings = STILL | {"algorithm": algorithms, "step_size": 0.05, "rounds": 100}
    t = fedbias.tune(**settings, method=["none", "jackknife", "richardson"])
    assert t.table.method.tolist() == ["richardson"] * 2 + ["none"] * 2
    assert t.table.algorithm.nunique() == 2
    assert t.table.models.tolist() == [2, 2, 1, 1]
    assert t.forecast.rmse == pytest.approx(t.table.rmse[0])


@pytest.mark.slow
def test_full_batches_reach_a_target_in_standard_errors():
    noises = [Minibatch(8), "none"]
    t = fedbias.tune(
        objective=LOGISTIC, noise=noises, local_steps=5, tail=1, target_se=0.1, chains=32
    )
    rounds, step_size = t.settings["rounds"], t.settings["step_size"]
    assert (t.settings["noise"], t.status) == ("none", "reached")
    plain, fit = PlainScaffold(), t.forecast.fit
    own = t.forecast.in_units("original").fit.stderr

    def worst(step, rounds):
        error = plain.errors(step, 5, None, rounds, 1, 1)[0]
        return max(abs(np.r_[error / fit.stderr, fit.to_original @ error / own]))

    assert worst(step_size, rounds) == pytest.approx(t.forecast.worst_se)
    assert t.forecast.worst_se <= 0.1 < min(worst(s, rounds - 1) for s in np.geomspace(0.05, 3, 40))
    runner_up = t.table.iloc[1]
    assert (runner_up.status, runner_up.rows) == ("missed", runner_up.rounds * 5 * 3 * 8)
    assert t.table.rows[0] == rounds * 5 * 185
    assert "minibatch" in repr(t).split("Each choice's best")[1]


@pytest.mark.slow
def test_the_step_for_a_table_is_near_the_best_of_a_plain_loop():
    t = fedbias.tune(objective=LOGISTIC, noise=Minibatch(6), local_steps=5, rounds=40)
    plain = PlainScaffold()

    def rmse(step):
        return rmse_of(plain.errors(step, 5, 6, 40, 20, runs=400))[0]

    assert rmse(t.settings["step_size"]) < 1.05 * min(map(rmse, np.geomspace(0.02, 1, 18)))


@pytest.mark.study
def test_a_method_without_a_linearisation_is_tuned():
    algorithms = [fedbias.algorithms.FedAdam(server_step_size=size) for size in (0.003, 0.3)]
    t = fedbias.tune(**QUADRATIC | {"algorithm": algorithms}, rounds=80, chains=64)
    assert t.settings["algorithm"] is algorithms[1]
    path = fedbias.trajectory(**{k: v for k, v in t.settings.items() if k != "tail"})
    assert rmse_of(path[:, 41:].mean(1) - t.forecast.optimum)[0] == pytest.approx(t.forecast.rmse)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        (STILL | {"step_size": 0.1}, "limited by the stationary bias"),
        (STILL | {"step_size": 0.01, "rounds": 20}, "limited by what is left of the start"),
        ({"algorithm": "scaffold", "step_size": 0.1, "rounds": 60}, "limited by the spread"),
        (STILL | {"algorithm": "scaffold", "step_size": 0.1, "rounds": 300}, "round-off"),
    ],
)
def test_a_missed_target_gives_the_best_and_its_limit(settings, limit):
    with pytest.warns(fedbias.BudgetWarning, match=limit):
        t = fedbias.tune(**QUADRATIC | settings, target=1e-30, chains=40)
    assert t.status == "missed"
    assert limit in repr(t)
    assert t.settings["rounds"] <= settings.get("rounds", 1024)


@pytest.mark.slow
def test_a_slow_but_steady_choice_is_followed_further():
    settings = {"objective": "quadratic", "noise": "none", "local_steps": 1, "start": 1, "tail": 1}
    t = fedbias.tune(**settings, step_size=0.002, target=0.01)
    assert 1 <= t.settings["rounds"] / (np.log(0.01) / np.log(0.998)) < 1.03


def test_a_long_tail_is_given_rounds_to_leave_the_start_behind():
    t = fedbias.tune(**STILL, step_size=0.02, tail=70, target=0.2)
    enough = next(r for r in range(70, 200) if exact_rmse(0.02, r, 70, sigma=0) <= 0.2)
    assert 70 < enough <= t.settings["rounds"] <= 1.03 * enough


def test_a_start_at_the_optimum_has_no_best_step():
    with pytest.warns(fedbias.DiagnosticWarning, match="If the start is the optimum"):
        fedbias.tune(objective="quadratic", rounds=2, chains=4)


@pytest.mark.slow
def test_a_pool_gives_the_same_numbers(chosen):
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        assert_same(fedbias.tune(**CHOICES, executor=pool), chosen)


class KilledWorker(Exception):
    """Dask's word for a task that was on too many workers when they died."""


def test_a_choice_that_kills_its_worker_is_a_row(chosen):
    class Deadly(Executor):
        calls = 0

        def submit(self, function, *arguments):
            future, self.calls = Future(), self.calls + 1
            if self.calls == 1:
                future.set_exception(KilledWorker())
            else:
                future.set_result(function(*arguments))
            return future

    with pytest.warns(fedbias.FedbiasWarning, match="died"):
        t = fedbias.tune(**CHOICES, executor=Deadly())
    assert t.table.status.tolist().count("failed") == 1
    assert t.settings == chosen.settings


def test_it_is_saved_and_repeats_where_its_plugins_have_names(chosen, tmp_path):
    chosen.save(tmp_path / "t")
    loaded = fedbias.load(tmp_path / "t")
    assert_same(loaded.table, chosen.table)
    assert_same(loaded.forecast, chosen.forecast)
    assert (repr(loaded), loaded.settings["noise"]) == (repr(chosen), "gaussian(sigma=0.8)")
    fields = json.loads(json.dumps(loaded.to_dict(), allow_nan=False))
    assert (fields["settings"], len(fields["table"])) == (loaded.settings, 6)
    fedbias.tune(noise="none", start=2, rounds=3).save(tmp_path / "t")
    loaded = fedbias.load(tmp_path / "t")
    assert_same(fedbias.forecast(**loaded.settings), loaded.forecast)


@pytest.mark.parametrize(
    ("settings", "error", "cause"),
    [
        ({}, SettingError, "needs rounds, as a budget, or a target"),
        ({"target": 0}, SettingError, "target must be positive"),
        ({"target": 1, "target_se": 1}, SettingError, "not both"),
        ({"target_se": 0.1}, SettingError, "built from a table"),
        ({"rounds": 5, "tail": [1, 6]}, SettingError, "longer than the run"),
        ({"rounds": [5, 6]}, SettingError, "rounds must be the same for all"),
        ({"rounds": 5, "settings": [{"start": 1}]}, SettingError, "start must be the same"),
        ({"rounds": 5, "local_steps": []}, SettingError, "is empty"),
        ({"rounds": 5, "algorithm": ["fedavg", "scafold"]}, SettingError, "Unknown algorithm"),
        ({"rounds": 5, "step_size": [0.1, -1]}, SettingError, "must be positive"),
        ({"rounds": 5, "chains": 10**12}, SettingError, "lower chains"),
        ({"rounds": 5, "executor": 2}, SettingTypeError, "executor must be"),
        ({"rounds": 5, "choices": "all"}, SettingError, "choices must be"),
        ({"rounds": 5, "choices": "usual", "settings": [{}]}, SettingError, "not both"),
        ({"rounds": 5, "rtol": 0.1}, SettingTypeError, "no setting 'rtol'"),
        ({"rounds": 50, "step_size": [5, 9]}, fedbias.DivergenceError, "No choice.*step_size=5"),
    ],
)
def test_bad_input_is_refused(settings, error, cause):
    with pytest.raises(error, match=cause):
        fedbias.tune(**QUADRATIC | settings)
