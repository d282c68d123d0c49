"""A table of three unlike sites, and their summaries."""

import numpy as np
import pandas as pd

import fedbias

MODELS = {
    "logistic": (fedbias.objectives.Logistic, "ill"),
    "least_squares": (fedbias.objectives.LeastSquares, "score"),
    "softmax": (fedbias.objectives.Softmax, "kind"),
    "poisson": (fedbias.objectives.Poisson, "visits"),
}
FEATURES = ["age", "dose", "arm"]
SIZES = {"east": 150, "north": 400, "south": 250}


def patients(seed=0):
    rng = np.random.default_rng(seed)
    shift = np.repeat([-0.6, 0.0, 0.8], list(SIZES.values()))
    rows = len(shift)
    age, dose = 55 + 9 * (rng.normal(size=rows) + shift), rng.normal(2, 0.5, rows)
    arm = rng.choice(["control", "drug", "sham"], rows)
    score = 0.05 * (age - 55) + shift * (dose - 1) - 0.7 * (arm == "drug")
    return pd.DataFrame(
        {
            "site": np.repeat(list(SIZES), list(SIZES.values())),
            "age": age,
            "dose": dose,
            "arm": arm,
            "ill": np.where(rng.logistic(size=rows) < score, "yes", "no"),
            "score": score + rng.normal(size=rows),
            "kind": np.array([*"abc"])[np.digitize(score + rng.logistic(size=rows), [-1, 1])],
            "visits": rng.poisson(np.exp(score / 3)),
        }
    )


def described(table, objective="logistic", **options):
    options = {"target": MODELS[objective][1], "features": FEATURES} | options
    return [fedbias.describe(t, objective, name=n, **options) for n, t in table.groupby("site")]


def pooled(table, objective="logistic", **options):
    model, target = MODELS[objective]
    return model(table, client="site", target=target, features=FEATURES, **options)


def drift(objective):
    """Return FedAvg's long run with exact gradients."""
    return fedbias.predict(
        objective=objective, algorithm="fedavg", noise="none", step_size=0.2, local_steps=5
    )
