"""An audit of a table's model, from the summaries that the sites made at it."""

import math
from typing import Any

import numpy as np

from fedbias._base.errors import DataError
from fedbias._contracts.objective import PooledFit
from fedbias._results.audit import AGAIN, UNFINISHED, Audit
from fedbias._results.base import versions
from fedbias._results.pooled import in_se
from fedbias.data._coefficients import read_model
from fedbias.data._pool import Pool, pool

from .newton import Newton

_CLOSE = 0.01  # standard errors
_NEAR = 0.25  # the change of any row's score up to which errors at the model serve for the optimum
_STALE = 1.06  # the model's residual variance over the optimum's, which is 3% of an error
_OVERDISPERSED, _CHANCE = 1.2, 10  # a ratio of variances; what chance adds, times the root of rows
_RATIOS = {"logistic": "odds ratio", "poisson": "rate ratio"}


def from_summaries(model: Any, summaries: Any, l2: float, standardize: bool | None) -> Audit:
    """Take one Newton step from `model`, and say what that shows."""
    model = read_model(model)
    # Without a penalty the units change nothing, and standardised ones lose the fewest digits.
    sites = pool(summaries, model, standardize=standardize if l2 else True)
    if sites.collinear and not l2:
        raise DataError(
            f"The features are collinear ({sites.collinear}), so the pooled fit is not unique; "
            "drop one of them, or give the penalty that the model was trained with as l2=."
        )
    newton = Newton(sites, sites.vector(model), l2)
    units, fit = newton.to_original, _fit(sites, newton)
    # The most that a unit of length moves a coefficient, and the most in standard errors.
    inverse = units @ newton.inverse @ units.T
    shares = in_se(np.sqrt(np.abs(inverse.diagonal())), fit.stderr)
    worst = float(np.nan_to_num(shares[fit.stderr != 0], nan=math.inf).max(initial=0))
    left = newton.left
    converged = max(newton.change, newton.round_off) <= _NEAR and worst * left <= _CLOSE
    step = newton.step if math.isfinite(left) else newton.damped()
    optimum = units @ (newton.x + step)
    digits = newton.round_off * float(np.linalg.norm(optimum))
    return Audit(
        bias=-units @ step,
        optimum=optimum,
        excess_loss=newton.fall(step),
        error=left * math.sqrt(np.linalg.norm(inverse, 2)) + digits,
        error_se=worst * left if math.isfinite(left) else math.inf,
        reason="" if converged else UNFINISHED,
        coordinates=sites.names,
        fit=fit,
        settings={"objective": sites.objective, "l2": l2, "units": "original"},
        versions=versions(),
    )


def _fit(sites: Pool, newton: Newton) -> PooledFit:
    """Return the covariances A⁻¹ V A⁻¹, for the gradient's variance V by the model and the rows."""
    sums, rows, step, doubts = newton.sums, newton.rows, newton.step, []
    by_model = sums.hessian
    by_rows = sums.squared_gradients - np.outer(sums.gradient, sums.gradient) / rows
    freedom = rows - len(step) if sites.objective == "least_squares" else None
    if freedom is not None:
        if freedom < 1:
            raise DataError(f"{rows:,} rows give {len(step):,} coefficients no standard errors.")
        loss = sums.loss + step @ (sums.gradient + sums.hessian @ step / 2)
        # From very far off, what is left of the loss is round-off.
        known = loss >= newton.round_off * sums.loss / _CLOSE
        by_model = by_model * (2 * loss / freedom if known else math.nan)
        if sums.loss > _STALE * loss:
            by_rows = by_rows * math.nan
            doubts.append(f"Robust errors need the residuals of a nearer model, so {AGAIN}.")
    elif sites.objective == "poisson" and math.isfinite(newton.left):
        ratio = np.vdot(newton.inverse, by_rows) / np.vdot(newton.inverse, by_model)
        if ratio > max(_OVERDISPERSED, 1 + _CHANCE / math.sqrt(rows)):
            doubts.append(
                f"The counts are overdispersed: they vary {ratio:,.1f} times as much as the "
                "Poisson model allows, so its standard errors are too small. Use the robust ones."
            )
    side = newton.to_original @ newton.inverse * (1 if newton.round_off < 1 else math.nan)
    return PooledFit(
        side @ by_model @ side.T,
        np.eye(len(step)),
        sites.report | {"freedom": freedom},
        robust_covariance=side @ by_rows @ side.T,
        ratio=_RATIOS.get(sites.objective),
        warnings=tuple(doubts),
    )
