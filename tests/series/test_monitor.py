"""`Monitor` against plain means, `summarize`, and series whose law is known."""

import copy
import io
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

from fedbias import DataError, DiagnosticWarning, Monitor, jackknife, summarize


def ar1(seed, rho, rounds, dim=1):
    """Return a stationary AR(1) series with mean 0 and variance 1."""
    shocks = np.random.default_rng(seed).normal(size=(rounds, dim))
    shocks[1:] *= np.sqrt(1 - rho**2)
    return lfilter([1], [1, -rho], shocks, axis=0)


def fed(history, monitor=None, stop=False):
    monitor = monitor or Monitor()
    for model in history:
        monitor.update(model)
        if stop and monitor.settled:
            break
    return monitor


def covered(monitor):
    with warnings.catch_warnings(action="ignore", category=DiagnosticWarning):
        low, high = monitor.summary().interval()
    return (low < 0) & (high > 0)


@pytest.mark.parametrize(("rounds", "dim"), [(401, 3), (1337, 2), (777, 600)])
def test_the_mean_is_that_of_the_rounds_after_the_burn_in(rounds, dim):
    history = ar1(0, 0.3, rounds, dim) + 50 * 0.8 ** np.arange(rounds)[:, None]
    ours = (monitor := fed(history)).summary()
    assert 20 < ours.burn_in == rounds - ours.rounds <= rounds / 2
    assert_allclose(ours.mean, history[ours.burn_in :].mean(0), atol=1e-12)
    assert_array_equal(monitor.average(), ours.mean)
    # An estimated standard error has a relative standard error of 1/√(2 freedom).
    exact = np.sqrt(1.3 / 0.7 / ours.rounds)
    errors = (ours.stderr / exact - 1) * np.sqrt(2 * ours.degrees_of_freedom)
    assert abs(errors).mean() < 2.5
    assert "run's own noise" in repr(ours)


@pytest.mark.parametrize(("rho", "stop"), [(0.5, True), (0, False), (0.8, False)])
def test_the_intervals_of_a_wide_model_cover(rho, stop):
    monitor = fed(ar1(1, rho, 1100, 4000), stop=stop)
    assert monitor.settled or not stop
    assert 0.93 < covered(monitor).mean() < 0.97  # the standard error is 0.0035


@pytest.mark.study
@pytest.mark.parametrize(("rho", "start"), [(0, 0), (0.5, 10), (0.8, 0)])
def test_intervals_cover_when_the_run_stops_at_the_first_chance(rho, start):
    fall = start * rho ** np.arange(6000)[:, None]
    runs = (fed(ar1(seed, rho, 6000) + fall, stop=True) for seed in range(1000))
    share = np.mean([covered(monitor) for monitor in runs])
    assert 0.93 <= share <= 0.97


@pytest.mark.study_beyond(1)
@pytest.mark.parametrize(
    "fall",
    [
        3 * np.exp(-np.arange(300) / 300),
        3 * np.exp(-np.arange(300) / 300) + 50 * 0.8 ** np.arange(300),
        np.linspace(6, 0, 600),
    ],
)
def test_a_falling_history_is_never_settled(fall):
    runs = (fed(ar1(seed, 0, len(fall))[:, 0] + fall, stop=True) for seed in range(20))
    assert sum(monitor.settled for monitor in runs) <= 2


def test_one_falling_coordinate_among_many_is_seen():
    history = ar1(0, 0, 600, 3000)
    assert fed(history).settled
    history[:, 1235] += np.linspace(4, 0, 600)
    monitor = fed(history)
    assert not monitor.settled
    with pytest.warns(DiagnosticWarning, match="coordinate 1235\\b"):
        monitor.summary()


def test_a_run_without_noise_settles_when_it_is_at_rest():
    monitor = fed(({"x": np.array([2.0, -1.0]) + 0.7**t} for t in range(500)), stop=True)
    assert monitor.rounds < 200
    assert_allclose(monitor.average()["x"], [2, -1], atol=1e-4)
    assert not fed((2 + 0.999**t for t in range(500)), stop=True).settled


def test_memory_does_not_grow():
    model, monitor, sizes = {"w": torch.zeros(5000)}, Monitor(), []
    for _ in range(2):
        fed(({"w": model["w"].normal_()} for _ in range(700)), monitor)
        sizes.append(len(pickle.dumps(monitor)) / model["w"].nbytes)
    assert sizes[0] == pytest.approx(sizes[1], rel=1e-3)
    assert sizes[1] < 50


def test_a_restored_monitor_goes_on_as_if_nothing_happened():
    history = [{"w": torch.tensor(row)} for row in ar1(0, 0.3, 900, 70)]
    first, restored, file = fed(history[:333]), Monitor(), io.BytesIO()
    torch.save({"monitor": first.state_dict()}, file)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()))["monitor"])
    assert restored.average()["w"].equal(first.average()["w"])
    whole = fed(history).summary()
    for monitor in (restored, pickle.loads(pickle.dumps(first))):
        summary = fed(history[333:], monitor).summary()
        assert_array_equal([summary.mean, summary.stderr], [whole.mean, whole.stderr])
    with pytest.raises(DataError, match="keys of a Monitor's"):
        restored.load_state_dict(history[0])


def forms():
    from flwr.app import ArrayRecord

    def arrays(module):
        return [entry.numpy().copy() for entry in module.state_dict().values()]

    return {
        "state dict": (lambda module, _: module.state_dict(), lambda model: model["0.weight"]),
        "module": (lambda module, _: module, lambda model: model[0].weight.detach()),
        "list": (lambda module, _: arrays(module), lambda model: model[0]),
        "tensor": (lambda module, _: module[0].weight, lambda model: model),
        "record": (
            lambda module, _: ArrayRecord(module.state_dict()),
            lambda model: model["0.weight"].numpy(),
        ),
        "checkpoint": (
            lambda module, t: {"model": module.state_dict(), "round": t, "loss": 1 / (t + 1)},
            lambda model: model["model"]["0.weight"],
        ),
    }


@pytest.mark.parametrize("form", ["state dict", "module", "list", "tensor", "record", "checkpoint"])
def test_the_average_has_the_form_that_was_given(form):
    torch.manual_seed(0)
    saved, weight_of = forms()[form]
    module = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    monitor, history = Monitor(), []
    for t in range(60):
        module(torch.randn(5, 3))
        module[0].reset_parameters()
        monitor.update(model := saved(module, t))  # a view, which the next round overwrites
        history.append(copy.deepcopy(model))
    with warnings.catch_warnings(action="ignore", category=DiagnosticWarning):
        ours, theirs = monitor.summary(), summarize(history, axes=("rounds",))
    assert (ours.coordinates, ours.skipped) == (theirs.coordinates, theirs.skipped)
    average, kept = monitor.average(), [weight_of(each) for each in history[ours.burn_in :]]
    assert isinstance(model, type(average))
    assert weight_of(average).dtype == kept[0].dtype
    assert_allclose(weight_of(average), np.mean([each.tolist() for each in kept], 0), atol=1e-6)


def test_numbers_and_rows_of_a_frame():
    frame = pd.DataFrame(ar1(0, 0, 100, 2), columns=["age", "dose"])
    monitor = fed(row for _, row in frame.iterrows())
    pd.testing.assert_series_equal(monitor.average(), frame[monitor.summary().burn_in :].mean())
    assert fed(frame.age.tolist()).average() == pytest.approx(monitor.average()["age"])


def test_the_jackknife_pairs_the_summaries_of_monitors():
    common, own = ar1(0, 0, 1000), ar1(1, 0, 1000)
    runs = common, common + own, common - own
    cured = jackknife(*(fed(run).summary() for run in runs))
    assert cured.stderr == pytest.approx(1000**-0.5, rel=0.25)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ({"a": np.ones(2), "b": torch.tensor([np.nan]), "round": 9}, "'b' in .* 10 must be finite"),
        ({"a": np.ones(3), "b": torch.ones(1), "round": 9}, r"shape \(3,\), and not \(2,\)"),
        ({"a": np.ones(2), "round": 9}, "only one has 'b'"),
        ({"a": np.ones(2), "b": torch.ones(1), "round": 8}, "Round 8 must not follow round 8"),
    ],
)
def test_a_bad_round_is_refused_and_changes_nothing(model, words):
    monitor = fed({"a": np.zeros(2), "b": torch.zeros(1), "round": t} for t in range(9))
    with pytest.raises(DataError, match=words):
        monitor.update(model)
    assert monitor.rounds == 9
    assert not monitor.average()["a"].any()


def test_too_few_rounds_have_no_summary():
    assert not Monitor().settled
    with pytest.raises(DataError, match="8 rounds are needed, and there are 3"):
        fed([1.0, 2.0, 3.0]).summary()
