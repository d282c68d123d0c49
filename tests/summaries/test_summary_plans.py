"""A plan from summaries, held against the same question on the pooled rows."""

import dataclasses
import json

import numpy as np
import pytest
import statsmodels.api as sm
from command_line import as_json, call
from fedbias.objectives import LeastSquares, Logistic, Poisson
from site_tables import FEATURES, MODELS, SIZES, described, drift, patients, pooled

import fedbias
from fedbias import DataError, SettingError, describe

TABLE = patients()
EAST, SOUTH = TABLE.site == "east", TABLE.site == "south"


def gap(found, truth):
    return np.linalg.norm(found - truth) / np.linalg.norm(truth)


def compared(table, objective="logistic", **options):
    plan = MODELS[objective][0](described(table, objective), **options)
    return drift(plan), drift(pooled(table, objective, **options))


@pytest.mark.slow_beyond(1)
@pytest.mark.parametrize("options", [{}, {"l2": 0.1, "weights": "equal"}, {"intercept": False}])
def test_least_squares_is_exact(options):
    table = TABLE.assign(age=TABLE.age - 50, dose=TABLE.dose - 2)
    plan, truth = compared(table, "least_squares", **options)
    assert plan.coordinates == truth.coordinates
    assert gap(plan.drift, truth.drift) < 1e-8
    np.testing.assert_allclose(plan.fit.to_original, truth.fit.to_original)
    if "weights" not in options:
        np.testing.assert_allclose(plan.fit.stderr, truth.fit.stderr)


@pytest.mark.slow_beyond(1)
@pytest.mark.parametrize("objective", ["logistic", "softmax"])
def test_the_drift_and_the_standard_errors_are_near_those_of_the_rows(objective):
    plan, truth = compared(TABLE, objective, l2=0.02)
    assert plan.coordinates == truth.coordinates
    assert gap(plan.drift, truth.drift) < 0.15
    np.testing.assert_allclose(plan.fit.stderr, truth.fit.stderr, rtol=0.05)


def test_columns_may_come_in_another_order_or_case():
    summaries = described(TABLE)
    shouted = TABLE[EAST].assign(arm=TABLE.arm.str.upper()).rename(columns=str.upper)
    other = describe(shouted, target="ill", features=FEATURES[::-1], name="east")
    first, second = (
        fedbias.data.read([own, *summaries[1:]], outcome="binary") for own in (summaries[0], other)
    )
    assert first.coordinates == second.coordinates
    np.testing.assert_allclose(first.features, second.features, atol=1e-9)


@pytest.mark.slow_beyond(1)
@pytest.mark.parametrize(
    ("objective", "table"),
    [
        ("least_squares", TABLE[~(EAST & (TABLE.arm == "control"))]),
        ("least_squares", TABLE.assign(dose=TABLE.dose.mask(EAST, 2.0))),
        ("least_squares", TABLE.assign(arm=TABLE.arm.mask(SOUTH, "sham"))),
        ("logistic", TABLE[~(EAST & (TABLE.ill == "yes"))]),
        ("softmax", TABLE[~(EAST & (TABLE.kind == "a"))]),
    ],
)
def test_a_site_may_lack_a_level_or_a_class_or_have_a_constant_column(objective, table):
    plan, truth = compared(table, objective, l2=0.02)
    assert plan.coordinates == truth.coordinates
    assert gap(plan.drift, truth.drift) < (1e-8 if objective == "least_squares" else 0.15)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"features": ["age", "arm", "score"]}, "'west' has other features.*'dose'.*'score'"),
        ({"target": "kind", "positive": "a"}, "'west' has target='kind'"),
        ({"positive": "no"}, "positive at 'west'|negative at 'west'"),
        ({"objective": "softmax"}, "'west' has objective='softmax'"),
        ({"name": "NORTH"}, "'north' is given twice"),
    ],
)
def test_a_summary_that_does_not_fit_is_named(options, words):
    asked = {"target": "ill", "features": FEATURES, "name": "west"} | options
    with pytest.raises(DataError, match=words):
        Logistic([*described(TABLE), describe(patients(1)[:200], **asked)])


def test_a_file_is_known_under_another_name(tmp_path):
    for name in ("east.json", "copy.txt"):
        describe(TABLE[EAST], target="ill", features=FEATURES).save(tmp_path / name)
    assert Logistic(tmp_path / "copy.txt").site_rows.tolist() == [150]
    with pytest.raises(DataError, match="'east' is given twice, the second time as 'copy'"):
        Logistic([tmp_path / "east.json", tmp_path / "copy.txt"])


@pytest.mark.parametrize(("column", "factor"), [("age", 12), ("dose", 0.001), ("age", 2.2)])
def test_other_units_are_pointed_out(column, factor):
    table = TABLE.assign(**{column: TABLE[column].mask(SOUTH, TABLE[column] * factor)})
    with pytest.warns(fedbias.DataWarning, match=f"'{column}'.*units: it is [^']* at 'south', but"):
        Logistic(described(table))


def test_poisson_is_refused_by_name():
    with pytest.raises(DataError, match="Poisson model cannot be planned"):
        Poisson(described(TABLE, "poisson"))


def test_what_the_sites_settled_cannot_be_changed():
    summaries = described(TABLE)
    assert Logistic(tuple(summaries[:2]), target="ILL").site_rows.tolist() == [150, 400]
    for option in ({"features": "age"}, {"target": "kind"}, {"client": [1, 2]}, {"clients": 2}):
        with pytest.raises(SettingError, match=f"{next(iter(option))}= does not apply"):
            Logistic(summaries, **option)
    with pytest.raises(DataError, match="objective='logistic'"):
        LeastSquares(summaries)


def test_errors_weights_and_epochs_follow_the_true_counts_and_the_cost_does_not():
    summaries = described(TABLE)
    larger = [dataclasses.replace(s, counts=[10_000 * n for n in s.counts]) for s in summaries]
    small, large = Logistic(summaries), Logistic(larger)
    assert large.sizes.tolist() == small.sizes.tolist()
    np.testing.assert_allclose(large.weights, np.divide([*SIZES.values()], 800))
    np.testing.assert_allclose(drift(small).fit.stderr, 100 * drift(large).fit.stderr)
    one_pass = {"local_steps": fedbias.Epochs(1), "noise": fedbias.noise.Minibatch(50)}
    run = fedbias.forecast(objective=small, **one_pass, rounds=2, chains=2, parts=False)
    assert run.rows == 2 * 800


@pytest.mark.slow
@pytest.mark.parametrize(
    ("verb", "settings"),
    [
        (fedbias.predict, {}),
        (fedbias.run, {"chains": 4, "rounds": 30, "compile": False}),
        (fedbias.debias, {"noise": "none", "orders": (1,)}),
        (fedbias.forecast, {"rounds": 10, "chains": 4, "parts": False, "compile": False}),
        (fedbias.tune, {"rounds": 10, "noise": "none", "compile": False}),
    ],
)
def test_a_plan_says_that_it_is_one_and_shows_no_coefficient(verb, settings, tmp_path):
    plan = Logistic(described(TABLE), l2=0.1)
    found = verb(objective=plan, algorithm="fedavg", step_size=0.5, local_steps=3, **settings)
    found.save(tmp_path / "plan")
    found = fedbias.load(tmp_path / "plan")
    fedbias.write_html(found, tmp_path / "plan.html")
    shown = [str(found), found.to_latex(), (tmp_path / "plan.html").read_text("utf-8")]
    assert all("summaries" in text and "odds ratio" not in text for text in shown)
    assert "going by its sites' summaries" in found.to_dict()["verdict"]
    shown += [json.dumps(found.to_dict()), found.to_frame().to_csv()]
    intercept = getattr(found, "forecast", found).in_units("original").optimum[0]
    assert not any(f"{intercept:.9f}"[:6] in text for text in shown)


@pytest.mark.slow
def test_the_command_line_plans_from_a_folder_for_each_site(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, rows in TABLE.groupby("site"):
        (tmp_path / name).mkdir()
        rows[[*FEATURES, "score"]].to_csv(f"{name}/rows.csv", index=False)
        words = "--objective least_squares --target score"
        call(f"describe {name}/rows.csv {words} --output {name}/summary.json")
    method = "--algorithm fedavg --batch-size full --local-steps 5"
    truth = drift(pooled(TABLE, "least_squares")).to_dict()["bias_over_se"]
    expanded = " ".join(f"{name}/summary.json" for name in SIZES)
    for verb, files in (("predict", "*/summary.json"), ("run", expanded)):
        found = as_json(f"{verb} --data {files} {method} --step-size 0.2")
        assert found["bias_over_se"] == pytest.approx(truth)
        assert [client["name"] for client in found["fit"]["report"]["clients"]] == list(SIZES)
    for verb in ("debias", "forecast --rounds 5", "tune --rounds 5", "sweep --step-size 0.1,0.2"):
        assert "rests on the sites' summaries" in call(f"{verb} --data {expanded} {method}").stdout
    rows = as_json(f"sweep --data {expanded} {method} --step-size 0.2")["rows"]
    assert [row["bias_over_se"] for row in rows] == pytest.approx(truth)
    assert {row["optimum"] for row in rows} == {None}


def real_table(name):
    rows = getattr(sm.datasets, name).load_pandas().data
    target, site = {"fair": ("affairs", "religious"), "randhie": ("mdvis", "lncoins")}[name]
    return rows.drop(columns=[target, site]).assign(y=rows[target] > 0, site=rows[site].round(1))


@pytest.mark.slow
@pytest.mark.study_beyond(1)
@pytest.mark.parametrize("name", ["fair", "randhie"])
def test_on_a_real_table_the_drift_and_the_tuned_step_hold(name):
    table = real_table(name)
    summaries = [describe(rows, client="site", target="y") for _, rows in table.groupby("site")]
    plan, truth = Logistic(summaries, l2=0.1), Logistic(table, client="site", target="y", l2=0.1)
    assert gap(drift(plan).drift, drift(truth).drift) < 0.15
    run = {"algorithm": "fedavg", "local_steps": 5, "rounds": 30, "chains": 32, "compile": False}
    planned, best = (fedbias.tune(objective=each, **run, parts=False) for each in (plan, truth))
    step_size = planned.settings["step_size"]
    found = fedbias.forecast(objective=truth, **run, step_size=step_size, parts=False)
    assert found.rmse < 1.1 * best.forecast.rmse
