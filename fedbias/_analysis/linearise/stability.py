"""Stability of the mean, and of the second moment, which J does not show if J(ε) is random."""

import math

import torch
from torch import Tensor

from fedbias._base.progress import announce
from fedbias._base.random.probes import Probe
from fedbias._model.round.flat import FlatRound
from fedbias._numerics.krylov import Spectrum

from .derivative import Derivative
from .outcome import Unresolved, Unstable

# Of the mean.
_NEUTRAL = 1e-13  # a spectral radius so near 1 is 1, to the accuracy of an eigenvalue
_RITZ_ERROR = 1e-6  # how far past 1 round-off can take the Ritz value of a slow, skewed direction
_PRINTABLE_GROWTH = 1.0005  # a round; slower growth would print as 1
_CERTAIN_GROWTH = 1.001  # a round: beyond the error of an eigenvalue, even of a repeated one
_CERTAIN_ERROR = 1e-6  # a Ritz residual at which such an eigenvalue is one of J's
_DISTANCES = (1.0, 1e3, 1e6, 1e9, 1e12)  # natural distances: past any at which a run is given up
_AFFINE = 1e3  # times the derivative's accuracy or the round-off: a smaller bend is none

# Of the second moment.
_GROUP, _MOST_GROUPS = 16, 256  # disturbances that are rotated together; and such groups
_WORK_PER_ROUND, _WORK = 2e6, 4e9  # of the whole population
_STEP = 1e-4  # units: small enough to be linear
_LEAST_STEP = 1e3  # round-offs: the least step, whose own scatter no mixing time would show
_FEWEST_ROUNDS, _USUAL_ROUNDS, _MOST_ROUNDS = 20, 200, 2000
_CONCLUSIVE = 10  # mixing times; over fewer, only explosive growth can be told from a transient
_HARMLESS = 0.02  # of the contraction by J: a scatter of J(ε) that cannot undo it
_HARMLESS_IF_LARGE = 0.5  # of it: a quarter of what would undo it, if spread evenly
_FORGETTING = 2  # rounds, after which scatter in an entry that is soon overwritten has gone
_VISIBLE = 5  # factors of e: the least growth that an inconclusive test could show
_DIED_OUT, _EXPLODED = math.log(1e-4), math.log(1e8)  # of the second moment; either ends the test
_CLEARLY_SLOWER = 1.5  # than J's mixing; the sampled rate is too rough to show less
_LIMIT = 1e300  # keeps a logarithm finite


def first_moment_flaw(
    derivative: Derivative, spectrum: Spectrum, settled: bool
) -> Unstable | Unresolved | None:
    """Say why J does not contract, if it does not; its point is a fixed point if `settled`."""
    radius, flat = spectrum.radius, derivative.flat
    if radius < 1 - _NEUTRAL:
        return None
    if not spectrum.is_clear or (not spectrum.exact and radius < 1 + _RITZ_ERROR):
        return Unresolved()
    subject = "the mean of a disturbance" if flat.dynamics.events else "a disturbance"
    fate = f"grows {radius:.4g} times a round" if radius > _PRINTABLE_GROWTH else "never dies out"
    if radius > _CERTAIN_GROWTH and spectrum.error < _CERTAIN_ERROR and _is_affine(derivative):
        return Unstable(f"{subject} {fate}", certain=True)
    if settled:
        return Unstable(f"near the noise-free round's fixed point, {subject} {fate}")
    return Unstable(f"no fixed point is found, and where the search ends {subject} {fate}")


def _is_affine(derivative: Derivative) -> bool:
    """Say whether the mean over events moves by J times any change, however far, at any noise.

    The mean state then follows J exactly, so an unstable J leaves it no stationary value.
    """
    flat, point = derivative.flat, derivative.point
    if not flat.scenarios.exact:
        return False
    rows = flat.random(len(_DISTANCES), Probe.FAR_SLOPES)
    noises, slopes = flat.sample_noise(len(rows), Probe.FAR_SLOPES), derivative.state(rows)
    centres = flat(point.expand(len(rows), -1), noises)
    lengths = flat.length(point) * point.new_tensor(_DISTANCES)[:, None]
    sizes = slopes.abs().maximum(rows.abs()).amax(1, keepdim=True)
    slack = _AFFINE * sizes * (derivative.accuracy + flat.round_off(point) / lengths)
    return all(
        (((flat(point + way * rows, noises) - centres) / way - slopes).abs() <= slack).all()
        for way in (lengths, -lengths)
    )


def second_moment_time(
    flat: FlatRound, point: Tensor, moves: Tensor, mixing_time: float
) -> float | Unstable:
    """Return the mixing time that Σ ↦ E[J(ε) Σ J(ε)ᵀ] implies, if it is the longer one.

    A population of small disturbances goes through real rounds. Rotating it in between keeps its
    second moment and thins its tails, without which a rare large factor would go unseen.

    Args:
        flat: The round.
        point: Its fixed point.
        moves: Rows that span typical changes of the state, with no conserved part.
        mixing_time: The mixing time of J.
    """
    cost, round_off = flat.profile.cost, flat.round_off(point)
    # The cube root balances the bend and the round-off.
    h = max(_STEP, round_off ** (1 / 3), _LEAST_STEP * round_off)
    most = _MOST_GROUPS if cost.batched else 1
    groups = int(min(max(_WORK_PER_ROUND / (_GROUP * cost.numbers), 1), most))
    stream = Probe.POPULATION.stream(point.device)

    def respond(rows: Tensor, key: int) -> Tensor:
        up, down = (flat.simulate(point + step * rows, key) for step in (h, -h))
        return (up - down) / (2 * h)

    moves = moves / moves.square().mean().sqrt().clamp(min=1 / _LIMIT)
    apart = respond(moves, Probe.SCATTER) - respond(moves, Probe.OTHER_SCATTER)
    affordable = min(max(_WORK / (2 * cost.work(groups * _GROUP)), _FEWEST_ROUNDS), _MOST_ROUNDS)
    conclusive = _CONCLUSIVE * mixing_time <= affordable
    rounds = min(max(2 * _CONCLUSIVE * mixing_time * conclusive, _USUAL_ROUNDS), affordable)
    harmless = _HARMLESS / max(mixing_time, 2) if conclusive else _VISIBLE / rounds
    # For a large round the test would outweigh all other set-up, so it needs more cause.
    large = _GROUP * cost.numbers > _WORK_PER_ROUND
    harmless = max(harmless, large * _HARMLESS_IF_LARGE / max(mixing_time, 2))
    for later in range(1 + large * _FORGETTING):
        apart = respond(apart, Probe.GROWTH + later) if later else apart
        if not apart.square().mean() / 2 > harmless:
            return mixing_time
    rows = stream.normal((groups * _GROUP, len(moves))) @ moves
    rotation, _ = torch.linalg.qr(stream.normal((_GROUP, _GROUP)))
    growth: list[float] = []  # the logarithm of the second moment's factor in each round
    while len(growth) < rounds and _DIED_OUT < sum(growth) < _EXPLODED:
        announce("Testing stability", len(growth), rounds)
        rows = respond(rows / rows.square().mean().sqrt(), Probe.GROWTH + len(growth))
        factor = rows.square().mean().nan_to_num(_LIMIT).clamp(1 / _LIMIT, _LIMIT)
        growth.append(math.log(float(factor)))
        rows = rows[stream.uniform((len(rows),)).argsort()] * stream.signs((len(rows), 1))
        rows = (rotation @ rows.unflatten(0, (groups, _GROUP))).flatten(0, 1)
    late = growth[len(growth) // 2 :]
    rate = sum(late) / len(late)
    if rate >= 0 and (conclusive or sum(growth) >= _EXPLODED):
        return Unstable(
            "near the fixed point the mean is stable, but the second moment grows "
            f"{math.exp(rate):.3g} times a round",
            stable_mean=point,
        )
    slower = conclusive and rate < 0 and -2 / rate > _CLEARLY_SLOWER * mixing_time
    return -2 / rate if slower else mixing_time
