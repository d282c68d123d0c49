"""`fedbias.write_html`: a result as one page that needs no other file."""

import base64
import html
import os
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from fedbias._base.errors import SettingError, SettingTypeError
from fedbias._base.formatting import escape_html, html_table, printable
from fedbias._base.storage import files
from fedbias._results.base import Block, Report, brief, versions
from fedbias._results.pooled import FINITE_RUNS
from fedbias._results.sweep_table import frame_blocks, is_sweep
from fedbias._results.units import Convertible

from ._figures import Drawing, figures_of

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 62em; margin: 2em auto;
  padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.3em } h2 { font-size: 1.1em; margin-top: 1.8em } p { margin: 0.3em 0 }
div { overflow-x: auto; margin: 1em 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; border-bottom: 1px solid }
th, td { padding: 0.15em 0.7em; text-align: right; white-space: nowrap }
th { border-bottom: 1px solid } tr:nth-child(even) { background: #f4f4f4 }
.verdict, .warning { padding: 0.5em 0.8em; margin: 0.8em 0; border-left: 4px solid }
.verdict { background: #eaf2fa; border-color: #0173b2 }
.warning { background: #fdf3e1; border-color: #de8f05 }
figure { margin: 1.5em 0; break-inside: avoid } img { width: 46em; max-width: 100% }
figcaption, footer { color: #555; font-size: 0.9em } footer { margin-top: 2em }
"""
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def write_html(
    result: "Report | pd.DataFrame", path: str | os.PathLike[str], *, units: str | None = None
) -> None:
    """Write a result or a sweep as one page with its tables, figures and settings, atomically.

    The page has no script and loads nothing, so it can be mailed or archived.

    Args:
        result: What a verb returned.
        path: The file to write.
        units: For a single result about a table, "original" (the default) or "working".
    """
    if units is not None and not isinstance(result, Convertible):
        raise SettingError(f"units= does not apply to a {type(result).__name__}.")
    if isinstance(result, pd.DataFrame):
        blocks, settings = frame_blocks(result), _shared_settings(result)
    elif isinstance(result, Report):
        blocks = result._shown(units) if isinstance(result, Convertible) else result._shown()
        settings = dict(getattr(result, "settings", {}))
        settings.pop("units", None)  # those of the arrays; the page says which it shows
    else:
        raise SettingTypeError(
            f"write_html takes a result or a sweep's DataFrame, not {type(result).__name__}."
        )
    title = blocks.pop(0) if isinstance(blocks[0], str) else "Table"
    assert isinstance(title, str)
    made_with = getattr(result, "versions", {}) if isinstance(result, Report) else versions()
    parts = [
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{html.escape(printable(title))}</title><style>{_STYLE}</style></head><body>",
        f"<h1>{escape_html(title)}</h1>",
        *map(_block, filter(None, blocks)),
        *_section("Figures", [*map(_figure, figures_of(result, units))]),
        *_section("Settings", _settings(settings)),
        f"<footer>{escape_html(', '.join(map(' '.join, made_with.items())))}</footer>",
        "</body></html>\n",
    ]
    page = "\n".join(parts).encode(errors="backslashreplace")
    files.replace(path, lambda file: file.write(page))


def _block(block: Block) -> str:
    if not isinstance(block, str):
        return f"<div>{html_table(block.header, block.rows, block.text)}</div>"
    kind = "warning" if block.startswith("Warning:") else "verdict" * (FINITE_RUNS in block)
    attribute = f' class="{kind}"' if kind else ""
    return f"<p{attribute}>{escape_html(block)}</p>"


def _section(title: str, parts: Sequence[str]) -> list[str]:
    return [f"<h2>{title}</h2>", *parts] if parts else []


def _figure(drawing: Drawing) -> str:
    # As an image, a figure's text can be neither markup nor script.
    source = f"data:image/svg+xml;base64,{base64.b64encode(drawing.image('svg')).decode()}"
    caption = html.escape(drawing.caption)
    image = f'<img alt="{caption}" src="{source}">'
    return f"<figure>{image}<figcaption>{caption}</figcaption></figure>"


def _settings(settings: Mapping[str, Any]) -> list[str]:
    rows = [[name, brief(value)] for name, value in settings.items() if value is not None]
    return [f"<div>{html_table(['setting', 'value'], rows, (0, 1))}</div>"] if rows else []


def _shared_settings(frame: pd.DataFrame) -> dict[str, Any]:
    """Return the settings that all of a sweep's rows have in common."""
    if not is_sweep(frame):
        return {}
    names = [*frame.columns[: list(frame.columns).index("coordinate")], "seed"]
    values = {name: frame[name].dropna() for name in names if name in frame}
    full = {name: column for name, column in values.items() if len(column) == len(frame)}
    return {name: column.iloc[0] for name, column in full.items() if column.map(str).nunique() == 1}
