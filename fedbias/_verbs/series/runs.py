"""The one reader of saved runs: a number, an array, a table or a model, or many of them."""

import numbers
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence, ValuesView
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fedbias._base.errors import DataError, SettingTypeError
from fedbias._base.validate import Array, array

from . import models
from .labels import DIM, Axis, grid, is_label, matched, numbered, role_of, telling
from .time_series import FEWEST_ROUNDS

Values = Mapping[str, Array]


class Entry(NamedTuple):
    """Numbers in float64 with their axes. Those that were integers are `discrete`."""

    values: Array
    axes: tuple[Axis, ...]
    discrete: bool = False


@dataclass(frozen=True)
class Run:
    """Saved numbers by their labels.

    Attributes:
        entries: By name. An array or a table is one entry, whose name is empty.
        restore: Gives what was read, in its own form, with new values for some entries.
        model_axes: How many leading axes run over models; None if it is not made of models.
        labels: The round or the chain that all of it belongs to, if it says so.
        beside: The keys or columns that are no part of the model.
    """

    entries: dict[str, Entry]
    restore: Callable[[Values], Any]
    model_axes: int | None = None
    labels: dict[str, Any] = field(default_factory=dict)
    beside: tuple[str, ...] = ()

    def parameters(self, what: str) -> dict[str, Entry]:
        """Return the entries that training can move: no integers, counters or infinite masks."""
        if self.model_axes is None:
            return self.entries
        found = {}
        for name, entry in self.entries.items():
            if np.isinf(entry.values).any():
                if (entry.values != entry.values[(0,) * self.model_axes]).any():
                    raise DataError(f"{name!r} of {what} must be finite, or the same throughout.")
            elif not (entry.discrete or name.endswith(models.COUNTER)):
                found[name] = entry
        if not found:
            raise DataError(f"The models of {what} hold no floating-point parameters.")
        return found


def read(saved: Any, what: str, level: int = 0, lists: Sequence[bool] = ()) -> Run:
    """Read `saved`, which lies inside `level` lists, and is called `what` in errors.

    `lists` says of the outermost lists or dicts whether they run over rounds or chains, or are
    models. Beyond that, their contents tell.
    """
    saved = list(saved) if isinstance(saved, Iterator | ValuesView | deque) else saved
    if isinstance(saved, str | os.PathLike):
        raise SettingTypeError(
            f"{what} must hold the numbers, and not name a file; load it first, as with "
            "numpy.load, torch.load or pandas.read_csv."
        )
    if models.is_instance(saved, "pandas", "Series", "DataFrame"):
        return _read_table(saved, what)
    if models.is_instance(saved, "xarray", "DataArray", "Dataset"):
        return _read_xarray(saved, what)
    if _is_sequence(saved, level, lists[0] if lists else None):
        return _read_sequence(saved, what, level + 1, lists[1:])
    if models.parts_of(saved):
        return read_model(saved, what)
    entry, wrapped = _entry(models.unpacked(saved), what), level or hasattr(saved, "stype")
    return Run({"": entry}, lambda new: models.like(saved, new[""]) if wrapped else new[""])


def read_model(model: Any, what: str) -> Run:
    """Read one round's model, or a checkpoint that holds one."""
    parts, labels, left = numbers_of(model, what)
    entries = {n: _entry(part, f"{n!r} in {what}", masks=True) for n, part in parts.items()}
    return Run(entries, lambda new: models.replaced(model, new), 0, labels, left)


def numbers_of(model: Any, what: str) -> tuple[dict[str, Any], dict[str, Any], tuple[str, ...]]:
    """Return a model's arrays without copying them, its labels, and the names of the rest."""
    parts, beside = models.entries_of(model, what)
    labels = {}
    for name, part in (parts | beside).items():
        single = getattr(part, "ndim", 0) == 0 and "." not in name
        if single and role_of(name) != DIM and "time" not in name:  # not the clock
            value = part.item() if hasattr(part, "item") else part
            if isinstance(value, str | int) or ("round" in name and isinstance(value, float)):
                labels[name] = value
    found = {name: part for name, part in parts.items() if name not in labels and _is_numeric(part)}
    return found, labels, tuple(name for name in parts | beside if name not in found)


def _is_numeric(part: Any) -> bool:
    if isinstance(part, list | tuple):
        return bool(part) and _is_numeric(part[0])
    kind, layout = getattr(getattr(part, "dtype", None), "kind", ""), getattr(part, "layout", "")
    dense = models.is_array(part) and kind not in ("U", "S") and "sparse" not in str(layout)
    return dense or isinstance(part, numbers.Number)


def _entry(given: Any, what: str, masks: bool = False) -> Entry:
    """Read an array. With `masks` it may hold booleans or infinities, as a model's masks do."""
    dtype = str(getattr(given, "dtype", type(given))) if masks else ""
    infinite = "float" in dtype and models.is_array(given) and (abs(given) == np.inf).any()
    if infinite or "bool" in dtype:
        values = np.array(given.double().numpy(force=True) if "torch" in dtype else given, float)
    elif not ((values := array(what, given)).size or masks):
        raise DataError(f"{what} is empty: its shape is {values.shape}.")
    return Entry(values, (Axis(),) * values.ndim, "int" in dtype or "bool" in dtype)


def _is_pairs(saved: Any) -> bool:
    """Recognise a list of (round, value), as Flower's histories are."""
    return isinstance(saved, list) and all(
        isinstance(item, tuple) and [isinstance(a, int | np.integer) for a in item] == [True, False]
        for item in saved
    )


def _shapes(saved: Any) -> tuple[Any, ...]:
    """Return the shapes of all the arrays in `saved`."""
    if parts := models.parts_of(saved):
        return tuple(sorted(shape for part in parts.values() for shape in _shapes(part)))
    return (tuple(getattr(saved, "shape", ())),)


def _is_sequence(saved: Any, level: int, known: bool | None) -> bool:
    """Say whether `saved` runs over rounds or chains, and is neither a model nor an array."""
    if not (isinstance(saved, Mapping | list | tuple) and saved) or known is False:
        return False
    many = len(saved) >= FEWEST_ROUNDS
    if isinstance(saved, Mapping):
        axis, counted = numbered(saved), all(isinstance(key, int | np.integer) for key in saved)
        if not (counted or (axis and (known or role_of(axis.name) != DIM))):
            return False
        return known or many or len({*map(_shapes, saved.values())}) == 1
    if _is_pairs(saved) or not models.parts_of(saved):
        return _is_pairs(saved)
    if known or level > 1:
        return bool(known)
    if not any(map(models.is_array, saved)):
        return many or len({*map(_shapes, saved)}) == 1
    # Many vectors of one length are more likely a chain's rounds than a model's layers.
    (shape,), *others = {_shapes(item)[:1] for item in saved}
    return not others and (level == 0 or not shape or (len(shape) == 1 and many))


def _read_sequence(saved: Any, what: str, level: int, lists: Sequence[bool]) -> Run:
    """Read a list or a dict of rounds or chains, by its keys or else by its items' own labels."""
    keyed = isinstance(saved, Mapping)
    pairs = saved.items() if keyed else saved if _is_pairs(saved) else ()
    keys, items = [key for key, _ in pairs], [item for _, item in pairs] or saved
    noun = "model" if models.parts_of(items[0]) else "item"
    names = [f"{noun} {key!r} of {what}" for key in keys or range(len(items))]
    runs = [read(item, name, level, lists) for item, name in zip(items, names, strict=True)]
    first, entries = runs[0], stacked(runs, names)
    earlier = items[max(len(items) // 2 - 1, 0)]
    if first.model_axes == 0 and len(items) > 1 and models.share_memory(earlier, items[-1]):
        raise DataError(
            f"The models of {what} share their memory, so each holds the last round's values. "
            "A state dict is a view of its model: keep copy.deepcopy(model.state_dict())."
        )
    carried = {name: [run.labels.get(name, np.nan) for run in runs] for name in first.labels}
    levels = [numbered(keys) or Axis("", keys)] if keys else telling(carried)
    axes, places = grid(levels, what) if levels else ([Axis()], [np.arange(len(items))])

    def restore(new: Values) -> Any:
        found = [
            run.restore(_renamed({name: new[name][place] for name in new}, first, run))
            for run, place in zip(runs, zip(*places, strict=True), strict=True)
        ]
        pairs = list(zip(keys, found, strict=False))
        return dict(pairs) if keyed else pairs or found

    return Run(
        {name: _spread(entry, axes, places, 1) for name, entry in entries.items()},
        restore,
        None if first.model_axes is None else first.model_axes + len(axes),
        {name: values[0] for name, values in carried.items() if len({*values}) == 1},
        first.beside,
    )


def _renamed(new: Values, first: Run, run: Run) -> Values:
    """Give values that follow `first` the names and the order of labels that `run` has."""
    names = list(first.entries)
    pairs = zip(run.entries.items(), matched(run.entries, names, ""), strict=True)
    return {
        name: _aligned(first.entries[names[at]]._replace(values=new[names[at]]), entry, "")
        for (name, entry), at in pairs
        if names[at] in new
    }


def _spread(entry: Entry, axes: Sequence[Axis], places: Sequence[Any], old: int) -> Entry:
    """Replace the first `old` axes of `entry` by `axes`, on which its items lie at `places`."""
    values = entry.values
    if len(axes) > old:
        values = np.empty((*(len(axis.labels) for axis in axes), *values.shape[old:]))
        values[tuple(places)] = entry.values
    return Entry(values, (*axes, *entry.axes[old:]), entry.discrete)


def _read_table(table: Any, what: str) -> Run:
    """Read pandas' Series or DataFrame, whose index or columns may label rounds and chains."""

    def levels(index: Any) -> list[Axis]:
        return [Axis(n, index.get_level_values(i).tolist()) for i, n in enumerate(index.names)]

    frame, rows = table.to_frame(0) if table.ndim == 1 else table, levels(table.index)
    found = {name: part.tolist() for name, part in frame.items() if role_of(name) != DIM}
    labels = {name: values for name, values in found.items() if is_label(name, values)}
    indexed = {*map(role_of, table.index.names)}
    if more := [axis for axis in telling(labels) if role_of(axis.name) not in indexed]:
        means_more = indexed != {DIM} or not table.index.is_unique
        rows = more + [axis for axis in rows if means_more and axis.name is not None]
    kept = ~frame.columns.isin(list(labels))
    row_axes, row_places = grid(rows, what)
    axes, places = grid(levels(frame.columns[kept]), what)
    places = [*(place[:, None] for place in row_places), *places]
    entry = _entry(frame.loc[:, kept].to_numpy(), what)
    entry = _spread(entry, [*row_axes, *axes], places, 2)

    def restore(new: Values) -> Any:
        copy = frame.astype(dict.fromkeys(frame.columns[kept], float))
        copy.loc[:, kept] = new[""].reshape(entry.values.shape)[tuple(places)]
        return copy[0].rename(table.name) if table.ndim == 1 else copy

    column = Entry(entry.values[..., 0], entry.axes[:-1])
    return Run({"": column if table.ndim == 1 else entry}, restore, beside=tuple(map(str, labels)))


def _read_xarray(saved: Any, what: str) -> Run:
    """Read a DataArray or a Dataset, in which any coordinate may label rounds or chains."""
    alone, saved = models.is_instance(saved, "xarray", "DataArray"), saved.unstack()
    found = {name: each for name, each in saved.coords.items() if role_of(name) != DIM}
    along = {each.dims[0]: name for name, each in found.items() if each.ndim == 1}
    saved = saved.swap_dims({dim: name for dim, name in along.items() if role_of(dim) == DIM})
    variables = {"x" if saved.name is None else saved.name: saved} if alone else saved.data_vars
    entries = {
        str(name): _entry(each.to_numpy(), f"{name!r} in {what}")._replace(
            axes=tuple(Axis(dim, each[dim].to_numpy().tolist()) for dim in each.dims)
        )
        for name, each in variables.items()
    }

    def restore(new: Values) -> Any:
        data = {name: new[str(name)] for name in variables}
        return saved.copy(data=data.popitem()[1] if alone else data)

    return Run(entries, restore, labels={n: c.item() for n, c in found.items() if c.ndim == 0})


def stacked(runs: Sequence[Run], names: Sequence[str]) -> dict[str, Entry]:
    """Stack runs along a new first axis, matching their entries and their axes by label."""
    first = runs[0].entries
    columns: dict[str, list[Entry]] = {key: [] for key in first}
    for run, name in zip(runs, names, strict=True):
        own, problem = [*run.entries.values()], f"{name} must have the same entries as {names[0]}"
        if (run.model_axes is None) != (runs[0].model_axes is None):
            raise DataError(f"{problem}, but only one of them is made of models.")
        alone = run.model_axes is None and len(own) == len(first) == 1
        places = [0] if alone else matched(first, run.entries, problem)
        for key, at in zip(first, places, strict=True):
            values = _aligned(own[at], first[key], f"{names[0]} and {name}")
            if (shape := first[key].values.shape) != values.shape:
                raise DataError(
                    f"{key!r} has shape {shape} in {names[0]}, but {values.shape} in {name}."
                    if key
                    else f"The runs are ragged: {names[0]} has {shape}, {name} has {values.shape}."
                )
            columns[key].append(own[at]._replace(values=values))
    return {
        key: Entry(
            np.stack([entry.values for entry in column]),
            (Axis(), *first[key].axes),
            all(entry.discrete for entry in column),
        )
        for key, column in columns.items()
    }


def _aligned(entry: Entry, wanted: Entry, what: str) -> Array:
    """Return the values of `entry`, with axes and labels in the order of those `wanted`."""
    values, axes = entry.values, entry.axes
    if axes == wanted.axes:
        return values
    own, kinds = ([axis.kind for axis in each] for each in (axes, wanted.axes))
    if any(own) and any(kinds) and len({*own}) == len(own):
        order = matched(kinds, own, f"{what} must have the same axes")
        values, axes = values.transpose(order), tuple(axes[place] for place in order)
    for place, (axis, other) in enumerate(zip(axes, wanted.axes, strict=False)):
        unrelated = axis.numbers_rows and other.numbers_rows and {*axis.labels} != {*other.labels}
        if axis.labels and other.labels and not unrelated:
            problem = f"{what} must have the same labels along {other.name or f'axis {place}'}"
            values = values.take(matched(other.labels, axis.labels, problem), place)
    return values
