"""`fedbias audit`, by exchanging files."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from command_line import as_json, call

import fedbias


@pytest.fixture(autouse=True)
def fit(tmp_path, monkeypatch):
    """Write two sites' tables and a model near their pooled fit, which is returned."""
    monkeypatch.chdir(tmp_path)
    rows = sm.datasets.fair.load_pandas().data.iloc[::10]
    rows = rows[["age", "educ"]].assign(y=1 * (rows.affairs > 0))
    rows[::2].to_csv("north.csv", index=False)
    rows[1::2].to_csv("south.csv", index=False)
    fit = sm.Logit(rows.y, sm.add_constant(rows[["age", "educ"]])).fit(disp=0)
    model = (fit.params + np.array([0.06, 0, 0]))[::-1].rename(str.capitalize)
    model.to_json("model.json", double_precision=15)
    model.to_csv("model.csv")
    return fit


def replies(model):
    for site in ("north", "south"):
        call(f"describe {site}.csv --target y --model {model} --output {site}.json")
    return f"audit north.json south.json --model {model}"


@pytest.mark.parametrize("form", ["json", "csv"])
def test_two_exchanges(fit, form):
    assert "send the corrected" in call(f"{replies(f'model.{form}')} --corrected 1.{form}").stdout
    found = as_json(f"{replies(f'1.{form}')} --corrected 2.{form}")
    assert found["converged"]
    np.testing.assert_allclose(found["corrected"], fit.params, rtol=1e-6)
    if form == "json":
        written = json.loads(Path("2.json").read_text())
    else:
        written = pd.read_csv("2.csv", index_col=0, dtype=str).value.map(float).to_dict()
    assert list(written) == ["Educ", "Age", "Const"]
    assert list(written.values()) == found["corrected"][::-1]


@pytest.mark.slow
def test_outputs_can_be_written_again():
    command = f"{replies('model.json')} --l2 1/100 --corrected new.json"
    for name in ("a.csv", "a.csv", "a.tex", "a.html", "a.fedbias"):
        printed = call(f"{command} --output {name}").stdout
    assert call("show a.fedbias --figure a.png").stdout == printed
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    wanted = fedbias.audit("model.json", ["north.json", "south.json"], l2=0.01)
    np.testing.assert_allclose(pd.read_csv("a.csv").corrected, wanted.corrected)


@pytest.mark.parametrize(
    ("model", "more", "words"),
    [
        ("model.json", "--corrected ./model.json", "name the same file"),
        ("model.json", "--corrected north.json", "would be lost"),
        ("model.csv", "--corrected north.csv", "would be lost"),
        ("model.csv", "--output model.csv", "name the same file"),
        ("model.csv", "--corrected new.csv --output new.csv", "name the same file"),
        ("model.csv", "--corrected new.json", "end it in .csv"),
        ("model.json", "--corrected new.json north.json", "is given twice"),
        ("model.json", "north.csv", "north.csv"),
        ("model.json", "--l2 -1", "l2"),
    ],
)
def test_a_refusal_touches_no_file(model, more, words):
    command = replies(model)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert words in call(f"{command} {more}", code=1).stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_the_model_must_be_the_one_that_was_answered():
    call(f"{replies('model.json')} --corrected new.json")
    said = call("audit north.json south.json --model new.json", code=1).stderr
    assert "'north' is a reply to another model" in said
    assert "--model" in call("audit north.json south.json", code=1).stderr
