"""A law's coefficients as short sums of powers of H, the number of local steps."""

from collections.abc import Sequence

import numpy as np

from fedbias._base.errors import PredictionError
from fedbias._base.validate import Array
from fedbias._results.expansion import Term

# Numbers of local steps. Those that confirm are odd and even, and between and beyond the others.
FITTED, CONFIRMING = (1, 2, 3, 4, 5, 6, 8, 10), (7, 16)

_POWERS = range(-3, 5)  # γ³ can bring H³, and each division by γH takes one away
_SPARE = 2  # fitted values beyond the unknowns, so that a formula can fail to fit
_RESOLUTION = 1e-12  # of a coefficient's largest value: the round-off of the fit itself
_ONE_AT_A_TIME = "give local_steps a number to get the law at that number"


def require_exact(terms: Sequence[Term]) -> None:
    """Refuse sampled coefficients, whose errors would let almost any formula pass."""
    if any(term.stderr.any() for term in terms):
        raise PredictionError(
            "The law cannot be found as a formula in H, because the round's events have too many "
            f"outcomes to list and its coefficients are sampled; {_ONE_AT_A_TIME}."
        )


def terms_in_steps(laws: Sequence[Sequence[Term]]) -> tuple[Term, ...]:
    """Return the terms with their powers of H, given the law at `FITTED` and at `CONFIRMING`."""
    found = []
    for terms in zip(*laws, strict=True):
        require_exact(terms)
        values, errors = np.array([(t.value, t.error) for t in terms]).transpose(1, 2, 0)
        formulas = [_formula(terms[0], *column) for column in zip(values, errors, strict=True)]
        values, errors = np.array(formulas).transpose(1, 2, 0)
        orders, complete = (
            (terms[0].step_order, terms[0].client_order),
            all(t.complete for t in terms),
        )
        found += [
            Term(*orders, value, error, complete, local_order=power)
            for power, value, error in zip(_POWERS, values, errors, strict=True)
            if value.any() or power == 0
        ]
    return tuple(found)


def _formula(term: Term, values: Array, errors: Array) -> Array:
    """Return the coefficient of each power, and its error: (2, powers)."""
    found, fitted = np.zeros((2, len(_POWERS))), len(FITTED)
    if not values.any():
        found[1, _POWERS.index(0)] = errors.max()
        return found
    errors = np.maximum(errors, _RESOLUTION * abs(values).max())
    basis = np.array(FITTED + CONFIRMING, dtype=float)[:, None] ** np.array(_POWERS)
    weighted, failure = basis[:fitted] / errors[:fitted, None], "none fits"
    for length in range(1, fitted - _SPARE + 1):
        runs = [slice(first, first + length) for first in range(len(_POWERS) - length + 1)]
        solvers = [_solver(weighted[:, run]) / errors[:fitted] for run in runs]
        fits = [basis[:, run] @ solver for run, solver in zip(runs, solvers, strict=True)]
        misfits = [abs(fit @ values[:fitted] - values) for fit in fits]
        best = int(np.argmin([(misfit / errors)[:fitted].max() for misfit in misfits]))
        if (misfits[best] > errors)[:fitted].any():
            continue
        wrong = misfits[best] > errors + abs(fits[best]) @ errors[:fitted]
        if not wrong.any():
            value, error = solvers[best] @ values[:fitted], abs(solvers[best]) @ errors[:fitted]
            found[:, runs[best]] = np.where(abs(value) > error, value, 0), error
            return found
        failure = f"the one that fits is wrong at H = {(FITTED + CONFIRMING)[wrong.argmax()]}"
        break
    raise PredictionError(
        f"The coefficient of {term.monomial} is not a sum of up to {fitted - _SPARE} consecutive "
        f"powers of H between {_POWERS[0]} and {_POWERS[-1]} ({failure}); {_ONE_AT_A_TIME}."
    )


def _solver(matrix: Array) -> Array:
    """Return the pseudo-inverse, whatever the columns' scales."""
    norms = np.linalg.norm(matrix, axis=0)
    return np.asarray(np.linalg.pinv(matrix / norms) / norms[:, None])
