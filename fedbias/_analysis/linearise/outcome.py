"""What linearising a round can find. Each `reason` is a clause, which `steady_state` words."""

from dataclasses import dataclass

from torch import Tensor

from .derivative import Derivative
from .linear import Linear
from .response import Response


@dataclass(frozen=True)
class Linearisation:
    """A stable fixed point, and the round's derivative there, in the units of `FlatRound`."""

    point: Tensor
    derivative: Derivative
    linear: Linear
    responder: Response
    conserved: (
        Tensor  # the conserved part of each coordinate of x if J is dense, and of one mixture
    )
    mixing_time: float  # rounds in which a disturbance falls by a factor e; at least 1
    round_off: float  # in the fixed point's x

    @property
    def response(self) -> Tensor:
        """W, (dim, size). For a large state its first use takes a solve for each row."""
        return self.responder.matrix

    def respond(self, pushes: Tensor, rough: bool = False) -> Tensor:
        """Return W v, (..., dim), for each steady push v, (..., size): its shift of x's mean.

        A `rough` answer is far cheaper for a large state. It is still exactly linear in v, so it
        serves wherever v has mean zero.
        """
        rows = pushes.reshape(-1, pushes.shape[-1])
        shifts = self.responder.roughly(rows) if rough else self.responder.exactly(rows)
        return shifts.unflatten(0, pushes.shape[:-1]) if pushes.ndim > 1 else shifts[0]

    def leak(self, changes: Tensor) -> Tensor:
        """Return what `changes`, (..., size), do to what is conserved: x's part, then one more.

        For a large state, one random mixture stands for them all.
        """
        leaks = changes @ self.conserved.mT
        return leaks.expand(*changes.shape[:-1], self.derivative.flat.dim + 1)


@dataclass(frozen=True)
class Unstable:
    """Small disturbances do not die out, or no fixed point is found for them to disturb.

    Attributes:
        certain: Whether that holds with the noise on too. Otherwise the noise, or a bend far from
            the fixed point, may still keep the iterates stationary.
        stable_mean: The fixed point, if only the second moment is unstable there.
    """

    reason: str
    certain: bool = False
    stable_mean: Tensor | None = None


@dataclass(frozen=True)
class NotSmooth:
    """The round has no derivative that can be found."""

    reason: str


@dataclass(frozen=True)
class Unresolved:
    """The solves with I − J do not converge, so nothing is known."""

    reason: str = "the round's linearisation is too ill-conditioned to be solved"


Obstacle = Unstable | NotSmooth | Unresolved
Outcome = Linearisation | Obstacle
