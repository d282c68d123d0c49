"""`fedbias.derive`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from sympy.polys.fields import FracElement, FracField

from fedbias._base import validate
from fedbias._base.errors import FedbiasError, PredictionError, SettingError, SettingTypeError
from fedbias._base.settings import DeriveSettings, FederationSettings, takes
from fedbias._base.threads import engine_access
from fedbias._contracts import registry
from fedbias._model.resolve import resolve
from fedbias._model.round.preflight import prepare
from fedbias._results.base import versions
from fedbias._results.exact_law import SYMBOLS, ExactLaw
from fedbias._results.formula import to_tree

from .exact import Ledger
from .interpolate import interpolate
from .limits import Budget, check_size
from .modes import SMALL_STEP, Modes, find_modes
from .options import Recipe
from .stationary import stationary

_MOST_ORDER = 4
_FEW, _MANY = 2, 12  # clients: the round is derived with the first, and confirmed with the second
_TRIAL_STEPS = 4
_ASIDE = 1e-4  # about how far from an option's value its symbol's branches are decided


@takes(DeriveSettings)
def derive(settings: DeriveSettings) -> ExactLaw:
    """Derive the bias law as an exact formula, from the algorithm's own round.

    The clients are scalar and identical, with f′(x) = a x + τ x²/2 and noise of variance σ², and
    all take part. The round must be linear in its gradients, and treat all clients alike.

    >>> law = derive("fedprox", symbols=["mu"])
    >>> law.coefficient(2, 0), law.drift
    (-sigma**2*tau*(H - 1)/(4*a), cov*gamma*(H - 1)/(2*a))

    Raises:
        PredictionError: If the round is not of that kind or not stable, if the law is not rational
            in H and `local_steps` is not given, or if the derivation grows past a limit.
    """
    algorithm = registry.resolve("algorithm", settings.algorithm)
    order = validate.count("order", settings.order, maximum=_MOST_ORDER)
    steps = None if str(settings.local_steps) in ("None", "H") else settings.local_steps
    steps = steps if steps is None else validate.count("local_steps", steps)
    check_size("gradients", steps or 0)
    if algorithm.clients is not None:
        raise PredictionError(
            f"{type(algorithm).__name__} fixes the number of clients, so it has no law in 1/N; "
            "expand gives the law at that number."
        )
    with engine_access():
        recipe = Recipe(algorithm)
        # This refuses a plugin that breaks its contract, in the words of every other verb.
        trial = FederationSettings(
            algorithm=algorithm, clients=_MANY, local_steps=steps or _TRIAL_STEPS
        )
        prepare(resolve(trial), SMALL_STEP, torch.zeros(1, dtype=torch.float64))
        derivation = _Derivation(recipe, _names(settings.symbols, recipe), order, steps)
        mean, deviation, drift = derivation.run()
    gamma, tau, sigma, cov = sympy.symbols("gamma tau sigma cov")
    coefficients = [
        [
            to_tree(sympy.factor(tau * sigma**2 * v.as_expr() / 2))
            for v in derivation.in_clients(*pair)
        ]
        for pair in zip(mean, deviation, strict=True)
    ]
    leading = next((cov * gamma**j * v.as_expr() for j, v in enumerate(drift) if v), 0)
    return ExactLaw(
        _coefficients=coefficients,
        _drift=to_tree(sympy.factor(leading)),
        _conditions=[to_tree(each) for each in sorted(derivation.conditions, key=str)],
        _spared=derivation.spared,
        settings={
            "algorithm": registry.label(algorithm),
            "symbols": list(map(str, derivation.symbols.values())),
            "order": order,
            "local_steps": steps or "H",
        },
        versions=versions() | {"sympy": sympy.__version__},
    )


def _names(given: Any, recipe: Recipe) -> list[str]:
    texts = [given] if isinstance(given, str) else () if given is None else given
    if not isinstance(texts, Sequence | set) or not all(isinstance(t, str) for t in texts):
        raise SettingTypeError(f"symbols must be a list of the options' names, not {given!r}.")
    names = [name.strip() for text in texts for name in text.split(",")]
    if names and not recipe.numbers:
        raise SettingError("The algorithm has no numeric option to make a symbol of.")
    return [validate.choice("A symbol", name, [*recipe.numbers]) for name in dict.fromkeys(names)]


class _Derivation:
    """The law at whole values of H, of N and of the options that count; and its interpolation."""

    def __init__(self, recipe: Recipe, names: list[str], order: int, steps: int | None) -> None:
        self.recipe, self.order, self.steps = recipe, order, steps
        own = [f"option_{name}" if name in SYMBOLS else name for name in names]
        self.field = FracField([sympy.Symbol(s) for s in ("gamma", "a", "H", "N", *own)], sympy.ZZ)
        self.H, self.N, *options = self.field.gens[2:]
        self.symbols = dict(zip(names, options, strict=True))
        self.budget, self.spared = Budget(max(order + 1, 3)), 2
        self.conditions: set[sympy.Rel] = set()
        # A little below the given value, or else above: an option may be at the end of its range.
        self.sides = dict.fromkeys(names, -1)

    def run(self) -> list[list[FracElement]]:
        """Return the coefficients of `Stationary`, as functions of all the symbols."""
        trial = {self.H: self.steps or _TRIAL_STEPS, self.N: _MANY}
        counts = [symbol for name, symbol in self.symbols.items() if self._counts(name, trial)]
        trial |= {s: self.recipe.numbers[name] for name, s in self.symbols.items() if s in counts}
        many, few = self._modes(trial), self._modes(trial | {self.N: _FEW})
        if (many.mean, many.deviation, many.calls) != (few.mean, few.deviation, few.calls):
            counts.append(self.N)
        found = self._values(trial | {self.N: _FEW}, counts + [self.H] * (self.steps is None))
        size = self.order + 1
        return [found[start : start + size] for start in range(0, 3 * size, size)]

    def in_clients(self, mean: FracElement, deviation: FracElement) -> Iterator[FracElement]:
        """Yield the coefficients of 1, 1/N, … in mean / N + deviation (1 − 1/N)."""
        rest, at = deviation + (mean - deviation) / self.N, self.N.numer
        for _ in range(self.order + 1):
            degree = rest.denom.degree(at)
            if rest.numer.degree(at) > degree:
                raise PredictionError("The bias has no series in 1/N: it grows with the clients.")
            limit = rest.new(*(part.coeff_wrt(at, degree) for part in (rest.numer, rest.denom)))
            yield limit
            rest = (rest - limit) * self.N

    def _values(self, at: Mapping[FracElement, int], free: list[FracElement]) -> list[FracElement]:
        if not free:
            modes = self._modes(at)
            near = {s.as_expr(): self._near(name, 0.5) for name, s in self.symbols.items()}
            found = stationary(modes, self.order, near, self.budget)
            self.conditions |= modes.conditions
            self.spared = min(self.spared, found.spared)
            return [*found.mean, *found.deviation, *found.drift]
        count, first = free[0], _FEW if free[0] == self.N else 1
        if self._fails({**at, count: first}):
            first += 1  # as a round does that divides by H − 1
        advice = {
            self.H: "Give local_steps a number to get the exact law at that number.",
            self.N: "expand(clients=...) gives the law at one number of clients.",
        }.get(count, "Leave it out of symbols to get the law at its given value.")
        formulas, least = interpolate(
            lambda value: self._values({**at, count: value}, free[1:]),
            count,
            first,
            self.order + 3,
            advice,
        )
        if least > 1:
            self.conditions.add(count.as_expr() >= least)
        return formulas

    def _modes(self, at: Mapping[FracElement, int]) -> Modes:
        """Trace the round, with the symbols that are not in `at`."""
        ledger = Ledger(self.field, self.budget)
        replaced = {
            name: at[s] if s in at else ledger.option(s, self._near(name, ledger.random.random()))
            for name, s in self.symbols.items()
        }
        return find_modes(self.recipe.build(ledger, replaced), ledger, at[self.N], at[self.H])

    def _near(self, name: str, share: float) -> float:
        value, step = float(self.recipe.numbers[name]), _ASIDE * (1 + share)
        return value * (1 + self.sides[name] * step) if value else -self.sides[name] * step

    def _counts(self, name: str, trial: Mapping[FracElement, int]) -> bool:
        """Say whether an option takes whole numbers only; if not, find its symbol's side."""
        others = {s: self.recipe.numbers[k] for k, s in self.symbols.items() if k != name}
        for self.sides[name] in (-1, 1):
            if not self._fails({**trial, **others, self.N: _FEW}):
                return False
        self.sides[name] = -1
        return isinstance(self.recipe.numbers[name], int)

    def _fails(self, at: Mapping[FracElement, int]) -> bool:
        """Say whether the round cannot be traced at these values."""
        try:
            self._modes(at)
        except FedbiasError:
            return True
        return False
