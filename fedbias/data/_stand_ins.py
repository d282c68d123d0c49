"""Rows that have the moments of the sites' summaries, on which a federation is planned."""

from typing import Any

import numpy as np
from scipy import linalg, special
from scipy.stats import qmc

from fedbias._base.errors import DataError, SettingError
from fedbias._base.validate import EPS, Array

from ._dataset import Dataset
from ._design import check_width
from ._options import Options
from ._pool import pool
from ._summary import OUTCOMES, SiteSummary
from ._table import Codes, check_size
from ._words import fold, level_key, quote

_ROWS, _ROWS_EACH = 512, 4  # of a site at least, and for each column
_MOST_ROWS = 2**14  # to which a rare class can raise that
_SHARE = 0.05  # the relative error that is allowed in a class's share of all rows
_FREE = {"outcome", "standardize", "intercept", "max_cells", "clients", "roles", "arrays"}


def stand_ins(summaries: Any, options: Options, defaults: Options) -> Dataset:
    """Return normal rows with each site's class shares, and each class's mean and covariance."""
    standardize = None if options.standardize else False  # by default, as the sites were told
    found = pool(summaries, standardize=standardize, intercept=options.intercept)
    first, outcome = next(iter(found.sites.values())), OUTCOMES[found.objective]
    if options.outcome == "count" or outcome == "count":
        raise DataError(
            "A Poisson model cannot be planned from summaries, since moments do not settle its "
            "loss. Plan on a pilot sample with site_rows=; audit does take these summaries."
        )
    _check_options(options, defaults, first, len(found.sites))
    sites, width = found.sites.values(), len(found.coordinates)
    check_width(len(found.names))
    counts = [_counts(site, width) for site in sites]
    check_size("The plan", sum(map(sum, counts)), width, options)
    # All sites use the same points, so that sites differ only as their summaries do.
    normal = _normal(max(map(max, counts)), width + 1)
    place = {level_key(name): number for number, name in enumerate(found.classes)}
    blocks, targets = [], []
    true, shown = np.zeros((2, len(place) or len(first.counts)))  # each class's rows in all
    for site, matrix, own in zip(sites, found.maps, counts, strict=True):
        # The map from the site's entries, of which a numeric target is the last, to our columns.
        linear = linalg.block_diag(matrix[:, 1:], np.eye(int(outcome == "real")))
        centre = np.r_[matrix[:, 0], site.mean[matrix.shape[1] - 1 :]]
        for k, count in enumerate(own):
            code = place[level_key(site.classes[k][0])] if place else k
            true[code] += site.counts[k]
            shown[code] += count * site.rows / own.sum()
            covariance = linear @ site.covariances[k % len(site.covariances)] @ linear.T
            mean = centre + linear @ (site.means[k] - site.mean)
            rows = mean + _with_covariance(normal, count, covariance)
            blocks.append(rows[:, :width])
            targets.append(rows[:, width] if outcome == "real" else np.full(count, float(code)))
    if (missed := np.abs(shown - true) > _SHARE * true).any():
        raise DataError(
            f"A class has only {true[missed][0]:,.0f} of the {true.sum():,.0f} rows, which is too "
            "rare to plan from summaries."
        )
    return Dataset(
        np.concatenate(blocks),
        np.concatenate(targets),
        exposure=None,
        sizes=np.array([own.sum() for own in counts]),
        client_names=tuple(found.sites),
        coordinates=found.coordinates,
        intercept=found.intercept,
        to_original=found.to_original,
        collinear=found.collinear,
        outcome=outcome,
        report=found.report | {"stand_ins": True},
        classes=found.classes,
        site_rows=np.array([site.rows for site in sites]),
    )


def _check_options(options: Options, defaults: Options, site: SiteSummary, sites: int) -> None:
    """Refuse what the sites settled when they described their tables, unless it agrees."""
    if options.outcome not in ("auto", OUTCOMES[site.objective]):
        raise DataError(
            f"The summaries were made with objective={site.objective!r}. Use that objective, or "
            "ask the sites to describe their tables for this one."
        )
    given = [k for k, v in vars(options).items() if k not in _FREE and v != getattr(defaults, k)]
    roles = {role: fold(str(name)) for role, name in (options.roles | options.arrays).items()}
    given += [role for role in roles if (role, roles[role]) != ("target", fold(site.target))]
    given += ["clients"] * (options.clients not in (None, sites))
    if given:
        raise SettingError(
            f"{given[0]}= does not apply to summaries: each site chose its rows, its features and "
            f"the target {quote(site.target)} when it ran describe."
        )


def _counts(site: SiteSummary, width: int) -> Codes:
    """Return the stand-in rows of each class. They follow its share, and not the site's size."""
    shares = np.divide(site.counts, site.rows)
    # A covariance of rank r takes r + 1 rows.
    ranks = np.minimum(width, site.rows if len(site.covariances) == 1 else site.counts)
    needed = ((ranks + 1) / np.where(shares > 0, shares, np.inf)).max()
    least = int(max(_ROWS, _ROWS_EACH * width, min(needed, _MOST_ROWS)))
    # Among so many totals, one has nearly the very shares; exactly, if the site has fewer rows.
    options = np.rint(np.arange(least, 2 * least)[:, None] * shares)
    errors = np.abs(options / options.sum(1, keepdims=True) - shares).max(1)
    return np.asarray(options[np.argmax(errors <= errors.min() + EPS)], np.intp)


def _normal(count: int, width: int) -> Array:
    """Return standard normal points, which Sobol's sequence spreads more evenly than chance."""
    uniform = qmc.Sobol(width, seed=0).random_base2(int(count).bit_length())
    return np.asarray(special.ndtri(uniform.clip(EPS, 1 - EPS)))


def _with_covariance(normal: Array, count: int, covariance: Array) -> Array:
    """Return `count` rows of mean 0 with this covariance, as far as so many can have it."""
    varied = covariance.diagonal() > 0
    points, rows = normal[:count, : len(varied)][:, varied], np.zeros((count, len(varied)))
    if count < 2 or not varied.any():
        return rows
    if (half := count // 2) >= points.shape[1]:  # mirror images give a normal law's odd moments
        points = np.concatenate([points[:half], -points[:half], 0 * points[2 * half :]])
    # Correlations keep their digits whatever the units, and their symmetric root moves little
    # from one site to the next.
    scale = np.sqrt(covariance.diagonal()[varied])
    values, vectors = np.linalg.eigh(covariance[np.ix_(varied, varied)] / np.outer(scale, scale))
    rank = min(count - 1, int((values > len(values) * EPS * values[-1]).sum()))
    values, vectors = values[-rank:], vectors[:, -rank:]
    left, _, right = np.linalg.svd((points - points.mean(0)) @ vectors, full_matrices=False)
    rows[:, varied] = (left @ right * np.sqrt(count * values)) @ vectors.T * scale
    return rows
