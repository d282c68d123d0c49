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
from .time_series import (
    FEWEST_ROUNDS,
    ROUND_OFF,
    between_chains,
    chains_disagree,
    rescale,
    spread_of,
    transient_rounds,
)

Mask = NDArray[np.bool_]

# Below this many effective draws the autocorrelation time is itself underestimated.
_FEWEST_EFFECTIVE = 50
# How often a healthy series may lose some rounds as burn-in, and how often it may be warned about.
_FALSE_BURN_IN = 1e-2
_FALSE_ALARM = 1e-4
_FALSE_CONFIRMATION = 0.25
# Rounding averages out, to 3e-5 of the floats' spacing, over this standard deviation in spacings.
_DITHERED = 0.75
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
    oscillate.

    Args:
        iterates: An array of shape (rounds,), (rounds, dim) or (chains, rounds, dim); an xarray
            with axes called "round" and "chain"; or a list with a model for each round, or one
            such list for each chain. A model is a state dict or a list of arrays; its counters and
            integers are left out. Chains must be independent.
        burn_in: How many rounds to drop from the start of each chain. **By default the suggested
            burn-in is dropped**: zero if the start looks like the second half of the series, and
            never more than half. Pass 0 to keep every round.
        axes: What each axis holds, such as ("rounds", "chains", "dim"). Any number may be "dim",
            as those are that it leaves out at the end.

    Warns:
        DiagnosticWarning: If the kept rounds still hold a transient, are worth fewer than 50
            independent draws, never move or are saved in too few digits, or if the chains
            disagree. The estimate is returned all the same, with the text in `Summary.warnings`.

    Raises:
        DataError: If the array is ragged, masked, not finite or under 8 rounds long, or if its
            axes have no names and seem to be in another order.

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
    needed = np.concatenate([transient_rounds(series[g], _FALSE_BURN_IN / dim) for g in groups])
    suggested = min(int(needed.max()), total // 2, total - FEWEST_ROUNDS)
    burn_in = suggested if burn_in is None else burn_in
    # A transient already seen to run into the second half takes little evidence to confirm.
    alarms = np.where(needed > max(burn_in, total // 2), _FALSE_CONFIRMATION, _FALSE_ALARM / dim)
    parts = (_examine(series[g, :, burn_in:], read.precision[g], alarms[g], dim) for g in groups)
    found = _Findings(*map(np.concatenate, zip(*parts, strict=True)))
    advice = f"use burn_in={suggested}" if suggested > burn_in else "run longer and drop more"
    messages = _warnings(found, read.coordinates or range(dim), burn_in, total - burn_in, advice)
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
        _batch_parts=_batch_parts(read.values[0] - mean, burn_in) if chains == 1 else None,
    )


def _examine(kept: Array, precision: Array, drift_alarm: Array, dim: int) -> _Findings:
    """Examine some of the `dim` coordinates; `kept` is (some, chains, rounds)."""
    series, unit = rescale(kept)
    _, chains, rounds = series.shape
    chain_means = series[:, :1, 0] + (series - series[:, :1, :1]).mean(2)
    moving = np.ptp(series, (1, 2)) > ROUND_OFF
    spread, apart = spread_of(series), np.zeros_like(moving)
    if chains > 1:
        apart = moving & chains_disagree(series, _FALSE_ALARM / dim)
        spread = spread.unless(apart, between_chains(series), chains - 1)
    # The largest value of `series` lies between 1 and 2, where the spacing is `precision`.
    coarse = moving & (np.sqrt(spread.variance) < _DITHERED * precision)
    stderr = np.hypot(np.sqrt(spread.long_run / (chains * rounds)), coarse * precision / 12**0.5)
    ess = chains * rounds / np.where(moving, spread.correlation_time, chains * rounds)
    return _Findings(
        chain_means=unit[:, None] * chain_means,
        stderr=moving * unit * stderr,
        ess=ess,
        freedom=np.where(moving, spread.freedom, 1.0),
        constant=~moving,
        drifting=moving & (transient_rounds(series, drift_alarm) > 0),
        apart=apart,
        coarse=coarse,
    )


def _batch_parts(deviations: Array, burn_in: int) -> Array:
    """Sum over batches that do not depend on the burn-in, so that those of any two runs match."""
    total, batches = len(deviations), min(len(deviations), _KEPT_BATCHES)
    deviations[:burn_in] = 0
    starts = np.arange(batches) * total // batches
    return np.asarray(np.add.reduceat(deviations, starts) / (total - burn_in))


def _warnings(
    found: _Findings, names: Sequence[object], burn_in: int, rounds: int, advice: str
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
            f"rounds, and it shifts the mean; {advice}."
        )
    if found.apart.any():
        messages.append(
            f"The chains disagree in {named(found.apart)} by more than their own fluctuations "
            "explain; run them longer, and check that they share one setting."
        )
    # More rounds do not raise the effective size of chains that are stuck or have different means.
    short = (found.ess < _FEWEST_EFFECTIVE) & ~found.constant & ~found.apart
    if short.any():
        least = found.ess[short].min()
        factor = math.ceil(10 * _FEWEST_EFFECTIVE / least) / 10
        messages.append(
            f"The series is too short for a reliable error in {named(short)}: it is worth "
            f"{math.floor(least)} independent draws and needs {_FEWEST_EFFECTIVE}. Make it at least"
            f" {factor:g} times as long ({math.ceil(factor * rounds):,} rounds after burn-in)."
        )
    return messages
