"""What a site's summary costs, and how near a plan from summaries comes to the pooled rows."""

import dataclasses
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import problems
from fedbias.objectives import LeastSquares, Logistic, Softmax
from harness import report

import fedbias

WIDTH, SITES = 10, 100
METHOD = {"algorithm": "fedavg", "local_steps": 10}
RUNS = METHOD | {"rounds": 50, "chains": 64, "parts": False}


def seconds(work, *arguments, **options):
    """Return the least of three timings."""
    found = []
    for _ in range(3):
        start = time.perf_counter()
        work(*arguments, **options)
        found.append(time.perf_counter() - start)
    return min(found)


def made_up(rows, seed=0, spread=None):
    """Return a site of normal features; with a `spread`, of log-normal ones."""
    rng = np.random.default_rng(seed)
    normal = rng.normal(size=(rows, WIDTH)) + 0.3 * rng.normal(size=WIDTH)
    ill = rng.logistic(size=rows) < normal @ np.linspace(-0.5, 0.5, WIDTH) + rng.normal()
    values = normal if spread is None else np.exp(spread * normal)
    return pd.DataFrame(values.round(4)).add_prefix("x").assign(y=ill.astype(int))


def describe(_):
    report.header("Rows of a CSV file", "read, s", "describe, s", "Ratio")
    with tempfile.TemporaryDirectory() as folder:
        for rows in (10_000, 1_000_000):
            made_up(rows).to_csv(path := Path(folder, "site.csv"), index=False)
            read = seconds(fedbias.data.read, path, target="y", outcome="binary", clients=1)
            described = seconds(fedbias.describe, path, target="y")
            ratio = report.at_most(described / read, 1.5)
            report.row(f"{rows:,}", report.figure(read), report.figure(described), ratio)


def sites(_):
    def plan(summaries):
        fedbias.forecast(objective=Logistic(summaries, l2=0.1), **RUNS, step_size=0.1)

    small = [fedbias.describe(made_up(10_000, seed), target="y") for seed in range(SITES)]
    # A site's size enters a summary only through its counts. These share no factor with the old.
    large = [
        dataclasses.replace(s, counts=[100 * s.counts[0] + 1, 100 * s.counts[1] - 1]) for s in small
    ]
    times = [seconds(plan, summaries) for summaries in (small, large)]
    report.header("Sites", "Forecast for 10,000 rows each, s", "For a million each, s", "Ratio")
    report.row(SITES, *map(report.figure, times), report.at_most(times[1] / times[0], 1.1))


def quartiles(table, column):
    return table.assign(site=pd.qcut(table[column].rank(method="first"), 4, labels=False))


def tables(heart):
    """Yield a name, a model, and a table with the columns "site" and "y"."""
    from sklearn.datasets import load_breast_cancer, load_diabetes
    from statsmodels.datasets import anes96, fair, randhie

    if heart:
        rows = pd.read_csv(heart, usecols=[*problems.HEART_FEATURES.split(","), "site", "disease"])
        yield "heart", Logistic, rows.assign(y=rows.pop("disease") > 0)
    rows = randhie.load_pandas().data
    site = rows.pop("lncoins").round(1)
    yield "health insurance", Logistic, rows.assign(y=rows.pop("mdvis") > 0, site=site)
    rows = fair.load_pandas().data
    yield "affairs", Logistic, rows.assign(y=rows.pop("affairs") > 0, site=rows.pop("religious"))
    rows = anes96.load_pandas().data.rename(columns={"PID": "y"})
    asked = ["TVnews", "selfLR", "ClinLR", "DoleLR", "age", "educ", "income", "y"]
    yield "election", Softmax, quartiles(rows[asked], "educ")
    rows = load_diabetes(as_frame=True, scaled=False).frame.rename(columns={"target": "y"})
    yield "diabetes", LeastSquares, quartiles(rows, "age")
    rows = load_breast_cancer(as_frame=True).frame.rename(columns={"target": "y"})
    yield "breast cancer", Logistic, quartiles(rows, "mean texture")
    skewed = [made_up(500, seed, spread=1.5).assign(site=seed) for seed in range(4)]
    yield "log-normal", Logistic, pd.concat(skewed, ignore_index=True)


def drift_error(plan, truth):
    found, true = (
        fedbias.run(objective=each, **METHOD, noise="none", step_size=0.1).bias
        for each in (plan, truth)
    )
    return np.linalg.norm(found - true) / np.linalg.norm(true)


def accuracy(options):
    report.header("Table", "Model", "Drift, l2=0.1", "Drift, l2=0.01", "Error at the tuned step")
    for name, model, table in tables(options.heart):
        parts = (rows for _, rows in table.groupby("site"))
        asked = {"client": "site", "target": "y"}
        summaries = [fedbias.describe(rows, model, **asked, min_cell=1) for rows in parts]
        pairs = [(model(summaries, l2=l2), model(table, **asked, l2=l2)) for l2 in (0.1, 0.01)]
        planned, best = (fedbias.tune(objective=each, **RUNS).settings for each in pairs[0])
        found, least = (
            fedbias.forecast(objective=pairs[0][1], **RUNS, step_size=s["step_size"]).rmse
            for s in (planned, best)
        )
        errors = (f"{drift_error(*pair):.0%}" for pair in pairs)
        report.row(name, model.__name__, *errors, f"{found / least - 1:+.1%}")


ROWS = {"describe": describe, "sites": sites, "accuracy": accuracy}


def main(options, rows):
    for name in rows:
        ROWS[name](options)
