"""The size of the state's response to noise, by which the analysis divides it.

Each entry gets one unit. Where its numbers respond very unevenly, each gets a scale of its own.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbias._base.random.probes import Probe
from fedbias._base.random.stream import Stream
from fedbias._contracts.algorithm import State
from fedbias._contracts.round import Step
from fedbias._model.optimum.search import Optimum

from .dynamics import Dynamics, Gradient
from .inputs import GRADIENTS, PARTICIPANTS, Inputs, at

_SMALL_KICK = 1e-3  # of a typical gradient; it stands in for the noise where there is none
_ABOVE_CHANCE = 100  # times the gap between two exact gradients whose sums ran in another order
_LEAST_RESPONSE = 1e-3  # of plain SGD's; a round that clips more than that would hide its scale
_OVERFLOW = 1e150  # a response whose square is barely a float
# A response that is this many times plain SGD's, and grows so in one round, is no unit.
_FAR_BEYOND_SGD, _EXPLOSIVE = 1e4, 1e2
_UNEVEN = 2.0**10  # the ratio between responses past which an entry needs scales; chance gives less
_NEAR = 2.0**5  # a response within this factor of its entry's unit keeps that unit
_SILENT = 2.0**-42  # of the unit: a smaller response may be round-off alone, so it gets no scale
_RESOLVED = 2.0**-13  # of a number's size: a finer scale would magnify its round-off for nothing
_TRIES, _SHORT = 2, 2  # paths, and their rounds: too few for an unstable round to grow much
_LONG = 16  # rounds in which a disturbance may reach coordinates that have little noise themselves


@dataclass(frozen=True)
class Scales:
    """The sizes by which a state is divided. All are powers of two, so the division is exact."""

    units: dict[str, float]  # one for each entry
    numbers: State  # broadcastable to each entry; its unit alone, unless `uneven`
    uneven: bool
    reach: Tensor  # (dim,) or (): the size of the local iterates
    explosion: str  # how the response to noise explodes, or ""


@torch.no_grad()
def measure_scales(dynamics: Dynamics, optimum: Optimum) -> Scales:
    """See how far the round's own noise moves each number of the state."""
    even, paths = _even_scales(dynamics, optimum), _natural_paths(dynamics, optimum)
    units, plain, explosion = even.units, even.numbers, even.explosion
    # Kicking all coordinates alike may be far too hard for a small one.
    if explosion and paths.explode():
        return even
    responses = _largest([paths.largest(_SHORT) for _ in range(_TRIES)])
    heard = {key: value > _SILENT * units[key] for key, value in responses.items()}
    uneven = {key for key, value in responses.items() if _is_uneven(value * heard[key])}
    if not uneven or not all(value.isfinite().all() for value in responses.values()):
        return Scales(units, plain, False, paths.reach if explosion else even.reach, "")
    # What never moves must still be probed, at the unit, and may then push the others that far.
    later = paths.largest(_LONG, ~heard["x"] * plain["x"])
    numbers = dict(plain)
    for key in sorted(responses if "x" in uneven else uneven, key="x".__ne__):
        if not responses[key].numel():
            continue
        ceiling = responses[key].max().clamp(min=units[key])
        response = responses[key].maximum(later[key].nan_to_num(0).minimum(ceiling))
        size = paths.reach if key == "x" else paths.start[key].abs()
        response = response.maximum((_RESOLVED * size).minimum(ceiling))
        like_x = response.shape[-1:] == optimum.point.shape and key != "x"
        unheard = numbers["x"] / plain["x"] if like_x else 1.0
        ratio = torch.where(response > _SILENT * units[key], response / units[key], unheard)
        near = (ratio > 1 / _NEAR) & (ratio < _NEAR)
        numbers[key] = units[key] * torch.where(near, 1.0, power_of_two(ratio))
    return Scales(units, numbers, True, paths.reach, "")


def power_of_two(values: Tensor) -> Tensor:
    """Round positive numbers to powers of two."""
    return torch.ldexp(torch.ones_like(values), values.log2().round())


def typical_events(dynamics: Dynamics, rounds: int) -> Inputs:
    """Draw events for some rounds in which every client takes part, and so responds."""
    stream = Probe.TYPICAL_EVENTS.stream(dynamics.device)
    events = {name: law for name, law in dynamics.events.items() if name != PARTICIPANTS}
    return {name: law.draw(stream, (rounds,)) for name, law in events.items()}


class _Paths:
    """Pairs of paths from `point`, of which one is quiet and the other is disturbed.

    Args:
        events: Gives the inputs of a round, which the two paths share but for the noise.
        noise: Draws the inputs in which the disturbed path differs from those.
        kick: The deviation of a normal number from `stream` that is added to its every gradient.
    """

    def __init__(
        self,
        dynamics: Dynamics,
        point: Tensor,
        events: Callable[[int], Inputs],
        noise: Callable[[], Inputs],
        kick: Tensor | float,
        stream: Stream,
    ) -> None:
        self._dynamics, self._events, self._noise = dynamics, events, noise
        self._kick, self._normal = kick, stream.normal
        self.start, self.reach = dynamics.init(point), point.abs()
        self._quiet = [self.start]

    def largest(self, rounds: int, shift: Tensor | None = None) -> State:
        """Return how far apart each number comes; `shift` disturbs the first x by about that."""
        return _largest(self.gaps(rounds, shift))

    def explode(self) -> bool:
        """Say whether the paths fly apart round after round, or are too alike to deny it."""
        *_, before, last = (float(gap["x"].max()) for gap in self.gaps(4))
        return not last < _EXPLOSIVE * before

    def gaps(self, rounds: int, shift: Tensor | None = None) -> list[State]:
        """Return the distance between a new disturbed path and the quiet one, after each round."""
        dynamics, loud, gaps = self._dynamics, self.start, []
        if shift is not None:
            loud = loud | {"x": loud["x"] + shift * self._normal(shift.shape)}
        for index in range(rounds):
            events = self._events(index)
            if len(self._quiet) <= index + 1:
                inputs = events | dynamics.silence()
                self._quiet.append(dynamics.advance(self._quiet[-1], inputs, self._watched))
            loud = dynamics.advance(loud, events | self._noise(), self._kicked)
            gaps.append({key: (loud[key] - v).abs() for key, v in self._quiet[index + 1].items()})
        return gaps

    def _watched(self, real: Gradient, theta: Tensor, innovation: Tensor, step: Step) -> Tensor:
        if len(self._quiet) <= _SHORT:
            self.reach = self.reach.maximum(theta.abs().amax(0))
        return real(theta, innovation)

    def _kicked(self, real: Gradient, theta: Tensor, innovation: Tensor, step: Step) -> Tensor:
        return real(theta, innovation) + self._kick * self._normal(theta.shape)


def _even_scales(dynamics: Dynamics, optimum: Optimum) -> Scales:
    """Kick all coordinates as hard as the noise does on average, and see how far entries move."""
    inputs = at(dynamics.innovations(dynamics.probe(Probe.UNITS, 1)), 0)
    inputs.pop(PARTICIPANTS, None)  # an absent client's entries would not respond
    theta = optimum.point.expand(dynamics.federation.clients, -1)
    noisy, exact = (
        dynamics.sampler.smooth(theta, each[GRADIENTS][0]) for each in (inputs, dynamics.silence())
    )
    # Neither the optimum's size nor the noise is a guide if it may be round-off alone.
    size, noise = float(optimum.point.abs().max()), _rms(noisy - exact)
    typical = optimum.smallest_curvature * (size if size > optimum.error else 1.0)
    kick = _SMALL_KICK * max(optimum.gradient_size, typical)
    if noise > _rms(exact - dynamics.sampler.smooth(theta, dynamics.no_noise[0])) * _ABOVE_CHANCE:
        kick = noise
    stream = Probe.KICKS.stream(dynamics.device)
    paths = _Paths(dynamics, optimum.point, lambda _: inputs, dict, kick, stream)
    first, second = ({key: _rms(gap) for key, gap in each.items()} for each in paths.gaps(_SHORT))
    # One draw of a single number can be small by chance; the larger of two rarely is.
    units, reach = {key: max(first[key], second[key]) for key in paths.start}, paths.reach.max()
    step, draws = kick * dynamics.step_size, dynamics.draws_per_round
    of_sgd, explosion = step * math.sqrt(draws / len(theta)), ""
    if not all(response < _OVERFLOW for response in second.values()):
        explosion = "the iterates overflow within two rounds"
    elif units["x"] > _FAR_BEYOND_SGD * step * draws and second["x"] > _EXPLOSIVE * first["x"] > 0:
        explosion = "a disturbance grows more than a hundredfold each round"
    if explosion:
        units, reach = dict.fromkeys(units, of_sgd), torch.zeros_like(reach)
    units["x"] = max(units["x"], _LEAST_RESPONSE * of_sgd) if units["x"] else of_sgd
    units = {key: 2.0 ** round(math.log2(unit or units["x"])) for key, unit in units.items()}
    numbers = {key: theta.new_tensor(unit) for key, unit in units.items()}
    return Scales(units, numbers, False, reach, explosion)


def _natural_paths(dynamics: Dynamics, optimum: Optimum) -> _Paths:
    """Return paths that the round's own noise disturbs.

    The innovations are normal, so that a rare value counts. Where clients disagree, each gradient
    gets a small kick in proportion, which stands in for noise that is missing.
    """
    stream, events = Probe.SCALES.stream(dynamics.device), typical_events(dynamics, _LONG)
    gradients = dynamics.federation.objective(optimum.point.expand(len(dynamics.weights), -1))
    kick = _SMALL_KICK * (gradients.amax(0) - gradients.amin(0))

    def noise() -> Inputs:
        return {name: stream.normal(law.shape) for name, law in dynamics.small.items()}

    return _Paths(dynamics, optimum.point, lambda index: at(events, index), noise, kick, stream)


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt()) if values.numel() else 0.0


def _largest(states: list[State]) -> State:
    return {key: torch.stack([state[key] for state in states]).amax(0) for key in states[0]}


def _is_uneven(responses: Tensor) -> bool:
    """Compare the coordinates, and with more room every number, since clients differ too."""
    if not responses.any():
        return False
    columns = torch.atleast_2d(responses).flatten(0, -2).amax(0)
    return any(
        bool(values.max() > ratio * values[values > 0].min())
        for values, ratio in ((columns, _UNEVEN), (responses, _UNEVEN**2))
    )
