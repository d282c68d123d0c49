"""What every result can do: print in a terminal and in a notebook, and say where it came from."""

import functools
import platform
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import numpy as np

from fedbias._base import formatting, validate
from fedbias._base.latex import escape_latex, latex_table
from fedbias._base.storage.record import Record
from fedbias._base.validate import Array
from fedbias._version import __version__

_LISTED = 8  # numbers of a setting that has one for each client


@dataclass(frozen=True)
class Table:
    """A table of text.

    Attributes:
        text: The columns that hold names; the others hold numbers.
        aside: Whether it only describes the input, so that a paper would not print it.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text: Collection[int] = (0,)
    aside: bool = False


Block = str | Table


@dataclass(frozen=True, eq=False, repr=False)
class Report(Record):
    """A record that shows itself as lines of text and tables."""

    def _blocks(self) -> list[Block]:
        raise NotImplementedError

    def _shown(self) -> list[Block]:
        """Return the blocks that a reader sees, which may be those of a converted copy."""
        return self._blocks()

    def __repr__(self) -> str:
        return render(self._shown())

    def _repr_html_(self) -> str:
        return render_html(self._shown())

    def to_latex(self) -> str:
        """Return the printed tables for LaTeX with booktabs, and the other lines as comments."""
        return render_latex(self._shown())


def render(blocks: Sequence[Block]) -> str:
    """Lay out lines and tables for a terminal."""
    return "\n".join(
        formatting.printable(block)
        if isinstance(block, str)
        else formatting.text_table(block.header, block.rows)
        for block in blocks
    )


def render_html(blocks: Sequence[Block]) -> str:
    """Lay out lines and tables as HTML."""
    return "".join(
        f"<p>{formatting.escape_html(block)}</p>"
        if isinstance(block, str)
        else formatting.html_table(block.header, block.rows, block.text)
        for block in blocks
        if block
    )


def render_latex(blocks: Sequence[Block]) -> str:
    """Lay out the tables as LaTeX, below the lines as comments; if none, the lines as text."""
    lines = [escape_latex(block) for block in blocks if isinstance(block, str) and block]
    tables = [block for block in blocks if isinstance(block, Table) and not block.aside]
    if not tables:
        return "\n\n".join(lines) + "\n"
    written = (latex_table(each.header, each.rows, each.text) + "\n" for each in tables)
    return "".join(f"% {line}\n" for line in lines) + "\n\\medskip\n".join(written)


def table(columns: Mapping[str, Sequence[str]]) -> Table:
    """Build a table from its columns."""
    return Table(list(columns), list(zip(*columns.values(), strict=True)))


def headline(settings: Mapping[str, Any]) -> str:
    """Describe a problem in one line."""
    names = ("step_size", "clients", "local_steps", "participation")
    values = {name: settings[name] for name in names if settings.get(name) is not None}
    numbers = [f"{name}={brief(value)}" for name, value in values.items()]
    if isinstance(values.get("participation"), int):
        numbers.append(f"sampling={settings['sampling']}")
    plugins = f"{settings['algorithm']} on {settings['objective']}, noise {settings['noise']}"
    return f"{plugins}: {', '.join(numbers)}"


def brief(value: object) -> str:
    """Write a setting, with a long list of numbers summed up.

    >>> brief(1 / 24), brief([1, 4]), brief([1, 4] * 50)
    ('0.0416667', '[1, 4]', '[100 values from 1 to 4]')
    """

    def summed_up(found: re.Match[str]) -> str:
        numbers = list(map(float, found[0].split(",")))
        return f"{len(numbers):,} values from {min(numbers):.6g} to {max(numbers):.6g}"

    if isinstance(value, float):
        return f"{value:.6g}"
    number = r"-?\d+(\.\d+)?(e[-+]\d+)?"
    return re.sub(rf"(?<=[\[(]){number}(, {number}){{{_LISTED},}}(?=[\])])", summed_up, str(value))


def half_width(stderr: Array, chains: int, level: float = 0.95) -> Array:
    """Return half the width of the Student-t interval for a mean over `chains` chains."""
    from scipy.special import stdtrit  # slow to import, and a prediction does not need it

    level = validate.probability("level", level)
    return np.asarray(stdtrit(chains - 1, (1 + level) / 2) * stderr)


def versions() -> dict[str, str]:
    """Return the versions that decide a result's bits."""
    found = {name: _installed(name) for name in ("torch", "numpy", "scipy")}
    return {"fedbias": __version__, "python": platform.python_version(), **found}


_installed = functools.cache(metadata.version)
