"""`fedbias.jackknife`."""

from typing import Any

import numpy as np

from fedbias._base.errors import SettingTypeError
from fedbias._results.base import Report

from . import combine

_WEIGHTS = (2.0, -0.5, -0.5)


def jackknife(whole: Any, first_half: Any, second_half: Any) -> Any:
    """Cancel the bias that is proportional to the gradient noise's variance.

    Draw batches from two independent loaders, and train three models side by side: one on either
    loader's batch, and one on both batches together. A half has twice the variance, and so to
    leading order twice the shift, and Quenouille's jackknife

        2 whole − (first_half + second_half) / 2

    has none. Its first-order noise is that of `whole`, so it adds no variance. It leaves the drift
    of unequal clients, and any shift that the sampling of clients causes. Do not split one
    loader's batches instead: under shuffling the halves are dependent, and the bias can grow.

    Args:
        whole: The run on both batches together: a number, an array, one model, anything that
            `summarize` takes, or its result. A model's buffers and integers are this run's.
        first_half: The run on the first loader's batches, in the same form.
        second_half: The run on the second loader's.

    Returns:
        For summaries, an `Extrapolation`, whose error allows for the noise that the runs share.
        Otherwise the combination in float64, in the form of `whole`, which `summarize` accepts.

    Raises:
        DataError: If the runs differ in their rounds or entries, or are networks that have parted.

    >>> float(jackknife(5.1, 5.25, 5.15).round(12))
    5.0
    """
    runs = {"whole": whole, "first_half": first_half, "second_half": second_half}
    weights = np.array(_WEIGHTS)
    summaries = combine.summaries_among(list(runs.values()), "The three runs")
    if summaries is None:
        if any(isinstance(run, Report) for run in runs.values()):
            raise SettingTypeError("jackknife takes iterates, means or results of summarize.")
        return combine.combined(weights, runs, paired=True)
    how = {"step_sizes": np.empty(0), "orders": (), "method": "jackknife"}
    return combine.extrapolation(weights, summaries, nearest=0, paired=True, **how)
