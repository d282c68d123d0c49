import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import fedbias
from fedbias._contracts import registry

ROOT = Path(__file__).parents[1]
NUMBER = r"[-+]?\d+\.?\d*(?:e[-+]\d+)?"
# From a separate program's simulation and Chebyshev collocation of the same settings.
INTERCEPTS = {
    "client count, H = 2": -0.188789,
    "joint path, H = 2": -0.187679,
    "joint path, H = 4": -0.589617,
    "smaller steps, H = 4": -0.593574,
}


@pytest.fixture
def example(tmp_path, monkeypatch, capsys):
    """Run an example in this process and in an empty folder, and return what it printed."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        with mpl.rc_context():
            runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    yield run
    plt.close("all")


def numbers(output, start):
    """Return the numbers after `start` on each line that begins with it."""
    lines = re.findall(rf"^ *{re.escape(start)} +(.+)$", output, re.MULTILINE)
    return [[float(text) for text in re.findall(NUMBER, line)] for line in lines]


def is_picture(path):
    return plt.imread(path).std() > 0.01


@pytest.mark.slow
def test_reproduce_paper_quickly(example):
    output = example("reproduce_paper.py", "--quick")
    for name, intercept in INTERCEPTS.items():
        # A line through two settings is not the line through all of them.
        assert numbers(output, name)[0][0] == pytest.approx(intercept, abs=0.012)
    assert numbers(output, "joint path, H = 4")[0][3] == -0.588633
    assert "C = -0.59375 + 1.4844 γ" in output
    rows = pd.read_csv("paper_results/results.csv").set_index("study")
    assert rows.C["joint path, H = 2"].iloc[0] == pytest.approx(-0.179087, abs=1e-3)
    assert (rows.bias["no noise"] == 0).all()
    assert (abs(rows.bias["quadratic"]) < 4 * rows.stderr["quadratic"]).all()
    assert rows.C["one local step"].tolist() == pytest.approx([-0.002637, -0.001310], abs=1e-4)
    assert all(is_picture(f"paper_results/figure{number}.png") for number in (2, 3, 5, 6))


@pytest.mark.study
def test_reproduce_paper_to_its_stated_precision(example):
    output = example("reproduce_paper.py")
    for name, intercept in INTERCEPTS.items():
        assert numbers(output, name)[0][0] == pytest.approx(intercept, abs=5e-5)
    rows = pd.read_csv("paper_results/results.csv").set_index("study").loc[list(INTERCEPTS)]
    assert len(rows) == 19
    assert rows.C_half_width.max() <= 2e-5
    assert numbers(output, "A cubic through both H = 4 studies gives")[0] == pytest.approx(
        [-19 / 32], abs=1e-4
    )


@pytest.mark.study
def test_reproduce_paper_by_its_own_protocol(example):
    output = example("reproduce_paper.py", "--protocol", "paper")
    for name, intercept in INTERCEPTS.items():
        ours, low, high, *_ = numbers(output, name)[0]
        assert abs(ours - intercept) < high - low < 0.02
    row = pd.read_csv("paper_results/results.csv").iloc[0]
    assert (row.estimator, row.chains, row.burn_in, row.rounds) == ("balance", 8, 2400, 48_000)


@pytest.mark.study
def test_compare_methods(example):
    output = example("compare_methods.py", "--quick")
    for cls in fedbias.algorithms.__all__:
        assert cls.casefold() in output.replace("_", "")
    for name in ("scaffold", "fedavg", "gradient_tracking"):
        identical, different = numbers(output, name)
        for bias, _, predicted, _ in (identical, different):
            assert bias == pytest.approx(predicted, rel=0.02)
        assert identical[3] == 0
        assert (different[3] != 0) == (name == "fedavg")
    assert is_picture("compare_methods.png")


@pytest.mark.study
def test_debiasing(example):
    output = example("debiasing.py", "--quick")
    (few,), (many,) = (np.array(numbers(output, count)) for count in ("4", "64"))
    scaffold, jackknifed = few / many
    assert scaffold < 3
    assert jackknifed == pytest.approx(64 / 4, rel=0.1)
    names = ("plain", "two step sizes", "three step sizes", "minus prediction", "jackknife")
    plain, two, three, *best = (numbers(output, name)[0][0] for name in names)
    assert two > -plain > 3 * abs(three) > 30 * max(map(abs, best))
    assert "make the bias worse" in output
    assert is_picture("debiasing.png")


@pytest.mark.slow
def test_new_algorithm(example, monkeypatch):
    # The name that the example registers must not reach the tests that go over the registry.
    fedbias.available()
    monkeypatch.setitem(registry._registered, "algorithm", dict(registry._registered["algorithm"]))
    output = example("new_algorithm.py", "--quick")
    assert "bias = −0.125 γ/N − 0.375 γ²" in output
    plain, remaining = (
        float(value + power) for value, power in re.findall(r"\((\S+) ± \S+\)(e-\d+)", output)[-2:]
    )
    assert plain == pytest.approx(-0.125 / 32 / 16 - 0.375 / 32**2, rel=0.1)
    assert abs(remaining) < 0.1 * abs(plain)


@pytest.mark.slow
def test_real_data_without_a_path(example):
    output = example("real_data.py", "--quick")
    assert numbers(output, "(all)") == [[569, 0, 569]] * 3
    # Each result has two tables. The first ends with the gap in SEs, and two odds ratios.
    fedavg, scaffold, debiased = (abs(row[-3]) for row in numbers(output, "mean texture")[::2])
    assert fedavg > 5 * max(scaffold, debiased)
    assert is_picture("real_data.png")


@pytest.mark.slow
def test_real_data_from_a_file(example):
    generator = np.random.default_rng(0)
    rows = pd.DataFrame(generator.normal(size=(60, 3)), columns=["dose", "age", "unused"])
    rows = rows.assign(ward=list("abc") * 20, ill=generator.choice(["yes", "no"], 60))
    rows.to_csv("wards.csv", index=False)
    arguments = ["wards.csv", "--quick", "--client", "ward", "--target", "ill", "--features"]
    output = example("real_data.py", *arguments, "dose,age")
    assert numbers(output, "(all)")[0] == [60, 0, 60]
    assert len(numbers(output, "dose")) == 3 * 2  # results, and the tables of each
    assert "unused" not in output
    with pytest.raises(SystemExit, match="dose"):
        example("real_data.py", *arguments, "dsoe")


@pytest.mark.slow
def test_without_pooling(example):
    output = example("without_pooling.py", "--quick")
    (planned,), (audited, *_) = (numbers(output, start) for start in ("Planned:", "Audited:"))
    assert planned[0] == pytest.approx(audited[0], rel=0.15)
    rows = pd.concat(map(pd.read_csv, Path("exchange").glob("*/patients.csv")))
    peer = smf.logit("ill ~ age + pressure + smoker", rows).fit(disp=False)
    corrected = json.loads(Path("exchange/coordinator/corrected.json").read_text())
    assert (abs(list(corrected.values()) - peer.params) < 0.01 * peer.bse).all()


def python(*arguments, path=None, check=True):
    extra = {"PYTHONUTF8": "1"} | ({} if path is None else {"PYTHONPATH": str(path)})
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | extra, capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 0 or not check, done.stderr
    return done


@pytest.mark.slow
def test_plugin_package_is_found_and_a_broken_plugin_fails_alone(tmp_path):
    source = shutil.copytree(ROOT / "examples" / "plugin_package", tmp_path / "source")
    with (source / "pyproject.toml").open("a") as project:
        project.write('broken = "no_such_module:Broken"\n')
    target = tmp_path / "installed"
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check"]
    python("-m", "pip", "install", *offline, "--no-cache-dir", "--target", target, source)

    listed = python("-m", "fedbias", "list", path=target).stdout.split()
    assert {"leaky_scaffold", "broken", "scaffold"} <= set(listed)

    run = ["-m", "fedbias", "run", "--chains", "8", "--rounds", "50", "--json", "--algorithm"]
    (bias,) = json.loads(python(*run, "leaky_scaffold", path=target).stdout)["bias"]
    scaffold, fedavg = (fedbias.predict(algorithm=name).bias[0] for name in ("scaffold", "fedavg"))
    assert 0.95 * scaffold < bias < 1.02 * fedavg

    failed = python(*run, "broken", path=target, check=False)
    assert failed.returncode != 0
    assert "no_such_module" in failed.stderr
    assert "Traceback" not in failed.stderr


@pytest.mark.slow
def test_exact_law(example):
    output = example("exact_law.py", "--quick")
    rows = [numbers(output, rate)[0] for rate in ("1.0", "0.5", "0.1")]
    assert rows[0][1] < rows[1][1] < rows[2][1] < 0
    for formula, measured, stderr in rows:
        # The law stops at γ³, and the next terms are about γ²H² of it.
        assert measured == pytest.approx(formula, abs=4 * stderr + abs(formula) / 256)


@pytest.mark.study
def test_the_page_of_algorithms_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "make_algorithms.py"))
    fresh, committed = script["page"](), script["PAGE"].read_text(encoding="utf-8")
    advice = "run `make docs`"
    assert re.sub(NUMBER, "#", fresh) == re.sub(NUMBER, "#", committed), advice
    # The last digit may round the other way on another processor.
    new, old = (list(map(float, re.findall(NUMBER, text))) for text in (fresh, committed))
    assert new == pytest.approx(old, rel=1.1e-3), advice


@pytest.mark.study
def test_neural_network(example):
    output = example("neural_network.py", "--quick")
    shares = [int(share) for share in re.findall(r"leaves (\d+)% of the excess loss", output)]
    assert shares[0] > 25 > 5 > shares[1]  # SCAFFOLD has no drift
    assert output.count("The optimum is a local one") == 2
    assert numbers(output, "Accuracy at the optimum:")[0][0] > 80


@pytest.mark.study
def test_equal_rows(example):
    output = example("equal_rows.py", "--quick")
    plain, cured = (numbers(output, name)[0] for name in ("last iterate", "jackknife"))
    assert (plain[0], cured[0]) == (10, 5)
    assert plain[2] < cured[2]
    assert "What costs most is too few rounds" in output
    assert is_picture("equal_rows.png")
