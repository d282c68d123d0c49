"""Calling a plugin for the first time, so that its mistakes are reported in its own terms."""

import contextlib
from collections.abc import Iterator

import torch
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
        reason = (str(error).splitlines() or [""])[0].rstrip(".")
        raise PluginError(
            f"{type(plugin).__name__}.{method} failed{given and f' on {given}'} "
            f"with {type(error).__name__}: {reason}."
        ) from error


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


def identical(first: Tensor, second: Tensor) -> bool:
    """Say whether two results of one call are the same, up to the order of parallel sums."""
    slack = 1e-13 * float(first.double().nan_to_num().abs().max()) if first.numel() else 0.0
    return torch.allclose(first.double(), second.double(), rtol=0, atol=slack, equal_nan=True)


def checked_call(plugin: torch.nn.Module, theta: Tensor, *around: object) -> Tensor:
    """Call an objective, or a noise model with `around` its objective and innovation, twice.

    The result must be shaped like `theta`, the same both times, and leave `theta` alone.
    """
    name, given = type(plugin).__name__, theta.clone()
    with blaming(plugin, "forward", f"theta of shape (clients, dim) = {tuple(theta.shape)}"):
        first = plugin(*around[:1], given, *around[1:])
        changed = not identical(theta, given)
        second = plugin(*around[:1], theta.clone(), *around[1:])
    expect(first, theta, f"The result of {name}.forward", "shape (clients, dim) =")
    if changed:
        raise PluginError(f"{name}.forward changes theta in place; return a new tensor instead.")
    if not identical(first, second):
        raise PluginError(
            f"{name}.forward gives two results for one input; it must keep no state and draw no "
            "random numbers of its own (only a noise model's sample may, from its stream)."
        )
    return first.detach()  # type: ignore[no-any-return]
