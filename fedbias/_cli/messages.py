"""Errors and warnings on standard error, in the command line's own terms."""

import contextlib
import re
import signal
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import typer

from fedbias._base.errors import FedbiasError
from fedbias._base.formatting import printable

from .options import Option

INTERRUPTED = 130


@contextlib.contextmanager
def reporting(options: Iterable[Option]) -> Iterator[None]:
    """Report errors and warnings as plain sentences, with `name=value` spelt as an option."""
    known = {option.name: option for option in options}
    known |= {"size": known["batch_size"]} if "batch_size" in known else {}  # Minibatch's name
    # Quoted text is the user's own, and brackets after a name hold a plugin's options.
    kept = r"""(?<!\w)'[^']*'|"[^"]*"|\w\([^()]*\)"""
    pattern = re.compile(rf"""{kept}|(?<![\w/.-])({"|".join(known) or "$^"})=(True\b|False\b)?""")

    def spelt(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        option, truth = known[match[1]], match[2]
        if truth and option.form in ("flag", "on"):
            return option.flag if truth == "True" else f"--no-{option.flag[2:]}"
        bare = not truth and re.match(r"[\s,;)]|\.(?!\d)|$", match.string[match.end() :])
        return option.flag if bare else f"{option.flag} {(truth or '').lower()}"

    def say(kind: str, message: object) -> None:
        print(f"{kind}: {printable(pattern.sub(spelt, str(message)))}", file=sys.stderr)

    def show_warning(message: object, *_: Any, **__: Any) -> None:
        say("Warning", message)

    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        try:
            yield
        except (FedbiasError, MemoryError) as error:
            say("Error", str(error) or "There is not enough memory.")
            raise typer.Exit(1) from None
        except KeyboardInterrupt:
            say("Interrupted", "there was no result yet.")
            raise typer.Exit(INTERRUPTED) from None


def prepare_process() -> None:
    """Let any name be printed in any locale, and let a batch system's SIGTERM act as Ctrl-C."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
