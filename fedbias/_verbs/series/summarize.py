"""The long-run mean of iterates from any source, with its Monte Carlo error."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedbias._base.errors import DiagnosticWarning, SettingError, warn
from fedbias._base.validate import Array, count
from fedbias._results.summary import Summary

from .iterates import read_iterates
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


class _Findings(NamedTuple):
    """What the kept rounds show; the first axis of each is the coordinate."""

    chain_means: Array
    stderr: Array
    ess: Array
    freedom: Array
    constant: Mask
    drifting: Mask
    apart: Mask
    coarse: Mask


def summarize(
    iterates: Any, *, burn_in: int | None = None, axes: Sequence[str] | None = None
) -> Summary:
    """Estimate the long-run mean of `iterates`, with an error that allows for autocorrelation.

    The error sums the autocovariances, pooled over the chains, for as long as successive pairs of
    them stay positive (Geyer's rule). Where batch means, or the chains' own means, show a
    significantly larger error, that one is reported. It errs on the large side for iterates that
    oscillate. It is the run's own noise, and not the statistical error of a fit to its data.

    Args:
        iterates: An array of shape (rounds,), (rounds, dim) or (chains, rounds, dim); a frame or
            an xarray; or a list or a dict with a model for each round, or one such for each chain.
            A model is a state dict, a checkpoint, a module, a list of arrays or one of Flower's
            records. Rounds and chains go by their labels, such as "round" and "seed", if they
            have any.
        burn_in: How many saved rounds to drop from the start of each chain. **By default the
            suggested burn-in is dropped**: zero if the start looks like the second half of the
            series, and never more than half. Pass 0 to keep every round.
        axes: What each axis holds, such as ("rounds", "chains", "dim"). Any number may be "dim",
            as those are that it leaves out at the end.

    Warns:
        DiagnosticWarning: If the kept rounds have not settled or are saved in too few digits, or
            if the chains disagree or share their noise; the error then counts that. Also if they
            never move, or are worth fewer than 50 independent draws. `Summary.warnings` has the
            text.

    Raises:
        DataError: If the run is ragged, masked, not finite or under 8 rounds long, if it repeats
            a round, or if its axes have no names and seem to be in another order.

    >>> noise = np.random.default_rng(0).normal(size=4000)
    >>> summary = summarize(3 + noise + 100 * 0.9 ** np.arange(4000))
    >>> summary.burn_in > 30, summary.mean.round(1)
    (True, array([3.]))
    """
    read = read_iterates(iterates, axes)
    chains, total, dim = read.values.shape
    if burn_in is not None:
        burn_in = count("burn_in", burn_in, minimum=0)
        if total - burn_in < FEWEST_ROUNDS:
            raise SettingError(
                f"burn_in={burn_in} is too long: at least {FEWEST_ROUNDS} of the {total} rounds "
                "must remain."
            )
    series = np.ascontiguousarray(np.moveaxis(read.values, 2, 0))
    width = max(_AT_ONCE // (chains * total), 1)
    groups = [slice(first, first + width) for first in range(0, dim, width)]
    late = (series[g, :, total // 2 :] for g in groups)
    shared = chains > 1 and any(chains_move_together(s, _FALSE_ALARM / dim).any() for s in late)
    # Whatever the chains share, their mean is one chain whose error its own rounds show.
    pooled = series.mean(1, keepdims=True) if shared else series
    needed = np.concatenate([transient_rounds(pooled[g], _FALSE_TREND / dim) for g in groups])
    suggested = min(int(needed.max()), total // 2, total - FEWEST_ROUNDS)
    burn_in = suggested if burn_in is None else burn_in
    parts = (_examine(series[g], pooled[g], burn_in, needed[g], dim) for g in groups)
    found = _Findings(*map(np.concatenate, zip(*parts, strict=True)))
    if read.shapes and not found.constant.all():  # a frozen layer or a mask is meant to be constant
        ends = np.cumsum([math.prod(shape) for shape in read.shapes.values()])
        for layer in np.split(found.constant, ends[:-1]):
            layer &= ~layer.all()
    advice = f"use burn_in={suggested}" if suggested > burn_in else "run longer"
    names = read.coordinates or range(dim)
    messages = _warnings(found, names, burn_in, total - burn_in, advice, shared)
    for message in messages:
        warn(message, DiagnosticWarning)
    chain_means = np.ascontiguousarray(found.chain_means.T)
    mean = chain_means[0] + (chain_means - chain_means[0]).mean(axis=0)
    return Summary(
        mean=mean,
        stderr=found.stderr,
        ess=found.ess,
        degrees_of_freedom=found.freedom,
        chain_means=chain_means,
        burn_in=burn_in,
        suggested_burn_in=suggested,
        chains=chains,
        rounds=total - burn_in,
        warnings=tuple(messages),
        coordinates=read.coordinates,
        _shapes=read.shapes,
        skipped=read.skipped,
        _batch_parts=_batch_parts(pooled[:, 0].T - mean, burn_in) if pooled.shape[1] == 1 else None,
    )


def _examine(whole: Array, pooled: Array, burn_in: int, needed: Any, dim: int) -> _Findings:
    """Examine some of the `dim` coordinates, whose independent chains are `pooled`."""
    series, unit = rescale(whole[..., burn_in:])
    independent = pooled[..., burn_in:] / unit[:, None, None]
    chains, draws = series.shape[1], independent[0].size
    moving = np.ptp(series, (1, 2)) > ROUND_OFF
    spread, apart = spread_of(independent), np.zeros_like(moving)
    variance, freedom = spread.long_run / draws, spread.freedom
    if chains > 1:
        apart = moving & chains_disagree(series, _FALSE_ALARM / dim)
        between = between_chains(series) / series[0].size + (draws < series[0].size) * variance
        variance, freedom = np.where(apart, between, variance), np.where(apart, chains - 1, freedom)
    rounding = rounding_error(series)
    shift = remaining_shift(pooled, burn_in, _FALSE_TREND / dim) / unit
    variance = moving * (variance + rounding**2 + shift**2)
    # A transient already seen to run into the second half takes little evidence to confirm.
    outlasts = needed > max(burn_in, whole.shape[2] // 2)
    alarms = np.where(outlasts, _FALSE_CONFIRMATION, _FALSE_ALARM / dim)
    return _Findings(
        chain_means=unit[:, None] * (series[:, :1, 0] + (series - series[:, :1, :1]).mean(2)),
        stderr=unit * np.sqrt(variance),
        ess=np.maximum(spread.variance / np.where(variance > 0, variance, np.inf), 1),
        freedom=np.where(moving, freedom, 1.0),
        constant=~moving,
        drifting=moving & ((shift > 0) | (transient_rounds(independent, alarms) > 0)),
        apart=apart,
        coarse=rounding > 0,
    )


def _batch_parts(deviations: Array, burn_in: int) -> Array:
    """Sum over batches that do not depend on the burn-in, so that those of any two runs match."""
    total, batches = len(deviations), min(len(deviations), _KEPT_BATCHES)
    deviations[:burn_in] = 0
    starts = np.arange(batches) * total // batches
    return np.asarray(np.add.reduceat(deviations, starts) / (total - burn_in))


def _warnings(
    found: _Findings, names: Sequence[object], burn_in: int, rounds: int, advice: str, shared: bool
) -> list[str]:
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
        messages.append(
            f"A transient remains in {named(found.drifting)} after a burn-in of {burn_in:,} "
            f"rounds: the run has not settled, and its mean is not the long-run mean; {advice}."
        )
    elif shared:  # chains that have not settled move together anyway
        messages.append(
            "The chains move together, as they do if they share their noise, so the error is that "
            "of their mean as one chain; give each chain its own seed."
        )
    if found.apart.any():
        messages.append(
            f"The chains disagree in {named(found.apart)} by more than their own fluctuations "
            "explain; run them longer, and check that they share one setting."
        )
    # The other findings lower the effective size too, and have their own remedies.
    explained = (found.stderr == 0) | found.apart | found.coarse | found.drifting
    short = (found.ess < _FEWEST_EFFECTIVE) & ~explained
    if short.any():
        least = found.ess[short].min()
        factor = math.ceil(10 * _FEWEST_EFFECTIVE / least) / 10
        messages.append(
            f"The series is too short for a reliable error in {named(short)}: it is worth "
            f"{math.floor(least)} independent draws and needs {_FEWEST_EFFECTIVE}. Make it at least"
            f" {factor:g} times as long ({math.ceil(factor * rounds):,} rounds after burn-in)."
        )
    return messages
