"""`fedbias.sweep`."""

import concurrent.futures
import contextlib
import os
from collections.abc import Generator, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from fedbias._base import errors, validate
from fedbias._base.errors import Interrupted, SettingError, warn
from fedbias._base.interrupts import uninterruptible
from fedbias._base.progress import Progress
from fedbias._base.settings import RunSettings
from fedbias._base.storage.store import Snapshot, Store, open_store
from fedbias._base.threads import engine_access
from fedbias._results.base import headline
from fedbias._results.units import ORIGINAL, WORKING

from .grid import Point, expand_grid
from .ledger import Ledger
from .rows import DEBIASED, MEASURED, MOMENT, TOTALS, rows_of
from .task import FAILED, REFUSED, run_elsewhere, run_setting
from .workers import KILLS, Task, Workers, check_executor

if TYPE_CHECKING:
    import pandas as pd

_RUN = ["status", "checks_passed", "estimator", "chains", "burn_in", "rounds", "seed", "run_seed"]
_NOT_REACHED = ("interrupted", "Ctrl-C stopped the sweep before this setting had a result.")

# The outcomes that have arrived, by their settings' indices, starting with none.
_Arrivals = Generator[dict[int, Snapshot], None, None]


def sweep(
    *,
    settings: Iterable[Mapping[str, Any]] | None = None,
    debias: bool = False,
    units: str = ORIGINAL,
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
        units: Of a table's coefficients: its "original" ones, or the optimiser's "working" ones.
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
        SettingError: If there are more than 100,000 settings.
        Interrupted: On Ctrl-C; its `result` is the table so far.
        WorkerError: If the executor breaks down.
    """
    check_executor(executor)
    validate.choice("units", units, (ORIGINAL, WORKING))
    progress = None if progress is None else validate.flag("progress", progress)
    store = open_store(checkpoint, checkpoint_seconds, "sweep")
    with engine_access():
        points, varied = expand_grid(settings, shared, validate.flag("debias", debias))
        ledger = Ledger(points, store)
    arrivals = _run_here(ledger) if executor is None else _run_on(executor, ledger)
    try:
        with Progress(progress) as bar, contextlib.closing(arrivals):
            for outcomes in arrivals:
                with uninterruptible():
                    ledger.finish(outcomes)
                bar.show("Settings", len(points) - len(ledger.waiting()), len(points))
    except KeyboardInterrupt:
        ledger.save()
        raise Interrupted(_tabulate(ledger, varied, units)) from None
    _repeat_warnings(ledger)
    return _tabulate(ledger, varied, units)


def _run_here(ledger: Ledger) -> _Arrivals:
    """Run the settings one after another."""
    yield {}
    for index in ledger.waiting():
        point = ledger.points[index]
        try:
            outcome = run_setting(point.settings, point.debiased, ledger.store_for(index))
        except Interrupted as stop:
            ledger.partial[index] = rows_of(stop.result)
            raise
        yield {index: outcome}


def _run_on(executor: Any, ledger: Ledger) -> _Arrivals:
    """Run the settings on a `concurrent.futures` executor or a Dask client."""
    tasks = {}
    for index in ledger.waiting():
        point, store = ledger.points[index], ledger.store_for(index)
        kept = store and Store(store.name, store.snapshot)
        tasks[index] = Task(run_elsewhere, point.settings, (point.debiased, kept))
    advice = (
        "with a checkpoint, finished settings would have been kept"
        if ledger.store is None
        else "finished settings are in the checkpoint"
    )
    killed = {"rows": [], "failure": [FAILED, KILLS], "warnings": []}
    with contextlib.closing(Workers(executor).run(tasks, advice)) as arrivals:
        for outcomes in arrivals:
            yield {index: outcome or killed for index, outcome in outcomes.items()}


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


def _tabulate(ledger: Ledger, varied: list[str], units: str) -> "pd.DataFrame":
    """Return one row per setting and coordinate, with a column for each of `varied` too."""
    import pandas as pd

    from fedbias._results.sweep_table import PROBLEM, SweepTable, in_units

    rows = []
    for index, (point, entry) in enumerate(zip(ledger.points, ledger.entries, strict=True)):
        described = {k: tuple(v) if isinstance(v, list) else v for k, v in point.described.items()}
        status, message = (entry["failure"] if "rows" in entry else None) or _NOT_REACHED
        blank = [
            {"coordinate": name, "status": status, "message": message, "checks_passed": False}
            for name in point.federation.coordinates()
        ]
        measured = entry.get("rows") or ledger.partial.get(index) or blank
        rows += [described | {"run_seed": point.settings.seed} | row for row in measured]
    cured = [*DEBIASED, "orders", "cure"] if ledger.points[0].debiased else []
    results = ["coordinate", *MEASURED, *cured, *_RUN, "message", "per_chain"]
    settings = [name for name in (*PROBLEM, "sampling", *varied) if name not in results]
    frame = pd.DataFrame(rows)
    extra = [name for name in frame.columns if name.startswith(("fit_", ORIGINAL, MOMENT))]
    frame = frame.reindex(columns=[*dict.fromkeys([*settings, *results, *TOTALS, *extra])])
    counted = not any(isinstance(p.described["participation"], str) for p in ledger.points)
    numbers = ["step_size"] + ["participation"] * counted
    floats = {name: frame[name].astype(float) for name in numbers}
    return SweepTable(in_units(frame.assign(**floats, units=WORKING), units))
