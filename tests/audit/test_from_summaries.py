"""`audit(model, summaries)` against statsmodels and plain Newton on the pooled rows."""

import json
import math

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from matplotlib import pyplot as plt
from scipy import special
from sklearn.datasets import load_diabetes, load_wine
from sklearn.linear_model import LogisticRegression

import fedbias

FAMILIES = {
    "logistic": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
    "least_squares": sm.families.Gaussian(),
}


def real_table(objective):
    """Return rows with the target y, and each row's site; the sites differ in both."""
    if objective == "logistic":
        rows = sm.datasets.fair.load_pandas().data.iloc[::8]
        rows = rows[["age", "children", "religious", "educ"]].assign(y=1 * (rows.affairs > 0))
    elif objective == "poisson":
        rows = sm.datasets.randhie.load_pandas().data.iloc[::20]
        rows = rows[["lncoins", "idp", "physlm", "disea"]].assign(y=rows.mdvis)
    else:
        data = load_diabetes(as_frame=True, scaled=False)
        rows = data.data[["age", "bmi", "bp", "s5"]].assign(y=data.target)
    blurred = rows.y / rows.y.std() + np.random.default_rng(0).normal(size=len(rows))
    return rows, pd.qcut(blurred + rows.iloc[:, 0].rank(pct=True), [0, 0.2, 0.55, 1], labels=False)


def replies(rows, sites, objective, model, **options):
    options = {"target": "y", "model": model, "min_cell": 1} | options
    parts = rows.groupby(np.asarray(sites))
    return [fedbias.describe(part, objective, name=f"s{k}", **options) for k, part in parts]


def exchange(rows, sites, objective, model, l2=0.0, **options):
    return fedbias.audit(model, replies(rows, sites, objective, model, **options), l2)


def settle(rows, sites, objective, model, most, l2=0.0, **options):
    for _ in range(most):
        audit = exchange(rows, sites, objective, model, l2, **options)
        if audit.converged:
            return audit
        model = audit.coefficients
    raise AssertionError(f"{most} exchanges did not converge.")


def pooled(rows, objective, **how):
    design = sm.add_constant(rows.drop(columns="y")).rename(columns={"const": "intercept"})
    return sm.GLM(rows.y, design, FAMILIES[objective]).fit(tol=1e-12, **how)


def fedavg(rows, sites, objective):
    """Return FedAvg's fixed point with exact gradients, in the table's units."""
    design = np.c_[np.ones(len(rows)), rows.drop(columns="y")]
    scaled = np.c_[design[:, 0], (design[:, 1:] - design[:, 1:].mean(0)) / design[:, 1:].std(0)]
    parts = [(scaled[sites == k], rows.y.to_numpy()[sites == k]) for k in range(3)]
    x, mean = np.zeros(design.shape[1]), FAMILIES[objective].link.inverse
    for _ in range(150):
        ends = []
        for features, target in parts:
            ends.append(x.copy())
            for _ in range(5):
                ends[-1] -= 0.1 * (mean(features @ ends[-1]) - target) @ features / len(target)
        x = np.average(ends, axis=0, weights=[len(target) for _, target in parts])
    return np.linalg.lstsq(design, scaled @ x)[0]


@pytest.mark.parametrize("objective", FAMILIES)
def test_two_exchanges_from_half_a_standard_error(objective):
    rows, sites = real_table(objective)
    fit, robust = pooled(rows, objective), pooled(rows, objective, cov_type="HC0")
    drift = fedavg(rows, sites, objective) - fit.params
    model = fit.params + drift * 0.5 / abs(drift / fit.bse).max()

    first = exchange(rows, sites, objective, model)
    assert first.coordinates == tuple(model.index)
    assert abs((first.corrected - fit.params) / fit.bse).max() <= min(0.02, first.error_se + 1e-9)
    np.testing.assert_allclose(first.bias + first.corrected, model)
    np.testing.assert_allclose(first.fit.stderr, fit.bse, rtol=0.03)
    np.testing.assert_allclose(first.fit.robust_stderr, robust.bse, rtol=0.03)
    likelihood = fit.model.loglike(fit.params, scale=1) - fit.model.loglike(model, scale=1)
    assert first.excess_loss == pytest.approx(likelihood / len(rows), rel=0.05)
    assert ("overdispersed" in str(first)) == (objective == "poisson")

    second = exchange(rows, sites, objective, first.coefficients)
    assert second.converged
    assert abs((second.corrected - fit.params) / fit.bse).max() < 1e-3
    frame, exact = second.to_frame(), pooled(rows, objective, use_t=objective == "least_squares")
    for kind, wanted in (("", exact.conf_int()), ("robust_", robust.conf_int())):
        ends = frame[[f"{kind}low", f"{kind}high"]].to_numpy()
        assert (abs(ends - wanted).max(axis=1) < 0.005 * robust.bse).all()
        if objective != "least_squares":
            ratios = frame[[f"ratio_{kind}low", f"ratio_{kind}high"]]
            np.testing.assert_allclose(ratios[1:], np.exp(wanted[1:]), rtol=1e-3)


def test_least_squares_is_exact_from_afar_but_for_its_robust_errors():
    rows, sites = real_table("least_squares")
    fit = pooled(rows, "least_squares")
    audit = exchange(rows, sites, "least_squares", 0 * fit.params)
    assert audit.converged
    np.testing.assert_allclose([audit.corrected, audit.fit.stderr], [fit.params, fit.bse])
    assert np.isnan(audit.fit.robust_stderr).all()
    assert "Robust errors need" in str(audit)
    assert not exchange(rows, sites, "least_squares", 1e9 * fit.params).converged


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("intercept", [True, False])
def test_a_penalty_is_the_objectives(standardize, intercept):
    rows, sites = real_table("logistic")
    rows, options = rows / [10, 1, 1, 10, 1], {"standardize": standardize, "intercept": intercept}
    problem = fedbias.objectives.Logistic(
        rows.assign(site=sites), client="site", target="y", l2=0.05, **options
    )
    wanted = fedbias.predict(objective=problem, noise="none").in_units("original")
    model = dict(zip(wanted.coordinates, wanted.optimum * 1.001, strict=True))
    audit = exchange(rows, sites, "logistic", model, 0.05, **options)
    np.testing.assert_allclose(audit.corrected, wanted.optimum, atol=1e-5)
    np.testing.assert_allclose(audit.fit.stderr, wanted.fit.stderr, rtol=2e-3)
    np.testing.assert_allclose(audit.fit.robust_stderr, wanted.fit.robust_stderr, rtol=2e-3)
    told = replies(rows, sites, "logistic", model, intercept=intercept, standardize=not standardize)
    again = fedbias.audit(model, told, 0.05, standardize=standardize)
    np.testing.assert_allclose(again.corrected, audit.corrected)


def wine():
    data = load_wine(as_frame=True)
    rows = data.data[["alcohol", "ash", "magnesium"]].assign(y=data.target)
    names = [f"{k}:{name}" for k in range(3) for name in ("intercept", *rows.columns[:3])]
    return rows, np.arange(len(rows)) // 50, names  # so most sites lack a class


def test_softmax_with_a_reference_class():
    rows, sites, names = wine()
    fit = sm.MNLogit(rows.y, sm.add_constant(rows.drop(columns="y"))).fit(disp=0)
    model = dict(zip(names, np.r_[np.zeros(4), fit.params.T.to_numpy().ravel()], strict=True))
    audit = exchange(rows, sites, "softmax", model)
    assert audit.converged
    assert audit.norm < 1e-6
    against_first = np.kron([[-1, 1, 0], [-1, 0, 1]], np.eye(4))
    np.testing.assert_allclose(against_first @ audit.corrected, [*model.values()][4:])
    covariance = against_first @ audit.fit.covariance @ against_first.T
    np.testing.assert_allclose(covariance, fit.cov_params(), rtol=1e-6)


def test_softmax_with_a_penalty_from_zero():
    rows, sites, names = wine()
    fit = LogisticRegression(C=1 / 0.01 / len(rows), solver="newton-cg", tol=1e-12)
    fit.fit(rows.drop(columns="y"), rows.y)
    audit = settle(rows, sites, "softmax", dict.fromkeys(names, 0), 8, 0.01, standardize=False)
    wanted = np.c_[fit.intercept_, fit.coef_].ravel()
    assert np.linalg.norm(audit.corrected - wanted) <= audit.error + 1e-6


def test_unlike_sites_with_levels_and_exposures():
    rng, sites = np.random.default_rng(3), np.repeat([0, 1, 2], [90, 150, 60])
    rows = pd.DataFrame({"year": rng.integers(2015, 2025, 300) * (sites > 0) + 2020 * (sites == 0)})
    rows["ward"] = np.where(sites == 2, "b", rng.choice([*"abc"], 300))
    rows["days"] = rng.uniform(1, 9, 300)
    rows["y"] = rng.poisson(rows.days * (1 + (rows.ward == "c")) / 3)
    design = pd.DataFrame({"intercept": 1, "year": rows.year})
    design = design.assign(**{f"ward={level}": 1 * (rows.ward == level) for level in "ac"})
    fit = sm.GLM(rows.y, design, FAMILIES["poisson"], exposure=rows.days).fit()
    model = (fit.params + np.array([0, 0, 0.002, -0.002]))[::-1]
    parts = [rows[sites == 0], rows[sites == 1].iloc[:, ::-1], rows[sites == 2]]
    options = {"target": "y", "exposure": "days", "model": model}
    parts[2] = parts[2].rename(columns=str.upper)
    audit = fedbias.audit(model, [fedbias.describe(part, "poisson", **options) for part in parts])
    assert audit.converged
    assert abs((pd.Series(audit.coefficients) - fit.params) / fit.bse).max() <= audit.error_se


@pytest.mark.parametrize("objective", ["logistic", "poisson"])
@pytest.mark.parametrize("factor", [0, -2, 5])
def test_exchanges_find_the_fit_from_far_off(objective, factor):
    rows, sites = real_table(objective)
    fit = pooled(rows, objective)
    first = exchange(rows, sites, objective, factor * fit.params)
    assert (first.converged, first.error) == (False, math.inf)
    assert np.isnan(first.interval()).all()
    assert "ratio" not in str(first)
    last = settle(rows, sites, objective, first.coefficients, 20)
    assert abs((last.corrected - fit.params) / fit.bse).max() <= last.error_se + 1e-9 <= 0.01


@pytest.mark.parametrize("objective", ["logistic", "poisson", "softmax"])
@pytest.mark.parametrize("whole", [True, False])
def test_separable_classes_never_converge(objective, whole):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"x": rng.normal(size=60), "level": np.arange(60) < (30 if whole else 3)})
    rows = rows.assign(y=~rows.level & (whole | (rng.random(60) < 0.5))) * 1
    prefixes = ("0:", "1:") if objective == "softmax" else ("",)
    model = {prefix + name: 0 for prefix in prefixes for name in ("intercept", "x", "level")}
    for _ in range(45):  # by when round-off hides the gradient
        audit = exchange(rows, np.zeros(60), objective, model)
        assert (audit.converged, audit.error) == (False, math.inf)
        model = audit.coefficients


def random_table(rng, objective):
    """Return features that are normal, heavy-tailed, or mostly zero, and a target."""
    shape = rng.choice([90, 400, 3000]), rng.choice([1, 3, 8])
    tails = ["normal", "student", "lognormal", "rare level", "sparse", "outlier"][rng.integers(6)]
    features = rng.standard_t(3, shape) if tails == "student" else rng.normal(size=shape)
    features = np.exp(features) if tails == "lognormal" else features
    few = np.arange(shape[0]) < rng.integers(4, 30)
    features[:, 0] = {"rare level": few, "sparse": few * features[:, 0]}.get(tails, features[:, 0])
    features[0] *= 30 if tails == "outlier" else 1
    score = features @ (rng.normal(size=shape[1]) / features.std(0)) * rng.choice([0.05, 0.3, 1])
    score = np.clip(score - score.mean(), -6, 4) - rng.choice([0, 2])
    chance = special.expit(score)
    target = rng.binomial(1, chance) if objective == "logistic" else rng.poisson(np.exp(score))
    return pd.DataFrame(features * 10 ** rng.uniform(-2, 2)).add_prefix("x").assign(y=target)


@pytest.mark.filterwarnings("ignore:::statsmodels", "ignore:.*different units")
@pytest.mark.slow
@pytest.mark.parametrize("problems", [80, pytest.param(1500, marks=pytest.mark.study)])
def test_error_against_the_truth(problems):
    ratios, codes = {True: [], False: []}, ["9", "99"]  # counts, which look like missing values
    for seed in range(problems):
        rng, objective = np.random.default_rng(seed), ["logistic", "poisson"][seed % 2]
        rows = random_table(rng, objective)
        fit = pooled(rows, objective)
        if not fit.converged or (fit.bse * rows.std()).max() > 100:
            continue  # separable
        gap = np.linalg.cholesky(fit.cov_params()) @ rng.normal(size=len(fit.bse))
        model = fit.params + gap / abs(gap / fit.bse).max() * 10 ** rng.uniform(-2, 1)
        audit = exchange(rows, np.arange(len(rows)) % 2, objective, model, not_missing=codes)
        miss = audit.corrected - fit.params
        if math.isfinite(audit.error):
            both = np.linalg.norm(miss) / audit.error, abs(miss / fit.bse).max() / audit.error_se
            ratios[audit.converged].append(max(both))
    print({k: (len(v), sum(r > 1 for r in v), max(v)) for k, v in ratios.items()})
    assert min(map(len, ratios.values())) > problems / 10
    assert max(ratios[True]) <= 1
    assert np.mean(np.array(ratios[False]) <= 1) >= 0.99


@pytest.fixture(scope="module")
def case():
    rows, sites = real_table("logistic")
    rows = rows.rename(columns={"educ": "<b>$50%_x"})
    model = pooled(rows, "logistic").params * 1.02
    return rows, sites, model, replies(rows, sites, "logistic", model)


def test_a_result_like_any_other(case, tmp_path):
    audit = fedbias.audit(*case[2:])
    audit.save(tmp_path / "audit")
    loaded = fedbias.load(tmp_path / "audit")
    assert (str(loaded), loaded.coefficients) == (str(audit), audit.coefficients)
    shown = json.loads(json.dumps(audit.to_dict(), allow_nan=False))
    assert shown["ratio"] == [None, *np.exp(audit.corrected[1:])]
    assert (shown["converged"], shown["error"]) == (audit.converged, audit.error)
    assert r"\$50\%\_x" in audit.to_latex(columns=["odds ratio", "95% interval"])
    fedbias.write_html(audit, tmp_path / "audit.html")
    page = (tmp_path / "audit.html").read_text("utf-8")
    assert "<img" in page
    assert "<b>" not in page


def test_the_figures(case):
    audit = fedbias.audit(*case[2:])
    ax = fedbias.plot.forest(audit, units="standard_errors")
    drawn = {child.get_gid(): child for child in ax.get_children()}
    np.testing.assert_allclose(drawn["bias"].get_xdata(), audit.bias / audit.fit.stderr)
    widths = np.ptp(drawn["bias interval"].get_segments(), axis=1)[:, 0]
    np.testing.assert_allclose(widths, 2 * audit.error_se)
    lost = fedbias.audit(np.ones(3), lambda x: (np.cos(x).sum(), -np.sin(x)))
    assert "not known" in fedbias.plot.forest(lost).get_legend().get_texts()[0].get_text()
    plt.close("all")


def test_replies_that_do_not_belong_together(case):
    rows, sites, model, good = case
    for last, words in [
        (replies(rows, sites, "logistic", model * 1.001)[2], "'s2' is a reply to another model"),
        (replies(rows, sites, "logistic", None)[2], "'s2' was made without a model"),
        (replies(rows, sites, "poisson", model)[2], "'s2' has objective='poisson'"),
        (good[0], "'s0' is given twice"),
    ]:
        with pytest.raises(fedbias.DataError, match=words):
            fedbias.audit(model, [*good[:2], last])


def test_collinear_features_need_a_penalty(case):
    rows, sites, model, _ = case
    rows, model = rows.assign(months=12 * rows.age), {**model, "months": 0}
    with pytest.raises(fedbias.DataError, match="collinear"):
        exchange(rows, sites, "logistic", model)
    found = settle(rows, sites, "logistic", model, 6, l2=0.1).coefficients
    assert found["age"] == pytest.approx(12 * found["months"], rel=1e-6)


def test_options_of_the_other_kind_of_audit(case):
    for given, options in [(case[3], {"thorough": True}), (abs, {"l2": 0.1}), (None, {})]:
        with pytest.raises(fedbias.SettingError, match="summaries"):
            fedbias.audit(case[2], given, **options)
