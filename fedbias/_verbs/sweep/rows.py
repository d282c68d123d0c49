"""A result as rows of a sweep's table."""

import math
from typing import Any

from fedbias._base.validate import Array
from fedbias._results.debiased import Debiased
from fedbias._results.result import ERRORS, Result
from fedbias._results.units import ORIGINAL, OWN

Row = dict[str, Any]

MOMENT = "moment_"  # how the columns of second moments begin
# What is measured and predicted of x as a whole, which each of a setting's rows repeats.
_PREDICTED = ("norm", "mse", "excess_loss")
TOTALS = ("norm", "norm_stderr", *ERRORS, *(f"predicted_{name}" for name in _PREDICTED))


def rows_of(result: Result) -> list[Row]:
    """Return one row per coordinate."""
    plain = result.plain if isinstance(result, Debiased) else result
    columns = {"coordinate": plain.coordinates, **_coefficients(result, plain)}
    columns["per_chain"] = list(map(tuple, plain.per_chain.T.tolist()))
    if result.fit is not None:
        own = _coefficients(result.in_units(ORIGINAL), plain.in_units(ORIGINAL))
        columns |= {OWN + name: values for name, values in own.items()}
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


def _coefficients(result: Result, plain: Result) -> dict[str, Any]:
    """Return the columns that change with a table's units."""
    unknown = [math.nan] * len(plain.bias)
    columns = {
        **dict(zip(("bias", "stderr", "low", "high"), _estimate(plain), strict=True)),
        "predicted": unknown if plain.prediction is None else plain.prediction.bias.tolist(),
        "drift": unknown if plain.drift is None else plain.drift.tolist(),
        "optimum": plain.optimum.tolist(),
    }
    if isinstance(result, Debiased):
        names = ("debiased", "debiased_stderr", "debiased_low", "debiased_high")
        columns |= dict(zip(names, _estimate(result), strict=True))
    return columns | ({} if plain.fit is None else {"fit_stderr": plain.fit.stderr.tolist()})


def _estimate(result: Result) -> list[list[float]]:
    return [values.tolist() for values in (result.bias, result.stderr, *result.interval())]


def _by_coordinate(values: Array, dim: int) -> list[Any]:
    """Give each coordinate its part of a moment, or all of one that has no axis of coordinates."""
    if values.shape[-1:] != (dim,):
        return [_cell(values)] * dim
    return [_cell(values[..., index]) for index in range(dim)]


def _cell(values: Array) -> Any:
    return tuple(map(_cell, values)) if values.ndim else float(values)
