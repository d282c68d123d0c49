"""The commands `forecast` and `tune`."""

import json
import re

import pandas as pd
import pytest
from finite_runs import LOGISTIC, TABLE
from typer.testing import CliRunner

import fedbias
from fedbias._cli import app

DATA = "--data table.csv --client site --target sick --l2 0.1 --local-steps 5"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("table.csv", index=False)


def invoke(line):
    return CliRunner().invoke(app, line.split())


@pytest.mark.slow
def test_forecast_gives_the_functions_numbers_and_its_files(tmp_path):
    line = f"forecast {DATA} --step-size 0.3 --rounds 9 --tail 2 --chains 20 --method jackknife"
    done = invoke(f"{line} --no-parts --json --output f.fedbias --figure f.png")
    settings = {"step_size": 0.3, "rounds": 9, "tail": 2, "chains": 20, "method": "jackknife"}
    f = fedbias.forecast(objective=LOGISTIC, local_steps=5, parts=False, **settings)
    assert json.loads(done.stdout)["rmse"] == pytest.approx(f.rmse, rel=1e-9)
    assert invoke("show f.fedbias").stdout.strip() == repr(f)
    assert (tmp_path / "f.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_tune_takes_choices_and_a_target_in_standard_errors(tmp_path):
    line = f"tune {DATA} --batch-size 8,full --step-size 0.2,0.5 --tail 1 --chains 20"
    done = invoke(f"{line} --target-se 0.1 --json --csv t.csv --output t.html")
    found, table = json.loads(done.stdout), pd.read_csv("t.csv")
    assert (found["status"], found["settings"]["noise"]) == ("reached", "none")
    assert found["forecast"]["worst_se"] <= 0.1
    assert table.best.sum() == 4
    assert table.status.tolist() == [row["status"] for row in found["table"]]
    assert "<img" in (tmp_path / "t.html").read_text("utf-8")


@pytest.mark.parametrize("verb", ["forecast", "tune"])
def test_dropped_rows_are_shown_and_an_unlisted_worst_coefficient_is_named(verb):
    # The ages are far from zero, and the start's error is in the intercept at the mean age.
    age = [None, *(40 + n * n % 17 for n in range(23))]
    rows = pd.DataFrame({"site": ["a", "b"] * 12, "age": age, "sick": [1, 1, 0] * 8})
    rows.to_csv("table.csv", index=False)
    done = invoke(f"{verb} {DATA} --batch-size full --step-size 0.1 --rounds 2 --no-parts")
    assert ["(all)", "24", "1", "23"] in [line.split() for line in done.stdout.splitlines()]
    assert "at worst (an intercept at the features' means)" in done.stdout


def test_tune_reports_all_that_a_deployment_needs(tmp_path):
    line = f"tune {DATA} --algorithm fedprox --rounds 6 --chains 9 --no-parts --json"
    found = json.loads(invoke(f"{line} --step-size 0.2,0.5 --output t").stdout)
    features, deployment = TABLE[["age", "dose", "weight"]], found["deployment"]
    centres, scales = features.mean(), features.std(ddof=0)
    assert deployment["centres"] == pytest.approx(centres.to_dict())
    assert deployment["scales"] == pytest.approx(scales.to_dict())
    assert (deployment["batch_size"], deployment["algorithm_options"][:3]) == (8, "mu=")
    shares = TABLE.site.value_counts(normalize=True).sort_index()
    assert deployment["weights"] == pytest.approx(shares.tolist(), rel=1e-5)
    assert f"of {len(TABLE)} rows" in found["verdict"]
    printed = invoke("show t --output t.html").stdout
    page = re.sub("<.*?>", " ", (tmp_path / "t.html").read_text("utf-8"))
    for text in (printed, page):
        assert re.search(r"batch_size\s+8\s", text)
        assert all(words in text for words in ("standardised features", "worst, in SEs"))
        shown = re.search(r"\sage\s+(\S+)\s+(\S+)", text).groups()
        assert [*map(float, shown)] == pytest.approx(
            [centres.age, scales.age], abs=1e-5 * scales.age
        )
    working, run = (
        json.loads(invoke("show t --json --units working").stdout),
        fedbias.load("t").forecast,
    )
    assert working["forecast"]["optimum"] == pytest.approx(run.optimum)
    assert found["forecast"]["optimum"] == pytest.approx(run.fit.to_original @ run.optimum)
    assert working["deployment"] == deployment
    raw = json.loads(invoke(f"{line} --no-standardize --step-size 1e-5 --units working").stdout)
    assert (raw["deployment"]["standardised"], raw["deployment"]["scales"]) == (False, {})


def test_tune_takes_the_usual_choices():
    line = f"tune {DATA} --choices usual --batch-size full --step-size 0.3 --rounds 2"
    found = json.loads(invoke(f"{line} --no-parts --json").stdout)
    assert {row["algorithm"] for row in found["table"]} == {"fedavg", "scaffold"}
    assert found["deployment"]["scales"].keys() == {"age", "dose", "weight"}


def test_tune_takes_schedules_and_a_budget_of_rows():
    line = f"tune {DATA} --schedule constant,wsd --step-size 0.3 --rows 500 --chains 4"
    table = json.loads(invoke(f"{line} --no-parts --json").stdout)["table"]
    assert {(row["schedule"], row["rounds"]) for row in table} == {("constant", 4), ("wsd", 4)}
    assert "use fedbias.forecast" in invoke("run --schedule cosine").stderr


@pytest.mark.slow
def test_explain_gives_the_functions_numbers_and_its_files(tmp_path):
    line = f"explain {DATA} --step-size 0.3 --rounds 4 --chains 8 --schedule linear"
    done = invoke(f"{line} --json --output e.html --figure e.png")
    settings = {"step_size": 0.3, "rounds": 4, "chains": 8, "schedule": "linear"}
    e = fedbias.explain(objective=LOGISTIC, local_steps=5, **settings)
    found = {name: row["value"] for name, row in json.loads(done.stdout)["table"].items()}
    assert found == pytest.approx(e.table.value.to_dict())
    assert "<img" in (tmp_path / "e.html").read_text("utf-8")
    assert (tmp_path / "e.png").read_bytes().startswith(b"\x89PNG")


def test_tune_takes_a_target_rmse():
    line = "tune --objective quadratic --noise none --start 8 --step-size 1/2 --tail 1"
    assert "rounds=4" in invoke(f"{line} --target-rmse 0.1").stdout.splitlines()[0]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("forecast --rounds 5 --tail 6", "--tail 6 is longer than the run"),
        ("tune", "one of --target-rmse and --target-se"),
        ("tune --target-rmse 0", "--target-rmse must be positive"),
        ("tune --rounds 5,6", "rounds must be the same for all"),
    ],
)
def test_bad_input_is_one_line(line, cause):
    done = invoke(line)
    assert done.exit_code == 1
    assert cause in done.stderr
