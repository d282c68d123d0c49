"""Calling a function in a new process, whose imports, caches and memory are its own."""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from .answers import Answer


def call(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@dataclass(frozen=True)
class Outcome:
    """A call of `fedbias.run`.

    Attributes:
        importing: The seconds of importing fedbias and torch.
        seconds: The seconds of all the rest, from building the objective on.
        peak: The process's peak memory, in GB.
    """

    importing: float
    seconds: float
    peak: float
    answer: Answer
    status: str
    estimator: str
    norm: float
    norm_stderr: float

    @property
    def remark(self):
        """What a table must say beside the time of a run that missed its tolerance."""
        return " (not reached)" if self.status == "budget" else ""


def run(problem, cache=None, **settings):
    """Do `fedbias.run` in a new process, with kernels kept in `cache` or else in an empty one."""
    with tempfile.TemporaryDirectory() as empty:
        return call(_run, problem, cache or empty, settings)


def _run(problem, cache, settings):
    os.environ.update(XDG_CACHE_HOME=cache, TORCHINDUCTOR_CACHE_DIR=cache)
    start = time.perf_counter()
    from fedbias import DiagnosticWarning, run

    imported = time.perf_counter()
    if "burn_in" in settings:  # such a run is only timed
        warnings.simplefilter("ignore", DiagnosticWarning)
    result = run(**problem.settings(), **settings)
    seconds = time.perf_counter() - imported
    answer = Answer(result.bias, result.stderr, result.chains)
    facts = result.status, str(result.estimator), result.norm, result.norm_stderr
    return Outcome(imported - start, seconds, peak(), answer, *facts)


def peak():
    """Return the most memory that this process has held, in GB."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9
    # On Linux, ru_maxrss would start from the parent's.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1e6
