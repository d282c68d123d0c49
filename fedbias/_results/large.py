"""Showing a result of many coordinates on one screen."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fedbias._base.validate import Array

from .base import Table, table

Shapes = tuple[tuple[str, tuple[int, ...]], ...]

LOCAL = "The optimum is a local one, which descent reaches from the start; there may be others."

_MOST_LISTED = 32  # coordinates, up to which each has a row
_MOST_PARAMETERS, _WORST = 10, 5  # rows


def is_large(bias: Array) -> bool:
    """Say whether a row for each coordinate would overflow a screen."""
    return len(bias) > _MOST_LISTED


def by_parameter(
    shapes: Shapes | None, bias: Array, columns: Mapping[str, Callable[[slice], str]]
) -> list[str | Table]:
    """Return a row for each named parameter, or for those of the largest bias if they are many.

    Each of `columns` makes a cell from the parameter's coordinates.
    """
    if not shapes:
        return []
    ends = itertools.accumulate((math.prod(shape) for _, shape in shapes), initial=0)
    parts = [slice(*pair) for pair in itertools.pairwise(ends)]
    sizes = np.array([np.linalg.norm(bias[part]) for part in parts])
    shown = sorted(_largest(sizes, _MOST_PARAMETERS))
    names = {
        "parameter": [shapes[k][0] for k in shown],
        "shape": [" × ".join(map(str, shapes[k][1])) or "1" for k in shown],
    }
    cells = {title: [cell(parts[k]) for k in shown] for title, cell in columns.items()}
    rest = len(shapes) - len(shown)
    return ["", table(names | cells), *[f"{rest:,} more have a smaller bias."] * bool(rest)]


def worst(columns: Mapping[str, Sequence[str]], bias: Array) -> list[str | Table]:
    """Cut a table with a row for each coordinate down to those of the largest bias."""
    rows, titles = _largest(abs(bias), _WORST), list(columns)
    titles[0] = f"worst {len(rows)} of {len(bias):,}"
    return ["", Table(titles, [[column[k] for column in columns.values()] for k in rows])]


def _largest(sizes: Array, count: int) -> list[int]:
    return list(map(int, np.argsort(-sizes, kind="stable")[:count]))
