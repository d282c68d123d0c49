"""A result as rows of a sweep's table."""

import math
from typing import Any

from fedbias._base.validate import Array
from fedbias._results.debiased import Debiased
from fedbias._results.pooled import fit_rows
from fedbias._results.result import ERRORS, Result
from fedbias._results.units import ORIGINAL

Row = dict[str, Any]

MEASURED = ("bias", "stderr", "low", "high", "predicted", "drift", "optimum")
DEBIASED = ("debiased", "debiased_stderr", "debiased_low", "debiased_high")
MOMENT = "moment_"  # how the columns of second moments begin
# What is measured and predicted of x as a whole, which each of a setting's rows repeats.
_PREDICTED = ("norm", "mse", "excess_loss")
TOTALS = ("norm", "norm_stderr", *ERRORS, *(f"predicted_{name}" for name in _PREDICTED))


def rows_of(result: Result) -> list[Row]:
    """Return one row per coordinate, in working units; a table's own have further columns."""
    plain = result.plain if isinstance(result, Debiased) else result
    columns = {"coordinate": plain.coordinates, **_coefficients(result)}
    if result.fit is not None:
        own = _coefficients(result.in_units(ORIGINAL))
        columns |= {f"{ORIGINAL}_{name}": values for name, values in own.items()}
        columns["fit_rows"] = [fit_rows(result.fit)] * len(result.bias)
    if result._is_plan:
        columns["fit_from_summaries"] = [True] * len(result.bias)
    for name, moment in plain.moments.items():
        columns[f"{MOMENT}{name}"] = _by_coordinate(moment.value, len(plain.bias))
        columns[f"{MOMENT}{name}_stderr"] = _by_coordinate(moment.stderr, len(plain.bias))
    shared = {name: getattr(plain, name) for name in ("status", "message", "estimator", "chains")}
    shared |= {"burn_in": plain.burn_in, "rounds": plain.rounds}
    shared |= {"step_size": plain.settings["step_size"]}
    totals = [getattr(plain, name) for name in TOTALS[: -len(_PREDICTED)]]
    totals += [plain.prediction and getattr(plain.prediction, name) for name in _PREDICTED]
    shared |= {k: math.nan if v is None else v for k, v in zip(TOTALS, totals, strict=True)}
    passed = all(check.passed for check in result.diagnostics.values())
    shared |= {"checks_passed": passed and not math.isnan(plain.bias[0])}
    if isinstance(result, Debiased):
        shared |= {"orders": result.orders, "cure": result.method}
    return [
        shared | dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
    ]


def _coefficients(result: Result) -> dict[str, Any]:
    """Return the columns that change with a table's units."""
    plain = result.plain if isinstance(result, Debiased) else result
    own = plain._withheld(plain._frame())
    columns = {name: own[name].tolist() for name in (*MEASURED, "fit_stderr") if name in own}
    if result is not plain:
        cured = (result.bias, result.stderr, *result.interval())
        columns |= {name: values.tolist() for name, values in zip(DEBIASED, cured, strict=True)}
    return columns | {"per_chain": list(map(tuple, plain.per_chain.T.tolist()))}


def _by_coordinate(values: Array, dim: int) -> list[Any]:
    """Give each coordinate its part of a moment, or all of one that has no axis of coordinates."""
    if values.shape[-1:] != (dim,):
        return [_cell(values)] * dim
    return [_cell(values[..., index]) for index in range(dim)]


def _cell(values: Array) -> Any:
    return tuple(map(_cell, values)) if values.ndim else float(values)
