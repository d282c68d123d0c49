"""Clients that a round treats alike. Its σ² terms are affine in 1/N, so a few stand for all."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedbias._analysis.steady_state.outcomes import SteadyState, find_steady_state
from fedbias._base.errors import FedbiasError
from fedbias._base.random.probes import Probe
from fedbias._contracts.algorithm import State
from fedbias._model.federation import INFINITELY_MANY
from fedbias._model.problem import Problem
from fedbias._model.round.dynamics import Dynamics
from fedbias._model.round.flat import FlatRound
from fedbias._model.round.inputs import GRADIENTS

from .law import Effort, Law
from .route import choose_route
from .second_order import is_still, second_order

Axes = dict[str, list[int]]

ENOUGH_CLIENTS = 64  # to show any difference between clients; a ring of three looks complete
_LARGEST_TEST = 2**19  # innovations in a round, roughly
_NO_SAVING = 4  # clients: as many as would stand for them
_ALIKE = 1e4  # round-offs of a round, by which two orders of summing over clients may differ
_NOISE = "the noise"
FEW = (2, 4)  # the numbers of clients that stand for any
# Of the term in 1/N, for each round of the mixing time and as many more: the round-off of a solve.
_VANISHES, _LEAST_TIME = 1e-14, 100


@dataclass(frozen=True)
class Layers:
    """The σ² terms of exchangeable clients, from the two numbers of clients in `FEW`."""

    laws: tuple[Law, Law]

    @property
    def steady(self) -> SteadyState:
        """That of the larger number."""
        return self.laws[1].steady

    def split(self, name: str) -> tuple[Tensor, Tensor]:
        """Return a and b of an average of `Law` that equals a + b / N."""
        first, second = (law.average(name) for law in self.laws)
        slope = (first - second) / (1 / FEW[0] - 1 / FEW[1])
        return second - slope / FEW[1], slope

    def at(self, name: str, clients: int) -> Tensor:
        """Return a field's value for `clients` clients."""
        floor, slope = self.split(name)
        scale = self.steady.flat.x_scale
        units = (1.0, scale, scale.outer(scale))[slope.ndim]
        # What vanishes with many clients must come out as zero, and not as a tiny negative.
        largest = (slope / units).abs().max()
        round_off = _VANISHES * (self.steady.mixing_time + _LEAST_TIME) * largest
        floor = torch.where(floor.abs() <= round_off * units, 0, floor)
        return floor if clients == INFINITELY_MANY else floor + slope / clients


def layers(problem: Problem, work: float) -> Layers:
    """Expand a round whose clients are exchangeable, if each expansion takes at most `work`."""

    def expanded(clients: int) -> Law:
        steady = find_steady_state(problem.with_clients(clients), second_moment=False)
        if is_still(steady):
            return second_order(steady)
        _, directions = choose_route(steady, Effort("exact", work=work))
        return second_order(steady, directions, every_order=False)  # only σ² is affine in 1/N

    many = expanded(FEW[1])  # first, since it is the one that may be refused
    return Layers((expanded(FEW[0]), many))


def client_axes(problem: Problem) -> Axes | None:
    """Return the client axes of each state entry if the clients are exchangeable, else None.

    The round must commute with a permutation of the clients. It must also act on copies of two
    clients as it does on those two, which fails if it uses their number in any other way.
    """
    clients = min(problem.federation.clients, ENOUGH_CLIENTS)
    if (
        problem.federation.fixed_clients
        or problem.federation.participation is not None
        or clients <= _NO_SAVING
    ):
        return None
    try:
        pair = FlatRound(problem.with_clients(2))
        many = FlatRound(problem.with_clients(clients))
        affordable = max(_LARGEST_TEST // pair.dynamics.no_noise.numel(), clients)
        even = min(problem.federation.clients, affordable) // 2 * 2
        most = Dynamics(
            problem.with_clients(even).federation, problem.step_size, pair.dynamics.halves
        )
    except FedbiasError:  # the real number of clients will show whether this is the user's problem
        return None
    axes = None if pair.dynamics.own_inputs else _axes(pair, many)
    if axes is None or any(len(each) > 1 for each in axes.values()):  # pairs of clients
        return None
    device = problem.federation.device
    shuffled = Probe.SHUFFLE.stream(device).uniform((clients,)).argsort()
    copies = torch.arange(even, device=device) % 2
    alike = _commutes(many, many.dynamics, shuffled, axes)
    return axes if alike and _commutes(pair, most, copies, axes) else None


def rescale_states(flat: FlatRound, states: Tensor, axes: Axes, clients: int) -> Tensor:
    """Turn typical displacements on `flat`'s few clients into those of as many among `clients`."""
    few, scaled = flat.problem.federation.clients, {}
    for key, value in flat.unpack(states).items():
        shared = value.mean([axis + 1 for axis in axes[key]], keepdim=True) if axes[key] else value
        own = (value - shared) * ((1 - 1 / clients) / (1 - 1 / few)) ** 0.5
        scaled[key] = own + shared * (few / clients) ** 0.5
    return flat.pack(scaled)


def _axes(pair: FlatRound, many: FlatRound) -> Axes | None:
    small, large = (f.shapes | {_NOISE: f.dynamics.no_noise.shape} for f in (pair, many))
    if [(k, len(shape)) for k, shape in small.items()] != [(k, len(s)) for k, s in large.items()]:
        return None
    axes: Axes = {key: [] for key in small}
    for key in small:
        for axis, sizes in enumerate(zip(small[key], large[key], strict=True)):
            if sizes == (2, many.problem.federation.clients):
                axes[key].append(axis)
            elif sizes[0] != sizes[1]:
                return None
    return axes


def _commutes(source: FlatRound, target: Dynamics, index: Tensor, axes: Axes) -> bool:
    """Say whether picking clients by `index` before a round equals picking them after it."""

    def picked(values: State) -> State:
        result = dict(values)
        for key in values:
            for axis in axes[key]:
                result[key] = result[key].index_select(axis, index)
        return result

    length = source.length(source.origin)
    state = source.unpack(source.origin + length * source.random(1, Probe.EXCHANGED_STATE)[0])
    noise = Probe.EXCHANGED_NOISE.stream(index.device).normal(source.dynamics.no_noise.shape)
    after = picked(source.dynamics.advance(state, {GRADIENTS: noise}))
    before = target.advance(picked(state), {GRADIENTS: picked({_NOISE: noise})[_NOISE]})
    slack = _ALIKE * source.round_off(source.origin)
    return all((after[k] - before[k]).abs().max() <= slack * source.scales[k].max() for k in state)
