"""A strategy that watches another, and audits the model that it ends with."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedbias._base import validate
from fedbias._base.errors import DataError, DiagnosticWarning, SettingTypeError, warn
from fedbias._results.audit import Audit
from fedbias._verbs.audit.audit import audit
from fedbias._verbs.series.monitor import Monitor
from fedbias._verbs.series.time_series import FEWEST_ROUNDS

from ._queries import totals

_NAMED = 5  # nodes that a message lists


class _Settled(Exception):
    """Leaves Flower's loop over rounds, which has no other way out."""


class Audited(Strategy):
    """Any strategy, with a `Monitor` of its rounds and an audit of its final model.

    The sites' query function must return `answer(...)`. After `start`, `print` shows what was
    found. As with Flower's own wrappers, a `start` that `strategy` overrides is not called.

    Args:
        strategy: The strategy that trains.
        stop_when_settled: End the run as soon as the monitor has settled.
        queries: The most queries of the audit, each a pass over every site's rows.

    Attributes:
        audit: The final model's `Audit`, whose `corrected` is a state dict; None if it was refused.
        refusal: Why it was. `start` warns of that and returns, so that the model is not lost.
        monitor: Of the server's model after each round.
        removed_by_averaging: The share of `audit.norm` that `monitor.average()` is free of; None
            without a converged audit, or before 8 rounds.
        failures: For each node that failed or did not reply in training, in how many rounds.
    """

    def __init__(
        self, strategy: Strategy, stop_when_settled: bool = False, *, queries: int = 100
    ) -> None:
        if not isinstance(strategy, Strategy):
            raise SettingTypeError(
                f"strategy must be one of flwr.serverapp.strategy, as FedAvg(), not {strategy!r}."
            )
        self.strategy = strategy
        self.stop_when_settled = validate.flag("stop_when_settled", stop_when_settled)
        self.queries = validate.count("queries", queries, minimum=4)
        self.monitor, self.failures = Monitor(), Counter[int]()
        self.audit: Audit | None = None
        self.removed_by_averaging: float | None = None
        self.refusal = "The run has not ended."
        self._asked, self._waiting, self._result = Counter[int](), set[int](), Result()

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Train, audit, and return Flower's usual result.

        Another call goes on with the same monitor, if it starts from where the last one ended.
        """
        if self._result.arrays and dict(self._result.arrays) != dict(initial_arrays):
            self.monitor, self.failures, self._asked = Monitor(), Counter(), Counter()
        # An early stop loses Flower's own result, so this one is filled in beside it.
        result = self._result = Result(arrays=initial_arrays)

        def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord | None:
            if (metrics := evaluate_fn(server_round, arrays) if evaluate_fn else None) is not None:
                result.evaluate_metrics_serverapp[server_round] = metrics
            return metrics

        rest = train_config, evaluate_config, evaluate if evaluate_fn else None
        try:
            super().start(grid, initial_arrays, num_rounds, timeout, *rest)
        except _Settled:
            logging.getLogger("flwr").info("Stopped after %d rounds.", self.monitor.rounds)
        self.audit, self.removed_by_averaging, self.refusal = None, None, ""
        try:
            self._audit(grid, result.arrays, timeout)
        except DataError as error:
            self.refusal = f"The audit is refused. {error}"
        logging.getLogger("flwr").info("%s", self)
        for message in filter(None, [self._failed(), self.refusal]):
            warn(message, DiagnosticWarning)
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Note which nodes the strategy asks to train."""
        if self.stop_when_settled and self.monitor.settled:
            raise _Settled
        messages = list(self.strategy.configure_train(server_round, arrays, config, grid))
        self._waiting = {message.metadata.dst_node_id for message in messages}
        self._asked.update(self._waiting)
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Note which nodes failed, and give the strategy's new model to the monitor."""
        replies = list(replies)
        trained = {reply.metadata.src_node_id for reply in replies if not reply.has_error()}
        self.failures.update(self._waiting - trained)
        arrays, metrics = self.strategy.aggregate_train(server_round, replies)
        if arrays is not None:
            self.monitor.update(arrays)
            self._result.arrays = arrays
        if metrics is not None:
            self._result.train_metrics_clientapp[server_round] = metrics
        return arrays, metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Leave it to the strategy."""
        return self.strategy.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Leave it to the strategy."""
        if (metrics := self.strategy.aggregate_evaluate(server_round, replies)) is not None:
            self._result.evaluate_metrics_clientapp[server_round] = metrics
        return metrics

    def summary(self) -> None:
        """Log the strategy's settings."""
        self.strategy.summary()

    def __str__(self) -> str:
        settled = "had" if self.monitor.settled else "had not"
        lines = [self.refusal or str(self.audit)]
        lines.append(f"By round {self.monitor.rounds:,} the run {settled} settled.")
        if (share := self.removed_by_averaging) is not None:
            does = f"remove {share:.0%} of" if share >= 0 else f"add {-share:.0%} to"
            lines.append(f"Averaging the rounds after the burn-in would {does} the distance.")
        return "\n".join(filter(None, [*lines, self._failed()]))

    def _audit(self, grid: Grid, arrays: ArrayRecord, timeout: float) -> None:
        nodes = sorted({*grid.get_node_ids(), *self._asked})
        if len(nodes) < (least := getattr(self.strategy, "min_available_nodes", 0) or 1):
            raise DataError(f"Only {len(nodes)} of {least} nodes are connected.")
        # In single precision the search would end early, in round-off.
        given = arrays.to_torch_state_dict().items()
        model = {name: each.double() if each.is_floating_point() else each for name, each in given}
        first = [totals(grid, nodes, model, timeout)]
        model |= {name: model[owner] for name, owner in first[0].ties.items()}

        def ask(x: Any) -> Any:
            return (first.pop() if first else totals(grid, nodes, x, timeout))[:2]

        found = self.audit = audit(model, ask, queries=self.queries)
        if found.converged and found.norm and self.monitor.rounds >= FEWEST_ROUNDS:
            average, optimum = self.monitor.average(), found.unflatten(found.optimum)
            gaps = (np.linalg.norm(average[name].numpy() - optimum[name]) for name in optimum)
            self.removed_by_averaging = 1 - math.hypot(*gaps) / found.norm

    def _failed(self) -> str:
        worst = self.failures.most_common(_NAMED)
        listed = [f"node {node} in {count:,} of {self._asked[node]:,}" for node, count in worst]
        more = f", and {len(self.failures) - _NAMED:,} more" * (len(self.failures) > _NAMED)
        return (
            f"Sites failed in rounds of training: {', '.join(listed)}{more}. A run without a site "
            "heads for the optimum of the others."
        ) * bool(worst)
