"""Holding a `Model` against the user's own `backward()`.

It takes three steps, so that a difference shows its cause. The copy must give the user's gradient
in the module's own precision. Float64 must change that gradient only a little. And the rows'
losses, weighted and batched as a run takes them, must give it too.
"""

import contextlib
import math
import traceback
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from fedbias import FedbiasError, PluginError, SettingError, Stream

from ._model import RECOMPUTES, Loss, Model, autograd, trainable, uncompiled
from ._state import draws_undone, left_as_it_was, same, tensors

# From the module's parameters, in each coordinate. At parameters such as zeros all rows have one
# loss, and any weighting looks like a mean, so even the first point is not the start itself.
_DISTANCES = (0.01, 0.1, 0.3, 1.0, 3.0, 10.0)
_DESCENT = 20  # steps towards a low loss, where no random point lies
_CHECKED_AT_ONCE, _MAPPED_AT_ONCE = 256, 16  # rows
_LARGE = 2**20  # a power of two, which scales a gradient without round-off
_DOUBLE = 1e-9  # the round-off allowed to float64, since a scripted part may stay in float32
_ROUNDING = 0.05  # relative: bfloat16 changes a gradient by a hundredth or two
# What a failure of the user's code means, at each step.
_AS_GIVEN = (
    "They must run as they would in training, in the module's own precision; if they need "
    "float64, call module.double() first."
)
_IN_FLOAT64 = (
    "They run as given, but not in float64, in which they are measured; take the fixed dtypes out "
    "of any part that is scripted or outside torch, or give it unscripted."
)
_BY_ROW = "The loss must take a batch of any size, since each row's loss is needed."


def verify(model: Model, module: nn.Module, loss: Loss, inputs: Tensor, targets: Tensor) -> None:
    """Widen `model`, choose its quickest way to batch, and refuse it unless torch agrees."""
    stream = Stream(0)
    order = stream.uniform((max(len(inputs), 3),)).argsort() % len(inputs)
    first, *others = order.tensor_split(-(-len(order) // _CHECKED_AT_ONCE))
    batch = inputs[first], targets[first]
    near, *far = (model.start + d * stream.normal(model.start.shape) for d in _DISTANCES)
    training = _Training(model, module, loss, model.converted(*batch))
    with trial(inputs), left_as_it_was(training.layers), uncompiled():
        training.require_steady(near)
        points = [
            near,
            training.descended(near),
            *(x for x in far if training.tried(x)[0] < math.inf),
        ]
        theirs = [training.compare(x) for x in points]
    model.widen()
    with trial(inputs, _IN_FLOAT64):
        _require_alike(
            zip((autograd(model.mean_loss, x, *batch) for x in points), theirs, strict=True)
        )
    with trial(inputs, _BY_ROW):
        _choose_mapping(model, near, *(part[:_MAPPED_AT_ONCE] for part in batch))
        for x in points:
            _require_mean(model, x, *batch, len(first))
            _require_mean(model, x, *batch, 2)
        for rows in others:
            _require_mean(model, near, inputs[rows], targets[rows], len(rows))


class _Training:
    """The user's own module and loss on one batch. Its methods change them, as training does."""

    def __init__(self, model: Model, module: nn.Module, loss: Loss, batch: list[Tensor]) -> None:
        self._model, self._module, self._loss, self._batch = model, module, loss, batch
        self._parameters = trainable(module)
        self.layers = nn.ModuleDict({"module": module})
        if isinstance(loss, nn.Module):
            self.layers["loss"] = loss
        self._round_off = max(torch.finfo(p.dtype).eps for p in self._parameters.values())

    def backward(self, x: Tensor, scale: float = 1.0) -> tuple[float, Tensor]:
        """Return the loss at x and its gradient, which `backward()` takes at `scale` times it."""
        self._load(x)
        inputs, targets = (part.clone() for part in self._batch)
        parameters = list(self._parameters.values())
        with torch.enable_grad():
            value = self._loss(self._module(inputs), targets)
            if not isinstance(value, Tensor) or value.numel() != 1:
                found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
                raise PluginError(
                    f"loss must return one number as a tensor, the mean over rows, not {found}; "
                    "use reduction='mean', or end it with .mean()."
                )
            (scale * value).backward(inputs=parameters)
        parts = (torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters)
        return value.item(), torch.cat([part.cpu().double().flatten() for part in parts]) / scale

    def require_steady(self, x: Tensor) -> None:
        """Refuse unless every pass at x would give the same gradient."""
        self._load(x)
        declared = (*self.layers.named_parameters(), *self.layers.named_buffers())
        values = {name: t.clone() for name, t in declared}
        counts = self._counts()
        first = _finite(self.backward(x)[1])
        self._require_unchanged(values)
        # Other attributes may keep a result, such as a pruned weight, but then keep it again.
        values = {name: t.clone() for name, t in tensors(self.layers).items()}
        # A count of passes may matter only after many, as at the end of a warm-up.
        for (layer, name), count in self._counts().items():
            if count != (before := counts.get((layer, name), count)):
                vars(layer)[name] += _LARGE * (count - before)
        with draws_undone() as drawn:
            second = self.backward(x)[1]
        if drawn or not (second - first).norm() <= self._round_off**0.75 * first.norm():
            dropping = (
                f", as the layer {name!r} ({type(layer).__name__}) does"
                for name, layer in self._module.named_modules()
                if isinstance(layer, nn.modules.dropout._DropoutNd) and layer.training and layer.p
            )
            cause = "draws random numbers" if drawn else "keeps a state or a generator of its own"
            raise PluginError(
                f"The module or the loss can give two results for one batch: it {cause}"
                f"{next(dropping, '')}; call module.eval() first, or take that part out."
            )
        self._require_unchanged(values)

    def tried(self, x: Tensor) -> tuple[float, Tensor]:
        """Return `backward(x)`, with an infinite loss where training could not be."""
        try:
            value, gradient = self.backward(x)
        except (RuntimeError, ValueError, AssertionError):  # as torch refuses a negative variance
            return math.inf, x
        return value if gradient.isfinite().all() else math.inf, gradient

    def descended(self, x: Tensor) -> Tensor:
        """Return where a few steps of gradient descent lead from x."""
        (value, gradient), step = self.backward(x), 1.0
        for _ in range(_DESCENT):
            lower, slope = self.tried(ahead := x - step * gradient)
            if lower < value:
                x, value, gradient, step = ahead, lower, slope, 2 * step
            else:
                step /= 4
        return x

    def compare(self, x: Tensor) -> Tensor:
        """Return the user's gradient at x, and refuse unless the copy has the same."""
        theirs, scaled = self.backward(x)[1], self.backward(x, _LARGE)[1]
        # Backpropagation is linear, so scaling shows a clip that these few points do not reach.
        clips = scaled.isfinite().all() and self._differ(scaled, theirs, x)
        if not (clips or self._differ(self._copied(x), theirs, x)):
            return theirs
        gaps = self._model.unflatten((scaled if clips else theirs) - self._copied(x))
        name = max(gaps, key=lambda name: float(gaps[name].norm().nan_to_num(torch.inf)))
        parameter = self._parameters[name]
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise PluginError(
                f"A hook on {name!r} changes its gradient, so training does not follow the loss; "
                "remove the hook. Put a penalty into the loss, and hold entries fixed in forward, "
                "as in torch.where(mask, weight, fixed)."
            )
        if clips:
            raise PluginError(
                f"backward() clips or rescales the gradient of {name!r}, in a hook or an autograd "
                "function, so it is not a mean over rows; remove that step."
            )
        raise PluginError(
            f"backward() gives {name!r} another gradient than a copy of the module does, so "
            "something reads a tensor that was made from the original, such as a view of a "
            "parameter or a term kept in an attribute; compute it in forward, and return it "
            "among the outputs, with one row for each input."
        )

    def _copied(self, x: Tensor) -> Tensor:
        return autograd(self._model.mean_loss, x, *self._batch)

    def _differ(self, first: Tensor, second: Tensor, x: Tensor) -> bool:
        return _differs(first, second, self._copied, x, self._round_off)

    def _load(self, x: Tensor) -> None:
        parts = self._model.unflatten(x)
        for name, parameter in self._parameters.items():
            parameter.data.copy_(parts[name])
            parameter.grad = None
        for name, parameter in self._parameters.items():
            if not same(parameter, parts[name].to(parameter)):
                raise SettingError(
                    f"The parameter {name!r} shares its memory with another; to tie them, use one "
                    "Parameter in both places, and transpose it in forward if need be."
                )

    def _counts(self) -> dict[tuple[nn.Module, str], float]:
        return {
            (layer, name): value
            for layer in self.layers.modules()
            for name, value in vars(layer).items()
            if type(value) in (int, float)
        }

    def _require_unchanged(self, before: dict[str, Tensor]) -> None:
        for name, now in tensors(self.layers).items():
            if name in before and not same(now, before[name]):
                raise SettingError(
                    f"A pass changes {name}, as batch normalisation changes its statistics in "
                    "training mode, so the loss may depend on earlier passes; call module.eval() "
                    "first, or take that update out. If it happens only once, call the module on "
                    "a batch first."
                )


def _differs(
    first: Tensor, second: Tensor, gradient: Callable[[Tensor], Tensor], x: Tensor, eps: float
) -> bool:
    """Say whether two ways to `gradient(x)` are further apart than a round-off of `eps` explains.

    A deep or a saturated network amplifies round-off, by as much as it does a nudge of x.
    """
    gap = (first - second).norm().nan_to_num(torch.inf) * eps**0.25
    if gap <= eps * second.norm():
        return False
    nudged = x * (1 + eps * Stream(1).normal(x.shape))
    return bool(gap > (gradient(nudged) - gradient(x)).norm())


def _require_alike(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    # At any one point, round-off may be all that is left of a saturated model's gradient.
    if all((wide - own).norm() > _ROUNDING * own.norm() for wide, own in pairs):
        raise PluginError(
            f"The gradient changes by over {_ROUNDING:.0%} in float64, in which it is measured, so "
            "training depends on the precision; scale the inputs and the targets, or call "
            "module.double()."
        )


def _choose_mapping(model: Model, x: Tensor, inputs: Tensor, targets: Tensor) -> None:
    """Batch as much as `vmap` gets right, over chains that share their clients' rows."""
    batch = inputs, targets, x.new_full((len(inputs),), 1 / len(inputs))

    def alone(x: Tensor) -> Tensor:
        return autograd(model.weighted_loss, x, *batch)

    def together(theta: Tensor) -> Tensor:
        return model.gradients(model.weighted_loss, theta, *(t.expand(2, *t.shape) for t in batch))

    def agrees(way: Callable[[], Tensor]) -> bool:
        try:
            found = way()
        except RuntimeError:  # vmap's only way to decline; the loop has passed, and serves instead
            return False
        return not _differs(found, looped, alone, x, _DOUBLE)

    looped, chains = alone(x), x + _DISTANCES[0] * Stream(2).normal((3, 2, len(x)))
    chains[0, 0] = x
    model.maps_rows = model.maps_clients = True
    if not agrees(lambda: torch.vmap(together)(chains)[0, 0]):
        model.maps_clients = False
        model.maps_rows = agrees(lambda: alone(x))


def _require_mean(model: Model, x: Tensor, inputs: Tensor, targets: Tensor, rows: int) -> None:
    """Refuse unless the first `rows` of a batch count as they would in a batch of their own."""

    def alone(x: Tensor) -> Tensor:
        return autograd(model.mean_loss, x, inputs[:rows], targets[:rows])

    shares = (torch.arange(len(inputs)) < rows).double() / rows
    weighted = autograd(model.weighted_loss, x, inputs, targets, shares)
    if not _differs(weighted, _finite(alone(x)), alone, x, _DOUBLE):
        return
    if rows < len(inputs):
        raise PluginError(
            "The module mixes the rows of a batch, so the loss is not a mean over rows. Normalise "
            "within each row, as LayerNorm does, set batch_first=True, and return any term of "
            "the loss among the outputs, with one row for each input."
        )
    outputs = model.outputs(x, inputs)
    if isinstance(outputs, Tensor) and {outputs.shape[1:], targets.shape[1:]} == {(), (1,)}:
        raise PluginError(
            f"The outputs have shape {tuple(outputs.shape)} and the targets "
            f"{tuple(targets.shape)}, so the loss may pair every output with every target; "
            "give them one shape, and take a plain mean over rows."
        )
    raise PluginError(
        "loss must be a plain mean over rows, but a batch has another gradient than the mean of "
        "its rows'; use reduction='mean' with no weight= or ignore_index=, or take "
        "(weights * losses).mean() yourself."
    )


def _finite(gradient: Tensor) -> Tensor:
    if not gradient.isfinite().all():
        raise PluginError(
            "The loss has no finite gradient near the module's parameters; check the targets' "
            "range, and scale the inputs."
        )
    return gradient


@contextlib.contextmanager
def trial(inputs: Tensor, advice: str = _AS_GIVEN) -> Iterator[None]:
    """Call the user's code for the first time, and leave the random generators as they were."""
    try:
        with draws_undone():
            yield
    except (FedbiasError, MemoryError):
        raise
    except Exception as error:
        if (
            traceback.extract_tb(error.__traceback__)[-1].filename == checkpoint.__file__
            or str(error) == RECOMPUTES
        ):
            raise PluginError(RECOMPUTES) from error
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise PluginError(
            f"The module or its loss, on inputs whose rows have shape {tuple(inputs.shape[1:])}, "
            f"failed with {type(error).__name__}: {reason}. {advice}"
        ) from error
