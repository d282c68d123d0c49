"""What algorithms, objectives and noise models have in common, and their options as text."""

import functools
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence, Set
from enum import Enum
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LARGEST_SHOWN = 6  # numbers in a tensor that a description spells out
_LONGEST_SHOWN = 60  # characters of an option with parts; a longer one is shown by its hash


class Plugin(torch.nn.Module):
    """A torch module that describes itself by its options."""

    def options(self) -> dict[str, object]:
        """Return what tells this plugin from others of its class: by default, public attributes."""
        return _attributes(self)

    def extra_repr(self) -> str:
        """List the options, but for sub-modules, which torch lists itself."""
        shown = (pair for pair in shown_options(self) if pair[0] not in self._modules)
        return ", ".join(f"{name}={text}" for name, text in shown if text != "None")


def options_of(value: object) -> dict[str, Any]:
    """Return a plugin's options, or any other object's public attributes."""
    found = value.options() if isinstance(value, Plugin) else _attributes(value)
    return {name: item for name, item in found.items() if not name.startswith("_")}


def shown_options(plugin: object) -> Iterator[tuple[str, str]]:
    """Yield a plugin's options as short text that is the same in every process."""
    for name, value in options_of(plugin).items():
        if (text := _simple(value)) is None:
            text = _text(value, (plugin,))
            if len(text) > _LONGEST_SHOWN:
                text = f"<{hashlib.sha256(ascii(text).encode()).hexdigest()[:8]}>"
        yield name, text


def digest(values: Tensor | np.ndarray) -> str:
    """Hash an array's contents."""
    if isinstance(values, Tensor):
        values = values.detach().cpu().to_dense()
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    if values.dtype.hasobject:  # whose bytes are addresses
        values = values.astype(str)
    return hashlib.sha256(np.ascontiguousarray(values).tobytes()).hexdigest()


def _attributes(value: object) -> dict[str, Any]:
    fields = getattr(value, "__dataclass_fields__", ())  # which may live in slots
    found = dict(getattr(value, "__dict__", {})) | {name: getattr(value, name) for name in fields}
    if isinstance(value, torch.nn.Module):
        found |= dict(value.named_buffers(recurse=False))
        found |= dict(value.named_parameters(recurse=False)) | dict(value.named_children())
        del found["training"]
    return {name: item for name, item in found.items() if not name.startswith("_")}


def _simple(value: object) -> str | None:
    if isinstance(value, bool | int | float | str):
        return repr(value.item() if isinstance(value, np.generic) else value)
    if isinstance(value, Tensor | np.ndarray):
        small = np.prod(value.shape) <= _LARGEST_SHOWN
        return _numbers(value.tolist()) if small else f"<{digest(value)[:8]}>"
    return getattr(value, "__name__", None)


def _numbers(values: object) -> str:
    if isinstance(values, list):
        return f"[{', '.join(map(_numbers, values))}]"
    return f"{values:.6g}" if isinstance(values, float) else repr(values)


def _text(value: Any, holders: tuple[object, ...]) -> str:
    """Describe any value, with no address in it. `holders` are the values that it is a part of."""

    def part(item: object) -> str:
        return _text(item, (*holders, value))

    if any(value is holder for holder in holders):
        return "..."
    if (text := _simple(value)) is not None:
        return text
    if isinstance(value, np.generic):
        return repr(value.item())
    if isinstance(value, Number | bytes | range | Enum | os.PathLike | torch.dtype | None):
        return str(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{part(k)}: {part(v)}" for k, v in value.items())) + "}"
    if isinstance(value, Set):
        return "{" + ", ".join(sorted(map(part, value))) + "}"
    if isinstance(value, Sequence):
        return ("({})" if isinstance(value, tuple) else "[{}]").format(", ".join(map(part, value)))
    if isinstance(value, functools.partial):
        return f"partial{part((value.func, *value.args, value.keywords))}"
    if hasattr(value, "__array__"):
        return part(np.asarray(value))
    # A foreign object, such as a logger, may lead on to the state of the whole process.
    within_foreign = any(_is_foreign(holder) for holder in holders[1:])
    options = {} if within_foreign and _is_foreign(value) else options_of(value)
    return f"{type(value).__name__}({', '.join(f'{k}={part(v)}' for k, v in options.items())})"


def _is_foreign(value: object) -> bool:
    known = (Mapping, Sequence, Set, functools.partial, torch.nn.Module)
    return not (isinstance(value, known) or hasattr(value, "__dataclass_fields__"))
