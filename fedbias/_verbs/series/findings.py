"""What a run's rounds or their batch means show, for both `summarize` and `Monitor`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedbias._base.errors import DiagnosticWarning, warn
from fedbias._base.validate import Array
from fedbias._results.summary import Summary

from .settling import remaining_shift, transient_rounds
from .time_series import (
    FEWEST_ROUNDS,
    ROUND_OFF,
    between_chains,
    chains_disagree,
    chains_move_together,
    rescale,
    rounding_error,
    spread_of,
    spread_of_batches,
)

Mask = NDArray[np.bool_]

# Below this many effective draws the autocorrelation time is itself underestimated.
_FEWEST_EFFECTIVE = 50
# How often a healthy series may be taken to hold a trend, and how often any other check may fail.
_FALSE_TREND = 1e-2
_FALSE_ALARM = 1e-4
_FALSE_CONFIRMATION = 0.25
_AT_ONCE = 2**17  # numbers, which with their transforms stay in the processor's cache
_NAMED = 5  # coordinates that a message lists, so that it fits on a line or two
_KEPT_BATCHES = 128  # enough for an error that is good to a tenth


class Findings(NamedTuple):
    """What the kept rounds show; the first axis of each array is the coordinate."""

    chain_means: Array
    stderr: Array
    ess: Array
    freedom: Array
    constant: Mask
    drifting: Mask
    apart: Mask
    coarse: Mask
    burn_in: int = 0
    suggested: int = 0
    shared: bool = False  # whether the chains share their noise
    leeway: float = 1.0  # the factor by which the least `ess` may be too low by chance

    def short(self, draws: float) -> Mask:
        """Mark the coordinates that are worth fewer than so many independent `draws`."""
        # The other findings lower the effective size too, and have their own remedies.
        explained = (self.stderr == 0) | self.apart | self.coarse | self.drifting
        return np.asarray((self.ess * self.leeway < draws) & ~explained)


def examine(series: Array, burn_in: int | None = None, singles: Array | None = None) -> Findings:
    """Examine a `series` of (dim, chains, rounds), after `burn_in` or else the suggested one.

    If it holds batch means, `singles` are some single rounds of its second half. They show what
    means hide: the iterates' own variance, and their rounding. The first batch holds the start,
    which may be too brief to be seen in it, so it is always dropped.
    """
    dim, chains, total = series.shape
    width = max(_AT_ONCE // (chains * total), 1)
    groups = [slice(first, first + width) for first in range(0, dim, width)]

    def part(group: slice, of: Array = series) -> Array:
        return np.ascontiguousarray(of[group], np.float64)

    late = (part(g)[..., total // 2 :] for g in groups)
    shared = chains > 1 and any(chains_move_together(s, _FALSE_ALARM / dim).any() for s in late)
    # Whatever the chains share, their mean is one chain whose error its own rounds show.
    pooled = series.mean(1, keepdims=True) if shared else series
    needed = np.concatenate([transient_rounds(part(g, pooled), _FALSE_TREND / dim) for g in groups])
    least = singles is not None
    suggested = min(int(needed.max(initial=least)), total // 2, total - FEWEST_ROUNDS)
    burn_in = suggested if burn_in is None else burn_in
    found = []
    for g in groups:
        rounds = None if singles is None else part(g, singles)
        found.append(_examine(part(g), part(g, pooled), rounds, burn_in, needed[g], dim))
    arrays: list[Any] = [np.concatenate(each) for each in zip(*found, strict=True)]
    return Findings(*arrays)._replace(burn_in=burn_in, suggested=suggested, shared=shared)


def _examine(
    whole: Array, pooled: Array, singles: Array | None, burn_in: int, needed: Any, dim: int
) -> tuple[Any, ...]:
    """Return the arrays of `Findings` for some of the `dim` coordinates.

    Their independent chains are `pooled`.
    """
    series, unit = rescale(whole[..., burn_in:])
    independent = pooled[..., burn_in:] / unit[:, None, None]
    chains, draws = series.shape[1], independent[0].size
    moving = np.ptp(series, (1, 2)) > ROUND_OFF
    if singles is None:
        singles, spread = series, spread_of(independent)
    else:
        singles = singles / unit[:, None, None]
        spread = spread_of_batches(series, (singles - singles[..., :1]).var((1, 2), ddof=1))
    variance, freedom, apart = spread.long_run / draws, spread.freedom, np.zeros_like(moving)
    if chains > 1:
        apart = moving & chains_disagree(series, _FALSE_ALARM / dim)
        between = between_chains(series) / series[0].size + (draws < series[0].size) * variance
        variance, freedom = np.where(apart, between, variance), np.where(apart, chains - 1, freedom)
    rounding = rounding_error(singles)
    shift = remaining_shift(pooled, burn_in, _FALSE_TREND / dim) / unit
    variance = moving * (variance + rounding**2 + shift**2)
    # A transient already seen to run into the second half takes little evidence to confirm.
    outlasts = needed > max(burn_in, whole.shape[2] // 2)
    alarms = np.where(outlasts, _FALSE_CONFIRMATION, _FALSE_ALARM / dim)
    drifting = moving & ((shift > 0) | (transient_rounds(independent, alarms) > 0))

    means = unit[:, None] * (series[:, :1, 0] + (series - series[:, :1, :1]).mean(2))
    ess = np.maximum(spread.variance / np.where(variance > 0, variance, np.inf), 1)
    freedom = np.where(moving, freedom, 1.0)
    return means, unit * np.sqrt(variance), ess, freedom, ~moving, drifting, apart, rounding > 0


def batch_parts(deviations: Array, burn_in: int) -> Array:
    """Sum over batches that do not depend on the burn-in, so that those of any two runs match."""
    total, batches = len(deviations), min(len(deviations), _KEPT_BATCHES)
    deviations[:burn_in] = 0
    starts = np.arange(batches) * total // batches
    return np.asarray(np.add.reduceat(deviations, starts) / (total - burn_in))


def summary_of(
    found: Findings,
    rounds: int,
    coordinates: tuple[str, ...] | None,
    shapes: Mapping[str, tuple[int, ...]],
    **more: Any,
) -> Summary:
    """Give the warnings that the findings on a run of so many `rounds` call for, and its result."""
    constant, kept = found.constant.copy(), rounds - found.burn_in
    if shapes and not constant.all():  # a frozen layer or a mask is meant to be constant
        for layer in np.split(constant, np.cumsum([*map(math.prod, shapes.values())])[:-1]):
            layer &= ~layer.all()
    names = coordinates or range(len(constant))
    messages = _warnings(found._replace(constant=constant), names, kept)
    for message in messages:
        warn(message, DiagnosticWarning)
    chain_means = np.ascontiguousarray(found.chain_means.T)
    return Summary(
        mean=chain_means[0] + (chain_means - chain_means[0]).mean(axis=0),
        stderr=found.stderr,
        ess=found.ess,
        degrees_of_freedom=found.freedom,
        chain_means=chain_means,
        burn_in=found.burn_in,
        suggested_burn_in=found.suggested,
        chains=len(chain_means),
        rounds=kept,
        warnings=tuple(messages),
        coordinates=coordinates,
        _shapes=dict(shapes),
        **more,
    )


def _warnings(found: Findings, names: Sequence[object], rounds: int) -> list[str]:
    def named(chosen: Mask) -> str:
        places = np.flatnonzero(chosen)
        listed = ", ".join(str(names[place]) for place in places[:_NAMED])
        more = f" and {len(places) - _NAMED:,} more" if len(places) > _NAMED else ""
        return f"coordinate{'s' * (len(places) > 1)} {listed}{more}"

    messages = []
    if found.constant.any():
        messages.append(
            f"The iterates are constant in {named(found.constant)}, so a standard error of zero "
            "says nothing about sampling error; check that the run has noise and is not stuck."
        )
    if found.coarse.any():
        messages.append(
            f"The iterates move by less than their last saved digit in {named(found.coarse)}, so "
            "their rounding does not average out and is counted in the error; save more digits."
        )
    if found.drifting.any():
        burn_in, suggested = found.burn_in, found.suggested
        advice = f"use burn_in={suggested}" if suggested > burn_in else "run longer"
        messages.append(
            f"A transient remains in {named(found.drifting)} after a burn-in of {burn_in:,} "
            f"rounds: the run has not settled, and its mean is not the long-run mean; {advice}."
        )
    elif found.shared:  # chains that have not settled move together anyway
        messages.append(
            "The chains move together, as they do if they share their noise, so the error is that "
            "of their mean as one chain; give each chain its own seed."
        )
    if found.apart.any():
        messages.append(
            f"The chains disagree in {named(found.apart)} by more than their own fluctuations "
            "explain; run them longer, and check that they share one setting."
        )
    if (short := found.short(_FEWEST_EFFECTIVE)).any():
        least = found.ess[short].min()
        factor = math.ceil(10 * _FEWEST_EFFECTIVE / least) / 10
        messages.append(
            f"The series is too short for a reliable error in {named(short)}: it is worth "
            f"{math.floor(least)} independent draws and needs {_FEWEST_EFFECTIVE}. Make it at least"
            f" {factor:g} times as long ({math.ceil(factor * rounds):,} rounds after burn-in)."
        )
    return messages
