"""An objective given by a function for its gradient."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedbias import Objective, SettingTypeError, register

from . import _shapes


@register("from_gradient")
class FromGradient(Objective):
    """Any field of directions; it need not be the gradient of anything.

    Args:
        fn: Maps (clients, dim) to (clients, dim), row by row. A torch module, or a method of one,
            runs as a float64 copy.
        dim: The number of coordinates.
        clients: The number of clients, if `fn` treats its rows differently.
        weights: The clients' weights; equal by default.

    >>> import fedbias, torch
    >>> field = FromGradient(lambda theta: theta.exp() - 2, 1)
    >>> fedbias.predict(objective=field, noise="none").optimum.round(3)  # log 2
    array([0.693])
    """

    def __init__(
        self,
        fn: Callable[[Tensor], Tensor],
        dim: int,
        clients: int | None = None,
        weights: object = None,
    ) -> None:
        super().__init__(dim, clients, weights)
        _shapes.require_room(self.dim)
        if not callable(fn):
            raise SettingTypeError(f"fn must be a function, not {fn!r}.")
        self.fn = fn
        # Registering a method's module lets the engine copy it to float64 and to the device.
        if isinstance(owner := getattr(fn, "__self__", None), torch.nn.Module):
            self._owner = owner

    def forward(self, theta: Tensor) -> Tensor:
        """Return `fn(theta)`."""
        value: Tensor | np.ndarray = self.fn(theta)
        return torch.tensor(value, device=theta.device) if isinstance(value, np.ndarray) else value
