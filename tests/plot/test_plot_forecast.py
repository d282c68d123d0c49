"""The figure of a run's error and its parts."""

import numpy as np
import pytest
from finite_runs import LOGISTIC, QUADRATIC
from matplotlib.figure import Figure

import fedbias

SETTINGS = QUADRATIC | {"step_size": 0.1, "rounds": 60, "chains": 100}


def drawn(result, units=None):
    ax = fedbias.plot.forecast(result, units=units, ax=Figure().subplots())
    lines = {line.get_gid(): np.asarray(line.get_ydata(), float) for line in ax.lines}
    return lines, [text.get_text() for text in ax.get_legend().get_texts()]


def test_the_lines_are_the_curve_and_what_is_only_noise_is_left_out():
    f = fedbias.forecast(**SETTINGS)
    curve, (lines, _) = f.curve(), drawn(f)
    np.testing.assert_array_equal(lines["rmse"], curve.rmse)
    np.testing.assert_array_equal(lines["stationary bias"], curve.stationary_bias)
    np.testing.assert_array_equal(lines["spread between runs"], curve["std"])
    np.testing.assert_array_equal(lines["what is left of the start"][:5], curve.transient[:5])
    assert np.isnan(lines["what is left of the start"][-1])


def test_a_tuning_shows_its_target_and_says_which_parts_are_absent():
    still = SETTINGS | {"algorithm": "scaffold", "noise": "none"}
    lines, legend = drawn(fedbias.tune(**still, target=0.01))
    assert lines["target"].tolist() == [0.01, 0.01]
    assert "spread between runs (none)" in legend
    assert any(text.startswith("stationary bias (under ") for text in legend)


@pytest.mark.parametrize("rounds", [1, 5])
def test_an_unsplit_bias_is_one_line(rounds):
    settings = {"objective": "quadratic", "noise": "none", "local_steps": 1, "start": 1, "tail": 1}
    lines, _ = drawn(fedbias.forecast(**settings, step_size=2.5, rounds=rounds))
    wanted = 1.5 ** np.arange(1, rounds + 1)
    np.testing.assert_allclose(lines["bias, with what is left of the start"], wanted)


def test_a_table_is_drawn_in_standard_errors():
    t = fedbias.tune(objective=LOGISTIC, noise="none", step_size=0.5, tail=1, target_se=0.2)
    lines, _ = drawn(t, "standard_errors")
    assert lines["worst"][-2] > lines["target"][0] == 0.2 > lines["worst"][-1]
    with pytest.raises(fedbias.SettingError, match="needs a table"):
        drawn(fedbias.forecast(**SETTINGS, parts=False), "standard_errors")


def test_another_result_is_refused():
    with pytest.raises(fedbias.SettingTypeError, match="forecast or tune"):
        fedbias.plot.forecast(np.zeros(3))


def test_several_forecasts_are_drawn_against_rows_and_labelled_by_what_differs():
    settings = {"objective": LOGISTIC, "local_steps": 2, "step_size": 0.2, "chains": 5}
    settings |= {"evaluate": lambda x: {"a": x[0], "$b$": x[1]}, "rounds": 3, "parts": False}
    runs = [fedbias.forecast(**settings, schedule=name) for name in ("constant", "cosine")]
    ax = fedbias.plot.forecast(runs, metric="$b$", x="rows", ax=Figure().subplots())
    for line, run in zip(ax.lines, runs, strict=True):
        assert list(line.get_xdata()) == [48, 96, 144]
        assert line.get_ydata()[-1] == run.metrics["$b$"]
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert (labels, ax.get_ylabel()) == (["schedule=constant", "schedule=cosine"], r"\$b\$")
    assert drawn(runs[0])[0]["a"][-1] == runs[0].metrics["a"]
    assert drawn({"mine": runs[1]}, "working")[0]["mine"][-1] == runs[1].rmse
    with pytest.raises(fedbias.SettingError, match="metric must be"):
        fedbias.plot.forecast(runs, metric="loss")


def test_an_explanation_has_a_bar_for_each_change():
    e = fedbias.explain(**SETTINGS | {"noise": "none", "rounds": 4})
    ax = fedbias.plot.explanation(e, ax=Figure().subplots())
    assert [bar.get_width() for bar in ax.patches] == e.table.difference[1:].tolist()
    assert [text.get_text() for text in ax.get_yticklabels()] == e.table.index[1:].tolist()
