"""What `debias` returns."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedbias._base.formatting import with_error
from fedbias._base.validate import Array

from .base import half_width, headline
from .blocks import Block, Columns, Note, Verdict
from .result import Result, standard_error

_BATCHES = {None: "", 0: ", half 0", 1: ", half 1"}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Debiased(Result):
    """A corrected estimate. `mean` is that estimate, and `bias` is what remains of the bias.

    `gradients` counts all levels. `drift` and `prediction` are None; each level has its own.
    The variance ratio and the break-even rest on the optimiser's units, whichever are shown.

    Attributes:
        method: "richardson", "jackknife" or "prediction"; after "auto", the one that was chosen.
        orders: The powers of the step size that were cancelled.
        step_sizes: Each level's step size.
        weights: Each level's weight; they sum to 1.
        levels: Each level's own result. They share their noise.
        total_rounds: The rounds of communication that one corrected estimate took. Each step size
            is a run of its own, and the jackknife's three models share their rounds.
        reason: Why these orders, or this method.
        halves: The half of each batch that each level used, or None for the whole.
    """

    method: str
    orders: tuple[float, ...]
    step_sizes: Array
    weights: Array
    levels: tuple[Result, ...]
    total_rounds: int
    reason: str
    # Files of format version 1 have neither, and used whole batches.
    halves: tuple[int | None, ...] = ()
    _batches: tuple[float, ...] = ()  # the rows that each level read, over the plain one's

    _DERIVED = (
        *Result._DERIVED,
        "plain",
        "cost_in_rounds",
        "cost_in_rows",
        "variance_ratio",
        "variance_ratio_stderr",
        "break_even_rounds",
    )

    @property
    def plain(self) -> Result:
        """The uncorrected result, at the step size that was asked for."""
        return self.levels[0]

    @property
    def cost_in_rounds(self) -> int:
        """The rounds of communication that the cure takes for each one of a plain run."""
        return len(set(self.step_sizes))

    @property
    def cost_in_rows(self) -> float:
        """The rows of data that the cure reads for each one that a plain run of its length does."""
        return float(sum(self._batches) or len(self.levels))

    @property
    def variance_ratio(self) -> float:
        """The variance of one run's corrected time average over the plain one's, in trace.

        Both have the same rounds in all, which an extrapolation shares out among its step sizes.
        It is 1 where nothing is random, and NaN where the chains' averages are not known.
        """
        cured, plain = (squares.mean() for squares in self._squares())
        return float(cured / plain) if plain else 1.0

    @property
    def variance_ratio_stderr(self) -> float:
        """The standard error of `variance_ratio`."""
        cured, plain = self._squares()
        spread = (cured - self.variance_ratio * plain).std(ddof=1)
        return float(spread / plain.mean() / math.sqrt(len(plain))) if plain.mean() else 0.0

    @property
    def break_even_rounds(self) -> float:
        """The averaged rounds, in all, before which a plain run on as many rows does better.

        The jackknife reads several times the rows of a round, so its rival has batches that many
        times as large. With V/T the variance of an average over T rounds and b the bias, it is

            (V_cured − V_rival) / (|b_rival|² − |b_cured|²)

        It is 0 if the cure is not seen to add variance, and infinite if not seen to remove bias.
        """
        cured, (own, plain) = self._unconverted, self._squares()
        added, rival = own - plain, cured.plain.per_chain
        if self.method == "jackknife":
            # Half a batch adds the gradient noise's shift and its variance once more, so the halves
            # show how much of both a larger batch takes away.
            spared, (first, second) = 1 - 1 / self._larger_batch, cured.levels[1:3]
            rival = rival - spared * ((first.per_chain + second.per_chain) / 2 - rival)
            if first.averages is not None and second.averages is not None:
                added = added + spared * self._shares((first.averages - second.averages) / 2)
        # Sampling error inflates a measured square by its variance.
        after, before = (
            max(float(np.sum(bias**2 - stderr**2)), 0.0)
            for bias, stderr in (
                (cured.bias, cured.stderr),
                (rival.mean(0), standard_error(rival, cured.plain.floor)),
            )
        )
        if math.isnan(added.mean()):
            return math.nan
        if not after < before:
            return math.inf
        seen = added.mean() > half_width(standard_error(added, np.zeros(())), self.chains)
        return float(added.mean() / (before - after)) if seen else 0.0

    @property
    def _larger_batch(self) -> float:
        """The factor on a plain run's batches at which it reads as many rows in as many rounds."""
        return self.cost_in_rows / self.cost_in_rounds

    def _squares(self) -> tuple[Array, Array]:
        """Return each chain's share of the cured and plain variances, times the rounds in all."""
        cured, plain = self._unconverted.averages, self._unconverted.plain.averages
        if cured is None or plain is None:
            return np.full(self.chains, np.nan), np.full(self.chains, np.nan)
        return self.cost_in_rounds * self._shares(cured), self._shares(plain)

    def _shares(self, averages: Array) -> Array:
        deviations = averages - averages[0] - (averages - averages[0]).mean(0)
        return np.asarray(np.square(deviations).sum(1) * self.rounds / (1 - 1 / self.chains))

    def _frame(self) -> dict[str, Any]:
        columns = {k: v for k, v in super()._frame().items() if k not in ("predicted", "drift")}
        return columns | {"plain_bias": self.plain.bias, "plain_stderr": self.plain.stderr}

    def _title(self) -> str:
        return f"Debiased {headline(self.settings)}"

    def _blocks(self) -> Iterator[Block]:
        yield from super()._blocks()
        yield from self._one_run()

    def _compared(self) -> dict[str, Result]:
        return {"federated": self.plain, "debiased": self}

    def _columns(self) -> Columns:
        return {"plain bias": self.plain._estimates(), "remaining bias": self._estimates()}

    def _totals(self) -> Iterator[Block]:
        yield from self.plain._totals()
        remaining = self._norm_of(slice(None))
        yield Note(f"Those are before the correction; the remaining bias has norm {remaining}.")

    def _norms(self) -> dict[str, Callable[[slice], str]]:
        return {"plain norm": self.plain._norm_of, "remaining norm": self._norm_of}

    def _closing(self) -> Iterator[Block]:
        halves = self.halves or (None,) * len(self.levels)
        levels = " ".join(
            f"{weight:+.4g}·x({step:.4g}{_BATCHES[half]})"
            for weight, step, half in zip(self.weights, self.step_sizes, halves, strict=True)
        )
        estimate = "x minus its predicted bias" if self.method == "prediction" else levels
        cost = f"{self.total_rounds:,} rounds a chain, {self.gradients:.2g} gradients in all"
        yield Note(self.reason)
        yield Note(f"Estimate: {estimate}; {cost}.")
        yield from super()._closing()

    def _one_run(self) -> Iterator[Verdict]:
        """Say what the cure costs a real federation, and whether it pays."""
        if self.method != "prediction" and len(self.levels) == 1:
            return
        models = ", with three models in a message," if self.method == "jackknife" else ""
        rounds_taken, rows_read = (
            "the same" if factor == 1 else f"{factor:g} times the"
            for factor in (self.cost_in_rounds, self.cost_in_rows)
        )
        cost = f"One real run takes {rounds_taken} rounds{models} and {rows_read} rows."
        if not self.rounds or math.isnan(self.variance_ratio):
            yield Verdict(cost)
            return
        rival = "the plain estimate"
        if self._larger_batch > 1:
            rival = f"a plain run with batches {self._larger_batch:g} times as large"
        pays = f"{rival} is always the better one, as far as this measurement shows"
        if (rounds := self.break_even_rounds) <= 1:
            pays = f"the cure is better than {rival} at any length"
        elif math.isfinite(rounds):
            even = math.ceil(float(f"{rounds:.2g}"))
            pays = f"{rival} is the better one below {even:,} rounds, and the cure above"
        ratio = with_error(self.variance_ratio, self.variance_ratio_stderr)
        yield Verdict(f"{cost} It has {ratio} times the plain variance. At equal rows, {pays}.")
