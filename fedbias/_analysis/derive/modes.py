"""A round as two linear recursions: that of the clients' mean, and that of a deviation from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import sympy
import torch
from sympy.polys.matrices import DomainMatrix
from torch import Tensor

from fedbias._base.errors import PredictionError
from fedbias._contracts.algorithm import Algorithm, State
from fedbias._contracts.calls import blaming
from fedbias._contracts.round import Round, Step, unrolled

from .exact import Form, Ledger
from .limits import check_size
from .operations import entries, following

SMALL_STEP = 1e-4  # about the step size that a branch on it sees
_MEAN, _DEVIATION = 0, 1

Call = tuple[int, int | None]  # a gradient's step and half


@dataclass(frozen=True)
class Mode:
    """z⁺ = A z + B g and θ = C z + D g: the gradients g are taken at θ, whose last row is x."""

    A: DomainMatrix
    B: DomainMatrix
    C: DomainMatrix
    D: DomainMatrix

    def minimal(self) -> "Mode":
        """Drop what no gradient moves, such as a conserved sum, and what moves no gradient."""
        return self._reachable()._transposed()._reachable()._transposed()

    def _reachable(self) -> "Mode":
        span, pivots = self.B.transpose(), []
        for _ in range(self.A.shape[0]):
            span, pivots = span.vstack(span * self.A.transpose()).rref()
            span = span[: len(pivots), :]
        basis = span[: len(pivots), :].transpose()
        A, B = (m.extract(list(pivots), list(range(m.shape[1]))) for m in (self.A, self.B))
        return Mode(A * basis, B, self.C * basis, self.D)

    def _transposed(self) -> "Mode":
        return Mode(*(m.transpose() for m in (self.A, self.C, self.B, self.D)))


@dataclass(frozen=True)
class Modes:
    """The two recursions, each gradient's step and half, and the tests that the symbols passed."""

    mean: Mode
    deviation: Mode
    calls: list[Call]
    conditions: set[sympy.Rel]


def find_modes(algorithm: Algorithm, ledger: Ledger, clients: int, local_steps: int) -> Modes:
    """Run one round of `algorithm`, whose options `ledger` knows, on variables."""
    tracer = _Tracer(ledger, clients)
    with following(ledger), blaming(algorithm, "forward", f"symbols, at H = {local_steps}"):
        try:
            state, start = tracer.trace(algorithm, local_steps)
        finally:  # an error after such an operation is only its consequence
            ledger.check(type(algorithm).__name__)
    rows: list[list[Form]] = [*state, *tracer.points, [{(0, _MEAN): ledger.field.one}]]
    if start or any(None in form for row in rows for form in row):
        raise PredictionError(
            f"{type(algorithm).__name__} has no exact law, because its state or its round holds a "
            "constant that is not zero at the optimum; use expand or run."
        )
    count, width, modes = len(state), len(rows) - 1, []
    for part in zip(*map(tracer.split, rows), strict=True):
        filled = {index: row for index, row in enumerate(part) if row}
        whole = DomainMatrix(filled, (len(rows), width), ledger.field.to_domain())
        sides = (slice(count), slice(count, None))
        modes.append(Mode(*(whole[down, across] for down in sides for across in sides)).minimal())
    return Modes(modes[_MEAN], modes[_DEVIATION], tracer.calls, ledger.conditions)


class _Tracer:
    """Gives each number of the state, and each gradient, two variables.

    Client i holds the first plus `pattern[i]` times the second. The pattern sums to zero and has no
    symmetry, so only a round that treats all clients alike gives results of the same form.
    """

    def __init__(self, ledger: Ledger, clients: int) -> None:
        self.ledger, self.clients, self.columns = ledger, clients, 0
        self.pattern = [clients * 2**client - (2**clients - 1) for client in range(clients)]
        self.points: list[list[Form]] = []  # at which the clients take each gradient
        self.calls: list[Call] = []

    def trace(self, algorithm: Algorithm, local_steps: int) -> tuple[list[list[Form]], bool]:
        """Return the next state's numbers, x first, and whether any starts away from zero."""
        start, more = (algorithm.init(torch.zeros(1), n * self.clients) for n in (1, 2))
        state: State = {}
        places: list[tuple[str, list[int]]] = []
        for name in sorted(start, key=lambda name: name != "x"):
            shape, flat = start[name].shape, torch.zeros(start[name].numel())
            index = torch.arange(len(flat)).view(shape)
            axes = [axis for axis, size in enumerate(shape) if size != more[name].shape[axis]]
            owned = len(axes) == 1 and shape[axes[0]] == self.clients
            rows = (
                index.movedim(axes[0], -1).reshape(-1, self.clients) if owned else index.view(-1, 1)
            )
            places += [(name, row) for row in rows.tolist()]
            check_size("state", len(places))
            for row in rows:
                flat[row] = self._variable(owned)
            state[name] = flat.view(shape)
        ones, gamma = torch.ones(self.clients, 1), self.ledger.field.gens[0]
        round_ = Round(
            step_size=self.ledger.option(gamma, SMALL_STEP * (1 + self.ledger.random.random())),
            local_steps=local_steps,
            weights=ones / self.clients,
            present=ones.bool(),
            steps=ones * local_steps,
            _shares=ones / self.clients,
            _unequal=False,
            _gradient=self._gradient,
            _loop=unrolled,
            _draws=_NoDraws(self.ledger),
        )
        after = {name: self._forms(value) for name, value in algorithm(state, round_).items()}
        moved = any(entries(list(start.values())))
        return [[after[name][index] for index in row] for name, row in places], moved

    def split(self, forms: Sequence[Form]) -> tuple[Form, Form]:
        """Return the two recursions' rows, given the clients' forms or the server's one."""
        pattern = self.pattern if len(forms) > 1 else [0]
        mean, deviation = (
            {key[0]: value for key, value in forms[0].items() if key[1] == mode}
            for mode in (_MEAN, _DEVIATION)
        )
        deviation = {column: value / (pattern[0] or 1) for column, value in deviation.items()}
        for form, size in zip(forms, pattern, strict=True):
            own = {(column, _DEVIATION): size * v for column, v in deviation.items() if size}
            if form != own | {(column, _MEAN): value for column, value in mean.items()}:
                raise PredictionError(
                    "The round treats its clients differently, as a ring does, so it has no law in "
                    "1/N; expand(clients=...) gives the law at one number of clients."
                )
        return mean, deviation

    def _variable(self, owned: bool) -> Tensor:
        column, field, self.columns = self.columns, self.ledger.field, self.columns + 1
        mean = {(column, _MEAN): field.one}
        forms = [mean | {(column, _DEVIATION): field(size)} for size in self.pattern]
        return torch.tensor([self.ledger.key(form) for form in (forms if owned else [mean])])

    def _gradient(self, theta: Tensor, step: Step, half: int | None) -> Tensor:
        self.points.append(self._forms(theta))
        self.calls.append((int(step), half))
        check_size("gradients", len(self.calls))
        return self._variable(owned=True)[:, None]

    def _forms(self, values: Tensor) -> list[Form]:
        return list(map(self.ledger.form, entries(values)))


class _NoDraws:
    """Notes each of the round's draws as a flaw."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        self._ledger.flaws.append(f"round_.{name}")
        return lambda *arguments: torch.ones(arguments[-1])
