"""One round's model as training code saves it: its entries by name, and the way back."""

import copy
import dataclasses
import io
import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedbias._base.errors import DataError
from fedbias._base.validate import Array

COUNTER = "num_batches_tracked"  # torch's, which averaging over clients turns into a float
_MODEL = re.compile(r"model|state_dict|^net$|^ema")
_BOOKKEEPING = re.compile(
    r"(\w+_)?(loss|losses|acc|accuracy|metrics|lr|learning_rate|config|args|hparams"
    r"|opt|optim\w*|scheduler|scaler|rng)(_state)?(_dict)?"
)
_BUFFER = re.compile(r"(^|[./])(running_|moving_|batch_stats\.)|(_mask|min_val|max_val)$")


def is_instance(value: object, module: str, *classes: str) -> bool:
    """Test for a class of a library, which need be neither installed nor imported."""
    library = sys.modules.get(module)
    return library is not None and isinstance(value, tuple(getattr(library, c) for c in classes))


def is_array(value: object) -> bool:
    """Say whether `value` is an array of any library; a NumPy number is none."""
    return hasattr(value, "shape") and not isinstance(value, np.generic)


def unpacked(value: Any) -> Any:
    """Return the numbers that Flower keeps as bytes, and anything else as it is."""
    if hasattr(value, "tensor_type"):  # Parameters
        return [np.load(io.BytesIO(tensor)) for tensor in value.tensors]
    return value.numpy() if hasattr(value, "stype") else value


def parts_of(saved: Any) -> dict[Any, Any]:
    """Return what a container holds, by key; a list's keys are those of `numpy.savez`."""
    if hasattr(saved, "__array__"):  # most are, and each round asks of each entry
        return {}
    if is_instance(saved, "torch.nn", "Module"):
        return dict(saved.named_parameters())
    if isinstance(saved, Mapping):
        return dict(saved)
    items = unpacked(saved) if hasattr(saved, "tensor_type") else saved
    if isinstance(items, list | tuple) and any(map(_is_part, items)):
        return {f"arr_{place}": item for place, item in enumerate(items)}
    return {}


def _is_part(item: Any) -> bool:
    return type(item) is not float and (is_array(item) or bool(parts_of(item)))


def _has_weights(saved: Any) -> bool:
    """Say whether there is a floating-point array in `saved`, other than an optimiser's."""
    if parts := parts_of(saved):
        return "param_groups" not in parts and any(map(_has_weights, parts.values()))
    return is_array(saved) and len(saved.shape) > 0 and "float" in str(saved.dtype)


def _own_parts(model: Any, what: str, prefix: str) -> dict[Any, tuple[str, Any]]:
    """Return the parts that are the model's own, each with the start of its entries' names."""
    own = parts = parts_of(model)
    if not prefix and isinstance(model, Mapping) and _has_weights(model):
        own = {key: part for key, part in parts.items() if not _BOOKKEEPING.fullmatch(str(key))}
        keys = [key for key, part in own.items() if _has_weights(part)]
        nested = [key for key in keys if parts_of(own[key])]
        named = any(_MODEL.search(str(key)) for key in nested)
        if named and len(keys) > 1:
            raise DataError(
                f"{what} holds weights under the keys {keys}. Pass the model alone, as in "
                f"checkpoint[{nested[0]!r}], or one flat dict if they all belong to it."
            )
        if named or (len(nested) == len(keys) == 1 and len(own) < len(parts)):
            return {keys[0]: ("", own[keys[0]])}
    return {k: (f"{prefix}{k}.", v) for k, v in own.items() if "param_groups" not in parts_of(v)}


def entries_of(model: Any, what: str, prefix: str = "") -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a model's entries by name, and what a checkpoint holds beside the model."""
    own = _own_parts(model, what, prefix)
    entries: dict[str, Any] = {}
    beside = {f"{prefix}{k}": v for k, v in parts_of(model).items() if k not in own}
    for name, part in own.values():
        if parts_of(part):
            inner, other = entries_of(part, what, name)
            entries, beside = entries | inner, beside | other
        else:
            entries[name[:-1]] = unpacked(part)
    return entries, beside


def replaced(model: Any, entries: Mapping[str, Array], prefix: str = "") -> Any:
    """Return a copy of `model`, in its own form, with new values for some of its entries."""
    parts = parts_of(model)
    for key, (name, part) in _own_parts(model, "The model", prefix).items():
        if parts_of(part):
            parts[key] = replaced(part, entries, name)
        elif name[:-1] in entries:
            parts[key] = like(part, entries[name[:-1]])
    if is_instance(model, "torch.nn", "Module"):
        model = copy.deepcopy(model)
        model.load_state_dict(parts, strict=False)
        return model
    if hasattr(model, "tensor_type"):
        files = [io.BytesIO() for _ in parts]
        for file, part in zip(files, parts.values(), strict=True):
            np.save(file, part)
        return dataclasses.replace(model, tensors=[file.getvalue() for file in files])
    if hasattr(model, "to_numpy_ndarrays"):  # ArrayRecord
        return type(model)(parts)
    return parts if isinstance(model, Mapping) else list(parts.values())


def like(entry: Any, values: Array) -> Any:
    """Return `values`, in their own precision, as the kind of array that `entry` is."""
    if is_instance(entry, "torch", "Tensor"):
        return sys.modules["torch"].tensor(np.array(values), device=entry.device)
    return type(entry)(np.asarray(values)) if hasattr(entry, "stype") else values


def buffers_among(entries: Mapping[str, Array]) -> set[str]:
    """Return the entries of one model that are statistics of the data, and not trained.

    In a list they have no names. There a batch norm's mean and variance end a row of vectors of
    one length: four at least, or two before its counter.
    """
    names, arrays = list(entries), [*entries.values(), np.zeros((0, 0))]
    found = {name for name in names if _BUFFER.search(name)}
    listed = all(name.rpartition(".")[2].removeprefix("arr_").isdigit() for name in names)
    listed &= len({entry.shape for entry in entries.values()}) > 1
    for end in range(2, (len(names) + 1) * listed):
        variance, following = arrays[end - 1 : end + 1]
        row = arrays[max(end - 4, 0) : end]
        alike = [variance.ndim == 1 and each.shape == variance.shape for each in row]
        counted = following.ndim == 0 and following % 1 == 0
        ends_row = (counted and all(alike[-2:])) or sum(alike) == 4
        if ends_row and following.shape != variance.shape and (variance > 0).all():
            found |= {*names[end - 2 : end + (following.ndim == 0)]}
    return found


def share_memory(first: Any, second: Any) -> bool:
    """Say whether two models are views of the same weights."""
    entries = (entries_of(model, "A model")[0].values() for model in (first, second))
    shared = [
        one.data_ptr() == other.data_ptr()
        if hasattr(one, "data_ptr") and hasattr(other, "data_ptr")
        else isinstance(one, np.ndarray) and np.shares_memory(one, other)
        for one, other in zip(*entries, strict=False)
        if "float" in str(getattr(one, "dtype", type(one))) and not getattr(one, "is_sparse", 0)
    ]
    return bool(shared) and all(shared)
