"""Weighted sums of runs: of their numbers, their saved models, or their summaries."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedbias._base.errors import DataError, SettingTypeError
from fedbias._base.validate import Array, array
from fedbias._results.summary import Summary

from .models import is_array, is_discrete, is_instance, readable
from .time_series import rescale, spread_of


def weighted(weights: Array, levels: Array) -> Any:
    """Sum along the first axis, with weights that sum to 1."""
    # Weighting the differences keeps the weights' round-off away from a large common part.
    return levels[0] + np.tensordot(weights, levels - levels[0], axes=1)


def has_parts(value: object) -> bool:
    """Say whether `value` is a dict, or a list with a dict or an array somewhere in it."""
    if isinstance(value, list | tuple):
        return any(is_array(item) or has_parts(item) for item in value)
    return isinstance(value, Mapping)


def combined(weights: Array, runs: Mapping[str, Any], within_model: bool = False) -> Any:
    """Return the weighted sum of `runs`, entry by entry, in the form of the first.

    The keys of `runs` name them in errors. A model's integer entries are those of the first run.
    """
    first = readable(next(iter(runs.values())))
    if is_instance(first, "xarray", "DataArray"):
        return first.copy(data=_sum(weights, _aligned(runs)))
    if not has_parts(first):
        if within_model and is_discrete(first):
            return first
        total = _sum(weights, _by_label(runs))
        is_tensor = within_model and is_instance(first, "torch", "Tensor")
        return first.detach().double().new_tensor(total) if is_tensor else total
    keys = list(first) if isinstance(first, Mapping) else range(len(first))
    for name, run in runs.items():
        if isinstance(first, Mapping):
            alike = isinstance(run, Mapping) and set(run) == set(first)
        else:
            alike = isinstance(run, list | tuple) and len(run) == len(first)
        if not alike:
            raise DataError(f"{name} must have the same entries as {next(iter(runs))}.")
    parts = {
        key: combined(weights, {f"{name}[{key!r}]": run[key] for name, run in runs.items()}, True)
        for key in keys
    }
    if is_instance(first, "xarray", "Dataset"):
        return first.assign(parts)
    return parts if isinstance(first, Mapping) else list(parts.values())


def _sum(weights: Array, runs: Mapping[str, Any]) -> Any:
    levels = {name: array(name, readable(run)) for name, run in runs.items()}
    if len({level.shape for level in levels.values()}) > 1:
        shapes = ", ".join(f"{name} has {level.shape}" for name, level in levels.items())
        raise DataError(f"The runs must have one shape, but are ragged: {shapes}.")
    if not next(iter(levels.values())).size:
        raise DataError(f"{next(iter(levels))} is empty.")
    return weighted(weights, np.stack(list(levels.values())))


def _aligned(runs: Mapping[str, Any]) -> dict[str, Any]:
    """Put the axes and the labels of DataArrays in the order of the first one's."""
    reference, first = next(iter(runs.items()))
    for name, run in runs.items():
        alike = is_instance(run, "xarray", "DataArray") and dict(run.sizes) == dict(first.sizes)
        if not alike or any({*run[dim].to_numpy()} != {*first[dim].to_numpy()} for dim in run.dims):
            raise DataError(f"{name} must have the same axes and labels as {reference}.")
    return {n: run.transpose(*first.dims).reindex_like(first).to_numpy() for n, run in runs.items()}


def _by_label(runs: Mapping[str, Any]) -> Mapping[str, Any]:
    """Put pandas' named coordinates in one order. Row numbers, as of a sweep, are no names."""
    if not all(is_instance(run, "pandas", "Series", "DataFrame") for run in runs.values()):
        return runs
    reference, first = next(iter(runs.items()))
    labels = list(first.keys())
    if not all(isinstance(label, str) for label in labels):
        return runs
    for name, run in runs.items():
        if {*run.keys()} != {*labels}:
            raise DataError(f"{name} must have the same labels as {reference}.")
    return {name: run if list(run.keys()) == labels else run[labels] for name, run in runs.items()}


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
    if names is None or summary.coordinates in (None, names):
        return summary
    places = {name: place for place, name in enumerate(summary.coordinates or ())}
    if missing := [name for name in names if name not in places]:
        raise DataError(
            f"The summaries must share their coordinates, but one lacks {missing[0]!r}."
        )
    order = [places[name] for name in names]
    arrays = {k: v[..., order] for k, v in vars(summary).items() if isinstance(v, np.ndarray)}
    changes: dict[str, Any] = arrays | {"coordinates": names}
    return replace(summary, **changes)


def inherited(summaries: Sequence[Summary]) -> dict[str, Any]:
    """Return the names and the warnings that a combination takes over."""
    warnings = dict.fromkeys(text for summary in summaries for text in summary.warnings)
    first = summaries[0]
    return {"coordinates": first.coordinates, "_shapes": first._shapes, "warnings": tuple(warnings)}


def independent_error(weights: Array, summaries: Sequence[Summary]) -> tuple[Array, Array]:
    """Add the errors in quadrature, with the Welch–Satterthwaite degrees of freedom."""
    parts = weights[:, None] * np.stack([summary.stderr for summary in summaries])
    freedoms = np.stack([summary.degrees_of_freedom for summary in summaries])
    stderr = np.hypot.reduce(parts, axis=0)
    shares = np.divide(parts, stderr, out=np.ones_like(parts), where=stderr > 0) ** 2
    return stderr, np.maximum(1 / (shares**2 / freedoms).sum(axis=0), freedoms.min(axis=0))


def error_over_chains(weights: Array, summaries: Sequence[Summary]) -> tuple[Array, Array]:
    """Combine each chain, and take the error from the spread of the results."""
    chains = common_chains(summaries)
    per_chain = weighted(weights, np.stack([summary.chain_means for summary in summaries]))
    spread = np.hypot.reduce(per_chain - per_chain.mean(axis=0), axis=0)
    return spread / np.sqrt(chains * (chains - 1)), np.full(spread.shape, chains - 1.0)


def error_over_batches(weights: Array, summaries: Sequence[Summary]) -> tuple[Array, Array]:
    """Combine each batch of one chain's rounds, and take the error from their autocovariances."""
    lengths = [summary.burn_in + summary.rounds for summary in summaries]
    if len(set(lengths)) > 1:
        raise DataError(f"Paired runs must have the same rounds, but these have {lengths}.")
    parts = [summary._batch_parts for summary in summaries if summary._batch_parts is not None]
    if len(parts) < len(summaries):
        raise DataError("A summary was saved without its batches; summarize the iterates again.")
    burnt = min(summary.burn_in for summary in summaries) * len(parts[0]) // lengths[0]
    series, unit = rescale(np.tensordot(weights, np.stack(parts), 1)[burnt:].T[:, None])
    spread = spread_of(series)
    return unit * np.sqrt(series.shape[2] * spread.long_run), spread.freedom


def common_chains(summaries: Sequence[Summary]) -> int:
    """Return the number of chains of runs that are paired."""
    counts = [summary.chains for summary in summaries]
    if len(set(counts)) > 1:
        raise DataError(f"Paired runs must have the same chains, but these have {counts}.")
    return counts[0]
