"""Writing a result's file. An output may replace an earlier output, and nothing else.

A result does not know which file it was read from, and a mistyped name can hit any other. So the
rule goes by what a file holds: each kind that fedbias writes can be told by its own bytes.
"""

import mmap
import os
import re

from fedbias._base.errors import StorageError
from fedbias._base.storage import files

from .blocks import LATEX_MARK

PAGE_START = (
    '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">\n'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">"
)
FIGURE_MARK = "Drawn by fedbias"  # in a figure's metadata

# A CSV file has no place for a mark, so it is told by two quoted names in its first line.
_COLUMN_PAIRS = [("coordinate", name) for name in ("stderr", "bias_stderr", "corrected")]
_COLUMN_PAIRS += [("best", "rmse_stderr")]
_OURS = re.compile(
    "|".join(
        [
            r"PK\x03\x04[\s\S]{26}fedbias\.json",
            re.escape(PAGE_START),
            re.escape(LATEX_MARK),
            # How matplotlib starts a PDF; a paper that includes the figure holds the mark too.
            rf"(\x89PNG|<\?xml|%PDF-1\.4\n%\xac\xdc)[\s\S]*?{FIGURE_MARK}",
            *(f'(?=.*"{first}")(?=.*"{second}")' for first, second in _COLUMN_PAIRS),
        ]
    ).encode()
)


def check_output(path: str | os.PathLike[str], header: bytes = b"") -> None:
    """Refuse a path that cannot be written, or that holds anything but an output.

    A table that starts with the line `header` is an earlier version of the one to be written.
    """
    files.check_writable(path, checkpoint=False)
    target = files.as_path(path)
    if not target.exists() or not target.stat().st_size:
        return
    try:
        with target.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as old:
            if _OURS.match(old) or (header and old[: len(header)] == header):
                return
    except OSError as error:
        raise StorageError(f"Cannot tell what {path} holds: {error.strerror}.") from error
    raise StorageError(
        f"Cannot write {path}: it holds something other than an output of fedbias, which would be "
        "lost; choose another path, or delete the file first."
    )


def write_output(path: str | os.PathLike[str], content: str | bytes, header: bytes = b"") -> None:
    """Write `content` atomically, and text as UTF-8, if `check_output` allows it."""
    check_output(path, header)
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    files.replace(path, lambda file: file.write(data))
