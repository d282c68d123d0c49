"""`fedbias.save`, `fedbias.load` and `fedbias.write_csv`."""

import csv
import os
import sys
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from fedbias._base.errors import SettingTypeError, StorageError
from fedbias._base.storage import archive, files
from fedbias._base.storage.fields import build
from fedbias._base.storage.record import Record
from fedbias._contracts.objective import PooledFit
from fedbias.data._summary import SiteSummary, is_summary

from .audit import Audit
from .base import Report
from .checkpoint import Checkpoint
from .debiased import Debiased
from .exact_law import ExactLaw
from .expansion import Expansion, Term
from .explanation import Explanation
from .forecast import Curve, Forecast
from .frame import Frame
from .intercept import InterceptFit
from .outputs import check_output, write_output
from .prediction import Prediction
from .result import Diagnostic, Moment, Result
from .summary import Extrapolation, Summary
from .tuning import Tuning

if TYPE_CHECKING:
    import pandas as pd

_FORMULA_STARTS = ("=", "+", "-", "@")
_PER_CHAIN = ["per_chain", "working_per_chain", "original_per_chain"]
_RESULTS = (Result, Debiased, Prediction, Expansion, InterceptFit, Summary, Extrapolation, Frame)
_KINDS: dict[str, type] = {
    cls.__name__: cls for cls in (*_RESULTS, Checkpoint, Diagnostic, Moment, PooledFit, Term)
}
_KINDS |= {cls.__name__: cls for cls in (Audit, Forecast, Curve, Tuning, Explanation, ExactLaw)}


def save(result: "Record | pd.DataFrame | np.ndarray", path: str | os.PathLike[str]) -> None:
    """Store what any verb returned, a sweep's DataFrame and a trajectory too, atomically.

    The file holds no code, and `load` gives back the same type with the same bits. Any suffix
    will do. It replaces an earlier output, and refuses any other file.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(np.array([1.5, 2.0]), f"{folder}/iterates")
    ...     load(f"{folder}/iterates")
    array([1.5, 2. ])
    """
    if isinstance(result, SiteSummary):  # which has a format of its own
        return result.save(path)
    if _is_frame(result):
        content: object = Frame.of(result)
    elif isinstance(result, Record) or (
        isinstance(result, np.ndarray) and result.dtype.kind == "f"
    ):
        content = result
    else:
        raise SettingTypeError(f"save takes a fedbias result, not {type(result).__name__}.")
    check_output(path)
    return archive.write(path, "result", content)


def as_report(result: object, verb: str) -> Report:
    """Return what shows a result or a DataFrame, which `verb` was given."""
    if _is_frame(result):
        from .sweep_table import FrameReport

        return FrameReport(result)
    if not isinstance(result, Report):
        raise SettingTypeError(
            f"{verb} takes a DataFrame or a result, not {type(result).__name__}."
        )
    return result


def _is_frame(result: object) -> TypeGuard["pd.DataFrame"]:
    pandas = sys.modules.get("pandas")  # slow to import, and without it there is no DataFrame
    return pandas is not None and isinstance(result, pandas.DataFrame)


def load(path: str | os.PathLike[str]) -> Any:
    """Read a result, a checkpoint or a site's summary. Nothing in the file is ever run.

    Raises:
        StorageError: If the file is damaged, is something else, or has a newer format.
    """
    if is_summary(files.as_path(path)):
        return SiteSummary.load(path)
    stored = archive.read(path, _KINDS)
    try:
        return _opened(stored["kind"], stored["content"])
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise StorageError(f"{path} is damaged: its parts do not fit ({error!r}).") from error


def _opened(kind: str, content: object) -> object:
    if kind != "result":
        content = build(Checkpoint, {"verb": kind.removesuffix(" checkpoint"), "content": content})
    if isinstance(content, Frame):
        return content.to_frame()
    if isinstance(content, Record):
        repr(content)  # which reads what annotations do not describe: shapes, and dicts' entries
    elif not isinstance(content, np.ndarray):
        raise TypeError(f"{type(content).__name__} is no result")
    return content


def write_csv(
    frame: "pd.DataFrame | Report", path: str | os.PathLike[str], *, units: str | None = None
) -> None:
    """Write a table, or a result's, as CSV in which text stays text, atomically.

    Text that a spreadsheet would run as a formula gets a leading apostrophe. A sweep's columns of
    each chain's estimate are left out.

    Args:
        frame: A DataFrame, or a result that has `to_frame`.
        path: The file to write. It replaces an earlier output, and refuses any other file.
        units: As for a result's `to_text`.
    """

    def inert(value: Any) -> Any:
        if isinstance(value, str) and (
            value.lstrip().startswith(_FORMULA_STARTS) or value[:1] in ("\t", "\r")
        ):
            return f"'{value}"
        return value

    shown = as_report(frame, "write_csv")._shown(units)
    if not hasattr(shown, "to_frame"):
        raise SettingTypeError(f"A {type(frame).__name__} has no table to write as CSV.")
    table = shown.to_frame()
    table = table.reset_index() if any(table.index.names) else table
    table = table.drop(columns=_PER_CHAIN, errors="ignore").map(inert).rename(columns=inert)
    # Quoting keeps a semicolon in the text from starting a new cell where that is the delimiter.
    text = table.to_csv(index=False, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    content = text.encode(errors="backslashreplace")
    write_output(path, content, header=content[: content.index(b"\n") + 1])
