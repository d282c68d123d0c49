"""Recording the operations that a function performs, beneath `vmap` and autograd, as a graph.

`make_fx` does the same, but imports torch's whole compiler, which takes longer than most runs.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

aten = torch.ops.aten
# Each rewrites an operation in simpler ones, or returns NotImplemented.
Rules = Mapping[Any, Callable[..., Any]]
# Within this context, a `Listener` hears nothing.
unheard: Callable[[], Any] = _disable_current_modes


class Listener(TorchDispatchMode):
    """Within this context, `__torch_dispatch__` is called in place of each aten operation."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import it


@functools.cache
def is_composite(operation: Any) -> bool:
    """Say whether torch itself computes `operation` from others."""
    key = "CompositeImplicitAutograd"
    return torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), key)


@functools.cache
def changed_arguments(operation: Any) -> list[tuple[int, str]]:
    """Return the position and the name of each argument that `operation` changes in place."""
    listed = enumerate(operation._schema.arguments)
    return [(k, a.name) for k, a in listed if a.alias_info is not None and a.alias_info.is_write]


@functools.cache
def writing_form(operation: Any) -> tuple[Any, list[str]] | None:
    """Return the overload that writes the results of `operation` into given tensors, if any.

    With it come the names of those arguments.
    """
    wanted, packet = operation._schema, operation.overloadpacket
    if any(str(result.type) != "Tensor" for result in wanted.returns):
        return None
    for other in (getattr(packet, name) for name in packet.overloads()):
        outs = [a.name for a in other._schema.arguments if a.is_out]
        rest = [(a.name, a.type) for a in other._schema.arguments if not a.is_out]
        if len(outs) == len(wanted.returns) and rest == [
            (a.name, a.type) for a in wanted.arguments
        ]:
            return other, outs
    return None


class Recorder(Listener):
    """Adds a node to `graph` for each operation. A node's `meta["val"]` is a tensor like its own.

    Attributes:
        constants: The tensors that came from elsewhere. They are the graph's last arguments.
    """

    def __init__(self, rules: Rules) -> None:
        super().__init__()
        self.graph, self._rules = fx.Graph(), rules
        self.constants: list[Tensor] = []
        self._nodes = WeakIdKeyDictionary()
        self._arguments: list[fx.Node] = []
        self._varying: set[fx.Node] = set()

    def record(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> None:
        """Call `function(*inputs)`, and end the graph with its results."""
        self._varying.update(map(self._argument, inputs))
        with self:
            results = function(*inputs)
        self.graph.output([self.node_of(result) for result in results])

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        # A tensor made from Python's numbers is a constant, which the function may then change.
        func = aten.clone.default if func is aten.lift_fresh.default else func
        with self:
            if (
                result := self._rules.get(func, func.decompose)(*args, **options)
            ) is not NotImplemented:
                return result
        given: Any = fx.node.map_aggregate((args, options), self.node_of)
        node = self.graph.call_function(func, *given)
        if func.namespace != "aten" or self._varying.intersection(node.all_input_nodes):
            self._varying.add(node)
        result = func(*args, **options)
        if isinstance(result, list | tuple):
            self._note(node, result)
            for k, part in enumerate(result):
                item = self._note(self.graph.call_function(operator.getitem, (node, k)), part)
                self._varying.update([item] * (node in self._varying))
        elif isinstance(result, Tensor):
            self._note(node, result)
        elif result is not None:  # a plain number, which later nodes will simply hold
            if node in self._varying:
                raise RuntimeError(f"{func} reads a value that changes from round to round")
            self.graph.erase_node(node)
        return result

    def node_of(self, value: Any) -> Any:
        """Return the node of a tensor, which is a new constant if it has none; or else `value`."""
        if not isinstance(value, Tensor):
            return value
        if value not in self._nodes:
            self.constants.append(value)
            self._argument(value)
        return self._nodes[value]

    def _argument(self, value: Tensor) -> fx.Node:
        last = self._arguments[-1:]
        with self.graph.inserting_after(*last) if last else self.graph.inserting_before():
            self._arguments.append(self.graph.placeholder(f"input_{len(self._arguments)}"))
        return self._note(self._arguments[-1], value)

    def _note(self, node: fx.Node, value: Any) -> fx.Node:
        if isinstance(value, Tensor):
            self._nodes[value] = node
        node.meta["val"] = fx.node.map_aggregate(value, _like)
        return node


def _like(value: Any) -> Any:
    """Return a tensor of the same shape, dtype and device that takes no memory."""
    if not isinstance(value, Tensor):
        return value
    return torch.empty_strided(
        value.shape, [0] * value.ndim, dtype=value.dtype, device=value.device
    )
