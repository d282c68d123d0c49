"""Whether what holds at the fixed point still holds as far out as the noise takes the chains."""

import math

import torch
from torch import Tensor

from fedbias._base.random.probes import Probe
from fedbias._model.round.flat import FlatRound

from .outcomes import SteadyState

_DRAWS, _COSTLY = 8, 1e6  # rounds that are compared; and the numbers past which two must do
_MISFIT = 0.25  # of the linear response: a sixteenth of the variance would be left
_SPREADING = 8  # rounds that chains are given to spread; the rest of the way is extrapolated
_SLOW = 1000  # rounds: a shorter mixing time is cheap to wait for, even if it is wrong
_STIFFER = 16  # times the linear pull
_SLOWEST_APPROACH = 1000, 100_000  # mixing times, and rounds on top: a gradient may saturate
_STUCK = 1e-13  # of the distance left: a step that would never cover it
_SLOW_START = 10**4  # rounds: a mixing time past which no path is followed to its end
_FAR = 1e6  # natural distances: where whatever bounds a round has long since done so
_PARTICLES, _PARTICLE_WORK, _ROUNDS = (32, 1024), 1e6, 40
_GROWTH = 1e-3  # of the second moment's logarithm in a round; bounded steps give 1 / `_FAR`


@torch.no_grad()
def is_far_from_linear(steady: SteadyState) -> bool:
    """Say whether x's response to real noise is far from what the derivative makes of it."""
    flat, point, found = steady.flat, steady.point, steady.linearisation
    assert found is not None
    noise = flat.sample_noise(2 if flat.cost.numbers > _COSTLY else _DRAWS, Probe.MISFIT)
    linear = found.derivative.noise(noise)[:, : flat.dim]
    real = (flat(point.expand(len(noise), -1), noise) - flat.single(point))[:, : flat.dim]
    round_off = flat.round_off(point) * math.sqrt(real.numel()) / _MISFIT
    return not (real - linear).norm() <= _MISFIT * linear.norm() + round_off


@torch.no_grad()
def unexplained_share(steady: SteadyState) -> float:
    """Return the share of a time average's variance that is not linear in the noise, roughly."""
    flat, point, found = steady.flat, steady.point, steady.linearisation
    assert found is not None
    states, rounds = point.expand(_DRAWS, -1), min(math.ceil(steady.mixing_time), _SPREADING)
    for index in range(rounds):
        states = flat.simulate(states, Probe.GROWTH + index)
    moves = (states - point) * math.sqrt(steady.mixing_time / rounds)
    kicks = found.derivative.noise(flat.sample_noise(_DRAWS, Probe.MISFIT))
    linear = point + found.derivative.state(moves) + kicks
    rest = flat.simulate(point + moves, Probe.MISFIT) - linear
    unexplained, whole = (found.respond(each, rough=True).square().sum() for each in (rest, kicks))
    return float((unexplained / whole).nan_to_num(1.0, 1.0))


@torch.no_grad()
def is_held_by_its_bend(steady: SteadyState) -> bool:
    """Say whether a slow direction is pulled back far harder, where the noise would take it."""
    flat, point, found = steady.flat, steady.point, steady.linearisation
    if found is None or steady.mixing_time < _SLOW:
        return False
    slow = found.respond(flat.random(1, Probe.MISFIT), rough=True)
    move = torch.zeros_like(point)[None]
    move[:, : flat.dim] = steady.spread * slow / slow.abs().max() / flat.x_scale
    linear = found.derivative.state(move) - move
    real = (flat(point + move) - flat(point - move)) / 2 - move
    return bool(real[:, : flat.dim].norm() > _STIFFER * linear[:, : flat.dim].norm())


@torch.no_grad()
def approach(steady: SteadyState) -> int | None:
    """Return the rounds that the noise-free path takes to the stationary range; None if never."""
    flat, point, current = steady.flat, steady.point, steady.start
    if steady.mixing_time > _SLOW_START:
        return math.ceil(steady.mixing_time * math.log1p(float((current - point).abs().max())))
    near = flat.length(point) * math.sqrt(steady.mixing_time)
    for rounds in range(int(_SLOWEST_APPROACH[0] * steady.mixing_time) + _SLOWEST_APPROACH[1]):
        distance = float((current - point).abs().max())
        if distance <= near:
            return rounds
        current, previous = flat.single(current), current
        if not math.isfinite(distance) or (current - previous).abs().max() <= _STUCK * distance:
            break
    return None


@torch.no_grad()
def variance_explodes(flat: FlatRound, point: Tensor) -> bool:
    """Say whether the second moment grows even far from `point`, where the noise is on too.

    Each particle is put back at the same distance after every round, and has descendants in
    proportion to its growth, so that a rare large factor counts as much as it should.
    """
    count = int(min(max(_PARTICLE_WORK / flat.profile.cost.numbers, _PARTICLES[0]), _PARTICLES[1]))
    stream, distance = Probe.FAR_GROWTH.stream(point.device), _FAR * flat.length(point)
    moves, growth = flat.random(count, Probe.FAR_GROWTH), []
    for index in range(_ROUNDS):
        moves = moves / moves.norm(dim=1, keepdim=True)
        moves = (flat.simulate(point + distance * moves, Probe.GROWTH + index) - point) / distance
        factors = moves.square().sum(1)
        if not factors.isfinite().all() or not factors.sum():
            return bool(factors.isinf().any())
        growth.append(math.log(float(factors.mean())))
        places = (torch.arange(count, device=point.device) + stream.uniform((1,))) / count
        edges = factors.cumsum(0)
        moves = moves[torch.searchsorted(edges / edges[-1], places, right=True)]
    return sum(growth[_ROUNDS // 2 :]) > _GROWTH * _ROUNDS / 2
