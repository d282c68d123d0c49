"""Site summaries of format version 1 go on opening, and keep their meaning.

The samples describe the made-up rows beside them, and are never written again.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from fedbias.objectives import LeastSquares
from scipy.special import expit
from site_tables import drift

import fedbias

FOLDER = Path(__file__).parent / "samples" / "summary_v1"
ROWS = pd.read_csv(FOLDER / "rows.csv")


def test_stored_summaries_plan_as_their_rows_do():
    plan = drift(LeastSquares([FOLDER / "north.json", FOLDER / "south.json"]))
    truth = drift(LeastSquares(ROWS, client="site", target="score", features="dose,arm"))
    np.testing.assert_allclose(plan.bias_over_se, truth.bias_over_se, rtol=1e-8)


def test_a_stored_reply_holds_what_the_manual_says():
    reply, rows = fedbias.load(FOLDER / "reply.json"), ROWS[ROWS.site == "north"]
    entries, ill = pd.get_dummies(rows[["dose", "arm"]], dtype=float), rows.ill == "yes"
    assert reply.counts == [sum(~ill), sum(ill)]
    np.testing.assert_allclose(reply.means, entries.groupby(ill).mean())
    np.testing.assert_allclose(reply.covariances[1], entries[ill].cov(ddof=0))
    chance = expit(-1.5 + entries.to_numpy() @ [0.75, 0, 0.25])
    design, residuals = np.c_[np.ones(len(rows)), entries - entries.mean()], chance - ill.to_numpy()
    np.testing.assert_allclose(reply.sums.loss, -np.log(1 - abs(residuals)).sum())
    np.testing.assert_allclose(reply.sums.gradient, residuals @ design)
    np.testing.assert_allclose(reply.sums.hessian, design.T * chance * (1 - chance) @ design)
    np.testing.assert_allclose(reply.sums.squared_gradients, design.T * residuals**2 @ design)


def test_other_fields_need_another_version_and_the_manual_lists_them():
    stored = json.loads((FOLDER / "reply.json").read_text("utf-8"))
    fresh = fedbias.describe(ROWS, target="ill", features="dose,arm", model=stored["model"])
    found = fresh.to_dict()
    assert found["version"] > 1 or [*found, *found["sums"]] == [*stored, *stored["sums"]]
    manual = (Path(__file__).parents[2] / "docs" / "without-pooling.md").read_text("utf-8")
    assert [name for name in (*found, *found["sums"]) if f"`{name}`" not in manual] == []
