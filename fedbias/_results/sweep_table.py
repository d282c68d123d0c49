"""What `sweep` returns, and the part of it that a reader wants to see."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from fedbias._base import formatting
from fedbias._base.errors import SettingError

from .base import Block, Table, brief, headline, render_latex
from .pooled import FINITE_RUNS
from .units import ORIGINAL, OWN, WORKING, units_note

_PLUGINS = ("algorithm", "objective", "noise")
_WHOLE = {*_PLUGINS, "sampling", "coordinate", "bias", "stderr", "predicted", "status", "message"}
# Each is chosen by the run unless it is given, so it may vary without being an axis.
_MAYBE_AXES = ("seed", "estimator", "chains", "rounds", "burn_in", "orders")
_FAILED = ("diverged", "refused")

Row = dict[Any, Any]


class SweepTable(pd.DataFrame):
    """A sweep's DataFrame, whose `to_latex()` is fit for a paper.

    A choice of its rows is one too. `SweepTable(frame)` makes one of a table read from CSV.
    """

    @property
    def _constructor(self) -> Any:
        return _kept

    def to_latex(self, *arguments: Any, **options: Any) -> Any:
        """Return a booktabs table of what varies, and of the estimates rounded to their errors.

        Given any argument, this is pandas' own method.
        """
        if arguments or options:
            return pd.DataFrame(self).to_latex(*arguments, **options)
        return render_latex(frame_blocks(self))


def _kept(*arguments: Any, **options: Any) -> pd.DataFrame:
    frame = pd.DataFrame(*arguments, **options)
    return SweepTable(frame) if set(frame.columns) >= _WHOLE else frame


def is_sweep(frame: pd.DataFrame) -> bool:
    """Say whether `frame` has rows, and the columns of a sweep."""
    return set(frame.columns) >= _WHOLE and not frame.empty


def has_own_units(frame: pd.DataFrame) -> bool:
    """Say whether every estimate is about a table, and is known in that table's units."""
    own = f"{OWN}bias"
    return own in frame and bool((frame[own].notna() | frame["bias"].isna()).all())


def in_own_units(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with the columns in a table's own units in place of their namesakes."""
    if not has_own_units(frame):
        raise SettingError("These units need a sweep whose objectives were built from a table.")
    own = {str(name).removeprefix(OWN): frame[name] for name in frame if str(name).startswith(OWN)}
    return frame.assign(**own, units=ORIGINAL)


def frame_blocks(frame: pd.DataFrame) -> list[Block]:
    """Show what varies in a sweep, and its estimates; or the whole of any other table."""
    if not is_sweep(frame):
        return [_table(frame.to_dict("records"), list(frame.columns), {})]
    own = has_own_units(frame)
    rows = (in_own_units(frame) if own else frame).to_dict("records")
    first = list(frame.columns[: list(frame.columns).index("coordinate") + 1])
    shown = [name for name in first if _distinct(rows, [name]) > 1]
    for name in _MAYBE_AXES:
        if name in frame and _distinct(rows, [*shown, name]) > _distinct(rows, shown):
            shown.append(name)
    if "orders" in frame and "orders" not in shown:
        shown.append("orders")
    plugins: dict[str, str] = {
        name: f"each {name}" for name in ("algorithm", "objective") if name in shown
    }
    plugins |= {"noise": "as listed"} if "noise" in shown else {}
    fixed = {name: rows[0][name] for name in first if name not in shown and _cell(rows[0][name])}
    title = headline({"sampling": "as listed"} | fixed | plugins).removesuffix(": ")
    notes = [units_note(WORKING)] * ("fit_stderr" in frame)
    if own:
        meaning = "SE is the pooled fit's standard error"
        notes = [units_note(ORIGINAL), f"{meaning}. These are long-run biases; {FINITE_RUNS}."]
    reasons = dict.fromkeys(row["message"] for row in rows if row["status"] in _FAILED)
    if doubted := sum(not row.get("checks_passed", True) for row in rows if _cell(row["bias"])):
        notes.append(f"Warning: {doubted:,} of these rows failed a check; see checks_passed.")
    rows = _without_repeats(rows, shown)
    return [f"Bias of {title}", _table(rows, shown, _estimates(rows, own)), *notes, *reasons]


def _without_repeats(rows: Sequence[Row], shown: Sequence[str]) -> list[Row]:
    """Give a setting that failed one row, not one for each coordinate."""
    kept = {}
    for number, row in enumerate(rows):
        failed = row["status"] in _FAILED
        setting = repr([row[name] for name in shown if name != "coordinate"])
        kept[setting if failed else number] = row | {"coordinate": ""} if failed else row
    return list(kept.values())


def _estimates(rows: Sequence[Row], own: bool) -> dict[str, list[str]]:
    def estimate(row: Row, value: str, error: str) -> str:
        sampled = row["status"] != "deterministic"
        return _cell(row[value]) and formatting.estimate(row[value], row[error], sampled)

    def share(row: Row, value: str) -> str:
        known = _cell(row[value]) and row["fit_stderr"] > 0
        return f"{row[value] / row['fit_stderr']:+z.3f}" if known else ""

    columns = {}
    for value, error in (("bias", "stderr"), ("debiased", "debiased_stderr")):
        if value in rows[0]:
            columns[f"{value} ± stderr"] = [estimate(row, value, error) for row in rows]
            columns |= {f"{value}/SE": [share(row, value) for row in rows]} if own else {}
    columns["predicted"] = [
        _cell(row["predicted"]) and formatting.rounded(row["predicted"], row["stderr"])
        for row in rows
    ]
    return columns | {"status": [str(row["status"]) for row in rows]}


def _table(rows: Sequence[Row], names: Sequence[Any], more: dict[str, list[str]]) -> Table:
    header = [*map(str, names), *more]
    columns = [*([_cell(row[name]) for row in rows] for name in names), *more.values()]
    text = [j for j, name in enumerate(names) if any(isinstance(row[name], str) for row in rows)]
    text += [header.index("status")] if more else []
    return Table(header, list(zip(*columns, strict=True)), text)


def _distinct(rows: Sequence[Row], names: Sequence[str]) -> int:
    return len({tuple(repr(row[name]) for name in names) for row in rows})


def _cell(value: object) -> str:
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else brief(value)
