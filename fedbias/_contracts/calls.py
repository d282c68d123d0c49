"""Calling a plugin for the first time, so that its mistakes are reported in its own terms."""

import contextlib
from collections.abc import Iterator

from torch import Tensor

from fedbias._base.errors import FedbiasError, PluginError


@contextlib.contextmanager
def blaming(plugin: object, method: str, given: str = "") -> Iterator[None]:
    """Turn any foreign exception into a `PluginError` that names the plugin and the method."""
    try:
        yield
    except (FedbiasError, MemoryError):
        raise
    except Exception as error:
        raise PluginError(
            f"{type(plugin).__name__}.{method} failed{given and f' on {given}'} "
            f"with {type(error).__name__}: {first_line(error)}."
        ) from error


def first_line(error: BaseException) -> str:
    """Return the start of an error's message, as a clause."""
    return (str(error).strip().splitlines() or [""])[0].rstrip(".:")


def overrides(plugin: object, base: type, *methods: str) -> bool:
    """Say whether the plugin's class replaces any of these methods of `base`."""
    return any(getattr(type(plugin), name) is not getattr(base, name) for name in methods)


def declares(plugin: object, claim: str, *methods: str) -> bool:
    """Say whether the attribute `claim` was set no earlier than any of the `methods` it is about.

    A subclass that replaces such a method does not inherit what its parent claimed of the old one.
    """
    for holder in (plugin, *type(plugin).__mro__):
        if claim in vars(holder):
            return True
        if any(method in vars(holder) for method in methods):
            return False
    return False


def expect(value: object, like: Tensor, what: str, axes: str = "shape") -> Tensor:
    """Return `value` if it has the shape, dtype and device of `like`. `what` names it."""
    if not isinstance(value, Tensor):
        raise PluginError(f"{what} must be a tensor, not {type(value).__name__}.")
    if value.shape != like.shape:
        raise PluginError(
            f"{what} must have {axes} {tuple(like.shape)}, not shape {tuple(value.shape)}."
        )
    if value.dtype != like.dtype:
        raise PluginError(f"{what} must keep the dtype {like.dtype}, not {value.dtype}.")
    if value.device != like.device:
        raise PluginError(
            f"{what} must stay on the device {like.device}, not {value.device}; "
            "keep tensors with register_buffer."
        )
    return value
