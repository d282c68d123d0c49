"""`fedbias.plot.forecast`."""

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes

from fedbias._base.errors import SettingError, SettingTypeError
from fedbias._base.validate import Array
from fedbias._results.forecast import BIAS, RESOLVED, SPREAD, START, Forecast
from fedbias._results.tuning import Tuning
from fedbias._results.units import WORKING

from . import _canvas
from ._canvas import INK, STANDARD_ERRORS, UNITS, Entry, key

_DEPTH = 300  # times under the least rmse, below which a part is off the figure


def forecast(
    result: Forecast | Tuning, *, units: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw a run's rmse against its rounds, with the three parts of the error.

    A part is drawn only where it is told from zero; the legend gives a bound for one that never is.

    Args:
        result: What `forecast` returned, or `tune`, whose target is then marked too.
        units: For a table, "working" or "original"; by default those of the result. Or
            "standard_errors", for the worst coefficient's rmse alone.
        ax: Where to draw; by default a new figure.
    """
    if not isinstance(result, Forecast | Tuning):
        raise SettingTypeError(
            f"result must be what forecast or tune returned, not {type(result).__name__}."
        )
    run = result.forecast if isinstance(result, Tuning) else result
    if units == STANDARD_ERRORS:
        return _worst_coefficient(run, result.target_se if isinstance(result, Tuning) else None, ax)
    shown = run.in_units(units or run.units)
    target = result.target if isinstance(result, Tuning) and shown.units == WORKING else None
    curve, ax = shown.curve(), _canvas.axes(ax)
    marker = "o" if len(curve) == 1 else ""
    ax.plot(curve.rounds, curve.rmse, color="0.8", linewidth=5, gid="rmse", marker=marker)
    entries = [key("rmse", color="0.8", linewidth=5, linestyle="-")]
    parts: dict[str, tuple[pd.Series, pd.Series | float]] = {
        START: (curve.transient, curve.transient_stderr),
        BIAS: (curve.stationary_bias, curve.stationary_stderr),
        SPREAD: (curve["std"], 0.0),
    }
    if curve.stationary_bias.isna().all():
        parts = {"bias, with what is left of the start": (curve.bias, 0.0), SPREAD: parts[SPREAD]}
    colours = _canvas.colours(3)[-len(parts) :]
    for (name, (size, doubt)), colour in zip(parts.items(), colours, strict=True):
        values = size.where(size > RESOLVED * doubt)
        ax.plot(curve.rounds, values, color=colour, gid=name, marker=marker)
        bound = float((size + 2 * doubt).max())
        hidden = f" (under {bound:.1g})" if bound else " (none)"
        label = name + hidden * bool(values.isna().all())
        entries.append(key(label, color=colour, linestyle="-"))
    _frame(ax, run, curve.rmse.to_numpy(), target, entries)
    ax.set_ylabel("distance from the optimum" + f"\n({UNITS[shown.units]})" * bool(run.fit))
    return ax


def _worst_coefficient(run: Forecast, target: float | None, ax: Axes | None) -> Axes:
    if run.worst_se is None:
        raise SettingError(
            "units='standard_errors' needs a table whose pooled fit has standard errors."
        )
    ax, curve, colour = _canvas.axes(ax), run.curve(), _canvas.colours(1)[0]
    errors = curve.worst_se.to_numpy()
    marker = "o" if len(errors) == 1 else ""
    ax.plot(curve.rounds, errors, color=colour, marker=marker, gid="worst")
    _frame(ax, run, errors, target, [key("worst coefficient", color=colour, linestyle="-")])
    ax.set_ylabel("rmse, in the pooled fit's standard errors")
    return ax


def _frame(
    ax: Axes, run: Forecast, errors: Array, target: float | None, entries: list[Entry]
) -> None:
    """Add the target, logarithmic axes and the legend."""
    if target is not None:
        ax.axhline(target, color=INK, linestyle="--", linewidth=0.9, gid="target")
        entries.append(key("target", linestyle="--", linewidth=0.9))
    ax.set(xscale="log", xlabel=f"rounds of the run ({_estimate(run)})")
    ax.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if run.rounds <= 1000 else (1,)))
    ax.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
    ax.xaxis.set_minor_formatter(ticker.NullFormatter())
    if (positive := errors[errors > 0]).size:
        ax.set_yscale("log", nonpositive="mask")
        lowest = np.min([positive.min() / _DEPTH, target or np.inf])
        ax.set_ylim(bottom=max(ax.get_ylim()[0], lowest / 2))
    _canvas.legend(ax, entries, above=True)


def _estimate(run: Forecast) -> str:
    if run.tail == 1:
        return "estimate: its last iterate"
    share = "half" if run.tail == run.rounds // 2 else f"{100 * run.tail / run.rounds:.3g}%"
    return f"estimate: the mean of its last {share}"
