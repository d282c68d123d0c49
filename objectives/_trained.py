"""A module's gradients as a training loop computes them: one call of the loss on each batch."""

from collections import defaultdict
from typing import Self

import torch
from torch import Tensor
from torch.func import debug_unwrap
from torch.nn.functional import embedding

from fedbias import RowObjective, SettingError

from ._model import Model


class AsTrained(RowObjective):
    """What `FromModule.as_trained` returns. It asks nothing of the loss but a number for a batch.

    Args:
        exact: The objective that it stands for.
        model: The module and the loss, in their own precision.
        data: The tensors of the inputs and the targets, each with the rows of all clients.
        weight_decay: The factor of the penalty.
    """

    def __init__(
        self, exact: RowObjective, model: Model, data: list[Tensor], weight_decay: float
    ) -> None:
        super().__init__(exact.dim, exact.sizes.tolist())
        self.weights, self.initial_point = exact.weights, exact.initial_point
        self.to(device := exact.sizes.device)
        self.compute_dtype, self.draws_random_numbers = model.dtype, model.random
        self._model, self._data = model.to(device), [part.to(device) for part in data]
        self._exact, self._decay, self._most_rows = exact, weight_decay, int(exact.sizes.max())

    def forward(self, theta: Tensor) -> Tensor:
        """Return the gradients for one batch of all of a client's rows."""
        places = torch.arange(self._most_rows, device=theta.device)
        rows = self.first_row[:, None] + places * (places < self.sizes[:, None])
        return self.short_batch_gradient(theta, rows, self.sizes)

    def batch_gradient(self, theta: Tensor, rows: Tensor) -> Tensor:
        """Return the gradients for batches of one length."""
        # Under `vmap` this copies whole rows, where indexing would gather each number alone.
        batch = [
            embedding(rows, part.reshape(len(part), -1)).reshape(*rows.shape, *part.shape[1:])
            for part in self._data
        ]
        model = self._model
        try:
            gradient = model.gradients(model.mean_loss, theta, *model.converted(batch))
        except ValueError as error:
            if rows.shape[1] > 1:
                raise
            raise SettingError(
                f"The module cannot train on a batch of one row ({error}), as the last of a pass "
                "may be; choose another batch size, or Minibatch, whose batches are all full."
            ) from error
        return gradient.add(theta, alpha=self._decay) if self._decay else gradient

    def short_batch_gradient(self, theta: Tensor, rows: Tensor, lengths: Tensor) -> Tensor:
        """Return the gradients, from one call for the clients of each length."""
        clients = defaultdict(list)
        for client, own in enumerate(lengths):
            # Where clients are sampled, each chain has its own in this place.
            for length in debug_unwrap(own).unique():
                clients[int(length)].append(client)
        if len(clients) == 1:
            return self.batch_gradient(theta, rows[:, : min(clients)])
        total = torch.zeros_like(theta)
        for length, listed in clients.items():
            some = torch.tensor(listed, device=theta.device)
            found = self.batch_gradient(theta[some], rows[some, :length])
            total = total.index_add(0, some, torch.where(lengths[some, None] == length, found, 0))
        return total

    def weighted_gradient(self, theta: Tensor, row_weights: Tensor) -> Tensor:
        """Return the exact objective's gradients, since only a mean over rows has weights."""
        return self._exact.weighted_gradient(theta, row_weights)

    def select(self, clients: Tensor) -> Self:
        """Return the objective of those clients."""
        return self.narrowed(clients, "sizes", "first_row")
