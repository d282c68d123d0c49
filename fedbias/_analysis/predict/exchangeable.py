"""Whether a round treats its clients alike, in which case its σ² terms are affine in 1/N."""

import torch
from torch import Tensor

from fedbias._base.errors import FedbiasError
from fedbias._base.random.probes import Probe
from fedbias._contracts.algorithm import State
from fedbias._model.problem import Problem
from fedbias._model.round.dynamics import Dynamics
from fedbias._model.round.flat import FlatRound
from fedbias._model.round.inputs import GRADIENTS

Axes = dict[str, list[int]]

ENOUGH_CLIENTS = 64  # to show any difference between clients; a ring of three looks complete
_LARGEST_TEST = 2**19  # innovations in a round, roughly
_NO_SAVING = 4  # clients: as many as would stand for them
_ALIKE = 1e4  # round-offs of a round, by which two orders of summing over clients may differ
_NOISE = "the noise"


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
