"""A scale for every number of the state, where one unit for each entry would not do."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbias._base.random.probes import Probe
from fedbias._contracts.algorithm import State
from fedbias._contracts.round import Step
from fedbias._model.optimum.search import Optimum

from .dynamics import Dynamics, Gradient
from .inputs import PARTICIPANTS, Inputs, at
from .units import EXPLOSIVE, SMALL_KICK, measure_units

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
    units, reach, explosion = measure_units(dynamics, optimum)
    plain = {key: optimum.point.new_tensor(unit) for key, unit in units.items()}
    even = Scales(units, plain, False, plain["x"] * reach, explosion)
    paths = _Paths(dynamics, optimum)
    # `measure_units` kicks all coordinates alike, which may be far too hard for a small one.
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
    """Pairs of paths from the optimum, with and without noise.

    The innovations are normal, so that a rare value counts. Where clients disagree, each gradient
    gets a small kick in proportion, which stands in for noise that is missing.
    """

    def __init__(self, dynamics: Dynamics, optimum: Optimum) -> None:
        self._dynamics, self._stream = dynamics, Probe.SCALES.stream(dynamics.device)
        self.start, self.reach = dynamics.init(optimum.point), optimum.point.abs()
        gradients = dynamics.federation.objective(optimum.point.expand(len(dynamics.weights), -1))
        self._kick = SMALL_KICK * (gradients.amax(0) - gradients.amin(0))
        self._events, self._quiet = typical_events(dynamics, _LONG), [self.start]

    def largest(self, rounds: int, shift: Tensor | None = None) -> State:
        """Return how far apart each number comes; `shift` disturbs the first x by about that."""
        return _largest(list(itertools.islice(self._gaps(shift), rounds)))

    def explode(self) -> bool:
        """Say whether the paths fly apart round after round, or are too alike to deny it."""
        *_, before, last = (float(gap["x"].max()) for gap in itertools.islice(self._gaps(), 4))
        return not last < EXPLOSIVE * before

    def _gaps(self, shift: Tensor | None = None) -> Iterator[State]:
        dynamics, loud, normal = self._dynamics, self.start, self._stream.normal
        if shift is not None:
            loud = loud | {"x": loud["x"] + shift * normal(shift.shape)}

        def watched(real: Gradient, theta: Tensor, innovation: Tensor, step: Step) -> Tensor:
            if len(self._quiet) <= _SHORT:
                self.reach = self.reach.maximum(theta.abs().amax(0))
            return real(theta, innovation)

        def kicked(real: Gradient, theta: Tensor, innovation: Tensor, step: Step) -> Tensor:
            return real(theta, innovation).addcmul(self._kick, normal(theta.shape))

        for index in range(_LONG):
            events = at(self._events, index)
            if len(self._quiet) <= index + 1:
                inputs = events | dynamics.silence()
                self._quiet.append(dynamics.advance(self._quiet[-1], inputs, watched))
            noise = {name: normal(law.shape) for name, law in dynamics.small.items()}
            loud = dynamics.advance(loud, events | noise, kicked)
            yield {key: (loud[key] - value).abs() for key, value in self._quiet[index + 1].items()}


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
