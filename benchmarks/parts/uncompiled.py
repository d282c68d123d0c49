"""A round with no C++ compiler, as on most Windows machines, beside the NumPy script."""

import math
import os
import warnings

import numpy as np
import peers
import problems
from harness import comparison, fresh, report
from harness.answers import Answer, require_agreement

PROBLEM, CHAINS, TARGET = problems.paper(40, 3), 16, 3
BURN_IN = 12  # mixing times
# The second calls the plugins in every round, for debugging, and so has no target.
ROWS = {"no-compiler": ("No compiler, default call", "auto"), "eager": ("`compile=False`", False)}


def _paces(compile, lap, laps):
    """Return the seconds of a round of all chains: fedbias's and NumPy's."""
    import fedbias

    os.environ["CXX"] = "no-such-compiler"
    warnings.simplefilter("ignore", fedbias.FallbackWarning)
    own = comparison.ours(PROBLEM, estimator="balance", compile=compile)
    runs = own, peers.library("NumPy").logcosh(PROBLEM)
    entries = [comparison.trial(run, CHAINS, PROBLEM.work, lap) for run in runs]
    # Twice the usual lap, since fedbias records its round only for a run of some seconds.
    comparison.race(entries, math.ceil(BURN_IN * PROBLEM.mixing), 2 * lap, min(laps, 3))
    ours, theirs = (np.concatenate(entry.estimates) for entry in entries)
    require_agreement("NumPy", theirs, Answer.of(ours))
    return [CHAINS * entry.median_pace for entry in entries]


def main(options, rows):
    report.header("Microseconds per round", "fedbias", "NumPy", "Ratio")
    for title, compile in map(ROWS.get, rows):
        own, script = fresh.call(_paces, compile, options.lap, options.laps)
        cells = report.figure(1e6 * own), report.figure(1e6 * script)
        ratio = report.at_most(own / script, TARGET) if compile else report.figure(own / script)
        report.row(title, *cells, ratio)
