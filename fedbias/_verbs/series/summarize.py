"""The long-run mean of iterates from any source, with its Monte Carlo error."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedbias._base.errors import SettingError
from fedbias._base.validate import count
from fedbias._results.summary import Summary

from .findings import batch_parts, examine, summary_of
from .iterates import read_iterates
from .time_series import FEWEST_ROUNDS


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
    chains, total, _ = read.values.shape
    if burn_in is not None:
        burn_in = count("burn_in", burn_in, minimum=0)
        if total - burn_in < FEWEST_ROUNDS:
            raise SettingError(
                f"burn_in={burn_in} is too long: at least {FEWEST_ROUNDS} of the {total} rounds "
                "must remain."
            )
    found = examine(np.ascontiguousarray(np.moveaxis(read.values, 2, 0)), burn_in)
    parts = None
    if chains == 1 or found.shared:
        parts = batch_parts(read.values.mean(0) - found.chain_means.mean(1), found.burn_in)
    return summary_of(
        found, total, read.coordinates, read.shapes, skipped=read.skipped, _batch_parts=parts
    )
