"""Showing a bias beside the statistical fit that it distorts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedbias._base.formatting import rounded
from fedbias._base.validate import Array
from fedbias._contracts.objective import PooledFit

from .base import Block, Table, table

# Of a bias, in standard errors: a 95% interval then covers 94.9% and 92% of the time.
_NEGLIGIBLE, _MATERIAL = 0.1, 0.5
_FEW_SITES = 30  # below which clustered errors are known to be too small
_LISTED_SITES = 12
_NAMED_SITES = 3  # of many, those that lose most rows
FINITE_RUNS = "a run of finite length ends further away, and fedbias.forecast says how far"


def comparison(
    fit: PooledFit,
    coordinates: Sequence[str],
    optimum: Array,
    estimates: Mapping[str, tuple[Array, Array]],
    ratios: bool,
) -> list[Block]:
    """Return the table of the pooled fit beside other estimates, and what its columns mean.

    Args:
        fit: In the same units as the arrays.
        coordinates: The coefficients' names.
        optimum: The pooled fit.
        estimates: Each one's bias and the error of that, by name. The last is the one judged.
        ratios: Whether the units are those in which an exponential has a meaning.
    """
    errors = {"SE": fit.stderr, "robust SE": fit.robust_stderr, "site SE": fit.clustered_stderr}
    columns = {"": coordinates, "pooled fit": list(map(rounded, optimum))}
    columns |= {k: list(map(rounded, se, se)) for k, se in errors.items() if se is not None}
    for name, (bias, error) in estimates.items():
        columns[name] = list(map(rounded, optimum + bias, error))
    meanings = ["SE is the pooled fit's standard error under its model"]
    meanings += ["robust SE does not trust the model's variance"] * ("robust SE" in columns)
    if "site SE" in columns:
        sites = sum(client["kept"] > 0 for client in fit.report["clients"])
        few = f", and is unreliable with only {sites} sites" if sites < _FEW_SITES else ""
        meanings.append(f"site SE is clustered by site{few}")
        # A site's own effect rests on one cluster, whose spread cannot be seen.
        own = [name.startswith(f"{fit.report.get('client')}=") for name in coordinates]
        own[0] |= any(own) and coordinates[0] == "intercept"
        columns["site SE"] = [
            c * (not hide) for c, hide in zip(columns["site SE"], own, strict=True)
        ]
    with np.errstate(all="ignore"):
        share = "bias/SE" if len(estimates) == 1 else "remaining/SE"
        columns[share] = [f"{value:+z.3f}" for value in bias / fit.stderr]
        if ratios and fit.ratio:
            short = "".join(word[0] for word in fit.ratio.split()).upper()
            for label, shift, spread in (("pooled", 0, 0), (name, bias, error)):
                ratio = np.exp(optimum + shift)
                cells = zip(coordinates, map(rounded, ratio, ratio * spread), strict=True)
                columns[f"{label} {short}"] = [c * (n.casefold() != "intercept") for n, c in cells]
            meanings.append(f"{short} is the {fit.ratio} for one unit, or against the first level")
    return [table(columns), *(f"{text[0].upper()}{text[1:]}." for text in meanings)]


def verdict(
    fit: PooledFit, coordinates: Sequence[str], bias: Array, half_width: Array, subject: str
) -> list[Block]:
    """Say in one sentence whether the bias matters, as far as its interval can tell."""
    known = (fit.stderr > 0) & np.isfinite(bias + half_width)
    if not known.any():
        return []
    sizes, slack = (abs(values[known]) / fit.stderr[known] for values in (bias, half_width))
    least, most = (sizes - slack).max(), (sizes + slack).max()
    size, name = sizes.max(), np.array(coordinates)[known][sizes.argmax()]
    where = f"{rounded(size, size)} SE from the pooled fit at worst ({name})"
    if most < _NEGLIGIBLE:
        judged = f"within {_NEGLIGIBLE} SE of the pooled fit, which is negligible"
    elif most < _MATERIAL:
        judged = f"{where}, which is small"
    elif least >= _MATERIAL:
        judged = f"{where}, which matters"
    else:
        judged = f"{where}, give or take {slack[sizes.argmax()]:.1g}, which may matter"
    return [f"In the long run, {subject} {judged}; {FINITE_RUNS}."]


def rows_report(fit: PooledFit | None) -> list[Block]:
    """Return what became of the table's rows."""
    if fit is None:
        return []
    report, fields = fit.report, ("read", "dropped", "kept")
    clients = report["clients"]
    rows = [[client["name"], *(f"{client[k]:,}" for k in fields)] for client in clients]
    totals = [f"{sum(client[k] for client in clients):,}" for k in fields]
    listed = Table(["client", *fields], [*rows, ["(all)", *totals]], aside=True)
    target = f"Target {report['target']}"
    target += "" if report["positive"] is None else f"; the positive class is {report['positive']}"
    lost = report["rows_without_client"]
    return [
        "",
        *([listed] if len(clients) <= _LISTED_SITES else _many_sites(clients, totals)),
        f"{target}.",
        *([f"Rows dropped before they had a client: {lost:,}."] if lost else []),
        *report["notes"],
    ]


def _many_sites(clients: Sequence[Mapping[str, Any]], totals: Sequence[str]) -> list[Block]:
    sizes = [client["kept"] for client in clients if client["kept"]]
    read, dropped, kept = totals
    lines: list[Block] = [
        f"{len(sizes):,} clients have {min(sizes):,} to {max(sizes):,} rows each (median "
        f"{np.median(sizes):,.0f}). Of {read} rows read, {dropped} were dropped and {kept} kept."
    ]
    losers = sorted((c for c in clients if c["dropped"]), key=lambda c: -c["dropped"])
    if named := [f"{c['name']} ({c['dropped']:,} of {c['read']:,})" for c in losers[:_NAMED_SITES]]:
        lines.append(f"The largest losses are at {', '.join(named)}.")
    return lines
