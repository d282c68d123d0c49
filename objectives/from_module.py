"""An objective given by a torch module, a loss and the clients' examples."""

import copy
import functools
import itertools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils import _pytree as pytree

from fedbias import FedbiasError, Objective, RowObjective, SettingError, register, validate

from ._backward import Checked, verify
from ._blocks import own_blocks
from ._exact import exact, factors, unsteadiness
from ._examples import block_size, clients_of, joined
from ._model import Loss, Model, trainable
from ._shapes import VECTORS
from ._trained import AsTrained

_COPIES = 16  # of each block's parameters and activations, in a pass and its derivative
_CHECKED_VECTORS = 10  # of the size of x, which the check against `backward()` holds
# Numbers in a pass over all rows, past which no optimum is sought: with kinks, and without.
_MOST_KINKED, _MOST_SEARCHED = 2**10, 2**26
_FINITE_RUNS = (
    " Only questions about an optimum, such as those of run and predict, need that: "
    "fedbias.forecast with evaluate= takes this model as it is."
)


class _Given(NamedTuple):
    """The model in its own precision, and its rows. In a tuple, they escape casts to float64."""

    model: Model
    data: list[Tensor]
    checked: Checked


@register("from_module")
class FromModule(RowObjective):
    """Client c has the loss  loss(module(inputs_c), targets_c) + ½ · weight_decay · |x|².

    x holds the trainable parameters, in the order of `module.parameters()`, and begins at their
    values. The module is copied and left as it is. It is refused unless the copy's gradient is that
    of its own `backward()`.

    `forecast`, `tune`, `explain` and `trajectory` train it as a torch loop would, in its own
    precision and mode. The other verbs compute in float64, and need a smooth mean over rows.

    Args:
        module: Any module. The items of a tuple or a dict of inputs are its arguments, if they fit.
        loss: Maps (outputs, targets) to one number, as `cross_entropy` does.
        data: For each client, an (inputs, targets) pair or a Dataset of fixed items; a list,
            or a dict.
        weight_decay: The factor of the penalty, which applies to all of x.
        weights: "rows" (the optimum is that of the pooled data), "equal", or one for each client.

    >>> line = torch.nn.Linear(2, 1)
    >>> data = [(torch.eye(2), torch.ones(2, 1)), (torch.ones(3, 2), torch.zeros(3, 1))]
    >>> FromModule(line, torch.nn.functional.mse_loss, data, weight_decay=0.1).coordinates
    ('weight[0,0]', 'weight[0,1]', 'bias[0]')
    """

    defaults = MappingProxyType({"noise": "minibatch", "local_steps": 10})
    advice = "add or raise the weight decay (weight_decay=0.01, say)"

    # Each client's rows fill whole blocks of one size, so one batched call serves all clients.
    # These, a buffer (blocks, block size, ...) for each tensor of the data and the float64 model
    # are made when they are first needed.
    _model: Model
    _shares: Tensor  # (blocks, block size): 1 over the client's rows, and 0 for padding
    _block_owner: Tensor  # (blocks,)
    _first_block: Tensor  # (clients,)
    _block_count: Tensor  # (clients,)
    _place: Tensor  # (rows,): where each row is, among the blocks' rows

    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(
        self,
        module: torch.nn.Module,
        loss: Loss,
        data: object,
        weight_decay: float = 0.0,
        weights: object = "rows",
    ) -> None:
        dim, clients = sum(p.numel() for p in trainable(module).values()), clients_of(data)
        sizes = [client.size for client in clients]
        super().__init__(dim, sizes, _client_weights(weights, sizes, data))
        self.weight_decay = validate.non_negative("weight_decay", weight_decay)
        self._weighting = weights if isinstance(weights, str) else "given"
        held = sum(t.nbytes for t in itertools.chain(module.parameters(), module.buffers()))
        sample = clients[0].read(2)
        per_row = sum(part[0].nbytes for part in pytree.tree_leaves(sample))
        self._require(held + 8.0 * dim * _CHECKED_VECTORS + 2 * sum(sizes) * per_row)
        rows = joined(clients)
        model, parts = Model(module, loss, rows), pytree.tree_leaves(rows)
        checked = verify(model, module, loss, parts)
        self._given, self._refusal = _Given(model.cpu(), parts, checked), ""
        self.initial_point, self.parameter_shapes = model.start, model.shapes

    @functools.cached_property
    def coordinates(self) -> tuple[str, ...]:  # type: ignore[override]
        """A name for each coordinate, such as "0.weight[2,1]"."""
        return tuple(
            f"{name}[{','.join(index)}]" if shape else name
            for name, shape in self._given.model.shapes
            for index in itertools.product(*(map(str, range(length)) for length in shape))
        )

    @functools.cached_property
    def unique_optimum(self) -> bool:  # type: ignore[override]
        """Whether the module is one linear layer, under a usual loss that is a mean over rows."""
        return self._given.model.convex and not self.search_obstacle

    @functools.cached_property
    def search_obstacle(self) -> str:  # type: ignore[override]
        """Why no optimum should be sought, or ""."""
        model, size = self._given.model, len(self.owner) * self._given.model.row_size
        if unsteadiness(model):
            return self._exact_obstacle()
        if self._given.checked.kinked and size > _MOST_KINKED:
            return (
                "The module has kinks, as ReLU and max pooling do, and a minimum nearly always "
                "lies on some, where no search can find it; use a smooth activation such as GELU, "
                f"or give the point to measure from with optimum=.{_FINITE_RUNS}"
            )
        if model.size(len(self.owner)) > _MOST_SEARCHED:
            return (
                f"A pass over all rows takes over {_MOST_SEARCHED:,} numbers, and the search for "
                "an optimum thousands of passes; use fewer rows, give the outputs of frozen layers "
                f"as the inputs, or give the point to measure from with optimum=.{_FINITE_RUNS}"
            )
        return self._exact_obstacle() or self._symmetry()

    def as_trained(self) -> Objective:
        """Return the objective in the module's own precision, with the loss of each batch."""
        return AsTrained(self, self._given.model, self._given.data, self.weight_decay)

    def for_evaluation(self, x: Tensor) -> torch.nn.Module:
        """Return a module that holds `x`, in eval mode. It shares the objective's frozen weights.

        Running statistics are gathered anew from all clients' rows, as `update_bn` of
        `torch.optim.swa_utils` does for averaged weights.
        """
        return self._given.model.to(self.sizes.device).holding(x, self._given.data)

    def dealt(self, order: Tensor) -> RowObjective:
        """Return a copy in which row k holds the data of row `order[k]`."""
        other, data = copy.copy(self), [part[order.cpu()] for part in self._given.data]
        given = self._given._replace(data=data)
        vars(other).update(_given=given, _buffers=dict(self._buffers), _modules={})
        return other

    def options(self) -> dict[str, object]:
        """Describe the model and the data's size."""
        weighting = {} if self._weighting == "rows" else {"weights": self._weighting}
        loss = self._given.model.criterion
        return {
            "module": type(self._given.model.module),
            "loss": loss if hasattr(loss, "__name__") else type(loss),
            "weight_decay": self.weight_decay,
            "rows": len(self.owner),
            "dim": self.dim,
            **weighting,
        }

    def unflatten(self, vector: object) -> dict[str, Tensor]:
        """Return the named parameters that `vector`, (..., dim), holds: a bias or an optimum, say.

        `module.load_state_dict(parameters, strict=False)` puts them into a module.
        """
        x = vector if isinstance(vector, Tensor) else torch.tensor(vector, dtype=torch.float64)
        if x.shape[-1:] != (self.dim,):
            raise SettingError(
                f"vector must have {self.dim} numbers on its last axis, not shape {tuple(x.shape)}."
            )
        return self._given.model.unflatten(x)

    def forward(self, theta: Tensor) -> Tensor:
        """Return the gradients over all rows."""
        return self._gradient(self._exact(), theta, self._shares)

    def weighted_gradient(self, theta: Tensor, row_weights: Tensor) -> Tensor:
        """Return the gradients under the given row weights."""
        model = self._exact()
        placed = row_weights.new_zeros(self._shares.numel()).index_add(0, self._place, row_weights)
        return self._gradient(model, theta, placed.reshape(self._shares.shape))

    def batch_gradient(self, theta: Tensor, rows: Tensor) -> Tensor:
        """Return the gradients over the given rows alone."""
        model, places = self._exact(), self._place.index_select(0, rows.flatten())
        batch = [
            part.flatten(0, 1).index_select(0, places).unflatten(0, rows.shape)
            for part in self._blocks()
        ]
        return model.gradients(model.mean_loss, theta, *batch).add(theta, alpha=self.weight_decay)

    def loss(self, theta: Tensor) -> Tensor:
        """Return the clients' losses, with the penalty."""
        penalty = self.weight_decay / 2 * theta.square().sum(-1)
        return self._over_blocks(self._exact().values, theta, self._shares) + penalty

    def select(self, clients: Tensor) -> Objective:
        """Return the objective of those clients. Its `forward` costs each the largest client."""
        self._exact()
        light = self.narrowed(clients, "sizes", "first_row", "_first_block", "_block_count")
        vars(light)["_selected"] = True
        return light

    def _require(self, size: float) -> None:
        self.require_memory(
            size,
            f"A model of {self.dim:,} parameters on {len(self.owner):,} rows",
            "freeze some layers with requires_grad_(False), or use fewer rows",
        )

    def _exact(self) -> Model:
        """Return the model as a mean over rows in float64, or refuse."""
        if obstacle := self._exact_obstacle():
            raise SettingError(obstacle)
        return self._model

    def _exact_obstacle(self) -> str:
        """Make the float64 model and its blocks, once; or return why that cannot be done."""
        if not (self._refusal or "_model" in self._modules):
            # The first call may come from within `vmap` or `grad`, which must not see the checks.
            with (
                temporarily_clear_interpreter_stack(),
                torch.inference_mode(False),
                torch.no_grad(),
            ):
                try:
                    self._lay_out()
                except FedbiasError as error:
                    self._refusal = str(error)
        return self._refusal and self._refusal + _FINITE_RUNS

    def _symmetry(self) -> str:
        """Return why a product of two parameters, as in LoRA, leaves no unique minimiser; or ""."""
        shapes = dict(self._model.shapes)
        for pair in factors(self._model, self._given.checked, self._given.data):
            # Weight decay fixes the factors' scales, but those of a matrix can still be rotated.
            rotates = all(len(shapes[name]) == 2 and min(shapes[name]) > 1 for name in pair)
            if rotates or not self.weight_decay:
                return (
                    f"The module has no unique minimiser: it has a symmetry, since {pair[0]!r} and "
                    f"{pair[1]!r} count only as a product. Use fedbias.forecast, with evaluate= "
                    "or with any minimiser as optimum=."
                )
        return ""

    def _gradient(self, model: Model, theta: Tensor, shares: Tensor) -> Tensor:
        return self._over_blocks(model.gradients, theta, shares).add(theta, alpha=self.weight_decay)

    def _blocks(self) -> list[Tensor]:
        return [getattr(self, f"_part{number}") for number in range(len(self._given.data))]

    def _over_blocks(self, each: Callable[..., Tensor], theta: Tensor, shares: Tensor) -> Tensor:
        """Sum the values or the gradients of the weighted loss over each client's blocks."""
        batch, owner = self._blocks(), self._block_owner
        if self._selected:
            blocks, real, owner = own_blocks(
                self._first_block, self._block_count, self._most_blocks
            )
            shares, *batch = (t.index_select(0, blocks) for t in (shares, *batch))
            shares = shares * real[:, None]
        if self._most_blocks == 1:
            return each(self._model.weighted_loss, theta, shares, *batch)
        parts = each(self._model.weighted_loss, theta.index_select(0, owner), shares, *batch)
        return parts.new_zeros(len(theta), *parts.shape[1:]).index_add(0, owner, parts)

    def _lay_out(self) -> None:
        (own, data, checked), device = self._given, self.sizes.device
        if reason := unsteadiness(own):
            raise SettingError(reason)
        sizes, first_row, owner = (t.cpu() for t in (self.sizes, self.first_row, self.owner))
        size = block_size(sizes)
        counts = -(-sizes // size)
        per_row = 2 * sum(part[0].numel() for part in data) + _COPIES / 2 * own.row_size
        per_block = _COPIES * self.dim + size * per_row
        self._require(8.0 * (2 * own.size(0) + self.dim * VECTORS + int(counts.sum()) * per_block))
        model, first = exact(own.cpu(), checked, data), counts.cumsum(0) - counts
        own.to(device)
        place = torch.arange(len(owner)) + (first * size - first_row)[owner]
        shares = torch.zeros(int(counts.sum()) * size, dtype=torch.float64)
        shares[place] = 1 / sizes[owner].double()
        rows = ((shares > 0).cumsum(0) - 1).reshape(-1, size)  # a client's last row pads its blocks
        self._most_blocks, self._selected = int(counts.max()), False
        buffers = {f"_part{k}": part[rows] for k, part in enumerate(model.converted(data))} | {
            "_shares": shares.reshape(-1, size),
            "_block_owner": torch.repeat_interleave(counts),
            "_first_block": first,
            "_block_count": counts,
            "_place": place,
        }
        for name, value in buffers.items():
            self.register_buffer(name, value.to(device))
        self._model = model.to(device)


def _client_weights(weights: Any, sizes: list[int], data: object) -> object:
    """Return the weights in the clients' order. A dict of clients gives them labels."""
    if isinstance(weights, str):
        return sizes if validate.choice("weights", weights, ("rows", "equal")) == "rows" else None
    if not (isinstance(data, Mapping) and hasattr(weights, "keys")):
        return weights
    if odd := set(weights.keys()) ^ set(data):
        raise SettingError(f"weights and data must have the same labels; {odd.pop()!r} is in one.")
    return [weights[label] for label in data]
