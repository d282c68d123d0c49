"""What a site's summary holds, what it holds back, and its file."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from command_line import call
from site_tables import FEATURES, MODELS, described, patients

import fedbias
from fedbias import DataError, describe
from fedbias.data import SiteSummary

TABLE = patients().query("site == 'east'").reset_index(drop=True)
ASKED = {"target": "ill", "features": FEATURES, "name": "east"}
MODEL = {"intercept": -2.0, "age": 0.03, "dose": 0.2, "arm=drug": -0.5, "arm=sham": 0.1}


def entries(table):
    return pd.get_dummies(table[FEATURES], dtype=float)


def test_the_moments_are_those_of_each_class():
    table = TABLE.assign(age=TABLE.age.mask(TABLE.index < 7))
    summary, complete = describe(table, **ASKED), table.dropna()
    assert (summary.rows, summary.dropped, summary.classes) == (143, 7, [["no"], ["yes"]])
    assert summary.columns == {"age": [], "dose": [], "arm": ["control", "drug", "sham"]}
    for k, (_, rows) in enumerate(entries(complete).groupby(complete.ill)):
        assert summary.counts[k] == len(rows)
        np.testing.assert_allclose(summary.means[k], rows.mean())
        np.testing.assert_allclose(summary.covariances[k], rows.cov(ddof=0), atol=1e-12)


def test_a_small_class_has_no_covariance_of_its_own():
    table = TABLE.assign(ill=np.where(TABLE.index < 5, "yes", "no"))
    summary = describe(table, **ASKED)
    assert len(summary.covariances) == 1
    np.testing.assert_allclose(summary.covariance, entries(table).cov(ddof=0), atol=1e-12)


@pytest.mark.parametrize(
    ("objective", "family"),
    [("logistic", "Binomial"), ("least_squares", "Gaussian"), ("poisson", "Poisson")],
)
def test_the_sums_at_a_model_are_those_of_statsmodels(objective, family):
    (summary,) = described(TABLE, objective, model=MODEL)
    target, values = TABLE[MODELS[objective][1]], entries(TABLE)
    target = target.eq("yes") if objective == "logistic" else target
    design = sm.add_constant(values - values.mean())
    slopes = np.array([0.03, 0.2, 0, -0.5, 0.1])
    at = np.r_[-2 + values.mean() @ slopes, slopes]
    peer = sm.GLM(target.astype(float), design, family=getattr(sm.families, family)())
    each = peer.score_obs(at, scale=1.0)
    np.testing.assert_allclose(summary.sums.gradient, -each.sum(0))
    np.testing.assert_allclose(summary.sums.squared_gradients, each.T @ each)
    np.testing.assert_allclose(summary.sums.hessian, -peer.hessian(at, scale=1.0), atol=1e-9)


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (TABLE.assign(ill=np.where(TABLE.index < 2, "no", "yes")), "2 rows.*'ill' is 'no'"),
        (TABLE.assign(arm=TABLE.arm.mask(TABLE.index == 0, "rare")), "1 row.*'arm' is 'rare'"),
        (TABLE.assign(dose=1.0 * (TABLE.index > 1)), "2 rows in which 'dose' differs"),
        (TABLE.iloc[:14].assign(ill=["no", "yes"] * 7), "14 complete rows for 5 coefficients"),
    ],
)
def test_a_small_cell_is_refused_unless_the_site_allows_it(table, words):
    with pytest.raises(DataError, match=f"'east'.*{words}.*min_cell=1"):
        describe(table, **ASKED)
    assert describe(table, **ASKED, min_cell=1).rows == len(table)


def test_a_model_that_singles_out_a_row_is_refused():
    # Only the oldest patient is near this model's boundary, so the Hessian is that row's square.
    model = dict.fromkeys(MODEL, 0.0) | {"intercept": -50 * TABLE.age.max(), "age": 50.0}
    with pytest.raises(DataError, match=r"'east' cannot answer.*min_cell=1"):
        describe(TABLE, **ASKED, model=model)
    summary = describe(TABLE, **ASKED, model=model, min_cell=1)
    shown = summary.mean[0] + summary.sums.hessian[0, 1] / summary.sums.hessian[0, 0]
    assert shown == pytest.approx(TABLE.age.max())


def test_the_file_holds_no_row_no_path_and_no_other_text(tmp_path):
    source = tmp_path / "secret ward.csv"
    rows = TABLE.assign(remark="secret").to_csv(index=False)
    source.write_text(f"secret title\n\n{rows}")
    describe(source, target="ill", features=FEATURES, model=MODEL).save(tmp_path / "east.json")
    text = (tmp_path / "east.json").read_text()
    assert "secret" not in text
    assert tmp_path.name not in text
    assert not any(f"{age:.12f}"[:9] in text for age in TABLE.age)


@pytest.mark.parametrize("objective", MODELS)
def test_a_file_gives_back_every_bit(objective, tmp_path):
    (summary,) = described(TABLE, objective)
    fedbias.save(summary, path := tmp_path / "east.json")
    assert fedbias.load(path).to_dict() == summary.to_dict()
    # As an editor, or the shell of Windows, may write it.
    content = json.loads(path.read_text()) | {"name": "Zürich"}
    path.write_text(json.dumps(content, indent=4, sort_keys=True), "utf-16")
    assert SiteSummary.load(path).to_dict() == summary.to_dict() | {"name": "Zürich"}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda text: text[:500], "east.json is not a readable site summary"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "'east'.*newer.*Upgrade"),
        (lambda text: text.replace('"dropped": 0', '"dropped": 1'), "'east'.*damaged.*checksum"),
        (lambda text: text.replace('"means"', '"mean"'), "'east'.*damaged.*lacks 'means'"),
        (lambda text: text.replace('"means": [[', '"means": [[NaN, '), "'east'.*damaged"),
        (lambda text: json.dumps(MODEL), "east.json is not a site summary"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(change, words, tmp_path):
    (path := tmp_path / "east.json").write_text(change(describe(TABLE, **ASKED).to_json()))
    with pytest.raises(DataError, match=words):
        fedbias.objectives.Logistic([path])


def test_a_summary_replaces_only_a_summary(tmp_path):
    summary, other = describe(TABLE, **ASKED), tmp_path / "model.json"
    for _ in range(2):
        summary.save(tmp_path / "east.json")
    other.write_text("{}")
    with pytest.raises(fedbias.StorageError, match="would be lost"):
        summary.save(other)
    assert other.read_text() == "{}"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"objective": "logistc"}, "did you mean 'logistic'"),
        ({"featurs": "age"}, "did you mean 'features'"),
        ({"min_cell": 0}, "min_cell"),
        ({"client": "arm", "features": "age"}, "a summary is of one"),
        ({"model": {"intercept": 0.0, "age": 0.1}}, "'east' does not fit the model.*'dose'"),
        ({"model": MODEL | {"height": 1.0}}, "The model has 'height'"),
    ],
)
def test_bad_input(options, words):
    with pytest.raises(fedbias.FedbiasError, match=words):
        describe(TABLE, **ASKED | options)


@pytest.mark.slow
def test_the_command_does_not_wait_for_torch(tmp_path):
    TABLE[[*FEATURES, "ill"]].to_csv(path := tmp_path / "rows.csv", index=False)
    command = [sys.executable, "-Ximporttime", "-m", "fedbias", "describe", path, "--target=ill"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "pandas" in imports
    assert "torch" not in imports


def test_the_command_writes_or_prints_the_same_summary(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("rows.csv", index=False)
    pd.Series(MODEL).to_csv("model.csv")
    words = "--target ill --features age,dose,arm --name east --model model.csv"
    assert "150 rows" in call(f"describe rows.csv {words} --output east.json").stdout
    expected = describe("rows.csv", **ASKED, model=MODEL).to_dict()
    assert json.loads((tmp_path / "east.json").read_text()) == expected
    assert json.loads(call(f"describe --data rows.csv {words}").stdout) == expected
    assert "--min-cell 1" in call(f"describe rows.csv {words} --min-cell 80", code=1).stderr
    assert "would be lost" in call(f"describe rows.csv {words} --output rows.csv", code=1).stderr
