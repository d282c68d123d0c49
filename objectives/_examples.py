"""The clients' examples for a torch module: read, checked, and laid out in blocks."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, TensorDataset, default_collate

from fedbias import DataError, SettingTypeError

from ._state import draws_undone, same

_FORM = "one (inputs, targets) pair, or one torch Dataset of such pairs, for each client"
_BLOCK_COST = 8  # rows: the work of giving one more block its own copy of the parameters
_MOST_STREAMED = 10**6  # items of an IterableDataset, which may never end


@dataclass(frozen=True)
class Examples:
    """One client's examples, which stay where they are until `read`."""

    name: str
    source: Any  # a pair of arrays, or a Dataset of pairs
    paired: bool
    size: int

    def read(self, limit: int | None = None) -> tuple[Tensor, Tensor]:
        """Return the inputs and the targets, or the first `limit` of each."""
        if self.paired:
            return self._arrays(*(part[:limit] for part in self.source))
        with draws_undone():
            first = self._collated(limit)
            with draws_undone() as drawn:
                second = self._collated(limit)
        # A rare augmentation may spare both readings, but it still draws. An iterable may draw
        # only to seed its workers.
        if (drawn and not isinstance(self.source, IterableDataset)) or not all(
            map(same, first, second)
        ):
            raise DataError(
                f"The Dataset of {self.name} is random, or changes as it is read, and one draw of "
                "it would be another problem than training sees. Turn its random transforms and "
                "shuffling off; or draw many copies of each row, and give those as an (inputs, "
                "targets) pair."
            )
        return first

    def _collated(self, limit: int | None) -> tuple[Tensor, Tensor]:
        rows = range(self.size)[:limit]
        if isinstance(self.source, IterableDataset):
            items = list(itertools.islice(self.source, len(rows)))
        else:
            items = [self.source[row] for row in rows]
        if not items or not all(
            isinstance(item, tuple | list) and len(item) == 2 for item in items
        ):
            raise DataError(f"Each item of {self.name} must be an (input, target) pair.")
        try:
            inputs, targets = default_collate(items)
        except (RuntimeError, TypeError) as error:
            raise DataError(
                f"The items of {self.name} cannot be stacked ({error}); make them arrays of "
                "one shape."
            ) from error
        if not (isinstance(inputs, Tensor) and isinstance(targets, Tensor)):
            raise DataError(f"Each input and target of {self.name} must be one array or number.")
        return self._arrays(inputs, targets)

    def _arrays(self, inputs: Any, targets: Any) -> tuple[Tensor, Tensor]:
        return self._numbers("inputs", inputs), self._numbers("targets", targets)

    def _numbers(self, what: str, values: Any) -> Tensor:
        """Make real numbers float64, and keep whole ones, which may be classes or tokens."""
        try:
            if not isinstance(values, Tensor):
                values = torch.from_numpy(np.ma.filled(values, np.nan).copy())
        except (TypeError, ValueError) as error:
            raise DataError(f"The {what} of {self.name} must be one array of numbers.") from error
        array: Tensor = values.detach().cpu().to_dense()
        if not array.isfinite().all():
            raise DataError(f"The {what} of {self.name} hold NaN or infinity; drop those rows.")
        if array.is_floating_point():
            return array.double()
        return array if array.dtype == torch.bool else array.long()


def clients_of(data: Any) -> list[Examples]:
    """Return each client's examples, without copying them."""
    if isinstance(data, Dataset | Tensor | np.ndarray | str) or not isinstance(data, Iterable):
        raise SettingTypeError(f"data must be a list with {_FORM}, not a {type(data).__name__}.")
    labelled = data.items() if isinstance(data, Mapping) else enumerate(data)
    clients = [_examples(f"client {label!r}", source) for label, source in labelled]
    if not clients:
        raise DataError(f"data is empty; it must hold {_FORM}.")
    return clients


def _examples(name: str, source: Any) -> Examples:
    if type(source) is TensorDataset:
        source = source.tensors
    if isinstance(source, Dataset):
        examples = Examples(name, source, False, _length(name, source))
    elif isinstance(source, tuple | list) and len(source) == 2 and all(map(_has_rows, source)):
        inputs, targets = map(len, source)
        if inputs != targets:
            raise DataError(
                f"The lengths differ in {name}: {inputs} inputs and {targets} targets; give one "
                "target for each input, along the first axis."
            )
        examples = Examples(name, source, True, inputs)
    else:
        hint = "; for a DataLoader, give its dataset, and choose its batches with noise=" * hasattr(
            source, "dataset"
        )
        raise SettingTypeError(
            f"data must hold {_FORM}, but {name} is a {type(source).__name__}{hint}."
        )
    if not examples.size:
        raise DataError(f"There are no rows in {name}; leave it out of data.")
    return examples


def _length(name: str, dataset: Any) -> int:
    if not isinstance(dataset, IterableDataset):
        return len(dataset)
    with draws_undone():
        if next(iter(dataset), None) is not None:
            Examples(name, dataset, False, 2).read()  # a stream of random items may never end
        count = sum(1 for _ in itertools.islice(dataset, _MOST_STREAMED + 1))
    if count > _MOST_STREAMED:
        raise DataError(
            f"The IterableDataset of {name} goes on past {_MOST_STREAMED:,} items; give its rows "
            "as an (inputs, targets) pair."
        )
    return count


def _has_rows(values: object) -> bool:
    return isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0


def block_size(sizes: Tensor) -> int:
    """Return the rows in a block that make least work, when each client fills whole blocks.

    It is at least 2, since modules that squeeze their outputs lose a single row's axis.
    """
    distinct, counts = sizes.unique(return_counts=True)
    typical = sizes.double().quantile(torch.linspace(0, 1, 9).double()).ceil().long()
    candidates = (-(-typical[:, None] // torch.arange(1, 17))).clamp(min=2).unique()
    blocks = (-(-distinct // candidates[:, None]) * counts).sum(1)
    return int(candidates[(blocks * (candidates + _BLOCK_COST)).argmin()])


def stacked(clients: list[Examples], size: int) -> tuple[Tensor, Tensor]:
    """Return all inputs and targets as (blocks, size, ...). A client's last row pads its blocks."""
    parts: tuple[list[Tensor], list[Tensor]] = [], []
    for client in clients:
        rows = torch.arange(-(-client.size // size) * size).clamp(max=client.size - 1)
        for what, part, values in zip(("inputs", "targets"), parts, client.read(), strict=True):
            if part and values.shape[1:] != part[0].shape[2:]:
                raise DataError(
                    f"A row of {what} has shape {tuple(values.shape[1:])} in {client.name}, but "
                    f"{tuple(part[0].shape[2:])} in {clients[0].name}; they must be the same."
                )
            part.append(values[rows].unflatten(0, (-1, size)))
    return torch.cat(parts[0]), torch.cat(parts[1])
