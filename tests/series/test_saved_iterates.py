"""Iterates as training code saves them give the numbers of the plain array, under their names."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from job_support import assert_same
from numpy.testing import assert_allclose, assert_array_equal
from test_summarize import ar1

from fedbias import DataError, DiagnosticWarning, FedbiasError, load, richardson, summarize

DRAWS = ar1(0, 0.6, 5, 600, dim=9) + np.arange(9)
NAMES = [f"w[{i},{j}]" for i in range(2) for j in range(3)] + ["b[0]", "b[1]", "scale"]


def layers(row):
    return [row[:6].reshape(2, 3), row[6:8], np.array(row[8])]


def state(row):
    return dict(zip(("w", "b", "scale"), map(torch.tensor, layers(row)), strict=True))


def assert_as_plain(summary, draws):
    plain = summarize(draws)
    assert (summary.chains, summary.burn_in) == (plain.chains, plain.burn_in)
    assert_allclose([summary.mean, summary.stderr], [plain.mean, plain.stderr], rtol=1e-12)


@pytest.mark.slow_beyond(1)
@pytest.mark.parametrize("form", [layers, state])
def test_models_over_rounds_and_over_chains(form):
    chains = [[form(row) for row in chain] for chain in DRAWS]
    assert_as_plain(summarize(iter(chains[0])), DRAWS[0])
    assert_as_plain(summarize(chains), DRAWS)
    by_round = list(zip(*chains, strict=True))
    assert_as_plain(summarize(by_round, axes=("rounds", "chains")), DRAWS)
    with pytest.raises(DataError, match="Name the axes"):
        summarize(by_round)


def test_coordinates_are_named_after_the_parameters(tmp_path):
    history = [state(row) for row in DRAWS[0]]
    history[7] = dict(reversed(history[7].items()))
    summary = summarize(history, burn_in=0)
    assert summary.to_frame().coordinate.tolist() == NAMES
    assert "w[1,2]" in repr(summary)
    assert_allclose(summary.unflatten(summary.mean)["w"], DRAWS[0, :, :6].mean(0).reshape(2, 3))
    summary.save(tmp_path / "file")
    assert_same(load(tmp_path / "file"), summary)


@pytest.mark.parametrize("count", [1, 3, 9])
def test_layers_of_one_shape_are_no_rounds(count):
    history = [list(row.reshape(count, -1)) for row in DRAWS[0]]
    assert_as_plain(summarize(history, axes=["rounds"] if count == 9 else None), DRAWS[0])
    assert summarize([list(chain) for chain in DRAWS]).chains == 5


@pytest.mark.filterwarnings("ignore:The series is too short|A transient")
def test_a_real_module_with_batch_norm():
    generator = torch.Generator().manual_seed(0)
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(3))
    optimiser, saved, views = torch.optim.SGD(model.parameters(), 0.3), [], []
    for _ in range(200):
        optimiser.zero_grad()
        inputs, targets = torch.randn(2, 8, 3, generator=generator)
        (model(inputs) - targets).square().mean().backward()
        optimiser.step()
        saved.append(copy.deepcopy(model.state_dict()))
        views.append(model.state_dict())
    summary = summarize(saved, burn_in=50)
    assert summary.skipped == ("0.num_batches_tracked",)
    assert "num_batches_tracked" in repr(summary)
    wanted = torch.stack([entry["0.running_var"] for entry in saved[50:]]).double().mean(0)
    assert_allclose(summary.unflatten(summary.mean)["0.running_var"], wanted, rtol=1e-12)
    # Averaging over clients turns the counter into a float, and a list gives it no name.
    averaged = summarize([[v.numpy() / 1 for v in entry.values()] for entry in saved], burn_in=50)
    assert averaged.skipped == ("arr_4",)
    assert_array_equal(averaged.mean, summary.mean)
    with pytest.raises(DataError, match="deepcopy"):
        summarize(views)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rounding_that_does_not_average_out_is_counted(dtype):
    spacing = torch.finfo(dtype).eps
    truth = 1.5 + 0.3 * spacing
    draws = torch.tensor(truth + ar1(1, 0.3, 1, 4000, dim=2)[0] * [0.15 * spacing, 3 * spacing])
    with pytest.warns(DiagnosticWarning, match=r"last saved digit in coordinate w\[0\],"):
        summary = summarize([{"w": row} for row in draws.to(dtype)])
    assert (abs(summary.mean - truth) < 4 * summary.stderr).all()
    assert summary.stderr[1] < 0.1 * spacing


def test_xarray_is_read_by_its_names():
    labelled = xr.DataArray(DRAWS, {"feature": list("abcdefghi")}, ("chain", "round", "feature"))
    summary = summarize(labelled.rename("beta").transpose("round", "feature", "chain"))
    assert_as_plain(summary, DRAWS)
    assert summary.coordinates[:2] == ("beta[a]", "beta[b]")
    shuffled = labelled.assign_coords(round=range(600)).isel(round=np.argsort(DRAWS[0, :, 0]))
    assert_as_plain(summarize(shuffled), DRAWS)
    assert_as_plain(summarize(xr.DataArray(DRAWS)), DRAWS)
    matrix = DRAWS[..., :6].reshape(5, 600, 2, 3)
    posterior = {"w": (("chain", "draw", "out", "in"), matrix)}
    posterior |= {"b": (("draw", "chain", "out"), DRAWS[..., 6:8].swapaxes(0, 1))}
    summary = summarize(xr.Dataset(posterior | {"scale": (("chain", "draw"), DRAWS[..., 8])}))
    assert_as_plain(summary, DRAWS)
    assert list(summary.coordinates) == NAMES


def test_a_frames_columns_name_its_coordinates():
    assert list(summarize(pd.DataFrame(DRAWS[0], columns=NAMES)).coordinates) == NAMES


@pytest.mark.parametrize(
    ("rho", "shape", "arrange", "axes"),
    [
        (0.9, (16, 5000, 3), lambda x: x.swapaxes(0, 1), ("rounds", "chains", "dim")),
        (0.2, (16, 300, 3), lambda x: x.swapaxes(0, 1), ("rounds", "chains")),
        (0.5, (1, 400, 30), lambda x: x.reshape(400, 10, 3), ("rounds", "dim", "dim")),
        (0.0, (1, 400, 30), lambda x: x.reshape(400, 10, 3), ("rounds",)),
        (0.7, (4, 900, 12), lambda x: x.swapaxes(1, 2), ("chains", "dim", "rounds")),
        (0.5, (1, 400, 24), lambda x: x.reshape(400, 2, 3, 4), ("round",)),
    ],
)
def test_axes_in_another_order_are_refused_until_they_are_named(rho, shape, arrange, axes):
    draws = ar1(2, rho, *shape) + np.random.default_rng(3).normal(size=shape[2])
    with pytest.raises(DataError, match="axes="):
        summarize(arrange(draws))
    assert_as_plain(summarize(arrange(draws), axes=axes), draws)


@pytest.mark.filterwarnings("ignore::fedbias.DiagnosticWarning")
@pytest.mark.parametrize("rho", [0, 0.5, 0.95])
@pytest.mark.parametrize("shape", [(300, 12, 2), (9, 8, 1), (40, 60, 3), (2, 30, 200)])
def test_axes_in_the_usual_order_are_not_refused(rho, shape):
    transient = 5 * rho ** np.arange(shape[1])[:, None]
    for seed in range(10):
        draws = ar1(seed, rho, *shape) + transient + np.linspace(0, 9, shape[2])
        assert summarize(draws).chains == shape[0]


# Among so many estimates of the effective size, a few fall short by chance.
@pytest.mark.filterwarnings("ignore:The series is too short")
def test_each_of_thousands_of_coordinates_gets_its_own_answer():
    draws = ar1(4, 0.3, 1, 400, dim=3000)[0] * np.geomspace(1e-9, 1e9, 3000)
    summary = summarize([{"w": row.reshape(60, 50)} for row in draws], burn_in=0)
    for index in (0, 1234, 2999):
        assert_allclose(summary.stderr[index], summarize(draws[:, index], burn_in=0).stderr)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda model: model.pop("b"), "only one has 'b'"),
        (lambda model: model.update(b=torch.ones(4)), r"\(4,\) in model 5"),
        (lambda model: model["b"].fill_(np.nan), "'b' in model 5 of iterates must be finite"),
        (lambda model: model.update(b="text"), "model 5 .* only one has 'b'"),
    ],
)
def test_a_bad_model_is_named(edit, message):
    history = [state(row) for row in DRAWS[0, :20]]
    edit(history[5])
    with pytest.raises(FedbiasError, match=message):
        summarize(history)


@pytest.mark.parametrize("axes", [("chains",), ("rounds", "rounds"), ("rounds", "chian"), 3])
def test_bad_axes_are_refused(axes):
    with pytest.raises(FedbiasError, match="axes"):
        summarize(DRAWS, axes=axes)


def test_richardson_keeps_the_form_and_follows_the_names():
    near, far = DRAWS[0, 0] + 0.1, DRAWS[0, 0] + 0.2
    steps = {"step_sizes": [0.1, 0.2]}
    assert_allclose(richardson([layers(near), layers(far)], **steps)[0], layers(DRAWS[0, 0])[0])
    models = [state(near) | {"n": torch.tensor(7)}, {"n": torch.tensor(9)} | state(far)]
    wanted = state(DRAWS[0, 0]) | {"n": torch.tensor(7)}
    torch.testing.assert_close(richardson(models, **steps), wanted)
    series = [pd.Series(near, NAMES), pd.Series(far, NAMES)[::-1]]
    assert_allclose(richardson(series, **steps), DRAWS[0, 0])
    assert_allclose(richardson([each.to_xarray() for each in series], **steps), DRAWS[0, 0])
    assert richardson([[near, near], [far, far]], **steps).shape == (2, 9)
    frame = pd.DataFrame(DRAWS[0], columns=NAMES)
    result = richardson([summarize(frame + 0.1), summarize(frame[NAMES[::-1]] + 0.2)], **steps)
    assert_allclose(result.value, summarize(frame).mean)
    assert result.to_frame().coordinate.tolist() == NAMES
    with pytest.raises(DataError, match="same entries"):
        richardson([state(near), models[1]], **steps)


def test_a_file_name_is_not_taken_for_iterates():
    with pytest.raises(FedbiasError, match="load it first"):
        summarize("iterates.npy")
