"""Weighted sums of runs: of their numbers, their saved models, or their summaries."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedbias._base.errors import DataError, SettingTypeError
from fedbias._base.validate import Array
from fedbias._results.summary import Extrapolation, Summary

from .labels import ROUNDS, matched, role_of
from .models import buffers_among
from .runs import read, stacked
from .time_series import rescale, spread_of

# A cure is a small correction. In ReLU networks trained on the digits, one that moved a layer by up
# to a tenth of its norm lowered the loss, and most that moved it by more than this raised it.
_LARGEST_CORRECTION = 0.15
_POSITIVE = re.compile(r"(?<!log)(^|[._/])(var|variance|std|sigma|count)$")
# With fewer effective draws, a mean's error is rounding or unsettledness, which no pairing cancels.
_FEWEST_PAIRED = 10


def combined(weights: Array, given: Mapping[str, Any], paired: bool) -> Any:
    """Return the weighted sum of the runs `given`, entry by entry, in the form of the first.

    Their keys name them in errors. Buffers and integers are those of the first.
    """
    runs = [read(saved, name) for name, saved in given.items()]
    if paired:
        rounds = [{k: v for k, v in run.labels.items() if role_of(k) == ROUNDS} for run in runs]
        if any(own.get(k, v) != v for own in rounds for k, v in rounds[0].items()):
            raise DataError(f"Paired runs must have the same rounds, but these are of {rounds}.")
    depth = runs[0].model_axes
    together = replace(runs[0], entries=stacked(runs, list(given)))
    if depth is not None:
        together = replace(together, model_axes=depth + 1)
    levels = {name: entry.values for name, entry in together.parameters("the runs").items()}
    values = {name: _weighted(weights, level) for name, level in levels.items()}
    if depth is not None:
        last = {name: entry.values[(-1,) * depth] for name, entry in runs[0].entries.items()}
        buffers = buffers_among(last)
        values = {name: after for name, after in values.items() if name not in buffers}
        _check_close({name: (levels[name][0], after, 0) for name, after in values.items()}, depth)
    return runs[0].restore(values)


def _weighted(weights: Array, levels: Array) -> Any:
    """Sum along the first axis, with weights that sum to 1."""
    # Weighting the differences keeps the weights' round-off away from a large common part.
    return levels[0] + np.tensordot(weights, levels - levels[0], axes=1)


def _check_close(entries: Mapping[str, tuple[Array, Array, Any]], depth: int) -> None:
    """Refuse a cure that ruins a model.

    Each entry has its values before and after, with `depth` axes over models, and their deviation
    from round to round. Only a network, with two matrices or more, has units that can part.
    """
    layers = [name for name, (before, _, _) in entries.items() if before.ndim - depth > 1]
    for name, (before, after, deviation) in entries.items():
        if _POSITIVE.search(name) and ((before > 0) & (after <= 0)).any():
            raise DataError(
                f"{name!r} would not stay positive. If it is a buffer, pass the torch modules and "
                "not their state dicts, or leave it out; otherwise the runs are too far apart."
            )
        if len(layers) > 1 and name in layers:
            change, size = (
                np.sqrt((part**2).sum(tuple(range(depth, before.ndim))).max())
                for part in (after - before, np.hypot(before, deviation))
            )
            if change > _LARGEST_CORRECTION * size:
                raise DataError(
                    f"The runs have parted: combining them would move {name!r} by {change:.3g}, "
                    f"and its norm is {size:.3g}. The cure needs runs that stay close; start them "
                    "from one trained model, and use a smaller step size or larger batches."
                )


def summaries_among(runs: Sequence[Any], what: str) -> list[Summary] | None:
    """Return `runs` with their coordinates in one order if they are summaries, and else None."""
    if not any(isinstance(run, Summary) for run in runs):
        return None
    if not all(isinstance(run, Summary) for run in runs):
        raise SettingTypeError(f"{what} must be all summaries or all plain values, not a mixture.")
    dims = [len(summary.mean) for summary in runs]
    if len(set(dims)) > 1:
        raise DataError(f"The summaries must have one dimension, but theirs are {dims}.")
    return [_reordered(summary, runs[0].coordinates) for summary in runs]


def _reordered(summary: Summary, names: tuple[str, ...] | None) -> Summary:
    if names is None or summary.coordinates is None:
        return summary
    order = matched(names, summary.coordinates, "The summaries must share their coordinates")
    arrays = {k: v[..., order] for k, v in vars(summary).items() if isinstance(v, np.ndarray)}
    changes: dict[str, Any] = arrays | {"coordinates": names}
    return replace(summary, **changes)


def extrapolation(
    weights: Array, summaries: Sequence[Summary], nearest: int, paired: bool, **how: Any
) -> Extrapolation:
    """Combine the means of `summaries`, with an error that allows for noise if it is `paired`."""
    first, near = summaries[0], summaries[nearest]
    value = _weighted(weights, np.stack([summary.mean for summary in summaries]))
    found = np.stack([value, *_independent_error(weights, summaries)])
    if paired:
        noisy = np.min([summary.ess for summary in summaries], axis=0) >= _FEWEST_PAIRED
        found[1:] = np.where(noisy, _paired_error(weights, summaries) or found[1:], found[1:])
    if first._shapes:
        before = first.unflatten(near.mean)
        buffers = buffers_among(before)
        kept = np.repeat([name in buffers for name in before], [v.size for v in before.values()])
        found = np.where(kept, [near.mean, near.stderr, near.degrees_of_freedom], found)
        after, deviations = first.unflatten(found[0]), first.unflatten(near.stderr * near.ess**0.5)
        _check_close({name: (before[name], after[name], deviations[name]) for name in before}, 0)
    return Extrapolation(
        value=found[0],
        stderr=found[1],
        degrees_of_freedom=found[2],
        weights=weights,
        paired=paired,
        coordinates=first.coordinates,
        _shapes=first._shapes,
        warnings=tuple(dict.fromkeys(text for summary in summaries for text in summary.warnings)),
        **how,
    )


def _independent_error(weights: Array, summaries: Sequence[Summary]) -> tuple[Array, Array]:
    """Add the errors in quadrature, with the Welch–Satterthwaite degrees of freedom."""
    parts = weights[:, None] * np.stack([summary.stderr for summary in summaries])
    freedoms = np.stack([summary.degrees_of_freedom for summary in summaries])
    stderr = np.hypot.reduce(parts, axis=0)
    shares = np.divide(parts, stderr, out=np.ones_like(parts), where=stderr > 0) ** 2
    return stderr, np.maximum(1 / (shares**2 / freedoms).sum(axis=0), freedoms.min(axis=0))


def _paired_error(weights: Array, summaries: Sequence[Summary]) -> tuple[Array, Array] | None:
    """Combine each chain, or each batch of rounds if the chains count as one; None if neither."""
    counts = [summary.chains for summary in summaries]
    if len(set(counts)) > 1:
        raise DataError(f"Paired runs must have the same chains, but these have {counts}.")
    parts = [summary._batch_parts for summary in summaries if summary._batch_parts is not None]
    if (chains := counts[0]) > 1 and not parts:
        per_chain = _weighted(weights, np.stack([summary.chain_means for summary in summaries]))
        spread = np.hypot.reduce(per_chain - per_chain.mean(axis=0), axis=0)
        return spread / np.sqrt(chains * (chains - 1)), np.full(spread.shape, chains - 1.0)
    lengths = [summary.burn_in + summary.rounds for summary in summaries]
    if len(set(lengths)) > 1:
        raise DataError(f"Paired runs must have the same rounds, but these have {lengths}.")
    if len(parts) < len(summaries) or len({*map(len, parts)}) > 1:
        return None
    burnt = min(summary.burn_in for summary in summaries) * len(parts[0]) // lengths[0]
    series, unit = rescale(np.tensordot(weights, np.stack(parts), 1)[burnt:].T[:, None])
    batches = spread_of(series)
    return unit * np.sqrt(series.shape[2] * batches.long_run), batches.freedom
