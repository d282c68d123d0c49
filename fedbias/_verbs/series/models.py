"""Models as training code saves them: a state dict, or a list of arrays."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedbias._base.errors import DataError
from fedbias._base.validate import Array, array

from .time_series import FEWEST_ROUNDS

_COUNTER = "num_batches_tracked"  # torch's, which averaging over clients turns into a float
# In a list it has no name, and shows as a number that rises by 1 or more in this share of rounds.
# A stationary parameter does so in at most about half, and the rest allows for each chain's start.
_RISING = 0.85


def is_instance(value: object, module: str, *classes: str) -> bool:
    """Test for a class of a library, which need be neither installed nor imported."""
    library = sys.modules.get(module)
    return library is not None and isinstance(value, tuple(getattr(library, c) for c in classes))


def is_array(value: object) -> bool:
    """Say whether `value` is an array of any library; a NumPy number is none."""
    return hasattr(value, "shape") and not isinstance(value, np.generic)


def is_model(value: object, surely: bool = False) -> bool:
    """Say whether `value` is a model.

    Many vectors of one length may also be the rounds of one chain, and count as that unless
    `surely`.
    """
    if not isinstance(value, list | tuple):
        return isinstance(value, Mapping)
    shapes = {tuple(item.shape) for item in value if is_array(item)}
    if not any(shapes):
        return False
    vectors = len(shapes) == 1 and len(next(iter(shapes))) == 1 and all(map(is_array, value))
    return surely or not vectors or len(value) < FEWEST_ROUNDS


def entries_of(model: Any) -> dict[str, Any]:
    """Return a model's entries by name. Those of a list are named as `numpy.savez` names them."""
    if not isinstance(model, Mapping):
        return {f"arr_{index}": entry for index, entry in enumerate(model)}
    found: dict[str, Any] = {}
    for name, entry in model.items():
        if isinstance(entry, Mapping):
            found |= {f"{name}.{inner}": part for inner, part in entries_of(entry).items()}
        else:
            found[str(name)] = entry
    return found


def readable(entry: Any) -> Any:
    """Return an entry as NumPy or torch holds it; Flower's Array gives it up only when asked."""
    wrapped = hasattr(entry, "numpy") and not hasattr(entry, "detach")
    return entry.numpy() if wrapped else entry


def is_discrete(entry: Any) -> bool:
    """Say whether an entry holds integers or booleans, which no gradient step moves."""
    if hasattr(entry, "is_floating_point"):
        return not (entry.is_floating_point() or entry.is_complex())
    return (
        isinstance(entry, np.ndarray | np.generic | int) and np.asarray(entry).dtype.kind in "biu"
    )


def precision_of(entry: Any) -> float:
    """Return the relative spacing of the floats that `entry` is stored in; 0 from float64 on."""
    while isinstance(entry, list | tuple) and entry:
        entry = entry[-1]
    dtype = getattr(entry, "dtype", None)
    if hasattr(entry, "is_floating_point") and entry.is_floating_point():
        precision = float(sys.modules["torch"].finfo(dtype).eps)
    else:
        precision = float(np.finfo(dtype).eps) if getattr(dtype, "kind", "") == "f" else 0.0
    return precision if precision > np.finfo(np.float64).eps else 0.0


def read_history(models: list[Any]) -> tuple[dict[str, tuple[Array, float]], list[str]]:
    """Return each parameter's values over `models` and its precision, and the entries left out."""
    rounds = [_checked(model, number) for number, model in enumerate(models)]
    for number, entries in enumerate(rounds):
        if odd := sorted(entries.keys() ^ rounds[0].keys()):
            raise DataError(f"Models 0 and {number} of iterates differ: only one has {odd[0]!r}.")
    parameters, skipped, shared = {}, [], []
    for name in rounds[0]:
        history = [readable(entries[name]) for entries in rounds]
        # A parameter may start from integer zeros, but does not end as integers.
        if name.endswith(_COUNTER) or is_discrete(history[-1]):
            skipped.append(name)
            continue
        values = _stacked(name, history)
        if values.ndim == 1 and len(values) > 1 and (np.diff(values) >= 1).mean() > _RISING:
            skipped.append(name)
            continue
        parameters[name] = values, precision_of(history[-1])
        shared.append(
            len(history) > 1 and _same_memory(history[len(history) // 2 - 1], history[-1])
        )
    if not parameters:
        raise DataError("The models of iterates hold no floating-point parameters.")
    if all(shared):
        raise DataError(
            "The models of iterates share their memory, so each holds the last round's values. "
            "A state dict is a view of its model: keep copy.deepcopy(model.state_dict())."
        )
    return parameters, skipped


def _checked(model: Any, number: int) -> dict[str, Any]:
    if not isinstance(model, Mapping | list | tuple):
        raise DataError(f"Model {number} of iterates is a {type(model).__name__}, unlike model 0.")
    return entries_of(model)


def _stacked(name: str, history: list[Any]) -> Array:
    rounds = [array(f"{name!r} in model {n} of iterates", entry) for n, entry in enumerate(history)]
    for number, values in enumerate(rounds):
        if values.shape != rounds[0].shape:
            raise DataError(
                f"{name!r} has shape {rounds[0].shape} in model 0 of iterates, "
                f"but {values.shape} in model {number}."
            )
    return np.stack(rounds)


def _same_memory(first: Any, second: Any) -> bool:
    if hasattr(first, "data_ptr") and hasattr(second, "data_ptr"):
        return bool(first.data_ptr() == second.data_ptr())
    return isinstance(first, np.ndarray) and np.shares_memory(first, second)
