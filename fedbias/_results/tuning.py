"""What `tune` returns."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from fedbias._base.formatting import with_error
from fedbias._base.storage.record import plain

from .base import Report, Table, brief
from .forecast import Forecast

if TYPE_CHECKING:
    import pandas as pd

_CHOICES = ["algorithm", "noise", "clients", "local_steps", "participation", "sampling", "method"]
_CHOICES += ["orders", "ratio"]
_NUMBERS = ["step_size", "rounds", "tail", "rmse", "rmse_stderr", "worst_se", "worst_se_stderr"]
_NUMBERS += ["models", "gradients", "rows", "chains"]
_MOST_SHOWN = 10  # choices in print


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Tuning(Report):
    """The best of the settings that were tried.

    Attributes:
        forecast: Its forecast, on noise that the search did not see.
        status: "completed" for a budget; for a target, "reached" or "missed".
        message: What limits a missed target, and any doubt about the search.
        target: The rmse that was asked for, if any.
        target_se: The same, in the pooled fit's standard errors.
    """

    forecast: Forecast
    status: str
    message: str
    target: float | None
    target_se: float | None
    _chosen: dict[str, Any]  # `settings`, with text for whatever cannot be stored, such as a plugin
    _trials: list[dict[str, Any]]  # the rows of `table`

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords with which `fedbias.forecast` repeats `forecast`.

        A file holds no code, so after `load` there are labels in place of plugin instances, and
        of `Epochs`, `PerClient` and `Availability`.
        """
        return dict(vars(self).get("_settings", self._chosen))

    @property
    def table(self) -> "pd.DataFrame":
        """One row for each choice and step size that was tried, with the search's own numbers.

        The column "best" marks each choice's best row. Those come first, the winner's on top.
        """
        import pandas as pd

        names = [*_CHOICES, *_NUMBERS, "status", "best", "message"]
        return pd.DataFrame(self._trials).reindex(columns=names)

    def _holding(self, settings: dict[str, Any]) -> Self:
        """Keep the caller's own plugins as `settings`, outside the fields that are stored."""
        vars(self)["_settings"] = settings
        return self

    def to_frame(self) -> "pd.DataFrame":
        """Return `table`."""
        return self.table

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as strict JSON values, with "table" as a list of rows."""
        rows = plain(self.table.to_dict("records"))
        return {"settings": plain(self._chosen)} | super().to_dict() | {"table": rows}

    def _blocks(self) -> list[str | Table]:
        rows = [row for row in self._trials if row["best"]]
        varied = [name for name in _CHOICES if len({row.get(name) for row in rows}) > 1]
        asked = f"Least error after {self.forecast.rounds:,} rounds"
        if self.status != "completed":
            target = f"an rmse of {self.target:g}" if self.target else f"{self.target_se:g} SEs"
            asked = f"{'Fewest rounds' if self.status == 'reached' else 'Nearest'} to {target}"
        names = [name for name in varied if rows[0].get(name) is not None]
        best = {name: rows[0][name] for name in names}
        best |= {name: self._chosen[name] for name in ("step_size", "rounds", "tail")}
        count = f"{len(self._trials):,} trial{'s' * (len(self._trials) > 1)}"
        if len(rows) == 1:  # its other step sizes are then the runners-up
            rows, heading = self._trials, f"The best of {count}, on the search's noise:"
        else:
            heading = f"Each choice's best, from {count} on the search's noise:"
        more = len(rows) - _MOST_SHOWN
        return [
            f"{asked}: {', '.join(f'{name}={_cell(value)}' for name, value in best.items())}",
            *([self.message] if self.message else []),
            "",
            *self.forecast._shown(),
            "",
            heading,
            self._ranking(rows[:_MOST_SHOWN], varied),
            *([f"The table holds {more:,} more."] if more > 0 else []),
        ]

    def _ranking(self, rows: list[dict[str, Any]], varied: list[str]) -> Table:
        error = "worst_se" if self.target_se else "rmse"
        cost = "gradients" if self.forecast.rows is None else "rows"
        names = [*varied, "step_size", "rounds", "tail"]

        def line(row: dict[str, Any]) -> list[str]:
            value, doubt = row.get(error), row.get(f"{error}_stderr")
            shown = with_error(value, doubt) if value and doubt else _cell(value)
            work = f"{row[cost]:,.0f}" if row.get(cost, math.nan) >= 0 else ""
            return [*(_cell(row.get(name)) for name in names), work, shown, row["status"]]

        text = [*range(len(varied)), len(names) + 2]
        return Table([*names, cost, error, "status"], list(map(line, rows)), text)


def _cell(value: object) -> str:
    unknown = value is None or (isinstance(value, float) and math.isnan(value))
    return "" if unknown else brief(value)
