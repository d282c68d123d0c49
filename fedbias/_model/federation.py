"""Settings turned into a federation: plugins built, numbers validated, defaults filled in."""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from fedbias._base import memory, validate
from fedbias._base.errors import PluginError, SettingError, SettingTypeError
from fedbias._base.progress import Progress
from fedbias._base.settings import (
    MOST_LOCAL_STEPS,
    Availability,
    Epochs,
    FederationSettings,
    PerClient,
)
from fedbias._base.validate import Array
from fedbias._contracts import registry
from fedbias._contracts.algorithm import Algorithm
from fedbias._contracts.calls import blaming, first_line, overrides
from fedbias._contracts.noise import Noise
from fedbias._contracts.objective import Objective, RowObjective
from fedbias._contracts.plugin import digest
from fedbias._contracts.row_noise import RowNoise

from .checks.purity import check_noise, check_objective
from .halves import halve
from .optimum.search import Optimum, find_optimum, initial_point
from .sampler import Half, Sampler

M = TypeVar("M", bound=torch.nn.Module)

# Stands for clients=math.inf: its reciprocal is below round-off.
INFINITELY_MANY = 2**62
_MOST_CHANCES_SHOWN = 8
_FEW = 64  # of any number of identical clients: the most that checks and predictions compute with
# Numbers that a round and its derivatives hold at once: for each coordinate of a local iterate,
# for each innovation, and for each coordinate of a batch's row.
_HELD_PER_COORDINATE, _HELD_PER_INNOVATION, _HELD_PER_ROW = 40, 8, 2
_HELD_IN_TRAINING = 4  # for each coordinate of a local iterate, at the least
_DEFAULTS: dict[str, Any] = {"noise": "rademacher", "clients": 32, "local_steps": 2}


@dataclass(frozen=True)
class Federation:
    """An algorithm, an objective and a noise model, on a number of clients.

    Attributes:
        sampler: The objective and the noise model, in the form that the core uses.
        fixed_clients: Whether a plugin or `steps` allows no other number of clients.
        search: Returns the optimum. Copies of a federation share it, and it searches only once.
        progress: Whether a long set-up shows its progress; None means on a terminal.
        split: Whether each batch is drawn with halves, for a cure that compares them.
        half: The half that this run trains on, if it is split.
        trained: Whether the objective is what another's `as_trained` has returned.
    """

    algorithm: Algorithm
    objective: Objective
    noise: Noise
    clients: int
    steps: int | PerClient
    participation: int | Availability | None  # whose chances are an array, () or (clients,)
    sampling: str
    device: torch.device
    sampler: Sampler
    fixed_clients: bool
    start: Tensor | None
    given_optimum: Tensor | None
    search: Callable[[], Optimum]
    progress: bool | None
    split: bool = False
    half: Half = None
    trained: bool = False

    @property
    def local_steps(self) -> int:
        """The largest number of local steps."""
        return self.steps if isinstance(self.steps, int) else max(self.steps.steps)

    @property
    def draws_per_round(self) -> int:
        """The number of independent gradient draws of a client."""
        return self.local_steps + self.algorithm.extra_draws

    @property
    def optimum(self) -> Optimum:
        """The root of the mean gradient, or the point that was given in its place."""
        if self.given_optimum is None and self.objective.search_obstacle:
            raise SettingError(self.objective.search_obstacle)
        self.check()
        return self.search()

    @property
    def first_x(self) -> Tensor:
        """Where a run of finite length begins."""
        return initial_point(self.objective, self.device) if self.start is None else self.start

    def with_optimum(self, optimum: Optimum) -> "Federation":
        """Return the federation with an optimum that was found for the same objective."""
        return dataclasses.replace(self, search=lambda: optimum)

    def as_trained(self) -> "Federation":
        """Return the federation on which runs of finite length are simulated."""
        with blaming(self.objective, "as_trained"):
            objective = self.objective.as_trained()
        if objective is None:
            return self
        sampler = Sampler(self.noise, objective, self.local_steps, self.device)
        return dataclasses.replace(self, objective=objective, sampler=sampler, trained=True)

    def on_half(self, half: Half) -> "Federation":
        """Return the run on one half of each batch, or on the whole, with draws that all share."""
        return dataclasses.replace(self, split=True, half=half)

    def sampler_for(self, halves: bool) -> Sampler:
        """Return the source of a round's gradients, given whether the algorithm asks for halves."""
        extra_draws = bool(self.algorithm.extra_draws)
        sampler = halve(self.sampler, extra_draws) if halves else self.sampler
        return halve(sampler, extra_draws).on(self.half) if self.split else sampler

    @torch.no_grad()
    def check(self) -> None:
        """Refuse a round that is too large to hold, and gradients that break their contract."""
        if "purity" in self.sampler.passed:
            return
        # Identical clients may be infinitely many, and a few of them show all that there is to see.
        clients = self.clients if self.fixed_clients else min(self.clients, _FEW)
        self.require_memory(self.sampler, clients)
        x = self.first_x if self.given_optimum is None else self.given_optimum
        if not self.trained:
            check_objective(self.objective, x, min(clients, _FEW))
        check_noise(self.sampler, x.repeat(clients, 1), self.draws_per_round, not self.trained)
        self.sampler.passed.add("purity")

    def require_memory(self, sampler: Sampler, clients: int) -> None:
        """Refuse a round on so many clients if it cannot be held."""
        dim, batch = self.objective.dim, self.noise.size if isinstance(self.noise, RowNoise) else 0
        held = (_HELD_PER_COORDINATE + _HELD_PER_ROW * batch) * clients * dim
        held += _HELD_PER_INNOVATION * math.prod(sampler.shape(clients))
        if self.trained:  # no derivative keeps the earlier steps
            held = _HELD_IN_TRAINING * clients * dim // self.draws_per_round
        batches = f", batches of {batch:,} rows" if batch else ""
        predictable = not self.fixed_clients and clients > _FEW
        memory.require(
            self.device,
            8.0 * self.draws_per_round * held,
            f"A round of {clients:,} clients, {self.local_steps:,} local steps{batches} and {dim=}",
            "lower those numbers"
            + "; for identical clients, fedbias.predict costs the same at any number" * predictable,
        )

    def coordinates(self) -> tuple[str, ...]:
        """Return a name for each coordinate."""
        objective = self.objective
        if objective.coordinates is not None:
            return tuple(map(str, objective.coordinates))
        return ("x",) if objective.dim == 1 else tuple(f"x{i}" for i in range(objective.dim))

    def describe(self) -> dict[str, Any]:
        """Return the settings as plain values."""
        given = {} if self.given_optimum is None else {"optimum": self.given_optimum.tolist()}
        part = "" if self.half is None else f"half {self.half} of "
        return {
            "algorithm": registry.label(self.algorithm),
            "objective": registry.label(self.objective),
            "noise": part + registry.label(self.noise),
            "clients": math.inf if self.clients == INFINITELY_MANY else self.clients,
            "local_steps": self.steps if isinstance(self.steps, int) else list(self.steps.steps),
            "participation": _described(self.participation),
            "sampling": self.sampling,
            "device": str(self.device),
        } | given


def resolve(settings: FederationSettings, *, allow_infinite: bool = False) -> Federation:
    """Build and validate the federation that `settings` describe."""
    device = _device(settings.device)
    algorithm = _prepared(registry.resolve("algorithm", settings.algorithm), device)
    objective = _prepared(registry.resolve("objective", settings.objective), device)

    def chosen(name: str) -> Any:
        value = getattr(settings, name)
        return (_DEFAULTS | dict(objective.defaults))[name] if value is None else value

    noise = _prepared(registry.resolve("noise", chosen("noise")), device)
    given = chosen("local_steps")
    steps = _epoch_steps(given, objective, noise) if isinstance(given, Epochs) else _steps(given)
    chances = _chances(settings.participation)
    demands = {
        "the objective has": objective.clients,
        "the algorithm is made for": algorithm.clients,
        "the noise has": noise.clients,
        "local_steps lists": None if isinstance(steps, int) else len(steps.steps),
        "Availability lists": len(chances) if chances is not None and chances.ndim else None,
    }
    fixed = {source: count for source, count in demands.items() if count is not None}
    wanted = chosen("clients") if settings.clients is not None or not fixed else None
    clients = _clients(wanted, fixed, allow_infinite)
    if isinstance(steps, PerClient) and len(set(steps.steps)) == 1:
        steps = steps.steps[0]
    sampling = validate.choice("sampling", settings.sampling, ("uniform", "weighted"))
    participation: int | Availability | None
    if chances is None:
        participation = _participation(settings.participation, sampling, clients, objective)
    elif sampling == "weighted":
        raise SettingError("sampling='weighted' draws a number of clients; Availability does not.")
    elif (
        objective.weights is not None and not (chances * objective.weights.numpy(force=True)).any()
    ):
        raise SettingError("Availability gives a chance only to clients whose weight is 0.")
    else:
        participation = None if (chances == 1).all() else Availability(chances)
    _check_support(algorithm, isinstance(steps, PerClient), participation is not None)
    most = steps if isinstance(steps, int) else max(steps.steps)
    validate.count("local_steps", most, maximum=MOST_LOCAL_STEPS)
    sampler = Sampler(noise, objective, most, device)
    start, optimum = (
        None
        if (value := getattr(settings, name)) is None
        else _point(name, value, objective, device)
        for name in ("start", "optimum")
    )
    progress = getattr(settings, "progress", None)

    @functools.cache
    def search() -> Optimum:
        with Progress(progress) as bar:
            return find_optimum(objective, device, start, optimum, bar.show)

    return Federation(
        algorithm=algorithm,
        objective=objective,
        noise=noise,
        clients=clients,
        steps=steps,
        participation=participation,
        sampling=sampling,
        device=device,
        sampler=sampler,
        fixed_clients=bool(fixed),
        start=start,
        given_optimum=optimum,
        search=search,
        progress=progress,
    )


def _point(name: str, value: object, objective: Objective, device: torch.device) -> Tensor:
    """Read a number or a (dim,) array as a point."""
    dim, array = objective.dim, validate.array(name, value)
    if array.shape not in ((), (dim,)):
        raise SettingError(f"{name} must be a number or have shape ({dim},), not {array.shape}.")
    return torch.from_numpy(array).to(device).expand(dim).clone()


def _device(given: object) -> torch.device:
    if not isinstance(given, str | torch.device):
        raise SettingTypeError(f"device must be a name such as 'cpu' or 'cuda', not {given!r}.")
    try:
        probe = torch.zeros(1, dtype=torch.float64, device=given)
        probe.cpu()
    except Exception as error:
        raise SettingError(
            f"device {str(given)!r} cannot be used here: {first_line(error)}."
        ) from error
    return probe.device


def _prepared(plugin: M, device: torch.device) -> M:
    """Return `plugin` in float64 on `device`, leaving the caller's instance as it is."""
    if not hasattr(plugin, "_buffers"):
        raise PluginError(f"{type(plugin).__name__}.__init__ must call super().__init__() first.")
    tensors = itertools.chain(plugin.parameters(), plugin.buffers())
    if all(
        t.device == device and (t.dtype == torch.float64 or not t.is_floating_point())
        for t in tensors
    ):
        return plugin
    return copy.deepcopy(plugin).to(device, torch.float64)


def _clients(wanted: object, fixed: dict[str, int], allow_infinite: bool) -> int:
    claims = [(f"{source} {count} clients", count) for source, count in fixed.items()]
    if allow_infinite and isinstance(wanted, float) and wanted == math.inf:
        claims.insert(0, ("clients=inf", INFINITELY_MANY))
    elif wanted is not None:
        claims.insert(0, (f"clients={wanted}", validate.count("clients", wanted)))
    for claim, count in claims[1:]:
        if count != claims[0][1]:
            raise SettingError(f"The numbers of clients disagree: {claims[0][0]}, but {claim}.")
    return claims[0][1]


def _steps(given: object) -> int | PerClient:
    if isinstance(given, list | tuple):
        raise SettingTypeError(
            f"local_steps must be a number or fedbias.PerClient(...), not {given!r}."
        )
    if not isinstance(given, PerClient):
        return validate.count("local_steps", given)
    if not given.steps:
        raise SettingError("PerClient needs one number of local steps for each client.")
    return PerClient(*(validate.count("Each of local_steps", count) for count in given.steps))


def _epoch_steps(epochs: Epochs, objective: Objective, noise: Noise) -> PerClient:
    """Return the local steps in which each client passes so often over its rows."""
    passes = validate.count("The number of Epochs", epochs.passes)
    if not isinstance(objective, RowObjective):
        raise SettingError(
            f"{epochs} counts passes over rows of data, and {type(objective).__name__} has no "
            "rows; give local_steps as a number."
        )
    if isinstance(noise, RowNoise):
        return PerClient(*(passes * -(-objective.site_rows // noise.size)).tolist())
    if overrides(noise, Noise, "draw"):
        raise SettingError(
            f"{epochs} cannot tell how many rows {type(noise).__name__} draws for a step; give "
            "local_steps as a number, or derive the noise from fedbias.RowNoise."
        )
    return PerClient(*[passes] * len(objective.sizes))


def _chances(given: object) -> Array | None:
    if not isinstance(given, Availability):
        return None
    if hasattr(given.chances, "keys"):
        raise SettingTypeError(
            "Availability takes its chances in the clients' order, without labels."
        )
    chances = validate.array("Availability's chances", given.chances)
    if chances.ndim > 1 or not chances.size:
        raise SettingError("Availability takes one chance, or one for each client.")
    if wrong := [p for p in chances.flat if not 0 <= p <= 1]:
        raise SettingError(f"Availability's chances must be from 0 to 1, not {wrong[0]:g}.")
    if not chances.any():
        raise SettingError("Availability's chances are all 0, so no client would ever come.")
    return chances


def _described(participation: int | Availability | None) -> int | str | None:
    if not isinstance(participation, Availability):
        return participation
    chances = np.asarray(participation.chances)
    shown = chances.tolist() if chances.size <= _MOST_CHANCES_SHOWN else f"<{digest(chances)[:8]}>"
    return f"Availability({shown})"


def _participation(given: object, sampling: str, clients: int, objective: Objective) -> int | None:
    if given is None:
        if sampling == "weighted":
            raise SettingError("sampling='weighted' needs participation, the number to draw.")
        return None
    if isinstance(given, float) and 0 < given < 1:
        raise SettingError(
            f"participation must be a whole number of clients, not {given}. The chance that each "
            f"one comes is fedbias.Availability({given}), or --availability on the command line."
        )
    count = validate.count("participation", given)
    if count > clients:
        raise SettingError(f"participation must be between 1 and clients={clients}, not {count}.")
    if sampling == "weighted":
        return count
    if objective.weights is not None and int((objective.weights == 0).sum()) >= count:
        raise SettingError(
            f"Uniform sampling could draw {count} clients whose weights are all zero; "
            "drop those clients, or use sampling='weighted'."
        )
    return None if count == clients else count


def _check_support(algorithm: Algorithm, unequal: bool, partial: bool) -> None:
    validate.count("extra_draws", algorithm.extra_draws, minimum=0)
    for asked, feature, flag in (
        (unequal, "unequal local steps", "supports_unequal_steps"),
        (partial, "partial participation", "supports_partial_participation"),
    ):
        if asked and not getattr(algorithm, flag):
            raise SettingError(
                f"{type(algorithm).__name__} does not support {feature}; "
                f"an algorithm that is right under it sets {flag} = True."
            )
