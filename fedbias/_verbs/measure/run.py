"""`fedbias.run`."""

import numpy as np

from fedbias._analysis.steady_state.outcomes import Setup
from fedbias._analysis.steady_state.rungs import set_up
from fedbias._base.errors import Interrupted
from fedbias._base.settings import RunSettings, takes
from fedbias._base.storage.store import Store, open_store
from fedbias._base.threads import engine_access
from fedbias._model.federation import Federation
from fedbias._model.problem import pose
from fedbias._model.resolve import resolve
from fedbias._results.result import Result

from .level import Level
from .measurement import Target
from .report import measure
from .request import read_request


@takes(RunSettings)
def run(settings: RunSettings) -> Result:
    """Measure the stationary bias by simulation.

    The run has converged when the norm of its 95% half-widths is at most max(atol, rtol · |bias|).
    With neither tolerance it aims for rtol=1e-4, and settles for 0.03 after a second's work, and
    for 0.25 after a fifth of the default budget. With `rounds`, it has that length.

    >>> result = run(algorithm="scaffold", objective="logcosh")
    >>> result.status, f"{result.bias[0]:.3e}"
    ('converged', '-4.835e-04')

    Raises:
        DivergenceError: If the iterates have no stationary law.
        Interrupted: On Ctrl-C; its `result` holds the estimate so far.
    """
    store = open_store(settings.checkpoint, settings.checkpoint_seconds, "run")
    return run_with(settings, store, on_demand=True)


def run_with(settings: RunSettings, store: Store | None, on_demand: bool = False) -> Result:
    """Do `run`, keeping its checkpoints in `store`; see `measure` for `on_demand`."""
    with engine_access():
        federation = resolve(settings)
        request = read_request(settings, federation)
        steady = first_setup(federation, settings, store)
        target = Target([Level(steady)], np.ones(1), np.zeros(steady.flat.dim))
        try:
            return measure(target, request, store, on_demand)[1]
        except Interrupted as stop:
            raise Interrupted(stop.result[1]) from None


def first_setup(federation: Federation, settings: RunSettings, store: Store | None) -> Setup:
    """Return a job's steady state, which keeps the step size that was derived when it began."""
    problem, derived = pose(federation, settings.step_size)
    if derived and store is not None and store.snapshot is not None:
        problem, derived = problem.at(store.snapshot["settings"]["step_size"]), False
    return set_up(problem, derived, read_request(settings, federation).needs())
