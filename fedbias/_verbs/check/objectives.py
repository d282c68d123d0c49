"""The checks on an objective."""

import torch

from fedbias._base.errors import PluginError
from fedbias._base.random.probes import Probe
from fedbias._base.validate import SAME
from fedbias._contracts.calls import blaming
from fedbias._contracts.objective import RowObjective

from . import rounds
from .bench import Bench, Checks


def _rows(bench: Bench) -> object:
    objective, x = bench.flat.problem.federation.objective, bench.flat.problem.optimum.point
    if not isinstance(objective, RowObjective):
        return NotImplemented
    theta = x + 0.1 * Probe.CHECK_ROWS.stream().normal((len(objective.sizes), len(x)))
    rows = objective.first_row[:, None] + torch.arange(3) % objective.sizes[:, None]
    thirds = torch.bincount(rows.flatten(), minlength=len(objective.owner)).double() / 3
    with blaming(objective, "batch_gradient or weighted_gradient"):
        pairs = [
            (
                objective(theta),
                objective.weighted_gradient(theta, 1 / objective.sizes[objective.owner].double()),
            ),
            (objective.batch_gradient(theta, rows), objective.weighted_gradient(theta, thirds)),
        ]
    if not all(a.shape == b.shape and (a - b).norm() <= SAME * a.norm() for a, b in pairs):
        raise PluginError(
            "forward, batch_gradient and weighted_gradient disagree; each must be a mean of the "
            "same row gradients."
        )
    return None


def _curvature(bench: Bench) -> object:
    federation, x = bench.flat.problem.federation, bench.flat.problem.optimum.point
    theta = x + 0.1 * Probe.CHECK_CURVATURE.stream().normal((federation.clients, len(x)))
    with blaming(federation.objective, "curvature"):
        if (given := federation.objective.curvature(theta)) is None:
            return NotImplemented
    jacobian = torch.autograd.functional.jacobian(lambda t: federation.objective(t).sum(0), theta)
    true = jacobian.movedim(0, 1)
    if given.shape != true.shape or (given - true).norm() > 1e-8 * true.norm():
        raise PluginError("curvature is not the derivative of forward; correct it, or remove it.")
    return None


def _selection(bench: Bench) -> object:
    federation, x = bench.flat.problem.federation, bench.flat.problem.optimum.point
    objective, chosen = federation.objective, bench.chosen
    theta = x + 0.1 * Probe.CHECK_ROWS.stream().normal((federation.clients, len(x)))
    with blaming(objective, "select"):
        if objective.clients is None or (few := objective.select(chosen)) is None:
            return NotImplemented
        pairs = [(objective(theta), few(theta[chosen]))]
        if isinstance(objective, RowObjective) and isinstance(few, RowObjective):
            rows = objective.first_row[:, None] + torch.arange(3) % objective.sizes[:, None]
            whole = objective.batch_gradient(theta, rows)
            pairs.append((whole, few.batch_gradient(theta[chosen], rows[chosen])))
    for whole, part in pairs:
        if part.shape != whole[chosen].shape or (part - whole[chosen]).norm() > SAME * whole.norm():
            raise PluginError(
                "select gives the chosen clients other gradients than they have among all; narrow "
                "every buffer that has a row for each client, or remove select."
            )
    return None


CHECKS: Checks = (
    rounds.FIRST | {"rows": _rows, "curvature": _curvature, "selection": _selection} | rounds.LAST
)
