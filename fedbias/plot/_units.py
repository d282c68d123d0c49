"""The units in which a figure shows the coefficients of a table."""

from fedbias._base import validate
from fedbias._results.units import ORIGINAL, WORKING

STANDARD_ERRORS = "standard_errors"
_WORDS = {
    WORKING: "in the optimiser's units",
    ORIGINAL: "in the table's units",
    STANDARD_ERRORS: "in standard errors",
}


def chosen_units(units: object, usual: str) -> str:
    """Return the units that were asked for, or else the `usual` ones."""
    return usual if units is None else validate.choice("units", units, tuple(_WORDS))


def with_units(label: str, units: str) -> str:
    """Return an axis's label with its units."""
    return f"{label}, {_WORDS[units]}"
