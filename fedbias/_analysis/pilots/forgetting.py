"""How quickly chains forget their past, from evenly spaced snapshots of them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

SNAPSHOTS = 16
_LAGS = (1, 2, 4, 8)  # snapshots
_SIGNIFICANT = 4  # standard errors of a correlation between independent snapshots
_UNSEEN = 0.5  # snapshots: the time that is reported when even neighbours look independent
_SAMPLES_PER_AXIS = 8  # snapshots of a chain for each principal axis, or the axes are not sought
_FLAT = 1e-12  # of the largest variance: along such an axis there is only round-off
_LEVEL = 1.5  # what is forgotten over eight snapshots, over that in one; a random walk has 8


class Memory(NamedTuple):
    """What the chains remember longest.

    Attributes:
        time: The snapshots in which its correlation falls by a factor e.
        entry: The entry of the state that holds it.
        plateau: Its correlation, if that has stopped falling; otherwise 0.
    """

    time: float
    entry: str
    plateau: float = 0.0


def longest_memory(watched: dict[str, Tensor], resolution: float) -> Memory:
    """Return what the chains remember longest.

    Correlations are of ranks, which heavy tails do not upset, and about the mean of all snapshots,
    so that a trend counts as memory.

    Args:
        watched: Some numbers of each entry, (snapshots, chains, some).
        resolution: A number that varies less is constant.
    """
    memories = []
    for key, values in watched.items():
        # What all chains do alike beside x, such as a schedule, shows in what it moves.
        apart = values if key == "x" else values - values[:, :1]
        values = values[..., apart.amax((0, 1)) - apart.amin((0, 1)) > resolution]
        if values.numel():
            memories.append(_memory(key, torch.cat([values, _along_principal_axes(values)], -1)))
    return max(memories, default=Memory(_UNSEEN, "x"))


def _along_principal_axes(values: Tensor) -> Tensor:
    """Return the values in axes that set a slow direction apart, however little it varies."""
    rows = values.flatten(0, 1)
    if not 1 < rows.shape[1] <= len(rows) / _SAMPLES_PER_AXIS:
        return values[..., :0]
    standard = (values - rows.mean(0)) / rows.std(0)
    variances, axes = torch.linalg.eigh(standard.flatten(0, 1).mT.cov())
    return standard @ axes[:, variances > _FLAT * variances[-1]]  # type: ignore[no-any-return]


def _memory(entry: str, values: Tensor) -> Memory:
    columns = values.flatten(0, 1).mT.contiguous()
    ordered = columns.sort().values
    ranks = torch.searchsorted(ordered, columns) + torch.searchsorted(ordered, columns, right=True)
    centred = (ranks.double() - columns.shape[1]).mT.reshape(values.shape)
    time, seen = _UNSEEN, []
    for lag in _LAGS:
        early, late = centred[:-lag].flatten(0, 1), centred[lag:].flatten(0, 1)
        correlations = (early * late).sum(0) / (early.norm(dim=0) * late.norm(dim=0))
        largest = float(correlations.nan_to_num(0).abs().max())
        if largest > min(_SIGNIFICANT / math.sqrt(len(early)), 1 / 2):
            time = max(time, -lag / math.log(largest) if largest < 1 else math.inf)
            seen.append(largest)
    level = len(seen) == len(_LAGS) and 1 - seen[-1] <= _LEVEL * (1 - seen[0])
    return Memory(time, entry, seen[-1] if level else 0.0)
