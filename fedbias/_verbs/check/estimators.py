"""The checks on an estimator."""

import copy
import dataclasses

import numpy as np

from fedbias._base.errors import PluginError
from fedbias._contracts import registry
from fedbias._verbs.measure.diagnostics import t_test
from fedbias._verbs.measure.span import apply

from .bench import Bench, Checks


def _purity(bench: Bench) -> None:
    window = bench.span.window()
    before = copy.deepcopy((window.mean, window.correction, window.last))
    first = apply(bench.plugin, window).copy()
    if not np.array_equal(before, (window.mean, window.correction, window.last)):
        raise PluginError("It changes the window in place; build new arrays.")
    if not np.array_equal(first, apply(bench.plugin, window)):
        raise PluginError(
            "It gives two answers for one window; it must keep no state, and draw nothing."
        )


def _independent_chains(bench: Bench) -> None:
    window = bench.span.window()
    few = dataclasses.replace(
        window,
        mean=window.mean[:, :7],
        correction=window.correction[:, :7],
        last=window.last[:, :7],
    )
    whole = apply(bench.plugin, window)
    if not np.allclose(apply(bench.plugin, few), whole[:7], 1e-9, 1e-12 * abs(whole).max()):
        raise PluginError(
            "A chain's estimate depends on other chains, so the interval would be too narrow; "
            "compute each row from its own chain."
        )


def _unbiased(bench: Bench) -> None:
    span = bench.span
    own, trusted = (
        span.estimate(e) for e in (bench.plugin, registry.resolve("estimator", "balance"))
    )
    statistic, threshold = t_test(own.per_chain - trusted.per_chain, own.floor + trusted.floor)
    if statistic > 1.5 * threshold:
        raise PluginError(
            f"It is {statistic:.0f} standard errors from the balance estimator; it must estimate "
            "the stationary mean of x minus the fixed point."
        )


CHECKS: Checks = {
    "purity": _purity,
    "independent chains": _independent_chains,
    "unbiasedness": _unbiased,
}
