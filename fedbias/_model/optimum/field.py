"""The clients' gradients at a common point, and the Jacobian H of their mean."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from fedbias._base.random.stream import Stream
from fedbias._base.validate import EPS
from fedbias._contracts.calls import blaming
from fedbias._contracts.objective import Objective
from fedbias._numerics.derivatives import DOUBLE_ACCURACY, ROW_BY_ROW, Autograd, differences
from fedbias._numerics.krylov import Eigenvalues, Product
from fedbias._numerics.linear import LARGEST_DENSE, Dense, MatrixFree, Operator, Solver
from fedbias._numerics.round_off import measure_round_off

_PROBES = 70  # the stream of the search's random directions
_STORED = 2**22  # numbers that all the clients' Hessians together may hold
_SMALL = 64  # coordinates, for which H is formed: a rough solve rarely takes more products
_POWER_STEPS = 24  # they come within a few percent of the largest eigenvalue

# A difference first tries a step that suits coordinates of order 1, unless x is so large that the
# step would have fewer than six digits.
_FIRST_STEP, _SMALLEST_FIRST_STEP = 1e-6, 1e-10  # in the units of x; relative to x
_DECADES = sorted(range(-9, 10), key=abs)  # by which that step is then lengthened and shortened
_AGREEMENT = 1e-3  # relative: two secants this close are neither round-off nor bent
_DIFFERENCES_ACCURACY = 1e-8

_ASIDE = 0.05  # of x or 1: gradients at a root are small differences of larger terms
_DOUBLE = 1e-11  # relative round-off that double precision and some cancellation can explain

# Ratios between the sizes of H's rows, past which they are evened out: for a Krylov space to
# converge, and for the eigenvalues of a matrix that is not symmetric to keep their digits.
_UNEVEN_FOR_PRODUCTS, _UNEVEN = 1e5, 1e8
_SINGULAR = 1e-13  # relative: an eigenvalue of the evened H that cannot be told from zero
_CLEAR = (
    1e4  # times the accuracy of a product: a negative eigenvalue, or an asymmetry, that is real
)


class Field:
    """The weighted mean of the clients' gradients, which need not be the gradient of anything.

    Attributes:
        penalty: A weight decay that is added to the objective.
        passes: The gradients, and the products with their derivative, that have been computed.
        obstacle: Why autograd could not be used, if it could not.
    """

    def __init__(self, objective: Objective, device: torch.device, penalty: float = 0.0) -> None:
        self.objective, self.dim, self.penalty = objective, objective.dim, penalty
        # Identical clients need one row; a second shows whether they are identical.
        self.rows = objective.clients or 2
        equal = torch.full((self.rows,), 1 / self.rows, dtype=torch.float64, device=device)
        self.weights = equal if objective.weights is None else objective.weights
        self.stream = Stream(0, _PROBES, device=device)
        self.passes, self.obstacle, self._doubted = 0, "", False

    def __call__(self, x: Tensor) -> Tensor:
        """Return the mean gradient at `x`."""
        return self.weights @ self.each(x)

    def each(self, x: Tensor) -> Tensor:
        """Return the clients' gradients at `x`, which is (dim,) or (rows, dim)."""
        self.passes += 1
        with torch.no_grad(), blaming(self.objective, "forward"):
            return self._gradients(x.expand(self.rows, -1).clone())

    def signs(self) -> Tensor:
        """Return a random direction whose entries have either sign, and a size from ½ to 1."""
        return self.stream.signs((self.dim,)) * (1 + self.stream.uniform((self.dim,))) / 2

    def hessians(self, x: Tensor) -> Iterator["Hessian"]:
        """Yield H at `x` by each way to differentiate, best first. Any may be wrong."""
        theta = x.repeat(self.rows, 1)
        if self.dim <= LARGEST_DENSE and self.rows * self.dim**2 <= _STORED and not self.penalty:
            with torch.no_grad(), blaming(self.objective, "curvature"):
                declared = self.objective.curvature(theta)
            if declared is not None and declared.isfinite().all():
                yield Hessian(self, x, lambda v: (declared @ v[..., None])[..., 0], stored=declared)
        if (traced := self._traced(theta)) is not None:
            yield Hessian(self, x, lambda vectors: traced(vectors[None])[0])
        yield Hessian(self, x, _Secants(self, x), _DIFFERENCES_ACCURACY)

    def hessian(self, x: Tensor, proven: bool = False) -> "Hessian":
        """Return the first H that the gradient bears out, or else the last.

        If the caller has just seen the last one work, it is `proven`, and need not be tested again.
        """
        for hessian in self.hessians(x):
            if (proven and not self._doubted) or hessian.is_borne_out:
                break
            self._doubted = True
        return hessian

    def precision(self, x: Tensor) -> float:
        """Return the relative round-off of the gradients near `x`; EPS for double precision's."""
        unit = _ASIDE * x.abs().clamp(min=1) * self.signs().abs()
        near, far = self.each(x + unit), self.each(x + 2 * unit)
        terms = (far.abs() + (far - near).abs() * (2 + x.abs() / unit)).nan_to_num(0, 0, 0)

        def relative(moves: Tensor) -> Tensor:
            return torch.stack([(self.each(x + unit * u) / terms)[terms > 0] for u in moves])

        if not terms.any():
            return EPS
        typical = float(measure_round_off(relative, torch.zeros_like(x), 1.0).median())
        return typical if typical > _DOUBLE else EPS

    def _gradients(self, theta: Tensor) -> Tensor:
        gradients: Tensor = self.objective(theta)
        return gradients + self.penalty * theta if self.penalty else gradients

    def _traced(self, theta: Tensor) -> Operator | None:
        try:
            traced = Autograd(self._gradients, theta)
            product = traced.operator(0, ROW_BY_ROW)
            if product(self.signs().expand_as(theta)[None]).isfinite().all():
                return product
            self.obstacle = "its derivative by autograd is NaN or infinite"
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError) as error:  # the same call works without autograd
            reason = (str(error).splitlines() or [""])[0].rstrip(".")
            self.obstacle = f"autograd cannot follow it ({reason})"
        return None


class _Secants:
    """The clients' products by central differences, with a step that is found for each."""

    def __init__(self, field: Field, x: Tensor) -> None:
        self._secants, self._x = functools.partial(differences, field.each, x), x
        # Shorter steps than this would not see what a plugin computes in single precision.
        self._least = max(_FIRST_STEP, 1e4 * min(field.precision(x), 1e-6))
        self._decade = 0  # that served last, and is tried first

    def __call__(self, vectors: Tensor) -> Tensor:
        """Return H v for each client. Where no step gives a steady secant, the first one's."""
        if not vectors.any():
            return 0 * vectors
        size = float((self._x * vectors).abs().max() / vectors.abs().max())
        first = max(self._least, _SMALLEST_FIRST_STEP * size)
        # Along an axis, the last coordinate's step says nothing about this one's.
        for decade in [self._decade] * (int(vectors[0].count_nonzero()) > 1) + _DECADES:
            step = first * 10.0**decade
            # An irrational ratio keeps the stairs of a rounded function from lining up.
            long, short = (self._secants(h, vectors) for h in (step, step / torch.e))
            if (long - short).norm() < _AGREEMENT * long.norm():
                self._decade = decade
                return long
        return self._secants(first, vectors)


class Hessian:
    """H at the point `x`. It is solved with as L H R, where diagonal L and R even out its entries.

    Args:
        products: Takes a vector for each client, and multiplies it by that client's Jacobian.
        accuracy: Of a product, relative.
        stored: Those Jacobians, if they are at hand.
    """

    def __init__(
        self,
        field: Field,
        x: Tensor,
        products: Product,
        accuracy: float = DOUBLE_ACCURACY,
        stored: Tensor | None = None,
    ) -> None:
        self.field, self.x, self.accuracy = field, x, accuracy
        self._products, self._stored = products, stored
        self.is_small = field.dim <= _SMALL or stored is not None

    def __call__(self, vector: Tensor) -> Tensor:
        """Return H `vector`."""
        return self.field.weights @ self._each(vector)

    @functools.cached_property
    def matrix(self) -> Tensor:
        """H, which takes a product for each coordinate."""
        if self._stored is not None:
            mean: Tensor = torch.tensordot(self.field.weights, self._stored, 1)
            return mean
        return torch.stack(list(map(self, self._identity())), 1)

    @functools.cached_property
    def is_borne_out(self) -> bool:
        """Whether the gradient changes as H says, to a tenth, over one of a few lengths."""
        field, x = self.field, self.x
        slope = self(direction := field.signs() * x.abs().clamp(min=1))
        secants = (
            (field(x + h * direction) - field(x - h * direction)) / (2 * h)
            for h in (1e-4, 1e-7, 1e-10)
        )
        return any((secant - slope).norm() <= 0.1 * slope.norm() for secant in secants)

    @property
    def is_symmetric(self) -> bool:
        """Whether H is, as that of a loss is."""
        u, v = self.field.signs(), self.field.signs()
        one, other = u * self(v), v * self(u)
        return bool((one - other).sum().abs() <= _CLEAR * self.accuracy * one.abs().sum())

    @property
    def is_regular(self) -> bool:
        """Whether H can be told from a singular matrix."""
        sizes, solver = abs(self._eigenvalues), self._evened[1]
        least = max(solver.accuracy, _SINGULAR) * sizes.max()
        return not solver.is_singular and bool(sizes.min() > least)

    @property
    def bends_down(self) -> bool:
        """Whether descent leaves this point in some direction."""
        values = self._eigenvalues
        return bool(values.real.min() < -_CLEAR * self.accuracy * abs(values).max())

    @property
    def units(self) -> tuple[Tensor, Tensor]:
        """The diagonals of L and R."""
        return self._evened[0], self._evened[2]

    def solve(self, push: Tensor, tolerance: float) -> Tensor | None:
        """Return H⁻¹ `push`, leaving `tolerance` of it at most; None if the solve stalls."""
        left, solver, right = self._evened
        found = solver.solve((left * push)[None], tolerance * float((left * push).norm()))
        return None if found is None else right * found[0]

    def displacement(self, noise: Tensor) -> Tensor:
        """Bound how far an error of `noise` in the gradient moves each coordinate of its root."""
        left, solver, right = self._evened
        return right * solver.bound(left * noise, float(abs(self._eigenvalues).min()))

    def round_off(self, sizes: Tensor, each: Tensor) -> Tensor:
        """Return what double precision must leave in the mean of `each`, at an x of `sizes`."""
        terms = self.field.weights @ each.abs()
        if self.is_small:
            return EPS * (terms + self.matrix.abs() @ sizes)
        # Among so many coordinates, some always have several times the usual round-off.
        left, terms = self.units[0], terms + self(sizes * self.field.signs()).abs()
        return 4 * EPS * (left * terms).max() / left

    def smallest_curvature(self) -> float:
        """Return the least modulus of H's eigenvalues, or for a large H perhaps a bound below."""
        left, solver, right = self._evened
        if self.is_small and (inverse := solver.solve(left.diag())) is not None:
            # The small eigenvalues of an uneven matrix are the large, and accurate, of its inverse.
            return 1 / float(torch.linalg.eigvals(inverse * right).abs().max())
        return float(abs(self._eigenvalues).min() / (left * right).max())

    def largest_curvature(self) -> float:
        """Return the most that any client's Jacobian stretches a vector.

        Unless the matrices are small, power iteration on all clients at once nears it from below.
        """
        field, matrices = self.field, self._stored
        if matrices is None and self.is_small and field.rows * field.dim**2 <= _STORED:
            matrices = torch.stack(list(map(self._each, self._identity())), -1)
        if matrices is not None:
            bounds = torch.linalg.matrix_norm(matrices)
            least = torch.linalg.matrix_norm(matrices[bounds.argmax()], 2)
            return float(torch.linalg.matrix_norm(matrices[bounds >= least / 2], 2).max())
        vectors, largest = field.signs(), 0.0
        for _ in range(_POWER_STEPS):
            vectors = self._each(torch.nn.functional.normalize(vectors, dim=-1, eps=1e-300))
            largest = max(largest, float(vectors.norm(dim=1).max()))
        return largest

    def _identity(self) -> Tensor:
        return torch.ones_like(self.x).diag()

    def _each(self, vectors: Tensor) -> Tensor:
        self.field.passes += 1
        return self._products(vectors.expand(self.field.rows, -1)).nan_to_num(0, 0, 0)

    @functools.cached_property
    def _eigenvalues(self) -> Eigenvalues:
        return self._evened[1].eigenvalues(self.field.stream.normal((self.field.dim,)))

    @functools.cached_property
    def _evened(self) -> tuple[Tensor, Solver, Tensor]:
        """L, the solver for L H R, and R."""
        if self.is_small:
            left, right = _units_of_matrix(self.matrix, self.accuracy)
            evened = (left[:, None] * self.matrix * right).nan_to_num(0, 0, 0)
            return left, Dense(Operator.of(evened, EPS), self.x), right
        units = torch.ones_like(self.x)

        def times(rows: Tensor) -> Tensor:
            return torch.stack([units * self(units * row) for row in rows])

        def row_sizes(probes: int) -> Tensor:
            return times(torch.stack([self.field.signs() for _ in range(probes)])).abs().amax(0)

        if _unevenness(sizes := row_sizes(2)) > _UNEVEN_FOR_PRODUCTS:
            for _ in range(10):  # each pass about halves the logarithm of the ratio
                units = units * torch.where(sizes > 0, sizes.rsqrt(), 1.0)
                sizes = row_sizes(3)
        return units, MatrixFree(Operator(times, None, self.accuracy)), units


def _units_of_matrix(matrix: Tensor, accuracy: float) -> tuple[Tensor, Tensor]:
    """Return L and R, which keep a coordinate in odd units from looking flat."""
    sizes = torch.where(matrix.diagonal() != 0, matrix.diagonal().abs(), matrix.abs().amax(1))
    units = torch.where(sizes > 1e-300, sizes.rsqrt(), 1.0)
    if ((matrix - matrix.mT).abs() * units.outer(units) <= _CLEAR * accuracy).all():
        return units, units
    from scipy.linalg import matrix_balance

    # Without symmetry, only a similarity is sure to keep the signs of the eigenvalues.
    units = units if _unevenness(sizes) > _UNEVEN else units.min().expand_as(units)
    evened = (units[:, None] * matrix * units).nan_to_num(0, 0, 0).cpu().numpy()
    balance = units.new_tensor(matrix_balance(evened, permute=False, separate=True)[1][0])
    return units / balance, units * balance


def _unevenness(sizes: Tensor) -> float:
    """Return the ratio of the largest size to the smallest that is not zero."""
    return float(sizes.max() / sizes[sizes > 0].min()) if sizes.any() else 1.0
