"""Opening a file, and telling its format from its content."""

import bz2
import contextlib
import gzip
import importlib
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from fedbias._base.errors import DataError, FedbiasError

COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_HEAD = 1 << 16  # bytes that show the format
_SIGNATURES = {
    "parquet": rb"PAR1",
    "excel": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
    "stata": rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01",
    "spss": rb"\$FL[23]",
    "sas": rb"HEADER RECORD\*{7}LIB|\x00{12}\xc2\xea\x81\x60",
    # One of the first lines is a label and index:value pairs, perhaps cut short.
    "libsvm": rb"(.*\n){0,39}? *[-+.\deE]+([ \t]+(qid|\d+):[-+.\deE]+)+[ \t\d:]*([#\n]|\Z)",
}


@contextlib.contextmanager
def opened(path: Path, kind: str, *faults: type[Exception]) -> Iterator[IO[bytes]]:
    """Open `path` through its compression, and word the `faults` that a damaged file causes."""
    faults += (OSError, EOFError, lzma.LZMAError, zlib.error)
    try:
        with COMPRESSED.get(path.suffix.lower(), open)(path, "rb") as stream:
            yield stream
    except FedbiasError:
        raise
    except faults as error:
        cause = str(getattr(error, "strerror", "") or error).rstrip(".")
        raise DataError(f"{path.name} is not a readable {kind}: {cause}.") from error


def find_format(path: Path) -> str:
    """Return the format that the first bytes show, or "csv" for any delimited text."""
    with opened(path, "file") as stream:
        start = stream.read(_HEAD).replace(b"\r", b"\n")
    return next((name for name, mark in _SIGNATURES.items() if re.match(mark, start)), "csv")


def require(module: str, path: Path) -> Any:
    """Import an optional reader, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise DataError(
            f"Reading {path.name} needs {module}. Install it with: pip install 'fedbias[data]'"
        ) from error
