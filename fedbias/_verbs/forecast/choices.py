"""The choices that `tune` is given, expanded from their lists and validated."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fedbias._base import validate
from fedbias._base.errors import SettingError
from fedbias._base.settings import Epochs, ForecastSettings, check_names
from fedbias._contracts import registry
from fedbias._contracts.objective import RowObjective
from fedbias._contracts.row_noise import RowNoise
from fedbias._model.federation import Federation
from fedbias._model.resolve import resolve
from fedbias._model.round.schedule import CONSTANT
from fedbias._verbs.sweep.grid import combinations, is_axis, read_rows, seed_of

from .request import JACKKNIFE, NONE, RICHARDSON, Request, read_request, wants_parts
from .search import COMPLETED, MISSED, REACHED, Trial

# What may differ between choices. The rest poses the question, which all must share.
_OF_THE_METHOD = ("algorithm", "noise", "clients", "local_steps", "participation", "sampling")
_CHOICES = (*_OF_THE_METHOD, "step_size", "schedule", "tail", "method", "orders", "ratio")
_OF_TUNE = ("rows", "target", "target_se", "metric", "maximize", "choices", "settings", "executor")
_NAMES = [item.name for item in dataclasses.fields(ForecastSettings)]

# The usual algorithms, each with its local steps and the cure for most of its bias, which is tried
# at the most steps. With one step, SCAFFOLD is FedAvg.
_USUAL = (("fedavg", (1, 3, 10), RICHARDSON), ("scaffold", (3, 10), JACKKNIFE))
_BATCHES = (8, 32)
_LONGEST_EPOCH = 20  # local steps; a longer one would take most of the search's time


@dataclass(eq=False)
class Choice:
    """One combination of the listed settings, and what has been tried of it.

    Attributes:
        given: Its settings as the caller wrote them.
        settings: With plugin instances in place of names, and the search's own seed.
        described: As plain values.
        rounds: The length of its runs, under a budget.
        bracketed: Whether its best step size has worse ones on both sides.
    """

    given: dict[str, Any]
    settings: ForecastSettings
    federation: Federation
    request: Request
    described: dict[str, Any]
    trials: list[Trial] = field(default_factory=list)
    rounds: int = 0
    bracketed: bool = True
    _replay: Trial | None = None

    @property
    def best(self) -> Trial:
        """The trial that ranks first, or its replay: the others were ranked on the same luck."""
        return self._replay or min(self.trials, key=rank)

    def replay(self, trial: Trial) -> None:
        """Put in the best trial's place a more exact one of the same step size."""
        self.trials[self.trials.index(self.best)] = trial
        self._replay = trial if trial.status in (COMPLETED, REACHED) else None

    def overrule(self, status: str, message: str) -> None:
        """Record that the best trial did not hold on other noise."""
        self.replay(dataclasses.replace(self.best, status=status, message=message))


def rank(trial: Trial) -> tuple[float, ...]:
    """Order trials: by rounds if they reach a target, else by error; of equals, the cheapest."""
    if trial.status not in (REACHED, MISSED, COMPLETED):
        return (2,)
    rows = trial.numbers["rows"]
    work = rows if rows >= 0 else trial.numbers["gradients"]  # rows may be NaN
    if trial.status == REACHED:
        return 0, trial.numbers["rounds"], work, trial.score
    return 1, trial.score if trial.status == COMPLETED else trial.error[0], work


def usual_choices(shared: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the choices that a federation usually has, but for what `shared` has settled.

    The objective in `shared` is replaced by an instance, so that it is built only once.
    """
    given = shared.get("objective", ForecastSettings.objective)
    shared["objective"] = objective = registry.resolve("objective", given)
    # Each way to take a gradient, and the local steps of an epoch in that way.
    noises: list[tuple[Any, float]] = [(None, math.inf)]
    if isinstance(objective, RowObjective):
        rows = int(objective.site_rows.max())
        noises = [(registry.resolve("noise", "minibatch", {"size": b}), rows / b) for b in _BATCHES]
        noises = [*(pair for pair in noises if pair[1] > 1), ("none", math.inf)]
    given = shared.get("algorithm", "fedavg")
    unequal = all(
        registry.resolve("algorithm", each).supports_unequal_steps
        for each in (given if is_axis("algorithm", given) else [given])
    )
    found = []
    for (algorithm, counts, cure), (noise, epoch) in itertools.product(_USUAL, noises):
        plain = {"algorithm": algorithm, "noise": noise, "method": NONE}
        lengths = [*counts, *[Epochs(1)] * (unequal and epoch <= _LONGEST_EPOCH)]
        found += [plain | {"local_steps": steps} for steps in lengths]
        found += [plain | {"local_steps": counts[-1], "method": cure}]
    settled = {*shared, *["method"] * ("orders" in shared)}
    return [{name: value for name, value in row.items() if name not in settled} for row in found]


def expand_choices(
    listed: Iterable[Mapping[str, Any]] | None, shared: Mapping[str, Any]
) -> list[Choice]:
    """Return each combination of the lists in `shared`, for each of `listed`."""
    check_names("tune", shared, [*_NAMES, *_OF_TUNE])
    rows = read_rows("tune", listed, shared, _NAMES)
    fixed = [name for name in _NAMES if name not in _CHOICES]
    for name in fixed:
        if any(name in row for row in rows) or is_axis(name, shared.get(name)):
            raise SettingError(
                f"{name} must be the same for all that tune compares; give one value, or call "
                "tune once for each."
            )
    choices: list[Choice] = []
    for given in (dict(each) for row in rows for each in combinations({**shared, **row})):
        built: dict[str, Any] = {"objective": choices[0].federation.objective} if choices else {}
        choices.append(_choice(given, ForecastSettings(**given | built)))
    # A cure that has nothing to cure repeats the choice without it.
    unique: dict[object, Choice] = {}
    for choice in choices:
        same = [id(choice.given.get(kind)) for kind in ("algorithm", "noise")]
        key = repr((same, choice.described, choice.settings.step_size, choice.request.tail))
        unique.setdefault(key, choice)
    return list(unique.values())


def _choice(given: dict[str, Any], settings: ForecastSettings) -> Choice:
    federation = resolve(settings)
    request = read_request(settings, federation)
    step_size = settings.step_size
    concrete = dataclasses.replace(
        settings,
        algorithm=federation.algorithm,
        objective=federation.objective,
        noise=federation.noise,
        step_size=None if step_size is None else validate.positive("step_size", step_size),
        seed=seed_of(request.seed, {"for": "the search"}),
        progress=False,
    )
    described = {k: v for k, v in federation.describe().items() if k in _OF_THE_METHOD}
    described["schedule"] = CONSTANT
    wants_parts(settings)
    if isinstance(federation.noise, RowNoise):
        described["batch_size"] = federation.noise.size
    if isinstance(settings.local_steps, Epochs):
        described["local_steps"] = repr(settings.local_steps)
    return Choice(given, concrete, federation, request, described | request.describe())
