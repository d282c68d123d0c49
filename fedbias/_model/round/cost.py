"""What a round costs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.func import debug_unwrap
from torch.overrides import TorchFunctionMode

_PRODUCTS = frozenset({"matmul", "mm", "bmm", "mv", "einsum", "linear", "__matmul__"})
_CALL = 1000  # the work that starting one tensor operation is worth
_BACKWARD = 2  # operations that differentiating adds for each one
_CHUNK = 2**24  # numbers that the intermediates of one batch may hold


@dataclass(frozen=True)
class Cost:
    """The size of one round of one chain. It is counted, not timed, so choices reproduce."""

    operations: int
    numbers: int  # written by all operations together
    widest: int  # written by the largest one
    batched: bool  # whether chains can share an operation

    def __add__(self, other: "Cost") -> "Cost":
        sums = self.operations + other.operations, self.numbers + other.numbers
        return Cost(*sums, max(self.widest, other.widest), self.batched and other.batched)

    def work(self, chains: int) -> float:
        """Return the work of one round of `chains` chains; 1e9 takes about a second, eagerly."""
        calls = _CALL * self.operations * (1 if self.batched else 4 * chains)
        return float(max(self.numbers * chains, calls))

    def seconds(self, chains: int) -> float:
        """Return the time that one round of `chains` chains typically takes, eagerly."""
        calls = (2e-4 + 6e-6 * self.operations) * (1 if self.batched else chains / 3)
        return calls + 1e-9 * self.numbers * chains

    def chunk(self, graphs: int = 0) -> int:
        """Return how many chains to treat at once, when autograd keeps `graphs` whole rounds."""
        return max(1, _CHUNK // (graphs * self.numbers + 2 * self.widest))


@dataclass(frozen=True)
class Profile:
    """What one round of one chain takes."""

    cost: Cost  # as simulated
    smooth_cost: Cost  # as a function of innovations, which for a minibatch is the whole table
    gradients: float  # client gradients that a real federation would compute
    rows: float  # that those would read; NaN if they read none, or their number is not known
    draw_bytes: int
    carried: int = 0  # numbers in the state that a round does not touch, but a block must copy


def count_cost(function: Callable[[], object], batched: bool) -> Cost:
    """Run `function` once, and count its tensor operations."""
    with _Counter() as counter:
        function()
    return Cost(
        len(counter.sizes), sum(counter.sizes) + counter.read, max([1, *counter.sizes]), batched
    )


class _Counter(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []
        self.read = 0  # the work of the products beyond their results

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        operands = [arg for arg in args if isinstance(arg, Tensor)]
        if (
            isinstance(result, Tensor)
            and result._base is None
            and not any(result is o for o in operands)
        ):
            # Inside a plugin's own `vmap` a tensor hides an axis, and `grad` adds a backward pass.
            passes = 1 + _BACKWARD * result.requires_grad
            self.sizes += [debug_unwrap(result).numel()] * passes
            if getattr(func, "__name__", "") in _PRODUCTS:
                self.read += (
                    passes * max((debug_unwrap(o).numel() for o in operands), default=0) // 8
                )
        return result
