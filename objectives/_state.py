"""What a user's code may change when it is called, and how that is put back."""

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


@contextlib.contextmanager
def draws_undone() -> Iterator[list[str]]:
    """Put back the global random generators. At the end, the list names those that were used."""
    kinds: dict[str, Any] = {
        "torch": (lambda: [each.get_state().numpy() for each in generators()], _set_torch),
        "NumPy": (np.random.get_state, np.random.set_state),
        "random": (random.getstate, random.setstate),
    }
    before, used = {name: get() for name, (get, _) in kinds.items()}, list[str]()
    try:
        yield used
    finally:
        for name, (get, put) in kinds.items():
            if pickle.dumps(get()) != pickle.dumps(before[name]):
                used.append(name)
                put(before[name])


def generators() -> list[torch.Generator]:
    """Return torch's global generators: the CPU's, and those of any GPUs in use."""
    return [torch.default_generator, *torch.cuda.default_generators]


def _set_torch(states: list[Any]) -> None:
    for generator, state in zip(generators(), states, strict=False):
        generator.set_state(torch.from_numpy(state))


@contextlib.contextmanager
def attributes_kept(module: nn.Module) -> Iterator[None]:
    """Put back every layer's attributes, and the items of those that are lists or dicts."""
    held = (part for layer in module.modules() for part in (vars(layer), *vars(layer).values()))
    before: list[Any] = [(part, part.copy()) for part in held if type(part) in (list, dict)]
    try:
        yield
    finally:
        for part, items in before:
            part.clear()
            (part.update if isinstance(part, dict) else part.extend)(items)


@contextlib.contextmanager
def left_as_it_was(module: nn.Module, copies: dict[str, Tensor]) -> Iterator[None]:
    """Put back a module's attributes, the numbers in its tensors, and their gradients.

    `copies` holds the numbers of some tensors already, by name, which spares another copy.
    """
    before = [
        (t, t.data, copies[name] if name in copies else t.data.clone(), t.grad)
        for name, t in tensors(module).items()
        if t.is_leaf
    ]
    try:
        with attributes_kept(module):
            yield
    finally:
        for tensor, memory, values, gradient in before:
            if not same(memory, values):
                memory.copy_(values)
            tensor.data, tensor.grad = memory, gradient


def tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's parameters, its buffers, and the tensors that are plain attributes."""
    plain = {
        f"{prefix}.{name}": value
        for prefix, layer in module.named_modules()
        for name, value in vars(layer).items()
        if isinstance(value, Tensor)
    }
    return dict(module.named_parameters()) | dict(module.named_buffers()) | plain


def same(first: Tensor, second: Tensor) -> bool:
    """Say whether two tensors hold the very same numbers."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    first, second = first.to_dense(), second.to_dense()
    return first.equal(second) or torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
