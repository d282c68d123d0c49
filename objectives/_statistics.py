"""The running statistics of batch normalisation, which a run leaves out and then gathers anew."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ._state import draws_undone, generators

_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")
_AT_ONCE = 2**25  # numbers in one pass


def running_statistics(module: nn.Module) -> list[str]:
    """Return the names of the buffers that a pass would update."""
    return [f"{prefix}.{name}" for prefix in _layers(module) for name in _BUFFERS]


def gathering(module: nn.Module, rows: int, row_size: float) -> Iterator[Tensor]:
    """Yield the numbers of rows on which to call `module`, for it to get the statistics of all."""
    if not (layers := _layers(module).values()):
        return
    momenta = [layer.momentum for layer in layers]
    parts = max(1, min(rows // 2, math.ceil(rows * row_size / _AT_ONCE)))
    with draws_undone():
        for generator in generators():  # dropout stays on, as in `update_bn`
            generator.manual_seed(0)
        for layer in layers:
            layer.reset_running_stats()
        for number, some in enumerate(torch.randperm(rows).tensor_split(parts), 1):
            for layer in layers:
                layer.momentum = 1 / number
            yield some
    for layer, momentum in zip(layers, momenta, strict=True):
        layer.momentum = momentum


def _layers(module: nn.Module) -> dict[str, Any]:
    return {
        name: layer
        for name, layer in module.named_modules()
        if isinstance(layer, nn.modules.batchnorm._NormBase)
        and layer.training
        and layer.track_running_stats
    }
