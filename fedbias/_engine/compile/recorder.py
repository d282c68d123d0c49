"""Recording the operations that a function performs, beneath `vmap` and autograd, as a graph.

`make_fx` does the same, but imports torch's whole compiler, which takes longer than most runs. Nor
does it say where each tensor lies, which is what lets `replay` skip every view.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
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

# These read nothing of their first argument but its shape.
FILLS = {
    *(aten.empty_like, aten.full_like, aten.ones_like, aten.zeros_like),
    *(aten.new_empty, aten.new_full, aten.new_ones, aten.new_zeros),
}


class Listener(TorchDispatchMode):
    """Within this context, `__torch_dispatch__` is called in place of each aten operation."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import it


def changed_by(operation: Any, args: Any, options: Any) -> list[Any]:
    """Return the arguments that `operation` changes in place."""
    changed = [args[k] if k < len(args) else options.get(name) for k, name in _changed(operation)]
    lists = (value if isinstance(value, list | tuple) else [value] for value in changed)
    return [part for parts in lists for part in parts if part is not None]


@functools.cache
def _changed(operation: Any) -> list[tuple[int, str]]:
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


@dataclass(eq=False)
class Memory:
    """A block of memory that the function uses."""

    size: int  # bytes
    device: torch.device
    storage: torch.UntypedStorage | None  # its content, unless each call makes that anew
    maker: fx.Node | None  # None if it was there before the call
    varies: bool  # from one call to the next
    rewritten: bool = False


@dataclass(frozen=True)
class Place:
    """Where a tensor lies."""

    memory: Memory
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Recorder(Listener):
    """Adds a node to `graph` for each operation. A node's `meta["val"]` is a tensor like its own.

    Attributes:
        constants: The tensors that came from elsewhere. They are the graph's last arguments.
        places: Of each node's tensor, unless that is more than its memory, as a sparse one is.
        objection: Why another call might perform other operations, or "" if none can.
    """

    def __init__(self, rules: Rules) -> None:
        super().__init__()
        self.graph, self._rules, self.objection = fx.Graph(), rules, ""
        self.constants: list[Tensor] = []
        self.places: dict[fx.Node, Place] = {}
        self._nodes, self._memories = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._arguments: list[fx.Node] = []

    def record(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> None:
        """Call `function(*inputs)`, and end the graph with its results."""
        for value in inputs:
            self._argument(value, varies=True)
        with self:
            results = function(*inputs)
        self.graph.output([self._node_of(result) for result in results])

    def read_by(self, node: fx.Node) -> list[Place]:
        """Return the places whose content an operation reads."""
        fills = getattr(node.target, "overloadpacket", None) in FILLS
        return [self.places[n] for n in node.all_input_nodes if n in self.places and not fills]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        # A tensor made from Python's numbers is a constant, which the function may then change.
        func = aten.clone.default if func is aten.lift_fresh.default else func
        # With no rules to apply, torch's Python forms of an operation would only change its bits.
        if self._rules or _is_composite(func):
            with self:
                result = self._rules.get(func, func.decompose)(*args, **options)
            if result is not NotImplemented:
                return result
        given: Any = fx.node.map_aggregate((args, options), self._node_of)
        node = self.graph.call_function(func, *given)
        read = self.read_by(node)
        # The markers of a loop, which are not aten's, stand for values that change with its step.
        varies = func.namespace != "aten" or torch.Tag.nondeterministic_seeded in func.tags
        varies |= any(place.memory.varies for place in read)
        if varies and _has_open_shape(func, read):
            self.objection = f"{func} makes a shape that changes from round to round"
        result = func(*args, **options)
        for changed in changed_by(func, args, options):
            memory = self._memories[changed.untyped_storage()]
            memory.rewritten, memory.varies = True, memory.varies or varies
        if isinstance(result, list | tuple):
            self._note(node, result, node, varies)
            for k, part in enumerate(result):
                item = self.graph.call_function(operator.getitem, (node, k))
                self._note(item, part, node, varies)
        elif isinstance(result, Tensor):
            self._note(node, result, node, varies)
        elif result is not None:  # a plain number, which later nodes will simply hold
            if varies:
                self.objection = f"{func} reads a value that changes from round to round"
            self.graph.erase_node(node)
        return result

    def _node_of(self, value: Any) -> Any:
        """Return the node of a tensor, which is a new constant if it has none; or else `value`."""
        if not isinstance(value, Tensor):
            return value
        if value not in self._nodes:
            self.constants.append(value)
            self._argument(value, varies=False)
        return self._nodes[value]

    def _argument(self, value: Tensor, varies: bool) -> None:
        last = self._arguments[-1:]
        with self.graph.inserting_after(*last) if last else self.graph.inserting_before():
            self._arguments.append(self.graph.placeholder(f"input_{len(self._arguments)}"))
        self._note(self._arguments[-1], value, None, varies)

    def _note(self, node: fx.Node, value: Any, maker: fx.Node | None, varies: bool) -> None:
        node.meta["val"] = fx.node.map_aggregate(value, _like)
        if not isinstance(value, Tensor):
            return
        self._nodes[value] = node
        if value.layout != torch.strided:
            return
        storage = value.untyped_storage()
        if (memory := self._memories.get(storage)) is None:
            kept = None if maker and varies else storage
            memory = Memory(storage.nbytes(), value.device, kept, maker, varies)
            self._memories[storage] = memory
        if not (value.is_conj() or value.is_neg() or value._is_zerotensor()):
            offset = int(value.storage_offset())
            self.places[node] = Place(memory, value.dtype, offset, (*value.shape,), value.stride())


@functools.cache
def _is_composite(operation: Any) -> bool:
    """Say whether torch itself computes `operation` from others."""
    key = "CompositeImplicitAutograd"
    return torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), key)


def _has_open_shape(operation: Any, read: list[Place]) -> bool:
    """Say whether the shape of an operation's result follows from the values of its arguments."""
    if operation is aten.index.Tensor:
        return any(p.dtype in (torch.bool, torch.uint8) and p.memory.varies for p in read[1:])
    return torch.Tag.dynamic_output_shape in operation.tags


def _like(value: Any) -> Any:
    """Return a tensor of the same shape, dtype and device that takes no memory."""
    if not isinstance(value, Tensor):
        return value
    return torch.empty_strided(
        value.shape, [0] * value.ndim, dtype=value.dtype, device=value.device
    )
