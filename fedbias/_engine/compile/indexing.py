"""Reading and writing at indices that may not be known until the kernel runs.

A read takes the program and the arguments of its aten operation, and returns the elements where
they lie. A write takes the same, and returns what to write where.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .pointwise import formula, operation
from .program import Program
from .views import Gather, UnsupportedError, Value, View, strides_of

aten = torch.ops.aten
Indices = Sequence[Value | None]


@dataclass(frozen=True)
class Write:
    """Writes or adds `values` to `target`."""

    target: View
    values: View
    accumulate: bool = False


def bounded(program: Program, index: Value, size: int, from_end: bool) -> View:
    """Return indices into an axis of `size`. One that is outside it makes the kernel fail.

    Args:
        program: What to add to.
        index: The indices as a plugin computed them.
        size: The length of the axis.
        from_end: Whether a negative index counts from the end, as it does in brackets.
    """
    if index.dtype not in (torch.int32, torch.int64):
        raise UnsupportedError("indexing by a mask")
    if isinstance(index, View) and index.buffer.counter and index.buffer.size <= size:
        return index
    place = f"({{0}} < 0 ? {{0}} + {size} : {{0}})" if from_end else "{0}"
    complaint = f"an index is out of bounds for a dimension with size {size}"
    code = program.checked(f"(uint64_t){place} < {size}", place, 0, complaint)
    safe = program.allocate(index.shape, torch.int64)
    program.assign(safe, code, program.view(index), costly=True)
    return safe


def _index(program: Program, source: Value, indices: Indices, from_end: bool = True) -> View:
    if isinstance(source, View) and not any(isinstance(index, View) for index in indices):
        return source.moved(lambda places: aten.index(places, indices))
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    safe = [bounded(program, index, source.shape[axis], from_end) for axis, index in given.items()]
    first, strides = _origin(program, source, axes := list(given))
    by, stride = safe[0], strides[0]
    if len(axes) > 1:
        code = " + ".join(f"{{{k}}} * {stride}" for k, stride in enumerate(strides))
        by, stride = formula(program, code, torch.int64, *safe), 1
    # As in NumPy, the indices' axes go first unless they replace axes that are side by side.
    start = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    rest = first.places.squeeze(axes).shape
    first = first.reshaped([*rest[:start], *[1] * len(by.shape), *rest[start:]])
    by = by.reshaped([*by.shape, *[1] * len(rest[start:])])
    return _shifted(first, Gather(by, stride, _reach(source, axes, strides)))


def _index_select(program: Program, source: Value, dim: int, index: Value) -> View:
    flat = index.reshaped([-1]) if isinstance(index, View) else index.reshape(-1)
    return _index(program, source, [*[None] * _axis(source, dim), flat], from_end=False)


def _gather(program: Program, source: Value, dim: int, index: Value) -> View:
    axis = _axis(source, dim)
    safe = bounded(program, index, source.shape[axis], from_end=False).reshaped(index.shape or [1])
    first, (stride,) = _origin(program, source, [axis])
    by = Gather(safe, stride, _reach(source, [axis], [stride]))
    return _shifted(_corner(first, safe.shape), by)


def _index_put(
    program: Program, base: View, indices: Indices, values: Value, accumulate: bool = False
) -> Write:
    target = _index(program, base, indices)
    surplus = max(0, len(values.shape) - len(target.shape))  # leading axes, all of length 1
    return Write(target, program.view(values).reshaped(values.shape[surplus:]), accumulate)


def _index_copy(program: Program, base: View, dim: int, index: Value, source: Value) -> Write:
    return Write(_index_select(program, base, dim, index), program.view(source))


def _index_add(
    program: Program, base: View, dim: int, index: Value, source: Value, alpha: float = 1
) -> Write:
    terms = source if alpha == 1 else operation(program, "mul", base.dtype, source, alpha)
    return Write(_index_select(program, base, dim, index), program.view(terms), accumulate=True)


def _scatter(
    accumulate: bool, program: Program, base: View, dim: int, index: Value, src: Value | float
) -> Write:
    target = _gather(program, base, dim, index)
    values = src if isinstance(src, View | Tensor) else torch.tensor(src, dtype=base.dtype)
    return Write(target, _corner(program.view(values), target.shape), accumulate)


def _into(move: Any, program: Program, base: View, src: Value, *args: Any, **options: Any) -> Write:
    return Write(base.moved(lambda places: move(places, *args, **options)), program.view(src))


def _axis(source: Value, dim: int) -> int:
    if not source.shape:
        raise UnsupportedError("indexing a single number")
    return dim % len(source.shape)


def _origin(program: Program, source: Value, axes: list[int]) -> tuple[View, list[int]]:
    """Return the elements at index 0 of each of `axes`, and the strides of those axes."""
    first = tuple(slice(1 if axis in axes else None) for axis in range(len(source.shape)))
    if isinstance(source, Tensor):  # it may be too large to list the places of
        source = program.widened(source)
        return program.constant(source[first]), [source.stride(axis) for axis in axes]
    if (affine := strides_of(source.places)) is None or source.buffer.counter:
        return _origin(program, program.copy(source), axes)
    return source.moved(lambda places: places[first]), [affine[1][axis] for axis in axes]


def _reach(source: Value, axes: list[int], strides: list[int]) -> float:
    """Return how far indices into `axes` can move a position; infinity if they can move it back."""
    moves = [(source.shape[axis] - 1) * stride for axis, stride in zip(axes, strides, strict=True)]
    return sum(moves) if min(moves) >= 0 else math.inf


def _shifted(first: View, by: Gather) -> View:
    shape = np.broadcast_shapes(first.shape, by.index.shape)
    return View(first.buffer, first.places, by).broadcast(shape)


def _corner(view: View, shape: Sequence[int]) -> View:
    """Return the first elements along each axis, no more than `shape` has."""
    return view.moved(lambda places: places[tuple(map(slice, shape[: places.ndim]))])


READS: dict[str, Callable[..., View]] = {
    "gather": _gather,
    "index": _index,
    "index_select": _index_select,
}
WRITES: dict[str, Callable[..., Write]] = {
    "diagonal_scatter": functools.partial(_into, aten.diagonal),
    "index_add": _index_add,
    "index_copy": _index_copy,
    "index_put": _index_put,
    "scatter": functools.partial(_scatter, False),
    "scatter_add": functools.partial(_scatter, True),
    "slice_scatter": functools.partial(_into, aten.slice),
}
