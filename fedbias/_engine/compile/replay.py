"""Turning recorded steps into calls that repeat them bit for bit, as cheaply as Python can.

Every tensor gets its memory once. What never changes is not computed again, and neither is what
has been computed already or is not needed.
"""

import collections
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .recorder import writing_form
from .tape import Memory, Place, Step, mapped

aten = torch.ops.aten
Call = Callable[[], object]

# IEEE fixes the bits of these, and NumPy starts one in a fifth of the time that torch takes.
_UFUNCS = {
    aten.abs.default: np.absolute,
    aten.add.Tensor: np.add,
    aten.div.Tensor: np.divide,
    aten.mul.Tensor: np.multiply,
    aten.neg.default: np.negative,
    aten.sub.Tensor: np.subtract,
}
_IN_PLACE = {aten.add_.Tensor: np.add, aten.mul_.Tensor: np.multiply}
_COPIES = (aten.clone.default, aten._to_copy.default, aten.copy_.default)
_EXACT_AS_DOUBLE = (torch.float64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
_LARGEST_UFUNC = 4096  # numbers: with more, NumPy's broadcasting loses what its start has gained
# `torch.<name>` takes the arguments of these, and is twice as quick to call as the operation.
_FUNCTIONS = {
    *("abs", "add", "bmm", "cat", "clamp", "copysign", "cosh", "div", "exp", "expm1", "gather"),
    *("index_select", "log", "log1p", "maximum", "minimum", "mm", "mul", "neg", "pow"),
    *("reciprocal", "sigmoid", "sinh", "sqrt", "stack", "sub", "tanh", "where"),
}
_SUMS = (aten.sum.dim_IntList, aten.mean.dim)


def calls_of(steps: list[Step]) -> list[Call]:
    """Return calls that do what `steps` did to memory from outside. They need inference mode."""
    steps = _needed(_distinct(steps))
    with torch.inference_mode():
        _allocate(steps)
        tensor, spread = functools.cache(_tensor), functools.cache(_spread)
        return [_by_numpy(step, tensor, spread) or _by_torch(step, tensor) for step in steps]


def _distinct(steps: list[Step]) -> list[Step]:
    """Leave out the steps that make constants, or what is in memory already."""
    homes: dict[Memory, tuple[Memory, int]] = {}  # where a result lies instead, and its offset
    versions: collections.Counter[Memory] = collections.Counter()
    known: dict[object, Step] = {}
    kept = []

    def moved(place: Place) -> Place:
        memory, offset = homes.get(place.memory, (place.memory, 0))
        if offset and place.dtype != torch.float64:
            raise RuntimeError("a tensor's bits are read as another dtype")
        return Place(memory, place.dtype, place.offset + offset, *place[3:])

    for step in steps:
        options = {name: mapped(value, moved) for name, value in step.options.items()}
        step = step._replace(args=mapped(step.args, moved), options=options)
        versions.update(place.memory for place in step.written)
        read, made = [place.memory for place in step.read], [p.memory for p in step.results if p]
        random = torch.Tag.nondeterministic_seeded in step.operation.tags
        if made and not random and not any(memory.rewritten for memory in made):
            if source := _unchanged(step):
                homes[made[0]] = source.memory, source.offset
                continue
            # Unlike the numbers, their text tells 1 from 1.0, and 0.0 from −0.0.
            numbers = repr([value for value in step.args if isinstance(value, int | float)])
            layouts = [place and place[1:] for place in step.results]
            key = (step.operation, step.args, numbers, *options.items(), *layouts)
            key += tuple(map(versions.get, read))
            if (first := known.setdefault(key, step)) is not step:
                pairs = zip(step.results, first.results, strict=True)
                homes |= {new.memory: (old.memory, 0) for new, old in pairs if new and old}
                continue
            if not any(memory.varies or memory.rewritten for memory in read):
                continue
        for memory in made:
            memory.varies, memory.storage = True, None
        kept.append(step)
    return kept


def _unchanged(step: Step) -> Place | None:
    """Return the argument that a step's result is a mere copy of, if that can stand in for it."""
    by_one = step.operation is aten.mul.Tensor and type(step.args[1]) in (int, float)
    if not (step.operation is aten.clone.default or (by_one and step.args[1] == 1)):
        return None
    source, result = step.args[0], step.results[0]
    if not isinstance(source, Place) or result is None or source.memory.rewritten:
        return None
    alike = source.dtype == result.dtype == torch.float64 and source.shape == result.shape
    strides = zip(source.shape, source.strides, result.strides, strict=True)
    return source if alike and all(size == 1 or a == b for size, a, b in strides) else None


def _needed(steps: list[Step]) -> list[Step]:
    """Leave out the steps that have no effect outside. One that yields nothing is a check."""
    needed: set[Memory] = set()
    kept = []
    for step in reversed(steps):
        targets = [place.memory for place in (*step.results, *step.written) if place]
        if not targets or any(memory.outside or memory in needed for memory in targets):
            needed.update(place.memory for place in step.read)
            kept.append(step)
    return kept[::-1]


def _allocate(steps: list[Step]) -> None:
    """Give each result its memory: of an earlier one that is no longer needed, and so in cache."""
    last = {place.memory: k for k, step in enumerate(steps) for place in step.read}
    ending: dict[int, list[Memory]] = collections.defaultdict(list)
    free: dict[object, list[Any]] = collections.defaultdict(list)
    for number, step in enumerate(steps):
        for memory in (place.memory for place in step.results if place):
            spare = free[memory.size, memory.device]
            new = functools.partial(torch.UntypedStorage, memory.size, device=memory.device)
            memory.storage = spare.pop() if spare else new()
            ending[last.get(memory, number)].append(memory)
        for memory in ending.pop(number, ()):
            free[memory.size, memory.device].append(memory.storage)


def _tensor(place: Place) -> Tensor:
    assert place.memory.storage is not None
    empty = torch.empty(0, dtype=place.dtype, device=place.memory.device)
    return empty.set_(place.memory.storage, place.offset, place.shape, place.strides)


def _spread(constant: Place, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """Return a constant as an array of this layout. NumPy is quickest where layouts are alike."""
    full = torch.empty_strided(shape, strides, dtype=torch.float64, device="cpu")
    return full.copy_(_tensor(constant)).numpy()


def _by_numpy(
    step: Step, tensor: Callable[[Place], Tensor], spread: Callable[..., Any]
) -> Call | None:
    """Return the step as a call of NumPy, if that is quicker and sure to give the same bits."""
    operation, args = step.operation, step.args
    target = next(iter((*step.results, *step.written)), None)
    if target is None or target.dtype != torch.float64 or math.prod(target.shape) > _LARGEST_UFUNC:
        return None
    if any(place.memory.device.type != "cpu" for place in (target, *step.read)):
        return None
    if not all(place.dtype in _EXACT_AS_DOUBLE for place in step.read):
        return None
    out = tensor(target).numpy()
    if operation in _COPIES and isinstance(source := args[len(step.written)], Place):
        return functools.partial(out.__setitem__, ..., tensor(source).numpy())
    ufunc = _UFUNCS.get(operation) or _IN_PLACE.get(operation)
    if operation is aten.pow.Tensor_Scalar and args[1] == 2:
        ufunc, args = np.square, args[:1]
    if ufunc is None or step.options or not any(p.dtype == torch.float64 for p in step.read):
        return None
    if not all(isinstance(value, Place | int | float) for value in args):
        return None

    def array(value: Place | float) -> Any:
        if not isinstance(value, Place):
            return np.array(float(value))
        if not (value.memory.varies or value.memory.rewritten):
            return spread(value, target.shape, target.strides)
        found = tensor(value).numpy()
        return found.reshape(out.shape) if found.size == out.size else found

    return functools.partial(ufunc, *map(array, args), out)


def _by_torch(step: Step, tensor: Callable[[Place], Tensor]) -> Call:
    operation, name = step.operation, step.operation.overloadpacket.__name__
    args = mapped(step.args, tensor)
    options = {key: mapped(value, tensor) for key, value in step.options.items()}
    results = [place and tensor(place) for place in step.results]
    if not results:
        return functools.partial(operation, *args, **options)
    if operation in _UFUNCS and type(args[-1]) in (int, float) and args[0].dtype == torch.float64:
        args = args[0], torch.tensor(args[1], dtype=torch.float64)  # or each call would make it
    if operation.namespace == "aten" and (name in _FUNCTIONS or operation in _SUMS):
        return functools.partial(getattr(torch, name), *args, **options, out=results[0])
    if operation in _COPIES and isinstance(results[0], Tensor):
        return functools.partial(results[0].copy_, args[0])
    if (form := writing_form(operation)) and all(result is not None for result in results):
        outs = dict(zip(form[1], results, strict=True))
        return functools.partial(form[0], *args, **options, **outs)

    def copied() -> None:
        made = operation(*args, **options)
        for result, value in zip(
            results, [made] if isinstance(made, Tensor) else made, strict=True
        ):
            if result is not None:
                result.copy_(value)

    return copied
