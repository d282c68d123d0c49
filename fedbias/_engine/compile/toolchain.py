"""Building generated C++ into a library, with IEEE arithmetic whatever the compiler's defaults."""

import ctypes
import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import torch

from fedbias._base.errors import CompileError

from . import audit, cache
from .views import UnsupportedError

# The order matters: -fno-fast-math resets the two flags about errno and traps, which let loops
# vectorise and change no value. Exceptions would make clang link parts of MinGW that need threads.
_FLAGS = (
    *("-std=c++17", "-O3", "-fno-fast-math", "-fno-unsafe-math-optimizations"),
    *("-fno-finite-math-only", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
    *("-fwrapv", "-fno-strict-aliasing", "-fopenmp-simd", "-fno-exceptions"),
)
# GCC would compute what follows a clamp once for each side of it, and a vector pays for all sides.
_GCC_FLAGS = ("-fno-thread-jumps", "-fno-tree-pre")
_TUNINGS = (("-march=native", "-mprefer-vector-width=512"), ("-mcpu=native",), ())
# Each header, and what shows that some code needs it.
_HEADERS = {
    "lanes.h": "",
    "functions.h": "",
    "rows.h": r"_rows?<|multiply<",
    "products.h": "multiply<",
    "axes.h": "_of<",
    "top.h": "top_of<",
}
_COMPILERS = {"darwin": ("clang++",), "win32": ("clang++", "g++", "cl")}


class KernelError(CompileError):
    """A kernel that should have worked does not: it cannot be built, or it computes wrongly."""


def find_compiler() -> str:
    """Return the path of the C++ compiler: `CXX`, or else the platform's usual one."""
    usual = _COMPILERS.get(sys.platform, ("g++", "clang++"))
    names = [os.environ["CXX"]] if os.environ.get("CXX") else usual
    if (path := next(filter(None, map(shutil.which, names)), None)) is None:
        sought = " and ".join(map(repr, names))
        raise CompileError(
            f"No C++ compiler was found (looked for {sought}); install one, or set CXX."
        )
    return path


def source_of(code: str, lanes: int) -> str:
    """Return the whole text of the library for `code`."""
    names = [name for name, sign in _HEADERS.items() if re.search(sign, code)]
    # A standard header must come before the macros of lanes.h.
    start = "#include <algorithm>\n" * ("top.h" in names) + f"#define LANES {lanes}\n"
    return f"{start}{''.join(map(header, names))}{audit.source(code)}{code}"


def header(name: str) -> str:
    """Return the text of one of this package's C++ files."""
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def load(code: str, lanes: int) -> ctypes.CDLL:
    """Return the library for `code`, building it unless it is in the cache.

    Raises:
        KernelError: If it cannot be built or loaded, or its arithmetic is not IEEE's.
        UnsupportedError: If the compiler is Microsoft's.
    """
    compiler, source = find_compiler(), source_of(code, lanes)
    command, macros = command_of(compiler)

    def build(path: Path) -> None:
        done = _run([*command, "-o", str(path)], source)
        if done.returncode:
            raise KernelError(f"{compiler} could not build the kernel: {_complaint(done)}.")

    flushed = _flushes_subnormals()
    try:
        with cache.library(repr((command, macros, source)), build) as path:
            library = ctypes.CDLL(str(path))
    except OSError as error:
        raise KernelError(f"The kernel that {compiler} built cannot be loaded: {error}.") from error
    # A compiler in its fast mode may link in code that sets this for whoever loads the library.
    if _flushes_subnormals() and not flushed:
        torch.set_flush_denormal(False)
    if fault := audit.fault(library, code):
        raise KernelError(
            f"{compiler} changes the kernel's arithmetic: {fault}. Set CXX to a compiler that is "
            "not forced into fast math."
        )
    return library


@functools.cache
def command_of(compiler: str) -> tuple[tuple[str, ...], str]:
    """Return the command that builds standard input, and the macros, which name the processor."""
    if Path(compiler).stem.lower() == "cl":
        raise UnsupportedError("Microsoft's compiler")
    for tuning in _TUNINGS:
        command = (compiler, *_FLAGS, *tuning, "-x", "c++", "-")
        if (done := _run([*command, "-dM", "-E"], "")).returncode == 0:
            macros = "".join(sorted(done.stdout.splitlines()))
            own = () if "#define __clang__ " in macros else _GCC_FLAGS
            return (*command, *own, "-shared", *_platform_flags(macros)), macros
    raise KernelError(f"{compiler} could not build the kernel: {_complaint(done)}.")


def _platform_flags(macros: str) -> tuple[str, ...]:
    if "#define _WIN32 " not in macros:
        return ("-fPIC",)
    if "#define __MINGW32__ " not in macros:
        return ()
    # Python does not look for MinGW's own libraries, and GCC there misaligns vectors on the stack.
    return ("-static",) if "__clang__" in macros else ("-static", "-Wa,-muse-unaligned-vector-move")


def _run(command: Sequence[str], source: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, input=source, capture_output=True, encoding="utf-8", errors="replace"
        )
    except OSError as error:
        raise KernelError(f"{command[0]} could not be started: {error}.") from error


def _complaint(done: subprocess.CompletedProcess[str]) -> str:
    """Return the first line that speaks of an error, or else the first line."""
    lines = done.stderr.strip().splitlines() or [f"it ended with status {done.returncode}"]
    return next((line for line in lines if "error" in line), lines[0]).rstrip(".")


def _flushes_subnormals() -> bool:
    return sys.float_info.min / 2 == 0
