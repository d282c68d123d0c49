"""SCAFFOLD's correction of whatever torch optimisers a train function steps."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from fedbias._base.errors import PluginError

_ONE_SITE = threading.Lock()  # torch's hooks are global, so sites in one process take turns


@dataclass
class _Trained:
    """A parameter's names in the server's model, its shift, and the mean of its raw gradients."""

    names: list[str]
    shift: Tensor | None
    mean: Tensor
    steps: int = 0


class Correction:
    """Adds `shifts` to the gradients of a `model`'s parameters, and averages the raw gradients.

    An optimiser knows no names, and sites may order or freeze their parameters differently. So a
    parameter is known by its values: those of the server's model at its first step, and those of
    the reply after its last.
    """

    def __init__(self, model: Mapping[str, Tensor], shifts: Mapping[str, Tensor]) -> None:
        self._model, self._shifts = model, shifts
        self._trained: dict[Tensor, _Trained] = {}
        self._raw: dict[Tensor, Tensor | None] = {}  # the gradients, while a step is under way
        self._searches = False

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Correct every step that is taken meanwhile."""
        with (
            _ONE_SITE,
            register_optimizer_step_pre_hook(self._before),
            register_optimizer_step_post_hook(self._restore),
        ):
            yield

    def control(self, reply: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the mean raw gradient of each trained parameter that is in `reply`."""
        if not self._trained:
            raise PluginError(
                "the train function never stepped a torch optimiser, so no gradient was corrected"
            )
        if self._searches:
            raise PluginError("its optimiser's line search follows the uncorrected loss")
        control: dict[str, Tensor] = {}
        for parameter, trained in self._trained.items():
            if not parameter.isfinite().all():
                raise PluginError("training has diverged, and a parameter is not finite")
            names = [name for name in _names_of(parameter, reply) if name not in control]
            if names and not trained.names and names[0] in self._shifts:
                raise PluginError(f"{names[0]!r} was not the server's at the first step")
            if names:  # any other parameter is the site's own
                control[min(names, key=lambda name: name not in trained.names)] = trained.mean
        if not control:
            raise PluginError(
                "the reply holds none of the parameters as the optimiser left them. A control "
                "would undo any clipping, noise or masking of the reply"
            )
        return control

    def _before(self, optimiser: Optimizer, args: Any, kwargs: Any) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return self._correct(optimiser)

        def corrected() -> Any:
            self._restore()
            loss = closure()
            self._correct(optimiser)
            return loss

        if len(args) > 1:
            return (optimiser, corrected, *args[2:]), kwargs
        return args, kwargs | {"closure": corrected}

    @torch.no_grad()
    def _correct(self, optimiser: Optimizer) -> None:
        # Under mixed precision, a fused optimiser unscales the gradients and skips steps itself.
        if getattr(optimiser, "found_inf", False):
            return
        scale = getattr(optimiser, "grad_scale", None) or 1.0
        for group in optimiser.param_groups:
            self._searches |= bool(group.get("line_search_fn"))
            # The optimiser's decay is part of the site's gradient, and may differ between sites.
            decay = 0 if group.get("decoupled_weight_decay") else group.get("weight_decay", 0)
            decay = -decay if group.get("maximize") else decay
            for parameter in group["params"]:
                # An optimiser that wraps another calls the hook twice in one step.
                if parameter.requires_grad and parameter not in self._raw:
                    self._shift(parameter, float(scale), float(decay))

    def _shift(self, parameter: Tensor, scale: float, decay: float) -> None:
        trained = self._trained.get(parameter) or self._meet(parameter)
        raw = self._raw[parameter] = parameter.grad
        dense = torch.zeros_like(parameter) if raw is None else raw.to_dense()
        gradient = dense.to(trained.mean.dtype) / scale
        if decay and (raw is not None or trained.shift is not None):  # or else torch skips it
            gradient.add_(parameter, alpha=decay)
        trained.steps += 1
        trained.mean.lerp_(gradient, 1 / trained.steps)
        if trained.shift is not None:
            new = dense.add(trained.shift, alpha=scale).to(parameter.dtype)
            sparse = raw is not None and raw.is_sparse
            parameter.grad = new.to_sparse(1) if sparse else new

    def _meet(self, parameter: Tensor) -> _Trained:
        names = _names_of(parameter, self._model)
        mean = torch.zeros_like(parameter, dtype=torch.promote_types(parameter.dtype, torch.float))
        shifts = (self._shifts[name].to(mean) for name in names if name in self._shifts)
        self._trained[parameter] = _Trained(names, next(filter(torch.any, shifts), None), mean)
        return self._trained[parameter]

    def _restore(self, *_: object) -> None:
        """Give the train function its own gradients back."""
        while self._raw:
            parameter, raw = self._raw.popitem()
            parameter.grad = raw


def _names_of(parameter: Tensor, model: Mapping[str, Tensor]) -> list[str]:
    """Return the entries of `model` that equal `parameter`, in the coarser of their precisions."""
    value = parameter.detach().cpu()
    return [
        name
        for name, entry in model.items()
        if entry.shape == value.shape
        and entry.is_floating_point() == value.is_floating_point()
        and (entry.to(value.dtype).equal(value) or value.to(entry.dtype).equal(entry))
    ]
