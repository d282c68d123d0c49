"""Reading sizes, and arrays that are either shared by all clients or given per client."""

import math

import torch
from torch import Tensor

from fedbias import Objective, SettingError, validate

VECTORS = 500  # of the size of x, which the search for the optimum may hold
_COPIES = 3  # of an array, while it is read and checked


def require_room(dim: int) -> None:
    """Refuse a dimension that memory cannot hold, before anything of that size is made."""
    Objective.require_memory(8.0 * VECTORS * dim, f"An objective with dim={dim:,}", "lower dim")


def numbers(name: str, value: object) -> Tensor:
    """Read an array. It may be a broadcast view, whose copy is far larger than itself."""
    shape = tuple(getattr(value, "shape", ()))
    size = 8.0 * _COPIES * math.prod(shape)
    Objective.require_memory(size, f"{name}, of shape {shape},", "make it smaller")
    return torch.from_numpy(validate.array(name, value))


def matrices(name: str, value: object) -> Tensor:
    """Read (dim, dim) or (clients, dim, dim). A number is a 1 by 1 matrix."""
    array = numbers(name, value)
    array = array.reshape(1, 1) if array.ndim == 0 else array
    if array.ndim not in (2, 3) or array.shape[-1] != array.shape[-2] or not array.numel():
        raise SettingError(
            f"{name} must be (dim, dim) or (clients, dim, dim), not {tuple(array.shape)}."
        )
    return array


def symmetric(name: str, value: object) -> Tensor:
    """Read `matrices` that must be symmetric."""
    array = matrices(name, value)
    if (array - array.mT).abs().max() > 1e-10 * array.abs().max():
        raise SettingError(f"{name} must be symmetric; LinearSystem takes matrices that are not.")
    return array


def vectors(name: str, value: object, dim: int) -> Tensor:
    """Read (dim,) or (clients, dim). A number stands for every coordinate."""
    array = numbers(name, value)
    array = array.repeat(dim) if array.ndim == 0 else array
    if array.ndim > 2 or array.shape[-1] != dim:
        raise SettingError(
            f"{name} must be ({dim},) or (clients, {dim}), not {tuple(array.shape)}."
        )
    return array


def client_count(**arrays: tuple[Tensor, int]) -> int | None:
    """Return the number of clients of those (array, shared rank) that have a client axis."""
    counts = {name: len(array) for name, (array, rank) in arrays.items() if array.ndim > rank}
    if len(set(counts.values())) > 1:
        listed = " and ".join(f"{name} has {count}" for name, count in counts.items())
        raise SettingError(f"The numbers of clients differ: {listed}.")
    return next(iter(counts.values()), None)


def selected(objective: Objective, clients: Tensor, **ranks: int) -> Objective:
    """Narrow those buffers that have a client axis, given the rank that each has when shared."""
    if objective.clients is None:
        return objective
    own = [name for name, rank in ranks.items() if getattr(objective, name).ndim > rank]
    return objective.narrowed(clients, *own)
