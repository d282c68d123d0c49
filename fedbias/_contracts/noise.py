"""The contract of a noise model, and the base of the additive ones."""

import copy

import torch
from torch import Tensor

from fedbias._base import validate
from fedbias._base.errors import SettingError
from fedbias._base.random.stream import Stream

from .calls import declares, overrides
from .linalg import matvec
from .objective import Objective
from .plugin import Plugin

Shape = tuple[int, ...]


class Noise(Plugin):
    """Turns exact gradients into noisy ones, as a smooth function of random innovations.

    Innovations have mean 0 and variance 1, and are uncorrelated, within a step and between steps.
    A model defines `sample` and `forward`; `AdditiveNoise` and `RowNoise` ask for less. One with
    memory adds `init` and `advance`, and one that correlates a round's steps adds `mix`. One whose
    draws are much smaller than its innovations replaces `sample` by `draw`, `perturb` and
    `accumulate`.

    Attributes:
        symmetric: Whether an innovation and its negative have the same law.
        clients: The number of clients, if the model fixes it.
    """

    symmetric: bool = False
    clients: int | None = None

    def sample(self, stream: Stream, shape: Shape) -> Tensor:
        """Draw innovations of any real dtype, whose trailing axes are `self.shape(...)`."""
        raise NotImplementedError("a noise model must define sample(stream, shape)")

    def forward(self, objective: Objective, theta: Tensor, innovation: Tensor) -> Tensor:
        """Return the noisy gradients at `theta`; both are (clients, dim)."""
        raise NotImplementedError("a noise model must define forward(objective, theta, innovation)")

    def shape(self, objective: Objective, clients: int) -> Shape:
        """Return the shape of one local step's innovations, or refuse the objective."""
        return (clients, objective.dim)

    def tail(self, objective: Objective, chance: float) -> float | None:
        """Optionally return a size that an innovation exceeds with at most this chance.

        A run cannot see values that are rarer than its length. If they are not declared, it must
        allow for any, which takes away much of the precision of `coupled`.
        """
        return None

    def init(self, zero: Tensor) -> Tensor | None:
        """Return the first memory, (clients, ...), given a zero innovation; None if memoryless."""
        return None

    def advance(self, memory: Tensor, innovation: Tensor) -> Tensor:
        """Return the memory one local step later. `forward` receives it as its innovation."""
        raise NotImplementedError("noise with memory must define advance(memory, innovation)")

    def mix(self, objective: Objective, innovations: Tensor) -> Tensor:
        """Optionally combine a round's innovations, (steps, ...), linearly across its steps.

        `forward` receives the result's rows. A model that defines `draw` draws them already mixed,
        and its `accumulate` undoes the mixing.
        """
        return innovations

    def draw(self, stream: Stream, leading: Shape, objective: Objective, clients: int) -> Tensor:
        """Draw what the simulation needs. The last axis of `leading` is a round's steps."""
        return self.sample(stream, (*leading, *self.shape(objective, clients)))

    def perturb(
        self, objective: Objective, theta: Tensor, draw: Tensor, scale: Tensor | None
    ) -> Tensor:
        """Return `forward` for the innovation that `draw` stands for, times `scale` if given."""
        innovation = draw.to(theta.dtype)
        noisy: Tensor = self(objective, theta, innovation if scale is None else scale * innovation)
        return noisy

    def accumulate(self, objective: Objective, total: Tensor, draws: Tensor) -> None:
        """Add to `total`, in place, the innovations of `draws` summed over their first axis."""
        total += draws.sum(0, dtype=total.dtype)

    def select(self, clients: Tensor) -> "Noise | None":
        """Optionally return the noise of some clients, for use on `objective.select(clients)`.

        `clients` is (k,), int64, and may repeat. This runs under `vmap` and while tracing, so it
        may use only tensor operations on `clients`.
        """
        return self if self.clients is None and not overrides(self, Noise, "draw") else None

    def draw_among(
        self, stream: Stream, draws: int, objective: Objective, clients: Tensor
    ) -> Tensor:
        """Draw (*leading, draws, k, ...) for `clients`, (*leading, k), at their cost alone."""
        return self.draw(stream, (*clients.shape[:-1], draws), objective, clients.shape[-1])

    def owners(self, objective: Objective, clients: int) -> Tensor:
        """Return the client that each innovation belongs to. It only makes `predict` faster."""
        shape = self.shape(objective, clients)
        if shape[:1] != (clients,):
            return torch.zeros(shape, dtype=torch.int64, device="cpu")
        return (
            torch.arange(clients, device="cpu").reshape(-1, *[1] * (len(shape) - 1)).expand(shape)
        )


class AdditiveNoise(Noise):
    """Noise that is added to the gradient, whatever the iterate. A subclass defines `sample`.

    Args:
        sigma: The standard deviation of each coordinate.
        covariance: In place of `sigma`: (dim, dim), or (clients, dim, dim). Innovations are
            multiplied by its symmetric square root.
    """

    covariance: Tensor | None
    _root: Tensor | None

    def __init__(self, sigma: float = 1.0, *, covariance: object = None) -> None:
        super().__init__()
        self.sigma = validate.non_negative("sigma", sigma)
        if covariance is not None and self.sigma != 1:
            raise SettingError("Give either sigma or covariance, not both.")
        matrix = None
        if covariance is not None:
            matrix = torch.from_numpy(validate.array("covariance", covariance))
        self.register_buffer("covariance", matrix)
        self.register_buffer("_root", None if matrix is None else _square_root(matrix))
        if self._root is not None and self._root.ndim == 3:
            self.clients = len(self._root)

    def shape(self, objective: Objective, clients: int) -> Shape:
        """Return (clients, dim), if the covariance has the objective's dimension."""
        if self._root is not None and (size := self._root.shape[-1]) != objective.dim:
            raise SettingError(
                f"covariance is {size} by {size}, but the objective has dim={objective.dim}."
            )
        return super().shape(objective, clients)

    def forward(self, objective: Objective, theta: Tensor, innovation: Tensor) -> Tensor:
        """Add the scaled innovations to the exact gradients."""
        exact: Tensor = objective(theta)
        if self._root is None:
            return exact + self.sigma * innovation
        return exact + matvec(self._root, innovation)

    def select(self, clients: Tensor) -> Noise | None:
        """Keep the covariances of `clients`."""
        if self._root is None or self._root.ndim == 2:
            return super().select(clients)
        if not declares(self, "select", "forward", "perturb", "advance", "draw"):
            return None
        light, root = copy.copy(self), self._root.index_select(0, clients)
        vars(light).update(clients=len(clients), _buffers=self._buffers | {"_root": root})
        return light


def _square_root(matrix: Tensor) -> Tensor:
    if matrix.ndim not in (2, 3) or matrix.shape[-1] != matrix.shape[-2] or not matrix.numel():
        raise SettingError(
            f"covariance must be (dim, dim) or (clients, dim, dim), not {tuple(matrix.shape)}."
        )
    slack = 1e-12 * matrix.abs().amax((-2, -1), keepdim=True)
    if ((matrix - matrix.mT).abs() > slack).any():
        raise SettingError("covariance must be symmetric and positive semi-definite.")
    values, vectors = torch.linalg.eigh(matrix)
    if (values < -slack[..., 0]).any():
        raise SettingError(
            f"covariance must be positive semi-definite, but has eigenvalue {values.min():.3g}."
        )
    root: Tensor = (vectors * values.clamp(min=0).sqrt()[..., None, :]) @ vectors.mT
    return root
