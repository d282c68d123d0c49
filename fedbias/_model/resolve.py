"""Settings turned into a federation: plugins built, numbers validated, defaults filled in."""

import copy
import functools
import itertools
import math
from typing import Any, TypeVar

import torch
from torch import Tensor

from fedbias._base import validate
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
from fedbias._contracts.calls import first_line, overrides
from fedbias._contracts.noise import Noise
from fedbias._contracts.objective import Objective, RowObjective
from fedbias._contracts.row_noise import RowNoise

from .federation import INFINITELY_MANY, Federation
from .optimum.search import Optimum, find_optimum
from .sampler import Sampler

M = TypeVar("M", bound=torch.nn.Module)

_DEFAULTS: dict[str, Any] = {"noise": "rademacher", "clients": 32, "local_steps": 2}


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
