"""The commands on a user's table."""

import functools
import itertools
import json
import os
import sys
import types

import numpy as np
import pandas as pd
import pytest
import typer.core
from command_line import TABLE, as_json, call
from job_support import logistic, patients

import fedbias
from fedbias._cli import commands


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    patients().to_csv("patients.csv", index=False)
    return tmp_path


@pytest.mark.slow
def test_a_table_in_its_own_units(folder):
    found = as_json(
        f"predict {TABLE} --batch-size 4 --units original --output r.csv --figure f.png"
    )
    wanted = fedbias.predict(objective=logistic(), noise=fedbias.noise.Minibatch(4))
    np.testing.assert_allclose(found["bias"], wanted.fit.to_original @ wanted.bias, rtol=1e-9)
    assert pd.read_csv("r.csv").coordinate.tolist() == ["intercept", "age", "dose"]
    assert (folder / "f.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def chosen(monkeypatch):
    """Return a function that gives the objective that a command builds, and what it says."""
    built = []

    def stop(objective, **_):
        built.append(objective)
        raise fedbias.SettingError("Far enough.")

    def choose(words):
        built.clear()
        said = call(f"run {words}", code=1).stderr.removesuffix("Error: Far enough.\n")
        return next(iter(built), None), said

    monkeypatch.setattr(fedbias, "run", stop)
    return choose


@pytest.mark.slow
def test_a_table_is_in_its_own_units_unless_the_optimisers_are_asked_for(folder):
    words = f"predict {TABLE} --batch-size full"
    wanted = fedbias.predict(objective=logistic(), noise="none")
    assert call(words, "--output", "r").stdout == wanted.to_text("original") + "\n"
    assert as_json("show r")["optimum"] == pytest.approx(wanted.in_units("original").optimum)
    assert as_json("show r --units working")["optimum"] == pytest.approx(wanted.optimum)
    swept = as_json(f"sweep {TABLE} --batch-size full --units working")["rows"]
    assert [row["optimum"] for row in swept] == pytest.approx(wanted.optimum)
    printed = call("show r --units working --output r.tex").stdout
    assert printed == wanted.to_text("working") + "\n"
    assert (folder / "r.tex").read_text("utf-8") == wanted.to_latex("working")
    call("show r --output r.HTML")
    assert "pooled OR" in (folder / "r.HTML").read_text("utf-8")


def test_a_numeric_target_and_a_split_need_no_more_options():
    found = as_json("run --data patients.csv --target age --split even --clients 2 --noise none")
    assert found["settings"]["objective"].startswith("least_squares")
    assert found["settings"]["clients"] == 2


def test_a_guessed_model_is_named_with_the_option_that_overrides_it(chosen):
    rows = np.arange(36)
    table = patients().assign(score=3 + rows % 6, visits=rows % 13, years=1 + rows % 4)
    table.to_csv("patients.csv", index=False)
    words = "--data patients.csv --client site --features dose --target"
    objective, said = chosen(f"{words} visits --exposure years")
    assert (type(objective), said) == (fedbias.objectives.Poisson, "")
    objective, said = chosen(f"{words} visits")
    assert type(objective) is fedbias.objectives.LeastSquares
    assert "taken to be least squares" in said
    assert "--objective poisson" in said
    assert "poisson" not in chosen(f"{words} age")[1]
    objective, said = chosen(f"{words} score")
    assert objective is None
    assert "--objective least_squares for a measurement or a score" in said
    assert chosen(f"{words} score --objective least_squares")[0].outcome == "real"
    assert chosen(f"{words} score --positive >5 --l2 1")[0].outcome == "binary"


def test_a_fault_behind_a_numeric_target_is_not_blamed_on_its_classes(chosen):
    patients().assign(twice=lambda table: 2 * table.dose).to_csv("patients.csv", index=False)
    assert "collinear" in chosen("--data patients.csv --client site --target age")[1]


def test_the_remedies_for_ordinary_tables_work_as_they_are_printed(chosen):
    table = patients().assign(sick=lambda table: table.sick.map({1: "Y"}), Remarks="checked")
    table.loc[table.site == "west", "dose"] = None
    table.to_csv("patients.csv", index=False)
    assert "--keep-blank 'sick'" in chosen(TABLE)[1]
    assert "--drop-empty-clients." in chosen(f"{TABLE} --keep-blank sick")[1]
    objective, _ = chosen(f"{TABLE} --keep-blank sick --drop-empty-clients")
    assert objective.sizes.tolist() == [12, 12]
    assert objective.coordinates == ("intercept", "age", "dose")


@pytest.mark.parametrize("weights", ["west=5,north=1,south=2", "1,2,5"])
def test_weights_by_name_or_in_order(chosen, weights):
    assert chosen(f"{TABLE} --weights {weights}")[0].weights.tolist() == [1 / 8, 2 / 8, 5 / 8]


def test_a_sample_is_given_its_sites_true_rows(chosen):
    assert chosen(f"{TABLE} --site-rows west=500")[0].site_rows.tolist() == [12, 12, 500]


@pytest.mark.slow
def test_a_quoted_glob_reaches_the_reader_on_windows(monkeypatch, capsys):
    for site, rows in patients().groupby("site"):
        rows.drop(columns="site").to_csv(f"site-{site}.csv", index=False)
    words = "fedbias predict --data site-*.csv --target sick --l2 0.5 --json"
    monkeypatch.setattr(sys, "argv", words.split())
    monkeypatch.setattr(typer.core, "os", types.SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setattr(commands, "prepare_process", lambda: None)
    with pytest.raises(SystemExit) as stop:
        commands.main()
    assert stop.value.code == 0
    assert json.loads(capsys.readouterr().out)["settings"]["clients"] == 3


def test_every_verb_reads_a_table_through_the_same_call(monkeypatch):
    calls = []

    @functools.wraps(fedbias.data.read)
    def read(*arguments, **options):
        calls.append((arguments, options))
        raise fedbias.SettingError("Far enough.")

    monkeypatch.setattr(fedbias.data, "read", read)
    for verb in ("predict", "run", "debias", "sweep", "expand"):
        assert "Far enough" in call(f"{verb} {TABLE} --decimal , --no-header", code=1).stderr
    options = {"client": "site", "target": "sick", "decimal": ",", "header": False}
    assert calls == [((["patients.csv"],), options | {"outcome": "auto"})] * 5


@pytest.mark.slow
def test_the_order_of_the_columns_does_not_change_the_answer():
    # On this table, a rough estimate of the curvature depends on the order.
    table = patients().rename(columns={"sick": "arm"})
    table["sick"] = list(map(int, "111110010111001101010000110110011001"))
    table.to_csv("patients.csv", index=False)
    orders = map(",".join, itertools.permutations(["age", "dose", "arm"]))
    found = [as_json(f"run {TABLE} --noise none --features {order}") for order in orders]
    assert len({result["settings"]["step_size"] for result in found}) == 1
