"""Turning a recorded graph into calls that repeat it bit for bit, as cheaply as Python can.

Every tensor gets its memory once, so a view is no call at all. What never changes is not computed
again, and neither is what nothing needs.
"""

import collections
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from .outcomes import Declined
from .recorder import FILLS, Memory, Place, Recorder, changed_by, writing_form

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
_VIEWS_IN_PLACE = {aten.detach_, aten.squeeze_, aten.t_, aten.transpose_, aten.unsqueeze_}


class Step(NamedTuple):
    """An operation that changes memory, with a `Place` for each tensor among its arguments."""

    operation: Any
    args: Any
    options: Any
    read: list[Place]
    results: list[Place | None]  # what it makes; None for one that it was told to leave out
    written: list[Place]  # what it changes in place


def calls_of(recorder: Recorder) -> list[Call] | Declined:
    """Return calls that do to memory from outside what was recorded. They need inference mode."""
    if isinstance(steps := _steps(recorder), Declined):
        return steps
    steps = _needed(_changing(steps))
    with torch.inference_mode():
        _allocate(steps)
        tensor, spread = functools.cache(_tensor), functools.cache(_spread)
        return [_by_numpy(step, tensor, spread) or _by_torch(step, tensor) for step in steps]


def _steps(recorder: Recorder) -> list[Step] | Declined:
    """Return the operations that are more than a view."""
    if recorder.objection:
        return Declined(recorder.objection)
    nodes, places, steps = list(recorder.graph.nodes), recorder.places, []
    arguments = [node for node in nodes if node.op == "placeholder"]
    # A constant that has no place, such as a sparse one, is passed as it is.
    constants = zip(reversed(arguments), reversed(recorder.constants), strict=False)
    values: dict[fx.Node, Any] = dict(constants) | places
    if any(isinstance(node.meta.get("val"), Tensor) and node not in values for node in nodes):
        return Declined("a tensor is more than its memory holds")
    for node in nodes[len(arguments) : -1]:
        if node.target is operator.getitem or node.target.overloadpacket in _VIEWS_IN_PLACE:
            continue
        args: Any
        args, options = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.target.overloadpacket in FILLS:
            args = node.args[0].meta["val"], *args[1:]
        like = node.meta.get("val")
        items = node.users if isinstance(like, list | tuple) else [] if like is None else [node]
        results, written = list(map(places.get, items)), changed_by(node.target, args, options)
        made = [place for place in results if place is None or place.memory.maker is node]
        if results and results != (written or made or results):
            return Declined(f"{node.target} reshapes a tensor, or both makes and reuses some")
        if made or written or not results:
            steps.append(Step(node.target, args, options, recorder.read_by(node), made, written))
    return steps


def _changing(steps: list[Step]) -> list[Step]:
    """Leave out the steps that make constants, whose memory still holds them."""
    kept = []
    for step in steps:
        made = [place.memory for place in step.results if place]
        used = made + [place.memory for place in step.read]
        if not made or any(memory.varies or memory.rewritten for memory in used):
            for memory in made:
                memory.varies = True
            kept.append(step)
    return kept


def _needed(steps: list[Step]) -> list[Step]:
    """Leave out the steps that have no effect outside. One that yields nothing is a check."""
    needed: set[Memory] = set()
    kept = []
    for step in reversed(steps):
        targets = [place.memory for place in (*step.results, *step.written) if place]
        if not targets or any(memory.maker is None or memory in needed for memory in targets):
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
    given: Any = fx.node.map_aggregate(
        (step.args, step.options), lambda part: tensor(part) if isinstance(part, Place) else part
    )
    args, options = given
    results = [tensor(place) if place else None for place in step.results]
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
