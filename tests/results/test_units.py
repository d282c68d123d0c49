"""Every output states its units, and conversions go both ways."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from job_support import SMALL, assert_same, logistic, patients

import fedbias

PROBLEM = {"objective": logistic(), "step_size": 0.2, "local_steps": 2, "algorithm": "fedavg"}
RUN = SMALL | PROBLEM | {"noise": None, "rounds": 200}
CALLS = {
    "run": lambda: fedbias.run(**RUN, moments=True),
    "predict": lambda: fedbias.predict(**PROBLEM),
    "debias": lambda: fedbias.debias(**RUN, orders=(1,)),
    "forecast": lambda: fedbias.forecast(**PROBLEM, rounds=9, chains=7, parts=False),
}


@pytest.fixture(scope="module", params=CALLS)
def result(request):
    return CALLS[request.param]()


@pytest.mark.slow
def test_the_way_back_is_exact_also_from_a_file(result, tmp_path):
    original = result.in_units("original")
    original.save(tmp_path / "result")
    for converted in (original, fedbias.load(tmp_path / "result")):
        assert_same(converted.in_units("working"), result.in_units("working"))
        assert_same(converted.in_units("working").bias, result.bias)
        assert_same(converted.in_units("original"), original)


def test_original_units_give_the_same_scores(result):
    features = patients()[["age", "dose"]].to_numpy()
    working = fedbias.data.read(patients(), client="site", target="sick").features
    original = result.in_units("original")
    for name in ("optimum", "bias"):
        intercept, *slopes = getattr(original, name)
        scores = np.sort(intercept + features @ slopes)
        np.testing.assert_allclose(scores, np.sort(working @ getattr(result, name)), atol=1e-12)


@pytest.mark.parametrize(("units", "words"), [("working", "optimiser's"), ("original", "table's")])
def test_every_output_states_its_units(result, units, words, tmp_path):
    shown = result.in_units(units)
    parts = [shown, *getattr(shown, "levels", ()), getattr(shown, "prediction", None) or shown]
    assert {part.units for part in parts} == {part.to_dict()["units"] for part in parts} == {units}
    assert set(shown.to_frame().units) == {units}
    assert f"{words} units" in repr(shown)
    fedbias.write_csv(shown, tmp_path / "table.csv")
    assert f'"{units}"' in (tmp_path / "table.csv").read_text()


@pytest.mark.parametrize("asked", [{}, {"units": "original"}, {"units": "working"}])
def test_a_named_coefficient_has_the_printed_units(result, asked, tmp_path):
    matrix = np.eye(3) if asked.get("units") == "working" else result.fit.to_original
    stderr = np.sqrt(np.diag(matrix @ result.fit.covariance @ matrix.T))
    fedbias.write_csv(result, tmp_path / "table.csv", **asked)
    frames = result.to_frame(**asked), pd.read_csv(tmp_path / "table.csv")
    for found in (*frames, result.to_dict(**asked)):
        np.testing.assert_allclose(found["optimum"], matrix @ result.optimum)
        np.testing.assert_allclose(found["bias"], matrix @ result.bias)
        np.testing.assert_allclose(found["bias_over_se"], matrix @ result.bias / stderr)
    row = next(line for line in result.to_text(**asked).splitlines() if line.startswith("age"))
    assert float(row.split()[1]) == pytest.approx((matrix @ result.optimum)[1], rel=5e-3)
    assert result.units == "working"


def test_totals_and_verdicts_do_not_depend_on_the_units(result):
    usual, working = result.to_dict(), result.to_dict("working")
    assert (
        usual["verdict"] == working["verdict"] == result.in_units("original").to_dict()["verdict"]
    )
    assert all(words in usual["verdict"] for words in ("pooled fit", "of 36 rows"))
    for name in {"norm", "mse", "rmse", "break_even_rounds", "variance_ratio"} & usual.keys():
        assert usual[name] == working[name] == getattr(result, name)


def test_there_is_one_break_even():
    # It takes some dozens of chains to see that a cure adds variance.
    problem = RUN | {"local_steps": 6, "chains": 64, "compile": "auto"}
    cured = fedbias.debias(**problem | {"step_size": 0.1}, orders=(1,))
    own = cured.in_units("original")
    assert 0 < own.break_even_rounds == cured.break_even_rounds < np.inf
    assert own.variance_ratio == cured.variance_ratio


@pytest.mark.slow
def test_a_sweep_and_an_expansion_state_their_units():
    assert set(fedbias.sweep(**PROBLEM, noise="none").units) == {"original"}
    assert set(fedbias.sweep(noise="none").units) == {"working"}
    law = fedbias.expand(objective=fedbias.objectives.LogCosh(dim=2), local_steps=1)
    assert {law.to_dict()["units"], *law.to_frame().units} == {"working"}
    assert "optimiser's units" in repr(law)


@pytest.mark.slow
def test_a_law_with_a_pooled_fit_is_shown_in_the_tables_units():
    problem = {"objective": logistic(), "algorithm": "fedavg", "local_steps": 2, "noise": "none"}
    exact = fedbias.predict(**problem, step_size=1e-3)
    law = dataclasses.replace(fedbias.expand(**problem), fit=exact.fit)
    rows = law.to_frame().assign(part=lambda terms: terms.value * 1e-3**terms.step_order)
    summed = rows.groupby("coordinate", sort=False).part.sum()
    np.testing.assert_allclose(summed, exact.to_frame().bias, rtol=1e-5)
    assert f"bias[age] = {law.in_units('original').formula(1)}" in repr(law)


def test_a_file_that_kept_no_way_back_says_so(result):
    released = dataclasses.replace(result.in_units("original"), _working=None)
    with pytest.raises(fedbias.SettingError, match="no way back"):
        released.in_units("working")
