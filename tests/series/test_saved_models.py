"""Models with more in them than parameters, in too few digits, or that have parted."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from test_saved_iterates import NAMES, assert_as_plain, layers, state
from test_summarize import ar1
from torch import nn

from fedbias import DataError, DiagnosticWarning, jackknife, richardson, summarize

DRAWS = ar1(0, 0, 3, 200, dim=9) + np.arange(9)
CURED = 2 * DRAWS[0] - (DRAWS[1] + DRAWS[2]) / 2
MASK = torch.full((3, 3), -torch.inf).triu(1)


def checkpoint(row, key="model_state_dict"):
    moments = {"exp_avg": torch.tensor(row) ** 2, "step": torch.tensor(3.0)}
    optimiser = {"state": {0: moments}, "param_groups": [{"lr": 0.1, "params": [0]}]}
    return {"optimizer": optimiser, key: state(row), "f1": row[0], "note": "text", "best": None}


@pytest.mark.parametrize(
    "form",
    [
        checkpoint,
        lambda row: checkpoint(row, "classifier"),
        lambda row: state(row) | {"val_loss": torch.tensor(row[0]), "note": "text"},
        lambda row: state(row) | {"mask": MASK.clone(), "causal": MASK == 0},
        lambda row: state(row) | {"edges": torch.eye(2).to_sparse(), "time": hash(row[0])},
        lambda row: {"module." * int(row[0] > 1) + k: v for k, v in state(row).items()},
    ],
)
def test_the_model_is_found_among_what_was_saved_with_it(form):
    runs = [[form(row) for row in run] for run in DRAWS]
    assert_as_plain(summary := summarize(runs[0]), DRAWS[0])
    assert list(summary.coordinates) == NAMES
    cured = jackknife(*runs)
    assert [list(model) for model in cured] == [list(model) for model in runs[0]]
    assert_as_plain(summarize(cured), CURED)


def test_what_is_no_parameter_passes_through():
    saved = [checkpoint(row) for row in DRAWS[:, 0]]
    for each in saved:
        each["model_state_dict"]["mask"] = MASK.clone()
    cured = jackknife(*saved)
    assert all(cured[key] is saved[0][key] for key in ("optimizer", "f1", "note"))
    torch.testing.assert_close(cured["model_state_dict"], state(CURED[0]) | {"mask": MASK})
    saved[1]["model_state_dict"]["b"][0] = torch.inf
    with pytest.raises(DataError, match=r"'b' .* must be finite"):
        jackknife(*saved)


def test_one_of_two_models_is_asked_for_by_key():
    with pytest.raises(DataError, match=r"checkpoint\['model'\]"):
        summarize([{"model": state(row), "teacher": state(row)} for row in DRAWS[0, :20]])


def test_a_nested_model_is_read_whole():
    nested = [{"first": {"w": row[:6]}, "last": {"b": row[6:8]}, "c": row[8]} for row in DRAWS[0]]
    assert_as_plain(summarize(nested), DRAWS[0])


def test_a_frozen_layer_is_kept_without_a_warning():
    frozen = np.array([1.0, 2.0])
    summary = summarize([state(row) | {"frozen": frozen} for row in DRAWS[0]])
    assert_array_equal(summary.unflatten(summary.mean)["frozen"], frozen)


@pytest.mark.slow
def test_flowers_records_come_back_as_they_were_given():
    from flwr.app import Array, ArrayRecord
    from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays

    for form, back in [
        (lambda row: ArrayRecord(state(row)), ArrayRecord.to_numpy_ndarrays),
        (lambda row: ArrayRecord(layers(row)), ArrayRecord.to_numpy_ndarrays),
        (lambda row: ndarrays_to_parameters(layers(row)), parameters_to_ndarrays),
        (lambda row: [*map(Array, layers(row))], lambda model: [a.numpy() for a in model]),
        (Array, lambda model: layers(model.numpy())),
    ]:
        runs = [[form(row) for row in run] for run in DRAWS]
        assert_as_plain(summarize(runs[0]), DRAWS[0])
        for cured in (jackknife(*runs)[7], jackknife(*(run[7] for run in runs))):
            assert type(cured) is type(runs[0][7])
            for found, wanted in zip(back(cured), layers(CURED[7]), strict=True):
                assert_allclose(found, wanted)


@pytest.mark.slow
def test_flower_is_not_imported():
    code = "import fedbias, sys; fedbias.jackknife(*[{'w': 1.0}] * 3); print('flwr' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def normalised(weight, variance):
    module = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).double()
    for parameter in module.parameters():
        nn.init.constant_(parameter, weight)
    module[1].running_mean.fill_(variance)
    module[1].running_var.fill_(variance)
    return module


def listed(module):
    return [value.numpy() for value in module.state_dict().values()]


@pytest.mark.parametrize(
    ("form", "back"),
    [
        (nn.Module.state_dict, dict.values),
        (lambda module: module, listed),
        (listed, list),
        (lambda module: listed(module)[:-1], list),  # as Keras lists it, with no counter
        (lambda module: [value + 0.0 for value in listed(module)], list),
    ],
)
def test_buffers_are_not_extrapolated(form, back):
    whole, half = form(normalised(1.1, 1)), form(normalised(1.2, 2.5))
    for cured in (jackknife(whole, half, half), richardson([half, whole], step_sizes=[2, 1])):
        for found, wanted in zip(back(cured), listed(normalised(1, 1)), strict=False):
            assert_allclose(found, wanted)


def test_buffers_are_not_extrapolated_in_summaries():
    whole, half = (
        summarize([{"w": row[0] + size, "bn.running_var": size + row[1] / 99} for row in run])
        for run, size in zip(ar1(0, 0, 2, 300, dim=2), (1, 2.5), strict=True)
    )
    cured = jackknife(whole, half, half)
    assert_allclose(cured.value, [2 * whole.mean[0] - half.mean[0], whole.mean[1]])
    assert cured.stderr[1] == whole.stderr[1]


def test_a_buffer_of_ones_own_is_kept_or_refused():
    whole, half = normalised(1.1, 1), normalised(1.2, 1)
    whole.register_buffer("var", torch.tensor([1.0]))
    half.register_buffer("var", torch.tensor([2.5]))
    with pytest.raises(DataError, match="'var' would not stay positive"):
        jackknife(whole.state_dict(), half.state_dict(), half.state_dict())
    assert jackknife(whole, half, half).var == 1


@pytest.fixture(scope="module")
def trained():
    """Train a ReLU network on two batches together and on either, and return the three models."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        start = nn.Sequential(nn.Linear(3, 12), nn.ReLU(), nn.Linear(12, 1))
        inputs = torch.randn(150, 16, 3)
    modules = [copy.deepcopy(start) for _ in range(3)]
    for module, rows in zip(modules, (slice(16), slice(8), slice(8, 16)), strict=True):
        optimiser = torch.optim.SGD(module.parameters(), 0.03)
        for batch in inputs[:, rows]:
            optimiser.zero_grad()
            nn.functional.mse_loss(module(batch), batch.abs().sum(1, keepdim=True)).backward()
            optimiser.step()
    return [module.state_dict() for module in modules]


@pytest.mark.parametrize(
    ("order", "scale"),
    [([*range(1, 12), 0], 1), ([2, 0, 1, *range(3, 12)], 1), (range(12), 2)],
)
def test_runs_that_have_parted_are_refused(trained, order, scale):
    whole, first, second = trained
    wanted = {name: 2 * whole[name] - (first[name] + second[name]) / 2 for name in whole}
    torch.testing.assert_close(jackknife(*trained), wanted, check_dtype=False)
    # The same function as `first`, by other weights.
    other = first | {name: scale * first[name][list(order)] for name in ("0.weight", "0.bias")}
    other["2.weight"] = first["2.weight"][:, list(order)] / scale

    def history(model):
        noise = ar1(0, 0, 1, 200)[0, :, 0] / 100
        return [{name: value + each for name, value in model.items()} for each in noise]

    for form in (dict, lambda model: [*model.values()], history, lambda m: summarize(history(m))):
        with pytest.raises(DataError, match="parted"):
            jackknife(form(whole), form(other), form(second))
        with pytest.raises(DataError, match="parted"):
            richardson([form(whole), form(other)], step_sizes=[1, 2])


def bfloat16(values):
    return torch.tensor(values).bfloat16().float()


@pytest.mark.parametrize(
    ("rounded", "truth", "deviation"),
    [
        (bfloat16, 1.003, 4e-4),
        (bfloat16, 1.003, 2e-3),
        (lambda values: values.astype(np.float16).tolist(), -40.01, 5e-3),
        (lambda values: values.round(3), 0.7313, 2e-4),
    ],
)
def test_rounding_is_counted_whatever_the_dtype(rounded, truth, deviation):
    first, second = truth + deviation * 2**0.5 * ar1(0, 0, 2, 4000)[..., 0]
    runs = [rounded(run) for run in ((first + second) / 2, first, second)]
    for result in (
        lambda: summarize(runs[0]),
        lambda: summarize(jackknife(*runs)),
        lambda: summarize(richardson(runs[:2], step_sizes=[1, 2])),
        lambda: jackknife(*map(summarize, runs)),
    ):
        with pytest.warns(DiagnosticWarning, match="last saved digit"):
            low, high = result().interval()
        assert low < truth < high


def test_signs_are_not_taken_for_rounding():
    assert summarize(np.sign(ar1(0, 0, 1, 2500))).stderr == pytest.approx(1 / 50, rel=0.15)
