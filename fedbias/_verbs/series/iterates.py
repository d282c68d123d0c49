"""Iterates in any of the forms that they are saved in, as one array with named coordinates."""

import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedbias._base.errors import DataError, SettingTypeError
from fedbias._base.validate import Array, array

from .axes import CHAINS, DIM, ROUNDS, arranged, read_axes, role_of, usual_roles
from .models import is_instance, is_model, precision_of, read_history
from .time_series import FEWEST_ROUNDS


@dataclass(frozen=True)
class Iterates:
    """What `summarize` works on.

    Attributes:
        values: (chains, rounds, dim).
        precision: (dim,). The relative spacing of the floats that were saved; 0 for float64.
        coordinates: Their names, or None if they have only positions.
        shapes: Each parameter's shape, in the order of the coordinates.
        skipped: The entries of a model that are no parameters.
    """

    values: Array
    precision: Array
    coordinates: tuple[str, ...] | None
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    skipped: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Parameter:
    values: Array  # (chains, rounds, ...)
    precision: float
    labels: Sequence[Sequence[object]] | None = None  # for each axis of coordinates


def read_iterates(iterates: Any, axes: object) -> Iterates:
    """Read arrays, xarray, and lists of models, over rounds or over chains and rounds."""
    roles = read_axes(axes)
    iterates = list(iterates) if isinstance(iterates, Iterator) else iterates
    if is_instance(iterates, "xarray", "Dataset"):
        variables = {str(name): value for name, value in iterates.data_vars.items()}
        found = _joined({name: _labelled(name, v, roles) for name, v in variables.items()})
    elif is_instance(iterates, "xarray", "DataArray"):
        name = "x" if iterates.name is None else str(iterates.name)
        found = _joined({name: _labelled(name, iterates, roles)})
    elif isinstance(iterates, str | os.PathLike):
        raise SettingTypeError(
            "iterates must hold the numbers, and not name a file; load it first, as with "
            "numpy.load, torch.load or pandas.read_csv."
        )
    elif isinstance(iterates, Mapping):
        raise DataError(
            "iterates is one dict; give a list with a model for each round, such as "
            "list(history.values()) if its keys are the rounds."
        )
    else:
        found = _from_models(iterates, roles) or _from_array(iterates, roles)
    chains, rounds, dim = found.values.shape
    if rounds < FEWEST_ROUNDS:
        raise DataError(
            f"iterates is too short: it is read as {(chains, rounds, dim)} for (chains, rounds, "
            f"dim), and at least {FEWEST_ROUNDS} rounds are needed. If its axes are in another "
            "order, name them, as in axes=('rounds', 'chains', 'dim')."
        )
    return found


def _numbers(name: str, given: Any) -> Array:
    values = array(name, given)
    if not values.size:
        raise DataError(f"{name} is empty: its shape is {values.shape}.")
    return values


def _from_array(iterates: Any, roles: Sequence[str] | None) -> Iterates:
    values = _numbers("iterates", iterates)
    columns = list(iterates.columns) if is_instance(iterates, "pandas", "DataFrame") else []
    values = arranged(values, roles or usual_roles(values))
    if values.ndim > 3:
        return _joined({"x": _Parameter(values, precision_of(iterates))})
    values = values.reshape(*values.shape[:2], -1)
    named = roles in (None, (ROUNDS,), (ROUNDS, DIM)) and all(isinstance(c, str) for c in columns)
    precision = precision_of(iterates.to_numpy() if columns else iterates)
    names = tuple(columns) if columns and named else None
    return Iterates(values, np.full(values.shape[2], precision), names)


def _from_models(iterates: Any, roles: Sequence[str] | None) -> Iterates | None:
    if not (isinstance(iterates, list | tuple) and iterates) or DIM in (roles or ()):
        return None
    first = iterates[0]
    leading: tuple[int, ...]
    if isinstance(first, Mapping) or (CHAINS not in (roles or ()) and is_model(first, bool(roles))):
        models, leading = list(iterates), (len(iterates),)
    elif isinstance(first, list | tuple) and first and is_model(first[0], surely=True):
        lengths = sorted({len(inner) for inner in iterates})
        if len(lengths) > 1:
            raise DataError(f"The lists of models in iterates differ in length: {lengths}.")
        models, leading = list(itertools.chain(*iterates)), (len(iterates), len(first))
    else:
        return None
    if roles is not None and len(roles) != len(leading):
        raise DataError(f"axes is {roles}, but the models of iterates lie in shape {leading}.")
    history, skipped = read_history(models)
    stacks = {name: v.reshape(*leading, *v.shape[1:]) for name, (v, _) in history.items()}
    if roles is None:
        widest = max(stacks.values(), key=np.size).reshape(*leading, -1)
        roles = usual_roles(widest) if len(leading) == 2 else (ROUNDS,)
    parameters = {n: _Parameter(arranged(v, roles), history[n][1]) for n, v in stacks.items()}
    return _joined(parameters, skipped)


def _labelled(name: str, variable: Any, given: Sequence[str] | None) -> _Parameter:
    """Read a DataArray by the names of its axes, or by their order if none is called a round."""
    roles = tuple(given or map(role_of, variable.dims))
    if roles.count(ROUNDS) > 1 or roles.count(CHAINS) > 1:
        raise DataError(
            f"The axes {variable.dims} of {name!r} are read as {roles}; say which is which with "
            "axes=, in which 'dim' is an axis of coordinates."
        )
    values = _numbers(name if variable.name is not None else "iterates", variable.to_numpy())
    if ROUNDS not in roles:
        if CHAINS in roles[1:] or (CHAINS in roles and len(roles) != 3):
            raise DataError(
                f"No axis of {variable.dims} is called 'round'; rename one, or give axes=."
            )
        roles = usual_roles(values)
    elif given is None and roles == (DIM, ROUNDS, DIM):
        roles = (CHAINS, ROUNDS)  # as it would be without names
    values = arranged(values, roles)
    by_role = list(itertools.zip_longest(variable.dims, roles, fillvalue=DIM))
    numbers = variable[next(dim for dim, role in by_role if role == ROUNDS)].to_numpy()
    if numbers.dtype.kind in "iufmM":  # files are often gathered as 1, 10, 100, 2, ...
        values = values[:, np.argsort(numbers, kind="stable")]
    labels = [variable[dim].to_numpy().tolist() for dim, role in by_role if role == DIM]
    return _Parameter(values, precision_of(variable), labels)


def _joined(parameters: Mapping[str, _Parameter], skipped: Sequence[str] = ()) -> Iterates:
    leading = {name: parameter.values.shape[:2] for name, parameter in parameters.items()}
    if len(set(leading.values())) != 1:
        raise DataError(f"iterates needs variables with the same (chains, rounds), not {leading}.")
    shapes = {name: parameter.values.shape[2:] for name, parameter in parameters.items()}
    sizes = [math.prod(shape) for shape in shapes.values()]
    names = [
        f"{name}[{','.join(map(str, index))}]" if index else name
        for name, parameter in parameters.items()
        for index in itertools.product(*(parameter.labels or map(range, shapes[name])))
    ]
    flat = [p.values.reshape(*p.values.shape[:2], -1) for p in parameters.values() if p.values.size]
    precision = np.repeat([parameter.precision for parameter in parameters.values()], sizes)
    return Iterates(np.concatenate(flat, 2), precision, tuple(names), shapes, tuple(skipped))
