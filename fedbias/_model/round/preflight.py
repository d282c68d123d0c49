"""The quick checks of the plugins' contracts that come before any long work."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedbias._base.errors import PluginError
from fedbias._base.random.probes import Probe
from fedbias._contracts.algorithm import State
from fedbias._contracts.calls import blaming, checked_call, expect, identical
from fedbias._contracts.noise import Noise
from fedbias._contracts.round import Step

from .cost import Cost, count_cost
from .draws import Trial
from .dynamics import Dynamics
from .inputs import GRADIENTS, Input, Inputs, at

_EVENT_COPIES = 3  # arrays of an event's size that drawing it takes


@dataclass(frozen=True)
class Profile:
    """What one round of one chain takes."""

    cost: Cost  # as simulated
    smooth_cost: Cost  # as a function of innovations, which for a minibatch is the whole table
    gradients: float  # client gradients that a real federation would compute
    draw_bytes: int
    carried: int = 0  # numbers in the state that a round does not touch, but a block must copy


@torch.no_grad()
def preflight(dynamics: Dynamics, x: Tensor) -> Profile:
    """Call every plugin at `x`, refuse those that break their contract, and size the round."""
    federation = dynamics.federation
    theta = x.repeat(federation.clients, 1)
    exact = checked_call(federation.objective, theta)
    if federation.objective.clients is None and not identical(exact, exact[:1].expand_as(exact)):
        name = type(federation.objective).__name__
        raise PluginError(f"{name}'s clients differ, so it must declare how many there are.")
    drawn = _checked_draws(dynamics)
    with blaming(federation.noise, "accumulate"):
        innovations = dynamics.innovations(drawn)[GRADIENTS][0]
    checked_call(federation.noise, theta, federation.objective, innovations[0])
    if dynamics.first_memory is not None:
        with blaming(federation.noise, "advance"):
            moved = federation.noise.advance(dynamics.first_memory.clone(), innovations[0])
        expect(
            moved, dynamics.first_memory, f"The result of {type(federation.noise).__name__}.advance"
        )
    state = _checked_start(dynamics, x)
    calls: list[Step] = []
    with blaming(federation.algorithm, "forward"):
        others = at(dynamics.probe(Probe.OWN_DRAWS, 1), 0)
        dynamics.inputs |= own_inputs(dynamics, state, at(drawn, 0), others)
        drawn = dynamics.probe(Probe.TRIAL, 1) if dynamics.own_inputs else drawn
        inputs = at(drawn, 0)
        _check_round(dynamics, state, inputs)
        try:
            torch.vmap(dynamics.simulate)({key: value[None] for key, value in state.items()}, drawn)
        except Exception:  # NumPy or a branch on a value: chains must then run one by one
            dynamics.vectorised = False
        cost = count_cost(
            lambda: dynamics.simulate(state, inputs, None, lambda _, h: calls.append(h)),
            dynamics.vectorised,
        )
        smooth = inputs | {GRADIENTS: innovations}
        smooth_cost = count_cost(lambda: dynamics.advance(state, smooth), dynamics.vectorised)
    taken = torch.tensor(
        [int(h) if h < federation.local_steps else 0 for h in calls], device=x.device
    )
    per_client = torch.searchsorted(taken.sort().values.double(), dynamics.steps[:, 0])
    gradients = float(per_client.double() @ dynamics.expected_counts())
    draw_bytes = sum(
        value.nbytes * (_EVENT_COPIES if name in dynamics.events else 1)
        for name, value in drawn.items()
    )
    return Profile(cost, smooth_cost, gradients, draw_bytes)


def _checked_draws(dynamics: Dynamics) -> Inputs:
    noise = dynamics.federation.noise
    name, leading = type(noise).__name__, (1, dynamics.draws_per_round)
    with blaming(noise, "sample"):
        drawn = dynamics.probe(Probe.TRIAL, 1)
        draws, again = drawn[GRADIENTS], dynamics.probe(Probe.TRIAL, 1)[GRADIENTS]
    if not isinstance(draws, Tensor):
        raise PluginError(f"{name}.sample must return a tensor, not {type(draws).__name__}.")
    compact = type(noise).draw is not Noise.draw
    shape = (*leading, *(draws.shape[2:] if compact else dynamics.noise_shape))
    like = torch.empty((), dtype=draws.dtype, device=dynamics.device).expand(shape)
    expect(draws, like, f"The result of {name}.sample")
    if not identical(draws, again):
        raise PluginError(
            f"{name}.sample must draw its random numbers from the stream it is given."
        )
    return drawn


def _checked_start(dynamics: Dynamics, x: Tensor) -> State:
    algorithm = dynamics.federation.algorithm
    name = type(algorithm).__name__
    with blaming(algorithm, "init"):
        state = algorithm.init(x.clone(), dynamics.federation.clients)
    if not isinstance(state, dict) or "x" not in state:
        raise PluginError(f"{name}.init must return a dict of tensors with an entry 'x'.")
    for key, value in state.items():
        like = x if key == "x" else x.new_empty(()).expand(getattr(value, "shape", ()))
        expect(value, like, f"Entry {key!r} of {name}.init")
    return dynamics.init(x)


def own_inputs(
    dynamics: Dynamics, state: State, inputs: Inputs, others: Inputs
) -> dict[str, Input]:
    """Find what the algorithm draws. A second trial, elsewhere, shows what follows the state."""
    name = type(dynamics.federation.algorithm).__name__
    stream = Probe.OWN_DRAWS.stream(dynamics.device)
    first, second = (Trial(name, dynamics.device, lambda law: law.draw(stream, ())) for _ in "12")
    moved = dynamics.simulate(_cloned(state), inputs, trial=first)
    if not first.laws:
        return {}
    _check_entries(name, moved, state)
    dynamics.simulate(moved, others, trial=second)
    return first.merged(second)


def _cloned(state: State) -> State:
    return {key: value.clone() for key, value in state.items()}


def _check_entries(name: str, result: object, state: State) -> None:
    if not isinstance(result, dict) or set(result) != set(state):
        found = sorted(result) if isinstance(result, dict) else type(result).__name__
        raise PluginError(
            f"{name}.forward must return a dict with the entries of init, {sorted(state)}, "
            f"not {found}."
        )
    for key, value in state.items():
        expect(result[key], value, f"Entry {key!r} of {name}.forward")


def _check_round(dynamics: Dynamics, state: State, inputs: Inputs) -> None:
    name = type(dynamics.federation.algorithm).__name__
    given = _cloned(state)
    first = dynamics.simulate(given, inputs)
    _check_entries(name, first, state)
    second = dynamics.simulate(_cloned(state), inputs)
    for key, value in state.items():
        if not identical(value, given[key]):
            raise PluginError(
                f"{name}.forward changes state[{key!r}] in place; build a new tensor."
            )
        if not identical(first[key], second[key]):
            raise PluginError(
                f"{name}.forward gives two results for one input; keep what changes in the state, "
                "and in place of torch.randn and its like use round_.normal, round_.uniform, "
                "round_.bernoulli or round_.choose."
            )
