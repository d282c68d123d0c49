"""`fedbias.save`, `fedbias.load` and `fedbias.write_csv`."""

import csv
import os
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from fedbias._base.errors import SettingTypeError, StorageError
from fedbias._base.storage import archive, files
from fedbias._base.storage.fields import build
from fedbias._base.storage.record import Record
from fedbias._contracts.objective import PooledFit

from .checkpoint import Checkpoint
from .debiased import Debiased
from .expansion import Expansion, Term
from .forecast import Curve, Forecast
from .frame import Frame
from .intercept import InterceptFit
from .prediction import Prediction
from .result import Diagnostic, Moment, Result
from .summary import Extrapolation, Summary
from .tuning import Tuning

if TYPE_CHECKING:
    import pandas as pd

_FORMULA_STARTS = ("=", "+", "-", "@")


_RESULTS = (Result, Debiased, Prediction, Expansion, InterceptFit, Summary, Extrapolation, Frame)
_KINDS: dict[str, type] = {
    cls.__name__: cls for cls in (*_RESULTS, Checkpoint, Diagnostic, Moment, PooledFit, Term)
}
_KINDS |= {cls.__name__: cls for cls in (Forecast, Curve, Tuning)}


def save(result: "Record | pd.DataFrame | np.ndarray", path: str | os.PathLike[str]) -> None:
    """Store what any verb returned, a sweep's DataFrame and a trajectory too, atomically.

    The file holds no code, and `load` gives back the same type with the same bits. Any suffix
    will do.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(np.array([1.5, 2.0]), f"{folder}/iterates")
    ...     load(f"{folder}/iterates")
    array([1.5, 2. ])
    """
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(result, pandas.DataFrame):
        archive.write(path, "result", Frame.of(result))
    elif isinstance(result, Record) or (
        isinstance(result, np.ndarray) and result.dtype.kind == "f"
    ):
        archive.write(path, "result", result)
    else:
        raise SettingTypeError(f"save takes a fedbias result, not {type(result).__name__}.")


def load(path: str | os.PathLike[str]) -> Any:
    """Read a result or a checkpoint. Nothing in the file is ever run.

    Raises:
        StorageError: If the file is damaged, is something else, or has a newer format.
    """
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
    frame: "pd.DataFrame | Result | Prediction | Expansion", path: str | os.PathLike[str]
) -> None:
    """Write a table, or a result's, as CSV in which text stays text, atomically.

    Text that a spreadsheet would run as a formula gets a leading apostrophe. A sweep's
    "per_chain" column is left out.
    """

    def inert(value: Any) -> Any:
        if isinstance(value, str) and (
            value.lstrip().startswith(_FORMULA_STARTS) or value[:1] in ("\t", "\r")
        ):
            return f"'{value}"
        return value

    import pandas as pd

    if isinstance(frame, Record) and hasattr(frame, "to_frame"):
        frame = frame.to_frame()
    if not isinstance(frame, pd.DataFrame):
        raise SettingTypeError(
            f"write_csv takes a DataFrame or a result, not {type(frame).__name__}."
        )
    frame = frame.reset_index() if any(frame.index.names) else frame
    table = frame.drop(columns="per_chain", errors="ignore").map(inert).rename(columns=inert)
    # Quoting keeps a semicolon in the text from starting a new cell where that is the delimiter.
    text = table.to_csv(index=False, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    files.replace(path, lambda file: file.write(text.encode(errors="backslashreplace")))
