"""`fedbias.jackknife`."""

from typing import Any

import numpy as np

from fedbias._base.errors import SettingTypeError
from fedbias._results.base import Report
from fedbias._results.summary import Extrapolation

from . import combine

_WEIGHTS = (2.0, -0.5, -0.5)


def jackknife(whole: Any, first_half: Any, second_half: Any) -> Any:
    """Cancel the bias that is proportional to the gradient noise's variance.

    Train three models side by side: one on each minibatch, and one on either half of it. A half
    has twice the variance, and so to leading order twice the shift, and Quenouille's jackknife

        2 whole − (first_half + second_half) / 2

    has none. Its first-order noise is that of `whole`, so it adds no variance. It leaves the drift
    of unequal clients, and any shift that the sampling of clients causes.

    Args:
        whole: The run on whole batches: a number, an array, a model (a state dict or a list of
            arrays), a list of models, an xarray, or a result of `summarize`.
        first_half: The run on the first half of each batch, in the same form.
        second_half: The run on the other half.

    Returns:
        For summaries, an `Extrapolation`, whose error allows for the noise that the runs share.
        Otherwise the combination in float64, in the form of `whole`, which `summarize` accepts.

    >>> float(jackknife(5.1, 5.25, 5.15).round(12))
    5.0
    """
    runs = {"whole": whole, "first_half": first_half, "second_half": second_half}
    weights = np.array(_WEIGHTS)
    summaries = combine.summaries_among(list(runs.values()), "The three runs")
    if summaries is None:
        if any(isinstance(run, Report) for run in runs.values()):
            raise SettingTypeError("jackknife takes iterates, means or results of summarize.")
        return combine.combined(weights, runs)
    several = combine.common_chains(summaries) > 1
    error = combine.error_over_chains if several else combine.error_over_batches
    stderr, freedom = error(weights, summaries)
    return Extrapolation(
        value=combine.weighted(weights, np.stack([summary.mean for summary in summaries])),
        stderr=stderr,
        degrees_of_freedom=freedom,
        weights=weights,
        step_sizes=np.empty(0),
        orders=(),
        paired=True,
        method="jackknife",
        **combine.inherited(summaries),
    )
