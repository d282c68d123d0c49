"""A torch module and its loss, as a pure function of one flat vector."""

import contextlib
import copy
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fedbias import PluginError, SettingError, SettingTypeError

from ._stand_ins import StandIns
from ._state import attributes_kept, tensors

Loss = Callable[[Any, Tensor], Tensor]

RECOMPUTES = (
    "The module recomputes its activations in backward(), as torch.utils.checkpoint does, and such "
    "a pass cannot be batched or differentiated again; turn checkpointing off, which changes no "
    "gradient."
)
_CONVEX = {
    nn.functional.cross_entropy: nn.CrossEntropyLoss,
    nn.functional.mse_loss: nn.MSELoss,
    nn.functional.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
}


def trainable(module: object) -> dict[str, Tensor]:
    """Return the parameters that make up x, each once, without copying them."""
    if not isinstance(module, nn.Module):
        raise SettingTypeError(f"module must be a torch.nn.Module, not {type(module).__name__}.")
    if isinstance(module, nn.parallel.DistributedDataParallel):
        raise SettingError("DistributedDataParallel waits for other processes; give module.module.")
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise SettingError("The module has lazy parameters; call it on a batch once, to size them.")
    found: dict[str, Tensor] = {n: p for n, p in module.named_parameters() if p.requires_grad}
    if not found:
        raise SettingError(
            "The module has no trainable parameters; call requires_grad_() on those to train."
        )
    if any(p.is_complex() for p in found.values()):
        raise SettingError("The module has complex parameters; store them as pairs of real ones.")
    return found


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Run compiled and scripted code one operation at a time, as `torch.func` needs it."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.jit.optimized_execution(False))
        if "torch._dynamo" in sys.modules:  # if not, nothing is compiled, and it is slow to import
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


class _Originals(dict[str, Tensor]):
    """The user's own parameters, by name. A deep copy shares them, as it shares functions."""

    def __deepcopy__(self, memo: object) -> Self:
        return self


class Model(nn.Module):
    """Copies of a module and a loss, which compute in their own precision until `widen`.

    Attributes:
        shapes: The name and the shape of each trainable parameter, in the order of x.
        start: The module's own parameters, as x.
        maps_clients: Whether `torch.func` can follow the module. If not, clients are looped over.
        maps_rows: Whether `vmap` can follow the loss. If not, rows are looped over too.
    """

    def __init__(self, module: nn.Module, loss: Loss) -> None:
        super().__init__()
        if not callable(loss) or isinstance(loss, type):
            raise SettingTypeError(
                f"loss must be a function of (outputs, targets), such as "
                f"torch.nn.functional.cross_entropy or torch.nn.MSELoss(), not {loss!r}."
            )
        self._originals = _Originals(trainable(module))
        self.shapes = tuple((name, tuple(p.shape)) for name, p in self._originals.items())
        self.start = torch.cat(
            [p.detach().cpu().double().flatten() for p in self._originals.values()]
        )
        # A pruned layer's weight is computed from others, and torch copies no such tensor.
        memo = {id(t): t.detach().clone() for t in tensors(module).values() if t.grad_fn}
        of_a_module = isinstance(getattr(loss, "__self__", loss), nn.Module)
        try:
            self.module = copy.deepcopy(module, memo)
            self.criterion: Loss = copy.deepcopy(loss, memo) if of_a_module else loss
        except (RuntimeError, TypeError) as error:
            raise PluginError(
                f"The module or the loss cannot be copied ({error}); delete the attribute that "
                "holds that."
            ) from error
        for layer in self.modules():
            if isinstance(layer, nn.DataParallel):
                layer.device_ids = []  # it then only calls its module
            elif isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                layer.sparse = False
        # Every place that holds a parameter, each once. `functional_call` can find tied parameters
        # itself, but then fails to restore a layer that the module uses twice.
        names = {
            id(p): name for name, p in self.module.named_parameters() if name in self._originals
        }
        self._places = {
            place: names[id(p)]
            for prefix, layer in self.named_modules()
            for place, p in layer.named_parameters(prefix, recurse=False, remove_duplicate=False)
            if id(p) in names
        }
        self.requires_grad_(False).zero_grad()
        self._narrow: set[torch.dtype] = set()
        self._closed_over: set[str] = set()  # the originals that the user's code has used
        self.maps_clients = self.maps_rows = self._unpickled = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_unpickled": True})

    def widen(self) -> None:
        """Compute in float64 on the CPU from now on, and let go of the originals that are idle."""
        own = {p.dtype for p in self.parameters() if p.is_floating_point()}
        self._narrow = (own | {torch.float32}) - {torch.float64}
        self._originals = _Originals({name: self._originals[name] for name in self._closed_over})
        self.cpu().double()

    @property
    def convex(self) -> bool:
        """Whether the loss is known to be convex: one plain linear layer under a usual loss."""
        inner = self.module
        if type(inner) is nn.Sequential:
            layers = [layer for layer in inner if type(layer) is not nn.Flatten]
            inner = layers[0] if len(layers) == 1 else inner
        usual = any(self.criterion is f or type(self.criterion) is c for f, c in _CONVEX.items())
        altered = any(
            layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
            for layer in self.modules()
        )
        return type(inner) is nn.Linear and usual and not altered

    def unflatten(self, x: Tensor) -> dict[str, Tensor]:
        """Return the parameters that the last axis of `x` holds."""
        parts = x.split([math.prod(shape) for _, shape in self.shapes], -1)
        return {
            name: part.reshape((*x.shape[:-1], *shape))
            for (name, shape), part in zip(self.shapes, parts, strict=True)
        }

    def converted(self, *batch: Tensor) -> list[Tensor]:
        """Return a batch on the module's device, with its real numbers in the module's dtype."""
        like = next(p for p in self.parameters() if p.is_floating_point())
        return [part.to(like if part.is_floating_point() else like.device) for part in batch]

    def outputs(self, x: Tensor, inputs: Tensor) -> Any:
        """Return the module's outputs on a batch."""
        return self._at(x, inputs, lambda outputs: outputs)

    def mean_loss(self, x: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
        """Return the loss of a batch."""
        return self._at(
            x, inputs, lambda outputs: self.criterion(outputs, targets.clone())
        ).reshape(())

    def weighted_loss(self, x: Tensor, inputs: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
        """Return the sum of the rows' losses, each times its share, from one call of the module."""
        return (
            shares * self._at(x, inputs, lambda outputs: self._row_losses(outputs, targets))
        ).sum()

    def gradients(self, loss: Callable[..., Tensor], theta: Tensor, *batches: Tensor) -> Tensor:
        """Return the gradient of `loss` at each row of `theta`, on that row of `batches`."""
        if self.maps_clients:
            return torch.vmap(torch.func.grad(loss))(theta, *batches)
        return torch.stack([autograd(loss, *row) for row in zip(theta, *batches, strict=True)])

    def values(self, loss: Callable[..., Tensor], theta: Tensor, *batches: Tensor) -> Tensor:
        """Return `loss` at each row of `theta`, on that row of `batches`."""

        def value(x: Tensor, *batch: Tensor) -> Tensor:
            # `vmap` can follow a recurrent layer only once autograd has taken it apart.
            result: Tensor = torch.func.vjp(lambda x: loss(x, *batch), x)[0]
            return result

        if self.maps_clients:
            return torch.vmap(value)(theta, *batches)
        with _tracking(theta) as tracked:
            losses = torch.stack([loss(*row) for row in zip(tracked, *batches, strict=True)])
        return losses if theta.requires_grad and torch.is_grad_enabled() else losses.detach()

    def activations(self, inputs: Tensor) -> float:
        """Return how many numbers the module's layers give for each row of `inputs`."""
        sizes: list[int] = []

        def count(layer: nn.Module, given: object, output: object) -> None:
            sizes.append(output.numel() if isinstance(output, Tensor) else 0)

        with contextlib.ExitStack() as stack:
            for layer in self.module.modules():
                if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hooks
                    stack.enter_context(layer.register_forward_hook(count))
            self.outputs(self.start, *self.converted(inputs))
        return sum(sizes) / len(inputs)

    def forward(self, inputs: Tensor, then: Callable[[Any], Tensor], stand_ins: StandIns) -> Tensor:
        """Return `then(outputs)`, so that one `functional_call` covers the module and the loss."""
        with uncompiled(), stand_ins:
            return then(self.module(inputs.clone()))  # a module may overwrite its batch

    def _at(self, x: Tensor, inputs: Tensor, then: Callable[[Any], Tensor]) -> Tensor:
        """Return `then(outputs)`, with x for the parameters, however the code reaches them."""
        copies = dict(self.module.named_parameters())
        values = {name: part.to(copies[name]) for name, part in self.unflatten(x).items()}
        held = [(name, copies[name]) for name in values] + list(self._originals.items())
        stand_ins = StandIns({id(p): values[name] for name, p in held}, self._narrow)
        placed = {place: values[name] for place, name in self._places.items()}
        with attributes_kept(self):
            result: Tensor = torch.func.functional_call(
                self, placed, (inputs, then, stand_ins), tie_weights=False
            )
        used = {name for name, p in self._originals.items() if id(p) in stand_ins.used}
        if self._unpickled and self._closed_over and not used:
            raise PluginError(
                "The loss reads the module from a global variable, which is another module "
                "after pickling; define the loss inside a function, or run without "
                "workers."
            )
        self._closed_over, self._unpickled = self._closed_over | used, False
        return result

    def _row_losses(self, outputs: Any, targets: Tensor) -> Tensor:
        leaves, structure = pytree.tree_flatten((outputs, targets))
        by_row = [place for place, leaf in enumerate(leaves) if _has_rows(leaf, len(targets))]

        def alone(*row: Tensor) -> Tensor:
            # A batch of two copies keeps its axis even if the loss squeezes.
            twice = {
                place: part.expand(2, *part.shape).clone()
                for place, part in zip(by_row, row, strict=True)
            }
            batch = [twice.get(place, leaf) for place, leaf in enumerate(leaves)]
            loss: Tensor = self.criterion(*pytree.tree_unflatten(batch, structure))
            return loss.reshape(())

        stacks = [leaves[place] for place in by_row]
        if self.maps_rows:
            return torch.vmap(alone)(*stacks)
        return torch.stack([alone(*row) for row in zip(*stacks, strict=True)])


def autograd(loss: Callable[..., Tensor], x: Tensor, *batch: Tensor) -> Tensor:
    """Return the gradient by plain autograd, which follows hooks and every autograd function."""
    again = torch.is_grad_enabled() and any(part.requires_grad for part in (x, *batch))
    # A checkpoint would call the module anew after the parameters have been put back.
    with _tracking(x) as tracked, torch.autograd.graph.disable_saved_tensors_hooks(RECOMPUTES):
        value = loss(tracked, *batch)
        return torch.autograd.grad(value, tracked, create_graph=again, materialize_grads=True)[0]


@contextlib.contextmanager
def _tracking(x: Tensor) -> Iterator[Tensor]:
    tracked = x if x.requires_grad and torch.is_grad_enabled() else x.detach().requires_grad_()
    with torch.enable_grad():
        yield tracked


def _has_rows(output: object, rows: int) -> bool:
    """Say whether one of the module's outputs has a row for each input, or is shared by them."""
    if isinstance(output, Tensor) and output.shape[:1] in ((), (rows,)):
        return output.ndim > 0
    if isinstance(output, int | float | str | None):
        return False
    found = (
        f"has shape {tuple(output.shape)}"
        if isinstance(output, Tensor)
        else f"is a {type(output).__name__}"
    )
    raise PluginError(
        f"An output of the module {found}, on a batch of {rows} rows; return only tensors whose "
        "first axis is the rows, alone or in a tuple or a dict."
    )
