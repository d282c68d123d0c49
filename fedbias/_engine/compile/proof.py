"""Proving a kernel against eager rounds: where the chains are, and far from there."""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .toolchain import KernelError

Named = dict[str, Tensor]
# Takes a state of (copies, chains, ...) through a few rounds, and returns it with the sums.
Rounds = Callable[[Named], tuple[Named, Named]]

# A kernel may add in another order, so it may differ by the sum of two parts: a share of what the
# rounds change, and a share of the state itself, which is some thousand roundings.
_OF_CHANGE, _OF_STATE = 1e-7, 1e-12
# How far chains are displaced: (times the state's largest number, plus this much). Functions bend
# at about 1 and have saturated by 30, but a problem may also have a scale of its own.
_DISTANCES = ((0, 1), (30, 30), (1, 0))


def prove(kernel: Rounds, eager: Rounds, state: Named) -> None:
    """Raise `KernelError` unless `kernel` gives what `eager` does."""
    for _ in range(2):  # the second time, entries that started at zero have values
        wanted = eager(state)
        _compare(kernel(state), wanted, eager, state, far=False)
        state = wanted[0]
    for displaced in _displaced(state):
        try:
            wanted = eager(displaced)
        except (IndexError, RuntimeError):
            continue  # no chain can be there, as when an entry is used as an index
        _compare(kernel(displaced), wanted, eager, displaced, far=True)


def confirm(kernel: Rounds, eager: Rounds, state: Named) -> None:
    """Do the part of `prove` that is left when proven code is given other constants."""
    state = kernel(state)[0]  # so that entries that started at zero have values
    _compare(kernel(state), eager(state), eager, state, far=False)


def _displaced(state: Named) -> Iterator[Named]:
    """Yield states in which some chain has moved by each distance, either way and only upwards.

    An entry that must stay positive survives the second kind of move.
    """
    size = float(_size(state, far=False))
    moves = [(times * size + plus, up) for times, plus in _DISTANCES for up in (False, True)]
    chains, generator = next(iter(state.values())).shape[:2], torch.Generator().manual_seed(0)
    turns = itertools.cycle(moves)
    for _ in range(0, len(moves), chains.numel()):
        plan = torch.tensor([next(turns) for _ in range(chains.numel())], dtype=torch.float64)
        moved = dict(state)
        for key, value in state.items():
            if value.is_floating_point():
                distance, up = (_per_chain(part.view(chains), value) for part in plan.T.to(value))
                shift = _spread(value, generator)
                moved[key] = value + distance * torch.where(up > 0, shift.abs(), shift)
        yield moved


def _compare(
    got: tuple[Named, Named], wanted: tuple[Named, Named], eager: Rounds, start: Named, far: bool
) -> None:
    """Far from the chains, each is judged on its own scale, and not at all if it overflows."""
    blur = _OF_STATE * torch.maximum(_size(start, far), _size(wanted[0], far))
    finite = torch.cat([_flat(v.isfinite()) for part in wanted for v in part.values()], -1).all(-1)
    nudged = None
    for part, values in enumerate(wanted):
        for key, value in values.items():
            exact, found = value.double(), got[part][key].double()
            change = exact if part else exact - start[key].double()
            slack = _per_chain(_OF_CHANGE * _size({key: change}, far) + blur, value)
            wrong = ~(((found - exact).abs() <= slack) | (found == exact))
            wrong &= _per_chain(finite, value) if far else ~(found.isnan() & exact.isnan())
            if not wrong.any():
                continue
            # A round may magnify round-off. Then eager rounds from a nudged start differ as much.
            nudged = nudged or eager(_nudged(start, blur))
            magnified = _size({key: nudged[part][key].double() - exact}, far)
            wrong &= ~((found - exact).abs() <= _per_chain(magnified, value))
            if wrong.any():
                raise KernelError(
                    f"The compiled {key!r} differs from the eager one"
                    f"{', far from where the chains are' * far}: "
                    f"{float(found[wrong][0])!r} for {float(exact[wrong][0])!r}."
                )


def _nudged(state: Named, blur: Tensor) -> Named:
    generator = torch.Generator().manual_seed(0)
    return {
        key: value + _per_chain(blur, value).to(value) * _spread(value, generator)
        if value.is_floating_point()
        else value
        for key, value in state.items()
    }


def _size(values: Named, far: bool) -> Tensor:
    """Return the largest finite magnitude: of each chain if `far`, or else of all."""
    flat = torch.cat([_flat(value).double() for value in values.values()], -1)
    sizes = torch.nn.functional.pad(flat.nan_to_num(0, 0, 0).abs(), (0, 1)).amax(-1)
    return sizes if far else sizes.amax((0, 1), keepdim=True)


def _spread(like: Tensor, generator: torch.Generator) -> Tensor:
    """Draw numbers uniform on (−1, 1)."""
    return (2 * torch.rand(like.shape, dtype=torch.float64, generator=generator) - 1).to(like)


def _flat(value: Tensor) -> Tensor:
    return value[..., None].flatten(2)


def _per_chain(numbers: Tensor, like: Tensor) -> Tensor:
    return numbers.reshape(*numbers.shape, *[1] * (like.ndim - 2))
