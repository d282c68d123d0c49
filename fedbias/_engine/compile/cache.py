"""Keeping built libraries on disk, where only their user can change them.

Loading a library runs its code, and loading one that is cut short kills the process. So a file's
name ends in the digest of its content, and both its owner and that digest are checked first.
"""

import contextlib
import hashlib
import logging
import os
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs

_SUFFIX = ".dll" if sys.platform == "win32" else ".so"
_PRIVATE = 0o700


@contextlib.contextmanager
def library(recipe: str, build: Callable[[Path], None]) -> Iterator[Path]:
    """Yield the path of a sound library for `recipe`. If there is none, `build` writes one."""
    with contextlib.ExitStack() as stack:
        try:
            path = _kept(_folder(), recipe, build)
        except OSError as error:
            spare = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            path = _kept(Path(stack.enter_context(spare)), recipe, build)
            logging.getLogger(__name__).info("The kernel is built, but not kept: %s", error)
        yield path


def _folder() -> Path:
    folder = platformdirs.user_cache_path("fedbias", appauthor=False)
    folder.mkdir(mode=_PRIVATE, parents=True, exist_ok=True)
    if not _is_mine(status := folder.stat()):
        raise PermissionError(f"{folder} belongs to another user")
    if stat.S_IMODE(status.st_mode) & ~_PRIVATE:
        folder.chmod(_PRIVATE)
    return folder


def _kept(folder: Path, recipe: str, build: Callable[[Path], None]) -> Path:
    key = _digest(recipe.encode())
    for path in folder.glob(f"{key}-*{_SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):  # another process has just thrown it out
            if _is_private(path) and path.stem == f"{key}-{_digest(path.read_bytes())}":
                return path
            path.unlink()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        build(built := Path(scratch, f"kernel{_SUFFIX}"))
        built.chmod(_PRIVATE)
        path = built.replace(folder / f"{key}-{_digest(built.read_bytes())}{_SUFFIX}")
    if not _is_private(path):
        path.unlink()
        raise PermissionError(f"the file system of {folder} cannot keep a file private")
    return path


def _is_mine(status: os.stat_result) -> bool:
    return sys.platform == "win32" or status.st_uid == os.geteuid()


def _is_private(path: Path) -> bool:
    """Windows has no such modes, and keeps the whole folder private by its access list."""
    status = path.lstat()
    shared = sys.platform != "win32" and status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISREG(status.st_mode) and _is_mine(status) and not shared


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
