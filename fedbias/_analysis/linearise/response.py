"""W, the x rows of (I − J)⁻¹: as a matrix where that is cheaper, and otherwise by solves."""

import functools
import math

import torch
from torch import Tensor

from fedbias._base.random.probes import Probe

from . import momentum
from .derivative import Derivative
from .krylov import Spectrum
from .linear import Dense, Linear, MatrixFree

# Rows of a rough W for each push, below which making W costs less than a run's marks would.
ROWS_PER_PUSH = 4
COARSEST = 1e-2  # relative error of a rough answer; it leaves 1e-4 of the variance that W removes
_FINEST = 100  # times the accuracy of a solve: the least error that can be told from its own
_BELOW_BEND = 30  # how far below the round's own nonlinearity that error stays, to add no variance


class Response:
    """How steady pushes on the state shift the mean of x. Nothing is solved until it is asked."""

    def __init__(
        self, derivative: Derivative, linear: Linear, spectrum: Spectrum, conserved: Tensor
    ) -> None:
        self._flat, self._derivative, self._linear = derivative.flat, derivative, linear
        self._spectrum, self._conserved = spectrum, conserved

    @property
    def is_dense(self) -> bool:
        """Whether W comes from a factorisation, so that even rough answers are exact."""
        return isinstance(self._linear, Dense)

    @functools.cached_property
    def matrix(self) -> Tensor:
        """W, (dim, size)."""
        picks, linear, conserved = self._picks(), self._linear, self._conserved_part
        rows = None if conserved is None else linear.solve_transposed(picks - conserved)
        if rows is None:
            assert isinstance(linear, MatrixFree)
            times = linear.times_transposed
            rows = self._patient(times, self._patient(times, times(picks)))
        return rows * self._flat.x_scale[:, None]

    def exactly(self, rows: Tensor) -> Tensor:
        """Return W v for each row v, to about the accuracy of a solve."""
        linear, flat = self._linear, self._flat
        if isinstance(linear, Dense) or len(rows) >= flat.dim or "matrix" in vars(self):
            return rows @ self.matrix.mT
        if self._leaks(rows, rows.square().mean(1).sqrt() * self._conserved.norm()):
            rows = self._patient(linear.times, linear.times(rows))  # W ignores a conserved part
        # Where mixing is slow, GMRES magnifies round-off along the directions that J leaves at
        # rest, and no residual shows it. Neither W's own solves nor the heavy ball do.
        found = linear.solve(rows)
        if found is None or self._leaks(found, found[:, : flat.dim].square().mean(1).sqrt()):
            if flat.dim <= len(rows) * math.sqrt(self._spectrum.time):  # its steps, roughly
                return rows @ self.matrix.mT
            found = self._patient(linear.times, rows)
        return flat.x(found)

    def roughly(self, rows: Tensor) -> Tensor:
        """Return about W v for each row v, by one linear map, whatever the rows."""
        linear = self._linear
        if isinstance(linear, Dense):
            return rows @ self.matrix.mT
        if ROWS_PER_PUSH * len(rows) >= self._flat.dim:
            return rows @ self._rough_matrix.mT
        return self._flat.x(self._iteration(linear.times, rows))

    def lasting(self, rows: Tensor) -> Tensor | None:
        """Return the shift of x that stays for ever after each one-off change of the state.

        It is None if nothing is conserved, or if it would take many more solves than rows.
        """
        dear = not self.is_dense and ROWS_PER_PUSH * len(rows) < self._flat.dim
        if dear or not self._conserved.any() or self._conserved_part is None:
            return None
        return rows @ self._conserved_part.mT * self._flat.x_scale

    def bound(self, push: Tensor) -> float:
        """Return about the largest entry of W `push`, without a solve."""
        if isinstance(self._linear, Dense):
            return float((self.matrix @ push).abs().max())
        return float(push.abs().max() * self._flat.x_scale.max()) * (self._spectrum.time + 1)

    def _picks(self) -> Tensor:
        flat, like = self._flat, self._conserved
        return torch.eye(flat.dim, flat.size, dtype=like.dtype, device=like.device)

    @functools.cached_property
    def _conserved_part(self) -> Tensor | None:
        """Of each coordinate of x, (dim, size); None if the solve for it stalls."""
        picks = self._picks()
        return self._linear.split(picks) if self._conserved.any() else 0 * picks

    @functools.cached_property
    def _rough_matrix(self) -> Tensor:
        assert isinstance(self._linear, MatrixFree)
        rows = self._iteration(self._linear.times_transposed, self._picks())
        return rows * self._flat.x_scale[:, None]

    @functools.cached_property
    def _iteration(self) -> momentum.HeavyBall:
        finest = _FINEST * self._linear.accuracy
        return self._designed(min(max(self._bend() / _BELOW_BEND, finest), COARSEST))

    @functools.cached_property
    def _patient(self) -> momentum.HeavyBall:
        return self._designed(self._linear.accuracy)

    def _designed(self, tolerance: float) -> momentum.HeavyBall:
        assert isinstance(self._linear, MatrixFree)
        probe = self._linear.times(self._flat.random(1, Probe.POLYNOMIAL))[0]
        return momentum.design(self._linear.times, self._spectrum, probe, tolerance)

    def _leaks(self, rows: Tensor, sizes: Tensor) -> bool:
        """Say whether a row's conserved part exceeds a solve's error in numbers of `sizes`."""
        slack = _FINEST * self._linear.accuracy * sizes
        return bool(((rows @ self._conserved[0]).abs() > slack).any())

    def _bend(self) -> float:
        """Return what J and G miss of a typical round, over the noise's own effect."""
        flat, derivative, point = self._flat, self._derivative, self._derivative.point
        if flat.dynamics.events:
            return 1.0
        noise, other = flat.sample_noise(2, Probe.BEND)[:, None]
        pushed = derivative.noise(noise)
        state = derivative.noise(other) * math.sqrt(1 + self._spectrum.time / 2)
        missed = flat(point + state, noise) - point - derivative.state(state) - pushed
        return float((missed.norm() / pushed.norm()).nan_to_num(1.0))
