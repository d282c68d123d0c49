"""Options and plugin files reach the verbs, or are refused in one sentence."""

import math

import numpy as np
import pandas as pd
import pytest
from command_line import RUN, TABLE, as_json, call
from job_support import SMALL, assert_same, patients, watching

import fedbias
from fedbias._base.storage.record import plain
from fedbias._contracts import registry

PLUGIN = """
import fedbias

print("noise from the plugin")

@fedbias.register("partway")
class Partway(fedbias.Algorithm):
    def __init__(self, share=0.5):
        super().__init__()
        self.share = share

    def forward(self, state, round_):
        x = state["x"]
        return {"x": x + self.share * (round_.average(round_.descend(x)) - x)}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fedbias.available()
    monkeypatch.setitem(registry._registered, "algorithm", dict(registry._registered["algorithm"]))
    patients().to_csv("patients.csv", index=False)
    (tmp_path / "mine.py").write_text(PLUGIN)
    return tmp_path


def test_version_and_list():
    assert call("--version").stdout == f"fedbias {fedbias.__version__}\n"
    assert as_json("list") == fedbias.available()
    assert "  partway" in call("list --plugin mine.py").stdout.splitlines()


@pytest.mark.slow_beyond(1)
@pytest.mark.parametrize("verb", ["run", "predict", "expand", "debias", "sweep"])
def test_help_lists_the_options(verb):
    assert all(flag in call(f"{verb} --help").stdout for flag in ("--algorithm", "--data"))


@pytest.mark.slow
@pytest.mark.study_beyond(4)
@pytest.mark.parametrize(
    ("words", "settings"),
    [
        (f"run {RUN} --rounds 6e1 --moments", SMALL | {"rounds": 60, "moments": True}),
        (f"debias {RUN} --rounds 60 --orders 1", SMALL | {"rounds": 60, "orders": [1]}),
        ("predict --clients inf --step-size 1/30", {"clients": math.inf, "step_size": 1 / 30}),
        (
            "predict --algorithm FedProx(mu=1/4) --local-steps 1:3",
            {"algorithm": fedbias.algorithms.FedProx(0.25), "local_steps": fedbias.PerClient(1, 3)},
        ),
        pytest.param("expand --local-steps 3", {"local_steps": 3}, marks=pytest.mark.slow),
    ],
    ids=["run", "debias", "predict", "options", "expand"],
)
def test_a_command_is_its_verb(words, settings):
    wanted, found = getattr(fedbias, words.split()[0])(**settings), as_json(words, "--output", "r")
    assert {name: found[name] for name in plain(wanted)} == plain(wanted)
    assert_same(fedbias.load("r"), wanted)
    assert call("show r").stdout == f"{wanted!r}\n"
    assert as_json("show r") == found


@pytest.mark.slow
def test_a_sweep_prints_and_writes_its_table(folder):
    words = f"sweep {RUN} --step-size 5 --rounds 60,70 --csv t.csv --output t --figure t.svg"
    title, header, *lines = call(words).stdout.splitlines()
    wanted = fedbias.sweep(**SMALL | {"step_size": [0.2, 5]}, rounds=[60, 70])
    assert_same(fedbias.load("t"), wanted)
    assert title == "Bias of scaffold on logcosh, noise gaussian: clients=3, local_steps=2"
    assert header.split()[:3] == ["step_size", "rounds", "bias"]
    assert [line.split()[-1] for line in lines[:4]] == wanted.status.tolist()
    assert lines[4:] == [wanted.message[2]]
    written = pd.read_csv("t.csv", converters={"bias": lambda text: float(text or "nan")})
    assert_same(written[["bias", "run_seed", "status"]], wanted[["bias", "run_seed", "status"]])
    assert [row["bias"] for row in as_json("show t")["rows"]] == [*wanted.bias[:2], None, None]
    assert "<svg" in (folder / "t.svg").read_text()


@pytest.mark.slow_beyond(1)
@pytest.mark.parametrize(
    ("words", "name", "wanted"),
    [
        ("--clients 2,3 --step-size 1/2,1/4 --zip", "step_size", [0.5, 0.25]),
        ("--clients 2,3 --start 1 --start 2 --zip", "start", [[1], [2]]),
        ("--start 1 --start 2", "start", [[1], [2]]),
        ("--local-steps 1:2,3 --clients 2", "local_steps", [[1, 2], 3]),
        ("--algorithm fedavg,fedprox(mu=2)", "algorithm", ["fedavg", "fedprox(mu=2.0)"]),
        ("--debias", "debiased", [0]),
        (
            "--clients 2 --availability 0.5 --availability 1/4,1",
            "participation",
            ["Availability(0.5)", "Availability([0.25, 1.0])"],
        ),
    ],
)
def test_axes(words, name, wanted):
    assert [row[name] for row in as_json(f"sweep --noise none {words}")["rows"]] == wanted


@pytest.mark.slow
def test_a_plugin_file_and_what_it_prints():
    words = "predict --plugin mine.py --algorithm partway(share=1) --clients 3"
    found, wanted = as_json(words), fedbias.predict(algorithm="fedavg", clients=3)
    assert found["settings"]["algorithm"] == "partway(share=1)"
    assert found["bias"] == pytest.approx(wanted.bias, rel=1e-10)
    assert call("check direct").stdout.startswith("Passed: purity")


@pytest.mark.slow
def test_check_takes_a_plugin_file():
    assert "Passed: " in call("check partway(share=0.3) --plugin mine.py").stdout


@pytest.mark.parametrize(
    ("words", "settings"),
    [
        ("--batch-size FULL", {"noise": fedbias.noise.NoNoise()}),
        ("--batch-size 4 --no-replace", {"noise": fedbias.noise.Minibatch(4, replace=False)}),
        (
            "--reshuffle --epochs 2",
            {"noise": fedbias.noise.Reshuffle(), "local_steps": fedbias.Epochs(2)},
        ),
        ("--noise reshuffle --batch-size 5", {"noise": fedbias.noise.Reshuffle(5)}),
        ("--availability 1/2", {"participation": fedbias.Availability(0.5)}),
        ("--availability 0.9,0.3,1", {"participation": fedbias.Availability([0.9, 0.3, 1])}),
        ("--start 1 --optimum 0,-1,1/2", {"start": 1, "optimum": [0, -1, 0.5]}),
        (
            "--algorithm fedadam(betas=(0.8,0.9))",
            {"algorithm": fedbias.algorithms.FedAdam(betas=(0.8, 0.9))},
        ),
        (
            "--algorithm compressed_fedavg(k=2,compressor=top,error_feedback=true)",
            {"algorithm": fedbias.algorithms.CompressedFedAvg(2, "top", error_feedback=True)},
        ),
    ],
)
def test_the_options_of_rounds_reach_the_verb(monkeypatch, words, settings):
    def stop(objective, **given):
        raise fedbias.SettingError(f"Same: {repr(sorted(given.items())) == wanted}")

    wanted = repr(sorted(settings.items()))
    monkeypatch.setattr(fedbias, "run", stop)
    assert "Same: True" in call(f"run {TABLE} {words}", code=1).stderr


@pytest.mark.slow
def test_batch_sizes_and_epochs_are_axes():
    words = f"sweep {TABLE} --batch-size 6,full --epochs 1,2 --rounds 20 --chains 4 --compile no"
    rows = as_json(words, "--estimator", "balance", "--step-size", "0.5")["rows"][::3]
    found = sorted((row["noise"], np.unique(row["local_steps"]).item()) for row in rows)
    assert found == [("minibatch(size=6)", 2), ("minibatch(size=6)", 4), ("none", 1), ("none", 2)]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run --step-size abc", "--step-size must be a number"),
        ("run --clients 8,32", "sweep takes a list"),
        ("run --data patients.csv --target sick", "give --client, the column"),
        ("run --step-size 1/0", "--step-size must be a number"),
        ("run --step-size nan", "--step-size must be a number"),
        ("run --step-size 1e999/2", "finite"),
        (f"run --step-size {'9' * 400}", "finite"),
        ("run --step-size -1", "positive"),
        ("run --step-size 5", "--step-size 0.48 is stable"),
        ("run --clients 2.5", "whole number"),
        ("run --clients 2 --clients 3", "give it once"),
        ("run --clients 1e12", "memory"),
        ("run --algorithm scafold", "did you mean 'scaffold'"),
        ("run --algorithm fedprox(0.1)", "as in 'fedprox(mu=0.1)'"),
        ("run --algorithm fedprox(mu=print(1))", "as in 'fedprox(mu=0.1)'"),
        ("run --algorithm fedprox(nu=1)", "'nu'"),
        ("run --algorithm seed=1", "'seed=1'"),
        ("run --compile maybe", "'maybe'"),
        ("run --rounds 10 --rtol 0.1", "excludes rtol"),
        ("run --target sick", "give --data"),
        ("run --data missing.csv --client a --target b", "missing.csv"),
        ("run --data patients.csv --client site --target sik", "'sick'"),
        (f"run {TABLE} --batch-size 4 --noise gaussian", "excludes --noise"),
        (f"run {TABLE} --output patients.csv", "other than an output"),
        ("run --data pat*.csv --target sick --output patients.csv", "other than an output"),
        ("run --output a --checkpoint ./a", "the same file"),
        ("sweep --workers 1e12", "at most 1,024"),
        ("run --output missing/r", "No such file"),
        ("run --figure patients.csv/f.png", "Not a directory"),
        ("run --figure f.gif", "must end in"),
        ("run --output report.xlsx", "cannot write a .xlsx file"),
        ("run --output report.JSON", "--json prints"),
        ("sweep --csv t.parquet", "End it in .csv"),
        ("sweep --csv t.html", "End it in .csv"),
        ("run --figure-units working", "no effect without --figure"),
        ("run --figure f.png --figure-units standard_errors", "give --data"),
        ("show patients.csv --output patients.csv", "the same file"),
        ("run --epochs 2", "no rows"),
        ("run --epochs 2 --local-steps 3", "not both"),
        ("run --availability 1.5", "from 0 to 1"),
        ("run --availability 0.5 --participation 2", "not both"),
        ("run --batch-size whole", "or 'full'"),
        (f"run {TABLE} --batch-size 13 --no-replace", "--batch-size 12 or less, --replace"),
        (f"run {TABLE} --reshuffle --replace", "excludes --replace"),
        (f"run {TABLE} --batch-size full --reshuffle", "draws no rows"),
        ("run --checkpoint-seconds 5", "no effect without --checkpoint"),
        (f"run {TABLE} --categorical site", "--categorical 'site' would have no effect"),
        (f"run {TABLE} --objective logistic(l2=2)", "--l2 is given in --objective too"),
        (f"run {TABLE} --weights north=1,south=1,north=2", "each client once"),
        (f"run {TABLE} --weights north=1,south=1", "nothing for 'west'"),
        ("run --checkpoint mine.py", "left untouched"),
        ("run --units original", "give --data"),
        ("run --units metric", "'metric'"),
        ("run --plugin missing.py", "missing.py"),
        ("run --plugin ~nobody-at-all.py", "must be a Python file"),
        ("sweep --clients 2,", "--clients must be a number"),
        ("sweep --clients 2,3 --seed 1,2,3 --zip", "one length"),
        ("sweep --csv missing/t.csv", "No such file"),
        ("sweep --workers 0", "at least 1"),
        ("sweep --workers 2 --scheduler tcp://127.0.0.1:0", "not both"),
        ("sweep --scheduler wrong://127.0.0.1:0", "must be an address"),
        ("debias --orders 1,1", "orders"),
        ("predict --algorithm fedmedian", "run"),
        ("check nothing", "No plugin"),
        ("show mine.py", "not a fedbias file"),
    ],
    ids=lambda text: text[:40],
)
def test_bad_input_gets_one_sentence_before_any_work(words, cause):
    with watching() as stretches:
        shown = call(words, code=1)
    (line,) = shown.stderr.splitlines()
    assert line.startswith("Error: ")
    assert cause in line
    assert not shown.stdout
    assert not stretches


@pytest.mark.parametrize("text", ["def (", "import no_such_module", "raise SystemExit(0)"])
def test_a_broken_plugin_file(text, folder):
    (folder / "mine.py").write_text(text)
    assert "mine.py failed" in call("run --plugin mine.py", code=1).stderr


def test_advice_is_spelt_as_options_that_exist(monkeypatch):
    def refuse(**_):
        raise fedbias.SettingError("Try compile=False, header=False or l2=1 for f(a=1, seed=2).")

    monkeypatch.setattr(fedbias, "run", refuse)
    wanted = "Error: Try --compile false, --no-header or --l2 1 for f(a=1, seed=2).\n"
    assert call("run", code=1).stderr == wanted
