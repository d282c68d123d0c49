"""`fedbias.sweep`."""

import concurrent.futures
import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from fedbias._base import errors, validate
from fedbias._base.errors import Interrupted, SettingError, warn
from fedbias._base.interrupts import uninterruptible
from fedbias._base.progress import Progress
from fedbias._base.settings import RunSettings
from fedbias._base.storage.store import open_store
from fedbias._base.threads import engine_access
from fedbias._results.base import headline

from .dispatch import run_here, run_on
from .grid import Point, expand_grid
from .ledger import Ledger
from .tabulate import tabulate
from .task import FAILED, REFUSED
from .workers import check_executor

if TYPE_CHECKING:
    import pandas as pd


def sweep(
    *,
    settings: Iterable[Mapping[str, Any]] | None = None,
    debias: bool = False,
    executor: concurrent.futures.Executor | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = RunSettings.checkpoint_seconds,
    progress: bool | None = None,
    **shared: Any,
) -> "pd.DataFrame":
    """Measure the bias over many settings; return one row per setting and coordinate.

    A setting's seed, "run_seed", depends on `seed` and on its problem, not on its place. One that
    diverges, is refused for its size, or keeps killing its Dask worker, is a row with the status
    "diverged", "refused" or "failed", and the sweep goes on.

    Args:
        settings: Explicit settings, such as a path. Each is combined with `shared`.
        debias: Also give the corrected estimate. `method`, `orders` or `ratio` implies this.
        executor: Where to run the settings: any `concurrent.futures` executor, or a Dask client.
            The numbers do not depend on it.
        checkpoint: A file that keeps finished settings, and without an executor the running one.
        checkpoint_seconds: Seconds between checkpoints of the running setting.
        progress: Show a progress bar; by default on a terminal, for long sweeps.
        **shared: The settings of `run` and `debias`. A list is an axis of the grid; for `start`
            and `orders`, a list of lists is.

    >>> sweep(noise="none", clients=[8, 32])[["clients", "bias", "status"]]
       clients  bias         status
    0        8   0.0  deterministic
    1       32   0.0  deterministic

    Raises:
        Interrupted: On Ctrl-C; its `result` is the table so far.
        WorkerError: If the executor breaks down.
    """
    check_executor(executor)
    progress = None if progress is None else validate.flag("progress", progress)
    store = open_store(checkpoint, checkpoint_seconds, "sweep")
    with engine_access():
        points, varied = expand_grid(settings, shared, validate.flag("debias", debias))
        ledger = Ledger(points, store)
    arrivals = run_here(ledger) if executor is None else run_on(executor, ledger)
    try:
        with Progress(progress) as bar, contextlib.closing(arrivals):
            for outcomes in arrivals:
                with uninterruptible():
                    ledger.finish(outcomes)
                bar.show("Settings", len(points) - len(ledger.waiting()), len(points))
    except KeyboardInterrupt:
        ledger.save()
        raise Interrupted(tabulate(ledger, varied)) from None
    _repeat_warnings(ledger)
    return tabulate(ledger, varied)


def _repeat_warnings(ledger: Ledger) -> None:
    """Give each warning once, in the order of the settings, wherever it was raised."""
    failures = [entry["failure"] for entry in ledger.entries]
    if all(failure and failure[0] == REFUSED for failure in failures):
        raise SettingError(failures[0][1])
    given: dict[tuple[str, str], Point] = {}
    for point, entry, failure in zip(ledger.points, ledger.entries, failures, strict=True):
        unmeasured = failure and failure[0] in (REFUSED, FAILED)
        refusal = [("FedbiasWarning", failure[1])] if unmeasured else []
        for category, message in [*entry["warnings"], *refusal]:
            given.setdefault((category, message), point)
    for (category, message), point in given.items():
        kind = getattr(errors, category, errors.FedbiasWarning)
        warn(f"{message} (For {headline(point.described)}.)", kind)
