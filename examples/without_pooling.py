"""Plan, train and audit a federation of three hospitals, none of which shows a row to anyone.

Each hospital has a folder under ./exchange, and so has the coordinator. A hospital's code reads
only its own table, and the coordinator's only what is sent to it. The patients are made up.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import fedbias

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="do not compare the usual choices")
options = parser.parse_args()

SITES = {"north": (900, 48, 0.5), "south": (400, 66, -0.5), "east": (200, 57, 0.0)}
ROOT, ROUNDS = Path("exchange"), 200
COORDINATOR = ROOT / "coordinator"


def make_hospitals():
    rng = np.random.default_rng(0)
    COORDINATOR.mkdir(parents=True, exist_ok=True)
    for site, (rows, mean_age, risk) in SITES.items():
        age, smoker = rng.normal(mean_age, 9, rows), rng.integers(2, size=rows)
        pressure = rng.normal(100 + age / 2, 15)
        score = risk + 0.08 * (age - 55) + 0.02 * (pressure - 130) + 0.7 * smoker
        table = pd.DataFrame({"age": age, "pressure": pressure, "smoker": smoker}).round(1)
        table["ill"] = (rng.logistic(size=rows) < score).astype(int)
        (ROOT / site).mkdir(exist_ok=True)
        table.to_csv(ROOT / site / "patients.csv", index=False)


def send_summary(site, model=None):
    """At a hospital: describe its table, and send the file to the coordinator."""
    summary = fedbias.describe(ROOT / site / "patients.csv", target="ill", name=site, model=model)
    summary.save(path := COORDINATOR / f"{site}-{'reply' if model else 'summary'}.json")
    return path


def local_trainer(site, plan):
    """At a hospital: return its part of a round, on features scaled as the plan says."""
    table, centres = pd.read_csv(ROOT / site / "patients.csv"), pd.Series(plan["centres"])
    scaled = (table[centres.index] - centres) / pd.Series(plan["scales"])
    features, ill = np.c_[np.ones(len(table)), scaled], table["ill"].to_numpy()

    def train(x):
        for _ in range(plan["local_steps"]):
            x = x - plan["step_size"] * (expit(features @ x) - ill) @ features / len(ill)
        return x

    return train


def fedavg(plan):
    """Stand for the real training, and return the coefficients in the table's own units."""
    trainers, x = [local_trainer(site, plan) for site in SITES], np.array(plan["start"])
    for _ in range(plan["rounds"]):
        x = np.average([train(x) for train in trainers], axis=0, weights=plan["weights"])
    slopes = x[1:] / pd.Series(plan["scales"])
    return {"intercept": x[0] - slopes @ pd.Series(plan["centres"]), **slopes}


make_hospitals()

print("1. Before training, the coordinator plans from the summaries.\n")
objective = fedbias.objectives.Logistic([send_summary(site) for site in SITES])
if not options.quick:
    print(fedbias.tune(objective=objective, rounds=ROUNDS, choices="usual"), end="\n\n")
# Suppose that the hospitals' software is fixed at FedAvg, with these settings.
fixed = {"algorithm": "fedavg", "noise": "none", "local_steps": 10, "step_size": 0.2, "tail": 1}
tuning = fedbias.tune(objective=objective, rounds=ROUNDS, **fixed)
print(f"Planned: {tuning.forecast.to_dict()['worst_se']:.2f} SE from the pooled fit at worst.\n")

print("2. After training, the hospitals answer the model, and the coordinator corrects it.\n")
model = fedavg(tuning.deployment)
for _ in range(5):
    (path := COORDINATOR / "model.json").write_text(json.dumps(model))
    audit = fedbias.audit(path, [send_summary(site, model=path) for site in SITES])
    print(audit, end="\n\n")
    print(f"Audited: {abs(audit.bias_over_se).max():.2f} SE from the pooled fit at worst.\n")
    model = audit.coefficients
    if audit.converged:
        (path := COORDINATOR / "corrected.json").write_text(json.dumps(model))
        print(f"Wrote {path}")
        break
