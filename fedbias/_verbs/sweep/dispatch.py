"""Running a sweep's waiting settings, in this process or on an executor.

Both ways yield the outcomes that have arrived, by index, starting with none.
"""

import contextlib
from collections.abc import Generator
from typing import Any

from fedbias._base.errors import Interrupted
from fedbias._base.storage.store import Snapshot, Store

from .ledger import Ledger
from .rows import rows_of
from .task import FAILED, run_elsewhere, run_setting
from .workers import KILLS, Task, Workers

Arrivals = Generator[dict[int, Snapshot], None, None]


def run_here(ledger: Ledger) -> Arrivals:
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


def run_on(executor: Any, ledger: Ledger) -> Arrivals:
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
