"""Calling each plugin, to see that it is a pure function with the shapes that it promises."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fedbias._base.errors import PluginError
from fedbias._base.random.probes import Probe
from fedbias._contracts.algorithm import Algorithm, State
from fedbias._contracts.calls import blaming, expect
from fedbias._contracts.objective import Objective
from fedbias._model.sampler import Sampler

_ROUNDINGS = 1e3  # of the largest term, by which two orders of summing may differ
_SUMS = re.compile("_add|index_put|sum|mean|mm|mv|dot|conv|embedding")  # in an operation's name
_ASIDE = 0.1  # of 1 + |x|: how far the clients are moved from x and from each other


def check_objective(objective: Objective, x: Tensor, clients: int) -> None:
    """Check the gradients' shape and purity, and that row c depends on client c alone."""
    name, rows = type(objective).__name__, objective.clients or max(clients, 2)
    try:
        alike = _checked_call(objective, x.repeat(rows, 1), objective)
    except PluginError as error:
        if objective.clients or not re.search("not shape|size", str(error)):
            raise
        hint = "If the clients differ, give the objective their number with clients=."
        raise PluginError(f"{error} {hint}") from error

    def gradients(theta: Tensor) -> Tensor:
        with blaming(objective, "forward"):
            return objective(theta.clone())  # type: ignore[no-any-return]

    # At x itself a term that mixes the clients may vanish, as a product with theta does at 0.
    moves = Probe.MIXING.stream(x.device).uniform((2, rows, len(x)))
    theta, other = x + _ASIDE * (1 + x.abs()) * moves
    usual, numbers = gradients(theta), torch.arange(rows, device=x.device)
    # Some bit of their numbers tells any two clients apart.
    for bit, side in ((bit, side) for bit in range((rows - 1).bit_length()) for side in (0, 1)):
        kept = (numbers >> bit & 1) == side
        found = gradients(torch.where(kept[:, None], theta, other))
        if differ(found[kept], usual[kept], lambda: gradients(theta)):
            raise PluginError(
                f"{name}.forward mixes its clients: row c of the result must depend on row c of "
                "theta alone, so reduce and multiply over the last axis."
            )
    if objective.clients is None and differ(alike, alike[:1], lambda: gradients(x.repeat(rows, 1))):
        raise PluginError(f"{name}'s clients differ, so it must declare how many there are.")


def check_noise(sampler: Sampler, theta: Tensor, steps: int, gradients: bool = True) -> None:
    """Check a round's draws, and with `gradients` also one step's gradients at `theta`."""
    noise, name, shape = sampler.noise, sampler.name, (1, steps, *sampler.shape(len(theta)))
    with blaming(noise, "sample"):
        draws, again = (
            sampler.draw(Probe.TRIAL.stream(theta.device), shape[:2], len(theta)) for _ in range(2)
        )
    if not isinstance(draws, Tensor):
        raise PluginError(f"{name}.sample must return a tensor, not {type(draws).__name__}.")
    wanted = shape if sampler.draws_innovations else (*shape[:2], *draws.shape[2:])
    like = torch.empty((), dtype=draws.dtype, device=theta.device).expand(wanted)
    expect(draws, like, f"The result of {name}.sample")
    if differ(draws, again, lambda: None):
        raise PluginError(
            f"{name}.sample must draw its random numbers from the stream it is given."
        )
    if not gradients:
        return
    innovations = theta.new_zeros(shape)
    with blaming(noise, "accumulate"):
        sampler.accumulate(innovations, draws[None])
    _checked_call(noise, theta, lambda given: sampler.smooth(given, innovations[0, 0]))
    if (memory := sampler.first_memory(0 * innovations[0, 0])) is not None:
        with blaming(noise, "advance"):
            moved = sampler.advance(memory.clone(), innovations[0, 0])
        expect(moved, memory, f"The result of {name}.advance")


def check_start(algorithm: Algorithm, x: Tensor, clients: int) -> None:
    """Check the state that `init` returns."""
    name = type(algorithm).__name__
    with blaming(algorithm, "init"):
        state = algorithm.init(x.clone(), clients)
    if not isinstance(state, dict) or "x" not in state:
        raise PluginError(f"{name}.init must return a dict of tensors with an entry 'x'.")
    for key, value in state.items():
        like = x if key == "x" else x.new_empty(()).expand(getattr(value, "shape", ()))
        expect(value, like, f"Entry {key!r} of {name}.init")


def check_entries(algorithm: Algorithm, result: object, state: State) -> None:
    """Check that a round's `result` is shaped like the `state` that it began with."""
    name = type(algorithm).__name__
    if not isinstance(result, dict) or set(result) != set(state):
        found = sorted(result) if isinstance(result, dict) else type(result).__name__
        raise PluginError(
            f"{name}.forward must return a dict with the entries of init, {sorted(state)}, "
            f"not {found}."
        )
    for key, value in state.items():
        expect(result[key], value, f"Entry {key!r} of {name}.forward")


def check_round(algorithm: Algorithm, round_: Callable[[State], State], state: State) -> None:
    """Check that a round on fixed inputs leaves its state alone, and always gives one result."""
    name, given = type(algorithm).__name__, cloned(state)
    first, second = round_(given), round_(cloned(state))
    for key, value in state.items():
        if differ(value, given[key], lambda: None):
            raise PluginError(
                f"{name}.forward changes state[{key!r}] in place; build a new tensor."
            )
        if differ(first[key], second[key], lambda: round_(cloned(state))):
            raise PluginError(
                f"{name}.forward gives two results for one input; keep what changes in the state, "
                "and in place of torch.randn and its like use round_.normal, round_.uniform, "
                "round_.bernoulli or round_.choose."
            )


def cloned(state: State) -> State:
    """Return a copy that a plugin may spoil."""
    return {key: value.clone() for key, value in state.items()}


def differ(first: Tensor, second: Tensor, call: Callable[[], object]) -> bool:
    """Say whether two results of `call` differ by more than the order of its sums explains.

    A parallel sum may add its terms in any order. At an optimum they cancel, so the round-off
    follows the terms and not the result.
    """
    first, second = first.double(), second.double()

    def apart(slack: float) -> bool:
        return not torch.allclose(first, second, rtol=0, atol=_ROUNDINGS * slack, equal_nan=True)

    return apart(0.0) and apart(_rounding(call) + _last_place(first))


def _checked_call(plugin: object, theta: Tensor, call: Callable[[Tensor], Tensor]) -> Tensor:
    """Return gradients, which must be shaped like `theta`, repeat, and leave `theta` alone."""
    name, given = type(plugin).__name__, theta.clone()
    with blaming(plugin, "forward", f"theta of shape (clients, dim) = {tuple(theta.shape)}"):
        first, second = call(given), call(theta.clone())
    expect(first, theta, f"The result of {name}.forward", "shape (clients, dim) =")
    if differ(theta, given, lambda: None):
        raise PluginError(f"{name}.forward changes theta in place; return a new tensor instead.")
    if differ(first, second, lambda: call(theta.clone())):
        raise PluginError(
            f"{name}.forward gives two results for one input; it must keep no state and draw no "
            "random numbers of its own (only a noise model's sample may, from its stream)."
        )
    return first.detach()


def _last_place(values: Tensor) -> float:
    """Return the rounding error of the largest finite number."""
    if not values.numel() or not values.is_floating_point():
        return 0.0
    return torch.finfo(values.dtype).eps * float(values.nan_to_num(0, 0, 0).abs().max())


def _rounding(call: Callable[[], object]) -> float:
    """Return the rounding error of the largest term that `call` sums."""
    from torch.utils._python_dispatch import TorchDispatchMode

    errors = [0.0]

    class Terms(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if _SUMS.search(func.__name__):
                errors.extend(_last_place(arg) for arg in args if isinstance(arg, Tensor))
            return func(*args, **(kwargs or {}))

    with Terms():  # type: ignore[no-untyped-call]
        call()
    return max(errors)
