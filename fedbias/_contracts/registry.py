"""Plugins by name: built in, registered by decorator, or installed with an entry point."""

import importlib
import inspect
import re
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any, TypeVar

from fedbias._base.errors import FedbiasError, PluginError, SettingError, SettingTypeError, nearest

from .algorithm import Algorithm
from .estimator import Estimator
from .noise import Noise
from .objective import Objective
from .plugin import shown_options

T = TypeVar("T", bound=type)

CONTRACTS: dict[str, type] = {
    "algorithm": Algorithm,
    "objective": Objective,
    "noise": Noise,
    "estimator": Estimator,
}
# Each is both the package of the built-in plugins and the entry-point group of the others.
_GROUPS = {
    "algorithm": "fedbias.algorithms",
    "objective": "fedbias.objectives",
    "noise": "fedbias.noise",
    "estimator": "fedbias.estimators",
}
# What to do with a thing of one's own that is not yet a plugin.
_WRAPPERS = {
    "objective": " In fedbias.objectives, Logistic and its like take a table, FromModule a torch "
    "module, and FromLoss or FromGradient a function.",
    "noise": " For its size, give one such as fedbias.noise.Gaussian(sigma=0.5) or Minibatch(8).",
}
_registered: dict[str, dict[str, type]] = {kind: {} for kind in CONTRACTS}


def register(name: str) -> Callable[[T], T]:
    """Make a plugin class available under `name`, in which case and "-" or "_" do not matter.

    A class may replace one with the same module and qualified name, so a notebook cell can run
    twice. Any other clash is an error. Used as `@fedbias.register("my_method")`, above the class.
    """
    if not isinstance(name, str):
        raise SettingTypeError('register takes a name, as in @fedbias.register("my_method").')
    if not name.strip() or normalised(name) == "auto":
        raise SettingError(f"A plugin cannot be named {name!r}.")

    def decorate(cls: T) -> T:
        kind = kind_of(cls)
        old = _classes(kind).get(normalised(name), cls)
        if (old.__module__, old.__qualname__) != (cls.__module__, cls.__qualname__):
            raise PluginError(f"The {kind} name {name!r} is already taken by {old.__qualname__}.")
        _registered[kind][normalised(name)] = cls
        return cls

    return decorate


def available() -> dict[str, list[str]]:
    """Return the names of every kind of plugin, without loading third-party ones.

    >>> "scaffold" in available()["algorithm"]
    True
    """
    return {kind: sorted({*_classes(kind), *_entry_points(kind)}) for kind in CONTRACTS}


def kind_of(cls: object) -> str:
    """Return the kind of plugin that the class `cls` is."""
    for kind, contract in CONTRACTS.items():
        if isinstance(cls, type) and issubclass(cls, contract):
            return kind
    raise SettingTypeError(
        f"A plugin must subclass fedbias.Algorithm, Objective, Noise or Estimator; "
        f"{getattr(cls, '__name__', cls)} does not."
    )


def kind_of_name(name: str) -> str:
    """Return the kind of the plugin that is named `name`."""
    known = available()
    for kind, names in known.items():
        if normalised(name) in names:
            return kind
    everything = [each for names in known.values() for each in names]
    raise SettingError(f"No plugin is named {name!r}{nearest(name, everything)}.")


def lookup(kind: str, name: str) -> type:
    """Return the class named `name`, loading its entry point if need be."""
    if (found := _classes(kind).get(normalised(name))) is not None:
        return found
    entry = _entry_points(kind).get(normalised(name))
    if entry is None:
        known = available()[kind]
        raise SettingError(
            f"Unknown {kind} {name!r}{nearest(name, known)}; the known ones are {', '.join(known)}."
        )
    try:
        loaded = entry.load()
    except Exception as error:
        raise PluginError(
            f"The {kind} {name!r} could not be loaded from {entry.value}: {error!r}."
        ) from error
    if not (isinstance(loaded, type) and issubclass(loaded, CONTRACTS[kind])):
        raise PluginError(f"{entry.value} is not a subclass of fedbias.{CONTRACTS[kind].__name__}.")
    return _registered[kind].setdefault(normalised(name), loaded)


def resolve(kind: str, given: object, arguments: Mapping[str, object] | None = None) -> Any:
    """Return a plugin instance from an instance, a class or a name, built with `arguments`."""
    if isinstance(given, CONTRACTS[kind]):
        return given
    cls = lookup(kind, given) if isinstance(given, str) else given
    if not (isinstance(cls, type) and issubclass(cls, CONTRACTS[kind])):
        raise SettingTypeError(
            f"{kind} must be a name or a fedbias.{CONTRACTS[kind].__name__}, "
            f"not {type(given).__name__}.{_WRAPPERS.get(kind, '')}"
        )
    try:
        inspect.signature(cls).bind(**(arguments or {}))
    except TypeError as error:
        takes = ", ".join(inspect.signature(cls).parameters)
        missing = re.fullmatch(r"missing a required argument: '(\w+)'", str(error))
        cause = f"it needs {missing[1]}=, and not its name alone" if missing else error
        raise SettingTypeError(
            f"Cannot build the {kind} {cls.__name__}({takes}): {cause}."
        ) from None
    try:
        return cls(**(arguments or {}))
    except FedbiasError:
        raise
    except Exception as error:
        raise PluginError(f"Cannot build the {kind} {cls.__name__}: {error!r}.") from error


def label(plugin: object) -> str:
    """Describe a plugin by its name, and by the options in which it differs from the default."""
    cls = type(plugin)
    names = [name for name, known in _registered[kind_of(cls)].items() if known is cls]
    try:
        usual = dict(shown_options(cls()))
    except Exception:  # it needs arguments, so it has no defaults
        usual = {}
    own = shown_options(plugin)
    changed = ", ".join(f"{key}={text}" for key, text in own if usual.get(key, "None") != text)
    return (names[0] if names else cls.__name__) + (f"({changed})" if changed else "")


def normalised(name: str) -> str:
    """Return the one spelling of a name."""
    return name.casefold().replace("-", "_")


def _classes(kind: str) -> dict[str, type]:
    importlib.import_module(_GROUPS[kind])
    return _registered[kind]


def _entry_points(kind: str) -> dict[str, metadata.EntryPoint]:
    return {normalised(entry.name): entry for entry in metadata.entry_points(group=_GROUPS[kind])}
