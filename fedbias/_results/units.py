"""Results about a table's coefficients, which have two systems of units."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np

from fedbias._base import validate
from fedbias._base.errors import SettingError
from fedbias._base.validate import Array
from fedbias._contracts.objective import PooledFit

from .base import Block, Report, Table, render, render_latex, table

WORKING, ORIGINAL = "working", "original"
OWN = "original_"  # how a sweep's columns in a table's own units begin
_WORDS = {WORKING: "the optimiser's units", ORIGINAL: "the table's units"}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Convertible(Report):
    """A result that knows its units. One about a table prints in the table's own."""

    fit: PooledFit | None
    settings: dict[str, Any]
    # In original units, the result that this was converted from. Converting back by the inverse
    # matrix would lose digits, and what has no conversion.
    _working: "Convertible | None" = None

    @property
    def units(self) -> str:
        """Either "working", the optimiser's units, or "original", a table's own."""
        return str(self.settings.get("units", WORKING))

    def in_units(self, units: str) -> Self:
        """Return this in a table's "original" units, or in the optimiser's "working" ones.

        Second moments cannot be converted, so a result has them in working units only.
        """
        if validate.choice("units", units, (WORKING, ORIGINAL)) == self.units:
            return self
        if units == WORKING:
            if self._working is None:
                raise SettingError(
                    "This result was saved in original units by a version of fedbias that kept no "
                    "way back; repeat the call that made it to get working units."
                )
            return cast(Self, self._working)
        if self.fit is None:
            raise SettingError(
                "units='original' needs an objective that was built from a table, and is small "
                "enough to have a pooled fit."
            )
        matrix = self.fit.to_original
        covariances: dict[str, Any] = {
            name: matrix @ covariance @ matrix.T
            for name in ("covariance", "robust_covariance", "clustered_covariance")
            if (covariance := getattr(self.fit, name)) is not None
        }
        fit = dataclasses.replace(self.fit, **covariances, to_original=np.eye(len(matrix)))
        settings = self.settings | {"units": units}
        return dataclasses.replace(
            self._converted(matrix), fit=fit, settings=settings, _working=self
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as strict JSON values, all in the one system that "units" names."""
        return super().to_dict() | {"units": self.units}

    def to_text(self, units: str | None = None) -> str:
        """Return what `print` shows, in a table's "original" units unless "working" is asked."""
        return render(self._shown(units))

    def to_latex(self, units: str | None = None, columns: Sequence[str] | None = None) -> str:
        """Return the printed tables for LaTeX with booktabs, and the other lines as comments.

        Args:
            units: As for `to_text`.
            columns: Headings of the printed tables, to make one table of those columns.
        """
        if columns is None:
            return render_latex(self._shown(units))
        blocks = Convertible._shown(self, units)  # with every coordinate, however many
        # The tables with a row for each coordinate have no heading above the names.
        tables = [block for block in blocks if isinstance(block, Table) and not block.header[0]]
        known = {k: v for t in tables for k, *v in zip(t.header, *t.rows, strict=True)}
        wanted = [columns] if isinstance(columns, str) else columns
        chosen = [validate.choice("columns", name, [*filter(None, known)]) for name in wanted]
        lines = [block for block in blocks if isinstance(block, str)]
        return render_latex([*lines, table({name: known[name] for name in ("", *chosen)})])

    def _shown(self, units: str | None = None) -> list[Block]:
        shown = self.in_units(units or (WORKING if self.fit is None else ORIGINAL))
        note = units_note(shown.units)
        both = f"{note[:-1]}; the result's arrays and JSON are in {_WORDS[self.units]}."
        return [both if line == note and shown is not self else line for line in shown._blocks()]

    def _converted(self, matrix: Array) -> Self:
        """Return this with its numbers in the units that `matrix` takes coefficients to."""
        raise NotImplementedError

    def _units_note(self) -> list[str]:
        return [] if self.fit is None else [units_note(self.units)]


def units_note(units: str) -> str:
    """Say in words which units a result is in."""
    return f"Coefficients are in {_WORDS[units]}."
