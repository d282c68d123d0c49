"""Linearising a round: its fixed point, conserved quantities, response and mixing time."""

import dataclasses
import math

import torch
from torch import Tensor

from fedbias._base.progress import announce, setting_up
from fedbias._base.random.probes import Probe
from fedbias._base.validate import EPS
from fedbias._model.round.flat import FlatRound

from .fixed_point import FixedPoint, find_fixed_point
from .linear import Dense
from .outcome import Linearisation, NotSmooth, Outcome, Unresolved, Unstable
from .response import Response
from .stability import second_moment_time

_LARGEST_FACTORISED = 4000  # numbers in the state, where iterating has failed: a few seconds
_MOVES = 8  # random directions, enough to span those in which J(ε) scatters most
_SLOW_SHARE = 0.1  # of the slowest direction's part, which the solve that restores it may leave
_SPLIT_ERROR = 10  # a solve's accuracy times the mixing time: the error of a conserved part
_SLOWEST_SPLIT = 1e5  # rounds: products cannot tell a slower direction from a conserved one
_LEAK = 1e-6  # of a change of the state: the share that may fall on a conserved quantity
_LEAK_BLUR = 100  # round-offs that a conserved quantity may move by in a round
_LEAK_TRIALS = 4  # real rounds: a coin that moves a quantity falls so in one of them
_COARSE = 1e6 * EPS  # relative round-off, past which it may be the cause of an obstacle


@torch.no_grad()
def linearise(flat: FlatRound, start: Tensor | None = None, second_moment: bool = True) -> Outcome:
    """Find where the noise-free round settles, and how quickly.

    If the round has events, this is about their mean round.

    Args:
        flat: The round.
        start: Where chains will start, if not at the fixed point.
        second_moment: Whether to test the stability of the second moment too.
    """
    if flat.explosion:
        return _exploded(flat)
    with setting_up(flat.problem.federation.progress):
        announce("Linearising the round", 0, 1)
        outcome = _attempt(flat, start, second_moment, dense=False)
        if isinstance(outcome, Unresolved) and flat.size <= _LARGEST_FACTORISED:
            outcome = _attempt(flat, start, second_moment, dense=True)
    precision = max(flat.precision, flat.problem.optimum.precision)
    if isinstance(outcome, Linearisation) or precision < _COARSE:
        return outcome
    digits = f"the round keeps only about {-math.log10(precision):.0f} digits"
    reason = f"{outcome.reason} ({digits}, as when a plugin computes in single precision)"
    return dataclasses.replace(outcome, reason=reason)


def _exploded(flat: FlatRound) -> Unstable | NotSmooth:
    noisy = flat.simulate(flat.origin[None], Probe.FINITE_SLOPES)
    if flat.single(flat.origin).isnan().any() and noisy.isfinite().all():
        return NotSmooth(
            "without noise the round gives NaN at the optimum (dividing a zero update by its own "
            "size does this)"
        )
    return Unstable(f"from the optimum, {flat.explosion}")


def _attempt(flat: FlatRound, start: Tensor | None, second_moment: bool, dense: bool) -> Outcome:
    fixed = find_fixed_point(flat, flat.origin, dense)
    if not isinstance(fixed, FixedPoint):
        return fixed
    if (conserved := _conserved(flat, fixed)) is None:
        return Unresolved()
    if _wanders(flat, fixed):
        return Unstable(
            "near the fixed point nothing is seen to pull the state back along some direction, so "
            "it wanders"
        )
    # An algorithm may conserve something that depends on where it starts.
    change = (
        0 * flat.origin if start is None else flat.pack(flat.dynamics.init(start)) - flat.origin
    )
    first = flat.origin
    if (conserved @ change).abs().max() > _LEAK * max(float(change.abs().max()), 1):
        moving = fixed.linear.solve(change[None] - fixed.derivative.state(change[None]))
        if moving is None:
            return Unresolved()
        first = flat.origin + change
        fixed = find_fixed_point(flat, fixed.point + change - moving[0], dense)
        if not isinstance(fixed, FixedPoint):
            return fixed
        if (conserved := _conserved(flat, fixed)) is None:
            return Unresolved()
    mixing_time = _mixing_time(flat, fixed, second_moment)
    if not isinstance(mixing_time, float):
        return mixing_time
    point, mixing_time = fixed.point, max(mixing_time, 1.0)
    response = Response(fixed.derivative, fixed.linear, fixed.survey.spectrum, conserved)
    steps = flat.problem.federation.local_steps * (mixing_time + 1)
    round_off = response.bound(flat.single(point) - point)
    round_off += steps * float(flat.x_round_off(point).max())
    # No residual shows how far the search has strayed along the directions that rest.
    round_off += float((conserved @ (point - first)).abs().max() * flat.x_scale.max())
    return Linearisation(
        point, fixed.derivative, fixed.linear, response, conserved, mixing_time, round_off
    )


def _conserved(flat: FlatRound, fixed: FixedPoint) -> Tensor | None:
    """Return the rows of `Linearisation.conserved`, or None if they cannot be solved for."""
    if (mixture := fixed.survey.conserved) is None:
        return None
    if isinstance(fixed.linear, Dense):
        picks = torch.eye(flat.dim, flat.size, dtype=mixture.dtype, device=mixture.device)
        return torch.cat([fixed.linear.split(picks), mixture[None]])
    real = bool(mixture.norm() > _split_error(fixed))
    if real and fixed.survey.spectrum.time > _SLOWEST_SPLIT:
        return None
    return mixture[None] * real * math.sqrt(flat.size / flat.dim)  # as if it all fell on x


def _split_error(fixed: FixedPoint) -> float:
    return _SPLIT_ERROR * fixed.linear.accuracy * (fixed.survey.spectrum.time + 1)


def _mixing_time(
    flat: FlatRound, fixed: FixedPoint, second_moment: bool
) -> float | Unstable | Unresolved:
    of_mean = fixed.survey.spectrum.time
    if not second_moment:
        return of_mean
    probes = flat.random(_MOVES, Probe.MOVES)
    moves = probes - fixed.derivative.state(probes)
    # I − J removes what is conserved, but nearly removes the slow directions too.
    enough = _SLOW_SHARE * float(moves[0].norm()) / (of_mean + 1)
    if (slow := fixed.linear.solve(moves[:1], enough)) is None:
        return Unresolved()
    moves[:1] = slow * len(moves) ** 0.5
    return second_moment_time(flat, fixed.point, moves, of_mean)


def _wanders(flat: FlatRound, fixed: FixedPoint) -> bool:
    """Say whether J has a unit eigenvalue whose quantity real rounds do not conserve."""
    point, direction, error = fixed.point, fixed.survey.conserved, _split_error(fixed)
    if direction is None or (size := float(direction.norm())) <= error:
        return False
    states = point + flat.length(point) * flat.random(_LEAK_TRIALS, Probe.CONSERVATION)
    changes = flat.simulate(states, Probe.CONSERVATION) - states
    blur = _LEAK_BLUR * flat.round_off(point) * flat.size**0.5
    slack = (_LEAK * size + error) * changes.norm(dim=1) + blur * size
    return bool(((changes @ direction).abs() > slack).any())
