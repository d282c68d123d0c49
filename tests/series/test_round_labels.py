"""Rounds and chains go by their labels, in `summarize`, `jackknife` and `richardson` alike."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose
from scipy.stats import binomtest
from test_saved_iterates import assert_as_plain
from test_summarize import ar1, decay

from fedbias import DataError, DiagnosticWarning, jackknife, richardson, summarize

ROUNDS = np.arange(1, 401)
DRAWS = ar1(0, 0.4, 3, 400, dim=2) + decay(30, 0.8, 400)
AS_TEXT = np.argsort(ROUNDS.astype(str))  # 1, 10, 100, 101, ...


def frame(rows, rounds):
    return pd.DataFrame(rows, pd.Index(rounds, name="round"), ["a", "b"])


def each(form):
    return lambda rows, rounds: [form(x, int(n)) for x, n in zip(rows, rounds, strict=True)]


ONE_CHAIN = {
    "index": frame,
    "column": lambda rows, rounds: frame(rows, rounds).reset_index(),
    "any name": lambda rows, rounds: frame(rows, rounds).rename_axis("t"),
    "text": lambda rows, rounds: frame(rows, rounds).rename(index="round_{}.pt".format),
    "two counters": lambda rows, rounds: (
        frame(rows, rounds).reset_index(names="global_step").assign(epoch=rounds // 50, seed=7)
    ),
    "transposed": lambda rows, rounds: frame(rows, rounds).T,
    "xarray": lambda rows, rounds: xr.DataArray(rows, {"step": rounds.astype(str)}, ("step", "k")),
    "coordinate": lambda rows, rounds: xr.DataArray(rows, {"round": ("t", rounds)}, ("t", "k")),
    "scalar coordinates": each(lambda x, n: xr.DataArray(x, {"round": n}, "k")),
    "dict": lambda rows, rounds: dict(zip(rounds, rows, strict=True)),
    "files": lambda *run: dict(each(lambda x, n: (f"run3/round_{n}.pt", {"w": x}))(*run)),
    "pairs": each(lambda x, n: (n, [x[:1], x[1]])),
    "records": each(lambda x, n: {"a": x[0], "server_round": n, "b": x[1]}),
    "checkpoints": each(lambda x, n: {"round": n, "model": {"w": torch.tensor(x)}, "loss": 1 / n}),
}


@pytest.mark.parametrize("form", ONE_CHAIN.values(), ids=ONE_CHAIN)
def test_rounds_go_by_their_numbers(form):
    orders = AS_TEXT, slice(None), slice(None, None, -1)
    runs = [form(run[order], ROUNDS[order]) for run, order in zip(DRAWS, orders, strict=True)]
    assert_as_plain(summarize(runs[0]), DRAWS[0])
    cured = jackknife(*runs)
    assert type(cured) is type(runs[0])
    assert_as_plain(summarize(cured), 2 * DRAWS[0] - (DRAWS[1] + DRAWS[2]) / 2)
    assert_as_plain(summarize(richardson(runs[:2], step_sizes=[1, 2])), 2 * DRAWS[0] - DRAWS[1])
    assert_as_plain(summarize(runs), DRAWS)


@pytest.mark.parametrize("name", ["index", "column", "xarray", "dict", "pairs", "checkpoints"])
def test_runs_whose_rounds_differ_are_refused(name):
    run, later = (ONE_CHAIN[name](DRAWS[0], ROUNDS + shift) for shift in (0, 1))
    for call in (lambda: jackknife(run, later, run), lambda: summarize([run, later])):
        with pytest.raises(DataError, match="same labels"):
            call()


def test_single_checkpoints_of_different_rounds_are_not_paired():
    early, late = ONE_CHAIN["checkpoints"](DRAWS[0, :2], [100, 200])
    with pytest.raises(DataError, match="same rounds"):
        jackknife(early, late, early)
    assert richardson([late, early], step_sizes=[1, 2])["round"] == 200


@pytest.mark.parametrize("name", ["index", "column", "text", "xarray", "pairs", "checkpoints"])
def test_a_repeated_round_is_refused(name):
    with pytest.raises(DataError, match=r"200.* is repeated"):
        summarize(ONE_CHAIN[name](DRAWS[0], np.r_[1:221, 200:380]))


@pytest.mark.filterwarnings("ignore::fedbias.DiagnosticWarning")
def test_intervals_cover_with_gaps_in_the_rounds():
    saved = np.r_[0:600, 600:3000:10, 5000:5300]
    table = pd.DataFrame(ar1(0, 0.8, 1, 5300, dim=400)[0]).rename_axis("round").iloc[saved]
    low, high = summarize(table, burn_in=0).interval()
    assert binomtest(int((low * high < 0).sum()), 400, 0.95).pvalue > 1e-3


def test_row_numbers_out_of_order_are_ambiguous():
    table = pd.DataFrame(DRAWS[0]).iloc[AS_TEXT]
    with pytest.raises(DataError, match="rename_axis"):
        summarize(table)
    assert_as_plain(summarize(table.rename_axis("round")), DRAWS[0])
    near, far = pd.Series([1.1, 2.1], [4, 0]), pd.Series([1.2, 2.2], [5, 1])  # rows of a sweep
    assert_allclose(richardson([near, far], step_sizes=[1, 2]), [1, 2])


def test_a_coefficient_may_be_called_time():
    assert summarize(pd.DataFrame(DRAWS[0], columns=["time", "run"])).coordinates == ("time", "run")


def long(draws):
    chains = {10 + seed: frame(chain, ROUNDS) for seed, chain in enumerate(draws)}
    return pd.concat(chains, names=["seed"]).swaplevel()


CHAINS = {
    "index": lambda table: table.sample(frac=1, random_state=0),
    "columns": lambda table: table.reset_index().sample(frac=1, random_state=0),
    "one of each": lambda table: table.reset_index("seed"),
    "no rounds": lambda table: table.sort_index().droplevel("round").reset_index(),
    "wide": lambda table: table.unstack("seed"),
    "stacked": lambda table: table.stack(),
    "xarray": xr.DataArray,
    "records": lambda table: table.sort_index().reset_index().to_dict("records"),
    "dict": lambda table: {f"seed{n}": part.droplevel(1) for n, part in table.groupby("seed")},
}


@pytest.mark.parametrize("form", CHAINS.values(), ids=CHAINS)
def test_chains_go_by_their_labels(form):
    saved = form(long(DRAWS))
    assert_as_plain(summary := summarize(saved), DRAWS)
    assert_allclose(summary.chain_means, summarize(DRAWS).chain_means)
    limit = richardson(
        [form(long(DRAWS + 1)), form(long(DRAWS + 2)[["a", "b"]])], step_sizes=[1, 2]
    )
    assert_allclose(summarize(limit).chain_means, summary.chain_means)


def test_eight_labelled_chains_that_disagree_are_eight():
    offsets = np.arange(8.0)
    with pytest.warns(DiagnosticWarning, match="disagree"):
        summary = summarize(long(ar1(0, 0.4, 8, 400, dim=2) + offsets[:, None, None]))
    assert (summary.chains, summary.coordinates) == (8, ("a", "b"))
    assert_allclose(summary.stderr, offsets.std(ddof=1) / 8**0.5, rtol=0.05)


@pytest.mark.parametrize("name", ["index", "columns", "no rounds", "records"])
def test_a_chain_that_lacks_a_round_is_refused(name):
    with pytest.raises(DataError, match="lacks 1"):
        summarize(CHAINS[name](long(DRAWS).iloc[1:]))


def test_a_row_for_each_seed_is_no_history():
    table = pd.DataFrame(ar1(0, 0, 1, 300, dim=9)[0]).add_prefix("x").rename_axis("seed")
    with pytest.raises(DataError, match="axes="):
        summarize(table)
    assert summarize(table, axes=["rounds"]).rounds == 300
