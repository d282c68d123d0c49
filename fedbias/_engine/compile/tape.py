"""Recording what a function does to memory, beneath `vmap` and autograd, as a list of steps.

A tensor is noted as a place in a block of memory. So a view is no step at all.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .recorder import Listener, changed_arguments, is_composite

aten = torch.ops.aten
# These read nothing of their first argument but its shape.
_FILLS = {
    *(aten.empty_like, aten.full_like, aten.ones_like, aten.zeros_like),
    *(aten.new_empty, aten.new_full, aten.new_ones, aten.new_zeros),
}
_VIEWS_IN_PLACE = {aten.detach_, aten.squeeze_, aten.t_, aten.transpose_, aten.unsqueeze_}


@dataclass(eq=False)
class Memory:
    """A block of memory that the function uses."""

    size: int  # bytes
    device: torch.device
    storage: torch.UntypedStorage | None  # its content, if that is to be kept
    varies: bool  # from one call to the next
    outside: bool = False  # whether it was there before the call
    rewritten: bool = False


class Place(NamedTuple):
    """Where a tensor lies."""

    memory: Memory
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Step(NamedTuple):
    """An aten operation. Its arguments have a `Place` for each tensor, and a tuple for each list.

    Attributes:
        results: What it makes; None for a result that it was told to leave out.
        written: What it changes in place.
    """

    operation: Any
    args: tuple[Any, ...]
    options: dict[str, Any]
    results: tuple[Place | None, ...]
    written: tuple[Place, ...]

    @property
    def read(self) -> list[Place]:
        """The places among its arguments."""
        return list(_places((self.args, *self.options.values())))


def record(function: Callable[[], object], varying: Sequence[Tensor]) -> list[Step]:
    """Call `function`, and return its steps. Of what it reads, only `varying` may ever change.

    Raises:
        RuntimeError: If the steps could depend on what `varying` holds.
    """
    tape = _Tape()
    for tensor in varying:
        tape.noted(tensor).memory.varies = True
    with tape:
        function()
    return tape.steps


def mapped(value: Any, function: Callable[[Place], Any]) -> Any:
    """Apply `function` to each place in an argument of a step."""
    if type(value) is Place:
        return function(value)
    return tuple(mapped(part, function) for part in value) if type(value) is tuple else value


def _places(value: Any) -> Iterator[Place]:
    for part in value:
        if type(part) is Place:
            yield part
        elif type(part) is tuple:
            yield from _places(part)


class _Tape(Listener):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self._memories = WeakIdKeyDictionary()
        self._zeros: dict[object, Place] = {}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        # A tensor made from Python's numbers is a constant, which the function may then change.
        func = aten.clone.default if func is aten.lift_fresh.default else func
        # Some that are called views, such as `reshape`, may copy. Those have a decomposition.
        if is_composite(func):
            with self:
                return func.decompose(*args, **options)
        if func.is_view or func.overloadpacket in _VIEWS_IN_PLACE:
            return func(*args, **options)
        step = Step(func, self.noted(args), {k: self.noted(v) for k, v in options.items()}, (), ())
        if func.overloadpacket in _FILLS:
            step = step._replace(args=(self._shape_of(step.args[0]), *step.args[1:]))
        read = step.read
        varies = any(place.memory.varies for place in read)
        varies |= torch.Tag.nondeterministic_seeded in func.tags
        if varies and _has_open_shape(func, read):
            raise RuntimeError(f"{func} makes a shape that changes from round to round")
        changed = [args[k] if k < len(args) else options.get(n) for k, n in changed_arguments(func)]
        written = tuple(_places(self.noted(changed)))
        result = func(*args, **options)
        parts = result if isinstance(result, list | tuple) else [] if result is None else [result]
        if written != tuple(_places(self.noted(changed))):
            raise RuntimeError(f"{func} changes the shape of a tensor")
        for place in written:
            place.memory.rewritten = True
            place.memory.varies |= varies
        if not all(part is None or isinstance(part, Tensor) for part in parts):
            if varies:
                raise RuntimeError(f"{func} reads a value that changes from round to round")
            return result
        fresh = [part is None or part.untyped_storage() not in self._memories for part in parts]
        if any(fresh) and (written or not all(fresh)):
            raise RuntimeError(f"{func} both makes tensors and reuses them")
        if all(fresh) or written:  # or else it is a view that does not say so
            made = tuple(self._made(part, varies) for part in parts if not written)
            self.steps.append(step._replace(results=made, written=written))
        return result

    def noted(self, value: Any) -> Any:
        """Return an argument as a step holds it."""
        if isinstance(value, list | tuple):
            return tuple(map(self.noted, value))
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            return value  # a sparse tensor is a constant, since making one here fails
        if value.is_conj() or value.is_neg() or (value.numel() and not value.data_ptr()):
            raise RuntimeError("a tensor is not what its memory holds")
        storage = value.untyped_storage()
        if (memory := self._memories.get(storage)) is None:
            memory = Memory(storage.nbytes(), value.device, storage, varies=False, outside=True)
            self._memories[storage] = memory
        offset = int(value.storage_offset())
        return Place(memory, value.dtype, offset, tuple(value.shape), value.stride())

    def _shape_of(self, place: Place) -> Place:
        """Return a constant of the same shape and dtype, which takes no memory."""
        device = place.memory.device
        if (key := (place.dtype, device)) not in self._zeros:
            self._zeros[key] = self.noted(torch.zeros((), dtype=place.dtype, device=device))
        return self._zeros[key]._replace(shape=place.shape, strides=(0,) * len(place.shape))

    def _made(self, value: Tensor | None, varies: bool) -> Place | None:
        if value is None:
            return None
        place: Place = self.noted(value)
        place.memory.outside, place.memory.varies = False, varies
        if varies:
            place.memory.storage = None
        return place


def _has_open_shape(func: Any, read: list[Place]) -> bool:
    """Say whether the shape of an operation's result follows from the values of its arguments."""
    if func is aten.index.Tensor:
        return any(place.dtype in (torch.bool, torch.uint8) for place in read[1:])
    return torch.Tag.dynamic_output_shape in func.tags
