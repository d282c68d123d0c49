"""`jackknife` on runs made by a plain loop, whose optimum is known."""

import numpy as np
import pytest
import torch
import xarray as xr
from job_support import assert_same
from numpy.testing import assert_allclose
from scipy.stats import binomtest
from test_summarize import ar1

import fedbias
from fedbias import jackknife, summarize


def trained(chains, rounds):
    """Run SGD on exp(x) − x, whose optimum is 0, with batches of 2 and with their halves."""
    generator, x, path = np.random.default_rng(0), np.ones((3, chains, 1)), []
    for first, second in generator.normal(size=(rounds, 2, chains, 1)):
        x = x - 0.2 * (np.expm1(x) + np.stack([(first + second) / 2, first, second]))
        path.append(x)
    return np.stack(path, 2)


@pytest.mark.slow_beyond(1)
@pytest.mark.parametrize(("chains", "rounds"), [(24, 4000), (1, 40_000)])
def test_it_removes_the_bias_and_adds_no_variance(chains, rounds):
    runs = trained(chains, rounds)
    summaries = [summarize(run) for run in runs]
    plain, result = summaries[0], jackknife(*summaries)
    assert plain.mean < -6 * plain.stderr
    assert abs(result.value) < 4 * result.stderr
    # Independent runs would give 2.2 times the plain error.
    assert abs(result.stderr / plain.stderr - 1) < 4 / np.sqrt(2 * result.degrees_of_freedom)
    assert abs(summarize(jackknife(*runs)).mean - result.value) < 0.2 * result.stderr


@pytest.mark.slow_beyond(1)
@pytest.mark.filterwarnings("ignore::fedbias.DiagnosticWarning")
@pytest.mark.parametrize("chains", [1, 3])
@pytest.mark.parametrize("paired", [True, False])
def test_intervals_cover_whatever_is_shared_and_dropped(chains, paired):
    first, second, other = (ar1(seed, 0.8, chains, 1000, dim=500) for seed in range(3))
    runs = ((first + second) / 2 if paired else other, first, second)
    summaries = [summarize(run, burn_in=n) for run, n in zip(runs, (300, 20, 110), strict=True)]
    low, high = jackknife(*summaries).interval()
    assert binomtest(int(((low < 0) & (high > 0)).sum()), 500, 0.95).pvalue > 1e-3


@pytest.mark.filterwarnings("ignore:The chains move together")
def test_identical_chains_are_paired_as_one():
    first, second = ar1(0, 0.5, 2, 900, dim=3)
    runs = ((first + second) / 2, first, second)
    copies = jackknife(*(summarize([run] * 4) for run in runs))
    assert_allclose(copies.stderr, jackknife(*map(summarize, runs)).stderr)


def test_saved_models_keep_their_form():
    runs = ar1(0, 0.3, 3, 300, dim=4)
    wanted = summarize(2 * runs[0] - (runs[1] + runs[2]) / 2).mean
    forms = [
        lambda run: [[row[:2], row[2:]] for row in run],
        lambda run: [{"w": torch.tensor(row), "n": torch.tensor(3)} for row in run],
        lambda run: xr.DataArray(run.T, dims=("feature", "round")),
        lambda run: xr.Dataset({"w": (("feature", "round"), run.T)}),
    ]
    for form in forms:
        assert_allclose(summarize(jackknife(*map(form, runs))).mean, wanted)
    models = [torch.nn.BatchNorm1d(2) for _ in range(3)]
    torch.nn.init.constant_(models[1].weight, 4)
    models[2].load_state_dict(jackknife(*(model.state_dict() for model in models)))
    assert models[2].weight.tolist() == [-0.5, -0.5]


def test_the_result_prints_and_is_stored_with_its_names_and_warnings(tmp_path):
    with pytest.warns(fedbias.DiagnosticWarning):
        summaries = [summarize([{"w": row} for row in run]) for run in ar1(0, 0.9, 3, 60, dim=2)]
    (result := jackknife(*summaries)).save(tmp_path / "file")
    assert_same(fedbias.load(tmp_path / "file"), result)
    assert all(words in repr(result) for words in ("Jackknife", "w[1]", "too short"))


def test_runs_that_do_not_match_are_refused():
    one, longer, two = (summarize(ar1(0, 0, *shape)) for shape in [(1, 200), (1, 300), (2, 200)])
    for runs, message in [
        ((one, one, 1.0), "mixture"),
        ((one, one, two), "same chains"),
        ((one, longer, one), "same rounds"),
        ((np.ones(3), np.ones(3), np.ones(1)), r"second_half has \(1,\)"),
        (({"w": 1.0}, {"v": 1.0}, {"w": 1.0}), "first_half must have the same entries"),
        ((1.0, np.nan, 1.0), "first_half must be finite"),
        ((fedbias.predict(),) * 3, "results of summarize"),
    ]:
        with pytest.raises(fedbias.FedbiasError, match=message):
            jackknife(*runs)
