"""An objective given by a torch module, a loss and the clients' examples."""

import itertools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from fedbias import Objective, RowObjective, SettingError, register, validate

from ._backward import trial, verify
from ._blocks import own_blocks
from ._examples import block_size, clients_of, stacked
from ._model import Loss, Model, trainable
from ._shapes import VECTORS

_COPIES = 16  # of each block's parameters and activations, in a pass and its derivative


@register("from_module")
class FromModule(RowObjective):
    """Client c has the loss  loss(module(inputs_c), targets_c) + ½ · weight_decay · |x|².

    x holds the trainable parameters, in the order of `module.parameters()`. The module is copied
    to float64 and left as it is. It is refused unless the copy's gradient is that of its own
    `backward()`. The search for the optimum starts at its parameters.

    Args:
        module: Any module that treats each row of a batch alone and draws no random numbers.
        loss: Maps (outputs, targets) to a plain mean over rows, as `cross_entropy` does.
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
    _inputs: Tensor  # (blocks, block size, ...)
    _targets: Tensor  # (blocks, block size, ...)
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
        size = block_size(self.sizes)
        counts = -(-self.sizes // size)
        blocks, sample = int(counts.sum()), clients[0].read(2)

        def require(per_row: float) -> None:
            held = sum(t.numel() for t in itertools.chain(module.parameters(), module.buffers()))
            per_row += 2 * sum(part[0].numel() for part in sample)
            self.require_memory(
                8.0 * (2 * held + dim * VECTORS + blocks * (_COPIES * dim + size * per_row)),
                f"A model of {dim:,} parameters on {sum(sizes):,} rows",
                "freeze some layers with requires_grad_(False), or use fewer rows",
            )

        require(0)
        self._model = Model(module, loss)
        with trial(sample[0]):
            require(_COPIES / 2 * self._model.activations(sample[0][[0, -1]]))
        self._lay_out(*stacked(clients, size), counts)
        verify(self._model, module, loss, self._inputs.flatten(0, 1), self._targets.flatten(0, 1))
        self.initial_point, self.unique_optimum = self._model.start, self._model.convex
        self.parameter_shapes = self._model.shapes
        self.coordinates = tuple(
            f"{name}[{','.join(map(str, index))}]" if shape else name
            for name, shape in self.parameter_shapes
            for index in itertools.product(*map(range, shape))
        )

    def options(self) -> dict[str, object]:
        """Describe the model and the data's size."""
        weighting = {} if self._weighting == "rows" else {"weights": self._weighting}
        loss = self._model.criterion
        return {
            "module": type(self._model.module),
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
        return self._model.unflatten(x)

    def forward(self, theta: Tensor) -> Tensor:
        """Return the gradients over all rows."""
        return self._gradient(theta, self._shares)

    def weighted_gradient(self, theta: Tensor, row_weights: Tensor) -> Tensor:
        """Return the gradients under the given row weights."""
        placed = row_weights.new_zeros(self._shares.numel()).index_add(0, self._place, row_weights)
        return self._gradient(theta, placed.reshape(self._shares.shape))

    def batch_gradient(self, theta: Tensor, rows: Tensor) -> Tensor:
        """Return the gradients over the given rows alone."""
        places = self._place.index_select(0, rows.flatten())
        batch = [
            part.flatten(0, 1).index_select(0, places).unflatten(0, rows.shape)
            for part in (self._inputs, self._targets)
        ]
        gradient = self._model.gradients(self._model.mean_loss, theta, *batch)
        return gradient.add(theta, alpha=self.weight_decay)

    def loss(self, theta: Tensor) -> Tensor:
        """Return the clients' losses, with the penalty."""
        penalty = self.weight_decay / 2 * theta.square().sum(-1)
        return self._over_blocks(self._model.values, theta, self._shares) + penalty

    def select(self, clients: Tensor) -> Objective:
        """Return the objective of those clients. Its `forward` costs each the largest client."""
        light = self.narrowed(clients, "sizes", "first_row", "_first_block", "_block_count")
        vars(light)["_selected"] = True
        return light

    def _gradient(self, theta: Tensor, shares: Tensor) -> Tensor:
        gradient = self._over_blocks(self._model.gradients, theta, shares)
        return gradient.add(theta, alpha=self.weight_decay)

    def _over_blocks(self, each: Callable[..., Tensor], theta: Tensor, shares: Tensor) -> Tensor:
        """Sum the values or the gradients of the weighted loss over each client's blocks."""
        inputs, targets, owner = self._inputs, self._targets, self._block_owner
        if self._selected:
            blocks, real, owner = own_blocks(
                self._first_block, self._block_count, self._most_blocks
            )
            inputs, targets, shares = (t.index_select(0, blocks) for t in (inputs, targets, shares))
            shares = shares * real[:, None]
        if self._most_blocks == 1:
            return each(self._model.weighted_loss, theta, inputs, targets, shares)
        parts = each(
            self._model.weighted_loss, theta.index_select(0, owner), inputs, targets, shares
        )
        return parts.new_zeros(len(theta), *parts.shape[1:]).index_add(0, owner, parts)

    def _lay_out(self, inputs: Tensor, targets: Tensor, counts: Tensor) -> None:
        first, size = counts.cumsum(0) - counts, inputs.shape[1]
        place = torch.arange(len(self.owner)) + (first * size - self.first_row)[self.owner]
        shares = torch.zeros(len(inputs) * size, dtype=torch.float64)
        shares[place] = 1 / self.sizes[self.owner].double()
        self._most_blocks, self._selected = int(counts.max()), False
        buffers = {
            "_inputs": inputs,
            "_targets": targets,
            "_shares": shares.reshape(-1, size),
            "_block_owner": torch.repeat_interleave(counts),
            "_first_block": first,
            "_block_count": counts,
            "_place": place,
        }
        for name, value in buffers.items():
            self.register_buffer(name, value)


def _client_weights(weights: Any, sizes: list[int], data: object) -> object:
    """Return the weights in the clients' order. A dict of clients gives them labels."""
    if isinstance(weights, str):
        return sizes if validate.choice("weights", weights, ("rows", "equal")) == "rows" else None
    if not (isinstance(data, Mapping) and hasattr(weights, "keys")):
        return weights
    if odd := set(weights.keys()) ^ set(data):
        raise SettingError(f"weights and data must have the same labels; {odd.pop()!r} is in one.")
    return [weights[label] for label in data]
