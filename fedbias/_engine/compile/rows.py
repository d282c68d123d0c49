"""Products with rows that each chain picks from a shared table, as a minibatch does.

Copying such rows into lanes would cost more than the arithmetic on them. So where they are only
multiplied and summed, the routines of rows.h read them from the table itself. Rows that have other
uses are copied, four numbers of four lanes at a time.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from .program import Program
from .views import View

aten = torch.ops.aten

_WIDTHS = range(4, 4097)  # columns: from one vector, to what fits on a thread's stack
_LEAST_TAKEN = 8  # columns: with fewer, the copy is better fused with what uses it


@dataclass(frozen=True)
class Rows:
    """`table[index] * factor`, of shape (..., batch, width), which is never stored."""

    table: Tensor
    index: View
    factor: View | None = None

    def summed(self, program: Program, axis: int) -> View:
        """Return the sum over the batch or the width, along which `factor` does not change."""
        assert self.factor is not None
        *groups, batch, width = shape = (*self.index.places.shape, self.table.shape[1])
        dotted = axis % len(shape) == len(shape) - 1
        places = self.factor.places.expand(shape).select(-2 if dotted else -1, 0)
        factor = program.whole(View(self.factor.buffer, places), torch.float64)
        result = program.allocate((*groups, batch if dotted else width), torch.float64)
        table = program.padded(self.table)
        function = f"{'dot' if dotted else 'combine'}_rows<{batch}, {width}, {table.shape[1]}>"
        operands = program.constant(table[0]), self.index, factor
        program.call(function, math.prod(groups), [result], *operands)
        return result


def taken(program: Program, table: Tensor, index: View) -> View:
    """Return `table[index]`, for a table and an index that `has_long_rows`."""
    result = program.allocate((*index.shape, *table.shape[1:]), torch.float64)
    operands = program.constant(table[0]), index
    program.call(f"take_row<{table[0].numel()}>", index.shape.numel(), [result], *operands)
    return result


def has_long_rows(table: object, index: object) -> bool:
    """Say whether `table[index]` is best copied into lanes a vector at a time."""
    return (
        isinstance(table, Tensor)
        and isinstance(index, View)
        and table.dtype == torch.float64
        and table.is_contiguous()
        and table.shape[1:].numel() >= _LEAST_TAKEN
        and not index.buffer.counter
    )


def stays_in_table(gather: fx.Node, table: object, index: object) -> bool:
    """Say whether every use of `gather`, which is `table[index]`, is one that `Rows` provides."""
    return (
        isinstance(table, Tensor)
        and isinstance(index, View)
        and (table.ndim, table.dtype) == (2, torch.float64)
        and table.is_contiguous()
        and table.shape[1] in _WIDTHS
        and index.places.ndim > 0
        and not index.buffer.counter
        and all(_is_summed_product(user, gather) for user in gather.users)
    )


def _is_summed_product(product: fx.Node, gather: fx.Node) -> bool:
    others = [node for node in product.all_input_nodes if node is not gather]
    if product.target != aten.mul.Tensor or len(others) != 1 or len(product.users) != 1:
        return False
    if others[0].target == gather.target:
        return False
    (total,), factor, shape = product.users, others[0].meta.get("val"), gather.meta["val"].shape
    if total.target not in (aten.sum.dim_IntList, aten.mean.dim) or factor is None:
        return False
    if total.kwargs.get("dtype") not in (None, torch.float64):
        return False
    axes = total.args[1]
    if not isinstance(axes, list) or len(axes) != 1 or product.meta["val"].shape != shape:
        return False
    along_batch, along_width = [1, 1, *factor.shape][-2:]
    from_end = axes[0] % len(shape) - len(shape)
    return (from_end, 1) in ((-1, along_batch), (-2, along_width))
