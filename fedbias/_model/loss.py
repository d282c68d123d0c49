"""The clients' mean loss above its value at the optimum, where the objective has a loss."""

import dataclasses
import inspect
from typing import Any

import torch
from torch import Tensor

from fedbias._base.errors import PluginError
from fedbias._contracts.calls import blaming, expect

from .optimum.field import Field
from .problem import Problem
from .round.cost import count_cost

_STEPS = 8  # of the line along which a loss is compared with the integral of its gradient
_SHORTEST = 1e-3  # of that line, relative to x or 1: over less, a loss's rise may be round-off
_SLACK = 1e-4  # relative, in that comparison
_ROUNDINGS = 8  # that a difference of two losses may have met
_AT_ONCE = 2**22  # numbers that the points of one call may need


class ExcessLoss:
    """F(x) − F(x*), where F is the weighted mean of the clients' losses. See `excess_loss`.

    Attributes:
        cost: Of one point.
        round_off: What rounding can leave in a value near the optimum.
    """

    def __init__(self, problem: Problem, at_optimum: Tensor) -> None:
        self._objective = objective = problem.federation.objective
        self._field = Field(objective, problem.federation.device)
        self._optimum, self._at_optimum = problem.optimum.point, at_optimum
        size = float(self._field.weights @ at_optimum.abs())
        self.round_off = _ROUNDINGS * problem.optimum.precision * size
        self._batched = True
        try:
            torch.vmap(self._one)(self._optimum.expand(2, -1))
        except RuntimeError:  # it uses NumPy, or branches on a value; other faults recur in a loop
            self._batched = False
        cost = count_cost(lambda: self._one(self._optimum), self._batched)
        # A product that is mapped over points copies the objective's data for each.
        data = sum(buffer.numel() for buffer in objective.buffers())
        self.cost = dataclasses.replace(cost, numbers=max(cost.numbers, data, 1))

    @torch.no_grad()
    def __call__(self, points: Tensor) -> Tensor:
        """Return the excess loss at each row of `points`, (rows, dim)."""
        chunk = _AT_ONCE // self.cost.numbers
        with blaming(self._objective, "loss"):
            if self._batched and chunk > 1:
                return torch.vmap(self._one, chunk_size=chunk)(points)
            return torch.stack([self._one(x) for x in points])

    def gradient(self, x: Tensor) -> Tensor:
        """Return the gradient of F at `x`, (dim,)."""
        return self._field(x)

    def _one(self, x: Tensor) -> Tensor:
        losses = self._objective.loss(x.expand(self._field.rows, -1).clone())
        assert losses is not None
        return (self._field.weights * (losses - self._at_optimum)).sum()


@torch.no_grad()
def excess_loss(problem: Problem, reach: float = 0.0) -> ExcessLoss | str:
    """Return the problem's excess loss; or else what is wrong with its loss, or "" if it has none.

    A plugin may use the name `loss` for its own ends, so a loss is trusted only if the gradients
    bear it out over `reach`, a distance from the optimum that a coordinate might have.
    """
    objective, optimum = problem.federation.objective, problem.optimum.point
    theta, name = optimum.repeat(objective.clients or 2, 1), f"{type(objective).__name__}.loss"
    if not _takes_one_argument(objective.loss):
        return ""
    try:
        with blaming(objective, "loss"):
            value = objective.loss(theta)
        if value is None:
            return ""
        value = expect(value, theta[:, 0], f"The result of {name}", "shape (clients,) =")
        loss = ExcessLoss(problem, value)
        shortest = _SHORTEST * optimum.abs().clamp(min=1)
        line = shortest.clamp(min=reach) * Field(objective, optimum.device).signs()
        rise = float(loss((optimum + line)[None]))
    except PluginError as error:
        return str(error)
    slopes = torch.stack(
        [loss.gradient(optimum + line * k / _STEPS) @ line for k in range(_STEPS + 1)]
    )
    integral = float(torch.trapezoid(slopes)) / _STEPS
    # Second differences bound the trapezoids' error, even across a jump.
    slack = float(slopes.diff(n=2).abs().sum() + _SLACK * slopes.abs().sum()) / _STEPS
    misplaced = float(loss.gradient(optimum + line).abs() @ (_ROUNDINGS * problem.optimum.errors))
    if abs(rise - integral) <= slack + misplaced + loss.round_off:
        return loss
    return (
        f"The gradient of {name} is not its forward: near the optimum the loss rises by "
        f"{rise:.3g} where the gradients imply {integral:.3g}."
    )


def _takes_one_argument(member: Any) -> bool:
    if isinstance(member, torch.nn.Module):
        return False
    try:
        inspect.signature(member).bind(None)
    except (TypeError, ValueError):  # it is no function, or one of other arguments
        return False
    return True
