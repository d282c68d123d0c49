"""What linearising will cost, known before it starts. It is counted, so choices reproduce."""

import math

from fedbias._model.round.flat import FlatRound

from . import krylov
from .linear import LARGEST_DENSE
from .response import COARSEST, ROWS_PER_PUSH

_PROBES = 40  # evaluations of the mean round, by the checks and by Newton's method
_SCATTER_PROBES = 32  # simulated rounds, which show whether the second moment needs a test
_FACTORISATIONS = 3  # of a dense J, in a typical search
_SOLVES = 2.5  # to full accuracy: Newton's steps together, the spectrum, and a rough one
_SHORTEST_SOLVE = 5  # products


def expected_work(flat: FlatRound, chains: int = 1, marks: int = 0) -> float:
    """Return about what `linearise` costs, in simulated rounds of one chain among `chains`.

    It is good to a factor of a few. Up to a few seconds' test of the second moment is left out.

    Args:
        flat: The round.
        chains: How many run together, and so share the cost of calling each operation.
        marks: How often a rough `respond` will be asked for all of them; that is counted too.
    """
    cost = flat.cost
    if flat.size <= LARGEST_DENSE:
        setting_up, responding = _FACTORISATIONS * cost.work(flat.size), 0.0
    else:
        exact, rough = (_products(flat, error) for error in (krylov.TOLERANCE, COARSEST))
        setting_up = _SOLVES * exact * cost.work(1)
        rows = flat.dim if ROWS_PER_PUSH * chains >= flat.dim else chains * marks
        responding = bool(marks) * rough * cost.work(rows)
    total = _PROBES * cost.work(1) + setting_up + responding + marks * cost.work(chains)
    return _SCATTER_PROBES + total * chains / flat.profile.cost.work(chains)


def _products(flat: FlatRound, error: float) -> float:
    """Return the products that a solve takes, by Chebyshev's bound for a guessed spectrum."""
    problem, optimum = flat.problem, flat.problem.optimum
    reach = problem.step_size * problem.federation.local_steps
    turns = float(flat.dynamics.expected_counts().mean())
    # Any other entry of the state has its own rates, between a client's turns and 1.
    plain = flat.size == flat.dim
    fastest = min(reach * optimum.largest_curvature, 1.0) if plain else 1.0
    slowest = min(reach * optimum.smallest_curvature, 1.0 if plain else turns)
    condition = fastest / slowest if slowest > 0 else math.inf
    return min(max(math.sqrt(condition) * math.log(2 / error) / 2, _SHORTEST_SOLVE), flat.size)
