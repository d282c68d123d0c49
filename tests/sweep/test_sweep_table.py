"""A sweep's settings, its table and its checkpoint."""

import itertools
import time
import warnings

import numpy as np
import pytest
from job_support import GRID, SMALL, assert_same, logistic, watching

import fedbias
from fedbias import SettingError, SettingTypeError

RUN = SMALL | {"rounds": 60}


@pytest.fixture(scope="module")
def grid():
    return fedbias.sweep(**GRID)


@pytest.mark.slow
def test_each_row_is_the_run_with_its_seed(grid):
    pairs = list(zip(grid.step_size, grid.clients, strict=True))
    assert pairs == [(0.15, 3), (0.15, 4), (0.2, 3), (0.2, 4)]
    assert grid.run_seed.nunique() == 4
    row = grid.iloc[1]
    # The seed is read as a spreadsheet or a JSON parser would read it.
    result = fedbias.run(**RUN | {"step_size": 0.15, "clients": 4}, seed=float(row.run_seed))
    wanted = [result.bias, result.stderr, *result.interval(), result.prediction.bias]
    assert [row.bias, row.stderr, row.low, row.high, row.predicted] == [v[0] for v in wanted]
    assert row.per_chain == tuple(result.per_chain[:, 0])
    assert (row.status, row.checks_passed) == ("completed", True)


@pytest.mark.slow
def test_a_seed_depends_on_the_setting_and_not_on_its_place(grid):
    path = [{"step_size": 0.2, "clients": 4}, {"step_size": 0.15, "clients": 3}]
    frame = fedbias.sweep(**RUN, settings=iter(path))
    assert_same(frame, grid.iloc[[3, 0]].reset_index(drop=True))
    assert fedbias.sweep(**RUN, seed=1).bias[0] not in grid.bias.tolist()


def test_arrays_and_ranges_are_axes_but_a_start_is_a_vector():
    objective = fedbias.objectives.Quadratic(np.diag([1.0, 2.0]), [1.0, -1.0])
    still = {"objective": objective, "noise": "none", "step_size": np.array([0.1])}
    frame = fedbias.sweep(**still, clients=range(3, 5), start=[0, 1])
    assert frame.clients.tolist() == [3, 3, 4, 4]
    assert frame.coordinate.tolist() == ["x0", "x1"] * 2
    np.testing.assert_allclose(frame.optimum, [1, -1] * 2)
    assert fedbias.sweep(**still, start=[[0, 1], [2, 3]]).start.tolist()[1:3] == [(0, 1), (2, 3)]


@pytest.mark.study
def test_random_rounds_have_their_own_labels_and_seeds(tmp_path):
    varied = [
        {"participation": fedbias.Availability(0.5)},
        {"participation": fedbias.Availability([0.5, 0.5, 0.9])},
        {"participation": 2},
        {"local_steps": fedbias.Epochs(1)},
        {"local_steps": fedbias.Epochs(2)},
        {"noise": fedbias.noise.Minibatch(5, replace=False)},
        {"noise": fedbias.noise.Reshuffle(5)},
        {"algorithm": fedbias.algorithms.DPFedAvg(clip=5.0, noise_multiplier=0.01)},
        {"algorithm": fedbias.algorithms.DPFedAvg(clip=5.0, noise_multiplier=0.02)},
    ]
    shared = RUN | {"objective": logistic(), "algorithm": "fedavg", "estimator": "direct"}
    shared |= {"noise": fedbias.noise.Minibatch(5), "step_size": 0.3}
    frame = fedbias.sweep(**shared, settings=varied, checkpoint=tmp_path / "work")
    rows = frame[frame.coordinate == "age"]
    assert set(rows.status) == {"completed"}
    labels = rows[["algorithm", "noise", "local_steps", "participation"]].map(repr)
    assert len(labels.drop_duplicates()) == rows.run_seed.nunique() == len(varied)
    assert rows.epochs.dropna().tolist() == [1, 2]
    for index in (1, 4, 7):
        alone = fedbias.run(**shared | varied[index], seed=int(rows.run_seed.iloc[index]))
        assert rows.bias.iloc[index] == alone.to_frame().bias[1]
    with watching() as stretches:
        assert_same(fedbias.sweep(**shared, settings=varied, checkpoint=tmp_path / "work"), frame)
    assert stretches == []


def test_a_diverging_setting_is_a_row(grid):
    frame = fedbias.sweep(**RUN | {"step_size": [5.0, 0.2]})
    assert frame.status.tolist() == ["diverged", "completed"]
    assert frame.loc[0, ["bias", "stderr", "low", "high"]].isna().all()
    assert "is stable" in frame.message[0]
    assert frame.bias[1] == grid.bias[2]


def test_a_setting_that_is_too_large_is_a_row(tmp_path):
    with pytest.warns(fedbias.FedbiasWarning, match="clients=1000000000000"):
        frame = fedbias.sweep(**RUN | {"clients": [10**12, 3]}, checkpoint=tmp_path / "work")
    assert frame.status.tolist() == ["refused", "completed"]
    with pytest.raises(SettingError):
        fedbias.sweep(**RUN | {"clients": [10**12]})


@pytest.mark.slow
def test_debiased_columns():
    frame = fedbias.sweep(
        **RUN | {"step_size": [0.1, 1.1], "noise": "none", "objective": "quadratic"}, orders=(1,)
    )
    assert frame.debiased.isna().tolist() == [False, True]
    assert "Not debiased" in frame.message[1]
    row = fedbias.sweep(**RUN, debias=True).iloc[0]
    result = fedbias.debias(**RUN, seed=row.run_seed)
    wanted = [result.plain.bias, result.bias, result.stderr, *result.interval()]
    names = ["bias", "debiased", "debiased_stderr", "debiased_low", "debiased_high"]
    assert row[names].tolist() == [values[0] for values in wanted]
    assert row.orders == result.orders


def test_moments_are_columns():
    settings = RUN | {"objective": fedbias.objectives.LogCosh(dim=4), "moments": True}
    frame = fedbias.sweep(**settings | {"step_size": [5.0, 0.2]})
    moments = fedbias.run(**settings, seed=frame.run_seed[4]).moments
    assert {"x", "control", "local"} <= moments.keys()
    for name, moment in moments.items():
        np.testing.assert_array_equal(frame[f"moment_{name}"][4:].tolist(), moment.value.T)
        np.testing.assert_array_equal(frame[f"moment_{name}_stderr"][4:].tolist(), moment.stderr.T)
    assert frame.moment_x[:4].isna().all()


def test_a_warning_names_its_setting():
    with pytest.warns(fedbias.BudgetWarning, match="clients=3"):
        assert fedbias.sweep(**SMALL, rtol=1e-3, budget=4000).status[0] == "budget"


def test_a_foreign_warning_keeps_its_kind():
    def gradient(x):
        warnings.warn("an old habit", DeprecationWarning, stacklevel=1)
        return x

    with pytest.warns(DeprecationWarning, match="^an old habit$"):
        fedbias.sweep(objective=fedbias.objectives.FromGradient(gradient, dim=1), noise="none")


@pytest.mark.parametrize(
    ("settings", "error", "cause"),
    [
        ({"clients": []}, SettingError, "axis clients is empty"),
        ({"step_size": [0.1, 0.2, 0.1]}, SettingError, "repeats 0.1"),
        ({"step_size": [0.1, -1]}, SettingError, "step_size must be positive"),
        ({"clients": [[2, 3]]}, SettingTypeError, "clients must be a number"),
        ({"client": [2, 3]}, SettingTypeError, "did you mean 'clients'"),
        ({"algorithm": ["fedavg", "scafold"]}, SettingError, "did you mean 'scaffold'"),
        ({"settings": []}, SettingError, "settings is empty"),
        ({"settings": 5}, SettingTypeError, "list of dicts"),
        ({"settings": {"clients": 2}}, SettingTypeError, "list of dicts"),
        ({"settings": [2]}, SettingTypeError, "must be a dict"),
        ({"settings": [{"checkpoint": "a"}]}, SettingTypeError, "no setting 'checkpoint'"),
        ({"settings": [{"clients": 2}], "clients": [3, 4]}, SettingError, "both an axis"),
        ({"executor": 4}, SettingTypeError, "executor must be"),
    ],
)
def test_bad_settings_are_refused_before_any_work(settings, error, cause):
    with watching() as stretches, pytest.raises(error, match=cause):
        fedbias.sweep(**settings)
    assert not stretches


@pytest.mark.parametrize("verb", [fedbias.sweep, fedbias.tune])
@pytest.mark.parametrize(
    "settings",
    [
        {"clients": range(1, 10**9)},
        {"clients": range(1, 10**30)},
        {"clients": range(1, 1001), "local_steps": range(1, 1001), "step_size": np.arange(1, 1001)},
        {"step_size": np.broadcast_to(0.1, 10**9)},
        {"orders": range(1, 3), "settings": itertools.repeat({"clients": 2})},
        {"settings": [{"clients": range(1, 60_000)}] * 2},
    ],
)
def test_absurdly_many_settings_are_refused_at_once(verb, settings):
    start = time.process_time()
    with pytest.raises(SettingError, match="at most 100,000 settings"):
        verb(**settings, rounds=5)
    assert time.process_time() - start < 3


@pytest.mark.slow
def test_finished_settings_are_not_run_again(grid, tmp_path):
    path = tmp_path / "work"
    with watching() as stretches:
        fedbias.sweep(**GRID | {"clients": 4}, checkpoint=path)
        assert_same(fedbias.sweep(**GRID, checkpoint=path), grid)
        assert_same(fedbias.sweep(**GRID, checkpoint=path), grid)
    assert [first for first, _ in stretches].count(0) == 4


@pytest.mark.slow
def test_lengths_may_be_listed_in_another_order(tmp_path):
    first = fedbias.sweep(**SMALL, rounds=[60, 150], checkpoint=tmp_path / "work")
    with watching() as stretches:
        second = fedbias.sweep(**SMALL, rounds=[150, 60], checkpoint=tmp_path / "work")
    assert_same(second, first[::-1].reset_index(drop=True))
    assert not stretches
