"""Results whose coordinates may be a table's coefficients, which have two systems of units.

A result's arrays are the optimiser's. Whatever shows a coefficient's name is in the table's units,
unless "working" ones are asked for, in that call or by `in_units`.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

import numpy as np

from fedbias._base import validate
from fedbias._base.errors import SettingError
from fedbias._base.validate import Array
from fedbias._contracts.objective import PooledFit

from .base import Report

if TYPE_CHECKING:
    import pandas as pd

WORKING, ORIGINAL = "working", "original"
IN_UNITS = {WORKING: "in the optimiser's units", ORIGINAL: "in the table's units"}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Convertible(Report):
    """A result that knows its units. A subclass also gives `_converted` and `_frame`.

    Attributes:
        coordinates: The coordinates' names.
        fit: For a table, the pooled fit's uncertainty, units and rows.
        settings: The settings, with defaults filled in.
        versions: Of fedbias and the libraries that it used.
    """

    coordinates: tuple[str, ...]
    settings: dict[str, Any]
    versions: dict[str, str]
    fit: PooledFit | None = None
    # In original units, the result that this was converted from. Converting back by the inverse
    # matrix would lose digits, and what has no conversion.
    _working: "Convertible | None" = None

    # What adds up unlike coefficients, or cannot be converted. JSON gives these as they are.
    _TOTALS: ClassVar[tuple[str, ...]] = ()

    @property
    def units(self) -> str:
        """Of the arrays: either "working", the optimiser's units, or "original", a table's own."""
        return str(self.settings.get("units", WORKING))

    def in_units(self, units: str) -> Self:
        """Return this with its arrays and all its outputs in "original" or in "working" units.

        Second moments cannot be converted, so a result has them in working units only.
        """
        validate.choice("units", units, (WORKING, ORIGINAL))
        if units == self.settings.get("units") or (units == WORKING and self.fit is None):
            return self
        if self.fit is None:
            raise SettingError(
                "These units need an objective that was built from a table, and is small "
                "enough to have a pooled fit."
            )
        if (source := self._unconverted).units == ORIGINAL:
            raise SettingError(
                "This result was saved in original units by a version of fedbias that kept no "
                "way back; repeat the call that made it to get working units."
            )
        fields = {item.name: getattr(source, item.name) for item in dataclasses.fields(source)}
        changes = _on_held(fields, lambda held: held.in_units(units))
        changes["settings"] = source.settings | {"units": units}
        if units == WORKING:
            return dataclasses.replace(source, **changes)
        converted = self._converted(self.fit.to_original)
        return dataclasses.replace(converted, **changes, fit=_in_original(self.fit), _working=self)

    def to_frame(self, units: str | None = None) -> "pd.DataFrame":
        """Return the numbers as a table, in the units of `to_text`; what is not known is NaN."""
        import pandas as pd

        shown = self._shown(units)
        return pd.DataFrame(shown._withheld(shown._frame()) | {"units": shown.units})

    @property
    def _unconverted(self) -> Self:
        """This in the optimiser's units, on which all that must not depend on the units rests."""
        return cast(Self, self._working or self)

    @property
    def _usual_units(self) -> str:
        """The units of whatever shows a coefficient's name."""
        return WORKING if self.fit is None else str(self.settings.get("units", ORIGINAL))

    def _shown(self, units: str | None) -> Self:
        return self.in_units(self._usual_units if units is None else units)

    def _values_in(self, units: str | None) -> dict[str, Any]:
        shown = self._shown(units)
        source = shown if shown.units == WORKING else self
        own = source._values()
        values = shown._values() | {name: own[name] for name in self._TOTALS}
        values |= _on_held(own, lambda held: held.to_dict(shown.units))
        return values | {"units": shown.units, "totals_units": source.units}

    def _converted(self, matrix: Array) -> Self:
        """Return this with its own numbers in the units that `matrix` takes coefficients to."""
        raise NotImplementedError

    def _frame(self) -> dict[str, Any]:
        """Return the columns of `to_frame`."""
        raise NotImplementedError

    def _withheld(self, values: dict[str, Any]) -> dict[str, Any]:
        """Return `values` without what no output may show."""
        return values

    def _units_note(self) -> str:
        """Say which units are shown, and which settings are not in the table's."""
        fit = self._unconverted.fit
        if fit is None or np.array_equal(fit.to_original, np.eye(len(self.coordinates))):
            return "" if fit is None else f"Coefficients are {IN_UNITS[self.units]}."
        return (
            f"Coefficients are {IN_UNITS[self.units]}. The optimiser works on standardised "
            "features, and the step size is for those."
        )


def _in_original(fit: PooledFit) -> PooledFit:
    matrix = fit.to_original
    covariances: dict[str, Any] = {
        # One that is unknown may be large.
        name: covariance if np.isnan(covariance).all() else matrix @ covariance @ matrix.T
        for name in ("covariance", "robust_covariance", "clustered_covariance")
        if (covariance := getattr(fit, name)) is not None
    }
    return dataclasses.replace(fit, **covariances, to_original=np.eye(len(matrix)))


def _on_held(values: dict[str, Any], change: Callable[[Convertible], Any]) -> dict[str, Any]:
    """Apply `change` to the results among public `values`, such as a prediction or the levels."""
    changed = {}
    for name, value in values.items():
        if isinstance(value, Convertible) and not name.startswith("_"):
            changed[name] = change(value)
        elif isinstance(value, tuple) and value and isinstance(value[0], Convertible):
            changed[name] = tuple(map(change, value))
    return changed
