"""Proving a back end against eager rounds: where the chains are, and far from there."""

import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .outcomes import Failed
from .recorder import Listener

Named = dict[str, Tensor]
# Takes a state of (copies, chains, ...) through a few rounds, and returns it with the sums.
Rounds = Callable[[Named], tuple[Named, Named]]

# A kernel may add in another order, so it may differ by the sum of two parts: a share of what the
# rounds change, and a share of the state itself, which is some thousand roundings.
_OF_CHANGE, _OF_STATE = 1e-7, 1e-12
# How far chains are displaced: (times the state's largest number, plus this much). Functions bend
# at about 1 and have saturated by 30, but a problem may also have a scale of its own.
_DISTANCES = ((0, 1), (30, 30), (1, 0))
# Operations that add many terms, in an order that is the back end's own.
_SUMS = {
    *("addmm", "addmv", "baddbmm", "bmm", "convolution", "convolution_backward", "cumsum", "dot"),
    *("embedding_dense_backward", "index_add", "index_put", "index_put_impl", "mean", "mm", "mv"),
    *("scatter_add", "scatter_reduce", "sum"),
}
_OF_TERM = 0.75  # the power of its dtype's precision by which a term is nudged: 2e-12 in float64


def prove(kernel: Rounds, eager: Rounds, state: Named) -> Failed | None:
    """Return None if `kernel` gives what `eager` does, or else where it does not."""
    for _ in range(2):  # the second time, entries that started at zero have values
        wanted = eager(state)
        if flaw := _compare(kernel(state), wanted, eager, state, far=False):
            return flaw
        state = wanted[0]
    for displaced in _displaced(state):
        try:
            wanted = eager(displaced)
        except (IndexError, RuntimeError) as error:  # as when an entry is used as an index
            logging.getLogger(__name__).info("No chain can be at a displaced state: %r", error)
            continue
        if flaw := _compare(kernel(displaced), wanted, eager, displaced, far=True):
            return flaw
    return None


def confirm(kernel: Rounds, eager: Rounds, state: Named) -> Failed | None:
    """Do the part of `prove` that is left for code that is proven already, or is torch's own."""
    state = kernel(state)[0]  # so that entries that started at zero have values
    return _compare(kernel(state), eager(state), eager, state, far=False)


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
) -> Failed | None:
    """Far from the chains, each is judged on its own scale, and not at all if it overflows."""
    pairs = [(got[k][key], value) for k, part in enumerate(wanted) for key, value in part.items()]
    if all(itertools.starmap(torch.equal, pairs)):
        return None
    round_off = _OF_STATE * torch.maximum(_size(start, far), _size(wanted[0], far))
    finite = torch.cat([_flat(v.isfinite()) for part in wanted for v in part.values()], -1).all(-1)
    nudged = None
    for part, values in enumerate(wanted):
        for key, value in values.items():
            exact, found = value.double(), got[part][key].double()
            change = exact if part else exact - start[key].double()
            slack = _per_chain(_OF_CHANGE * _size({key: change}, far) + round_off, value)
            wrong = ~(((found - exact).abs() <= slack) | (found == exact))
            wrong &= _per_chain(finite, value) if far else ~(found.isnan() & exact.isnan())
            if not wrong.any():
                continue
            # A round may magnify round-off, and a sum may be far smaller than its terms. Then
            # eager rounds differ as much if the start and the terms are nudged.
            if nudged is None:
                moved = _nudged(start, round_off)
                with _NudgedTerms():
                    nudged = eager(moved)
            magnified = _size({key: nudged[part][key].double() - exact}, far)
            wrong &= ~((found - exact).abs() <= _per_chain(magnified, value))
            if wrong.any():
                return Failed(
                    f"The compiled {key!r} differs from the eager one"
                    f"{', far from where the chains are' * far}: "
                    f"{float(found[wrong][0])!r} for {float(exact[wrong][0])!r}.",
                    of_round=True,
                )
    return None


class _NudgedTerms(Listener):
    """Within this context, every term of a sum is off by some thousand roundings of its size."""

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = func.overloadpacket.__name__
        reals = [k for k, value in enumerate(args) if name.strip("_") in _SUMS and _is_real(value)]
        if not all(_adds_exactly(args[k]) for k in reals):
            args = list(args)
            for k in reals[name.endswith("_") :]:  # a total that is added to in place must stay
                share = torch.finfo(args[k].dtype).eps ** _OF_TERM
                args[k] = args[k] * (1 + share * _spread(args[k], self._generator))
        return func(*args, **(kwargs or {}))


def _adds_exactly(terms: Tensor) -> bool:
    """Say whether `terms` are small whole numbers, like counts, whose sum a round may rely on."""
    small = float(terms.abs().sum()) * torch.finfo(terms.dtype).eps < 1
    return small and torch.equal(terms, terms.round())


def _is_real(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.layout == torch.strided


def _nudged(state: Named, round_off: Tensor) -> Named:
    generator = torch.Generator().manual_seed(0)
    return {
        key: value + _per_chain(round_off, value).to(value) * _spread(value, generator)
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
