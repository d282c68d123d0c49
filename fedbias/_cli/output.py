"""Printing, saving and drawing what a command produced."""

import glob
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fedbias._base import validate
from fedbias._base.errors import SettingError
from fedbias._base.storage import files
from fedbias._base.storage.record import Record, plain
from fedbias._results.base import render
from fedbias._results.debiased import Debiased
from fedbias._results.result import Result
from fedbias._results.saving import save, write_csv
from fedbias._results.units import Convertible

_FIGURES = (".png", ".pdf", ".svg")
_PAGES = (".html", ".htm")
_REPORTS = (*_PAGES, ".tex")
# Endings that promise another program a file that it can open.
_FOREIGN = re.compile(
    r"\.(xls[xmb]?|ods|tsv|tab|parquet|feather|arrow|jsonl?|ya?ml|toml|xml|md|docx?|pdf"
    r"|png|svg|jpe?g|npy|npz|pkl|pickle|pth?|h5|hdf5|nc|mat|dta|sav|xpt|sas7bdat|rds|rdata"
    r"|gz|bz2|xz)"
)


def check_destinations(given: Mapping[str, Any]) -> None:
    """Refuse, before any work, a file that could not be written or that is also an input."""
    if "figure_units" in given and "figure" not in given:
        raise SettingError("--figure-units has no effect without --figure.")
    if "figure" in given and Path(given["figure"]).suffix.casefold() not in _FIGURES:
        raise SettingError(f"--figure must end in {', '.join(_FIGURES)}, unlike {given['figure']}.")
    for name, advice in (
        ("output", "End it in .fedbias, .html, .tex or .csv; --json prints JSON"),
        ("csv", "End it in .csv"),
    ):
        ending = Path(given.get(name, "")).suffix.casefold()
        if _FOREIGN.fullmatch(ending) or ending in ([".txt"] if name == "output" else _REPORTS):
            raise SettingError(f"--{name} cannot write a {ending} file. {advice}.")
    if "checkpoint_seconds" in given and "checkpoint" not in given:
        raise SettingError("--checkpoint-seconds has no effect without --checkpoint.")
    taken = {path.resolve(): name for name in ("data", "plugin") for path in _inputs(given, name)}
    taken |= {files.as_path(given["file"]).resolve(): ""} if "file" in given else {}
    for name in ("checkpoint", "output", "csv", "figure"):
        if name in given:
            files.check_writable(given[name])
            if (other := taken.setdefault(files.as_path(given[name]).resolve(), name)) != name:
                other = f"--{other}" if other else "the input"
                raise SettingError(f"--{name} and {other} name the same file, {given[name]}.")


def check_units(given: Mapping[str, Any], table: bool) -> None:
    """Refuse, before any work, units that the result will not have."""
    for name, more in (("units", ()), ("figure_units", ("standard_errors",))):
        flag = f"--{name.replace('_', '-')}"
        units = validate.choice(flag, given.get(name, "working"), ("working", "original", *more))
        if units != "working" and not table:
            raise SettingError(f"{flag} {units} needs a table; give --data.")


def deliver(result: Any, given: Mapping[str, Any]) -> None:
    """Print a result, a sweep's table or an array, and write the files that were asked for."""
    units = given.get("units")
    if units is not None:
        if not isinstance(result, Convertible):
            raise SettingError(f"--units does not apply to a {type(result).__name__}.")
        result = result.in_units(units)
    try:
        print(
            json.dumps(_as_json(result), allow_nan=False)
            if given.get("json")
            else _text(result, units)
        )
    finally:  # a closed pipe must not cost the files
        if "output" in given:
            _write(result, given["output"], units)
        if "csv" in given:
            write_csv(result, given["csv"])
        if given.get("figure"):
            _draw(result, given["figure"], given.get("figure_units", units))


def _text(result: Any, units: str | None) -> str:
    if hasattr(result, "columns"):
        from fedbias._results.sweep_table import frame_blocks

        return render(frame_blocks(result))
    return result.to_text(units) if isinstance(result, Convertible) else repr(result)


def _write(result: Any, path: str, units: str | None) -> None:
    ending = Path(path).suffix.casefold()
    if path.casefold().endswith(".csv"):
        write_csv(result, path)
    elif ending in _PAGES:
        from fedbias.plot._page import write_html

        write_html(result, path, units=units)
    elif ending == ".tex":
        text = _latex(result, units).encode(errors="backslashreplace")
        files.replace(path, lambda file: file.write(text))
    else:
        save(result, path)


def _latex(result: Any, units: str | None) -> str:
    if hasattr(result, "columns"):
        from fedbias._results.sweep_table import SweepTable

        result = SweepTable(result)
    if not hasattr(result, "to_latex"):
        raise SettingError("An array cannot be written as LaTeX.")
    return str(result.to_latex() if units is None else result.to_latex(units))


def _inputs(given: Mapping[str, Any], name: str) -> Iterator[Path]:
    for text in given.get(name, ()):
        yield (path := files.as_path(text))
        yield from map(Path, glob.glob(str(path)))  # noqa: PTH207 - the pattern may be absolute


def _as_json(result: Any) -> Any:
    if isinstance(result, Result):
        low, high = result.interval()
        extra = {"plain": result.plain} if isinstance(result, Debiased) else {}
        return result.to_dict() | plain({"low": low, "high": high} | extra)
    if hasattr(result, "columns"):
        return {"rows": plain(result.to_dict("records"))}
    return plain(result if isinstance(result, Record) else {"values": result})


def _draw(result: Any, path: str, units: str | None) -> None:
    from fedbias.plot._figures import figures_of

    if not (figures := figures_of(result, units)):
        raise SettingError(f"This {type(result).__name__} has no figure; leave --figure out.")
    image = figures[0].image(Path(path).suffix[1:].casefold())
    files.replace(path, lambda file: file.write(image))
