"""Half batches, for any noise model.

Two halves have the errors e + e′ and e − e′, where e is the whole batch's, and e′ is uncorrelated
with it and has its covariance. So they average to the whole, and each has twice its variance. The
innovations gain a last axis, whose first entry is the whole's. docs/debiasing.md has the reasons.
"""

import copy
import math
from collections.abc import Callable
from typing import ClassVar, Self

import torch
from torch import Tensor

from fedbias._base.errors import PluginError, SettingError
from fedbias._base.random.picks import tally
from fedbias._base.random.probes import Probe
from fedbias._base.random.stream import Stream
from fedbias._contracts.calls import blaming, declares
from fedbias._contracts.halves import asked_half
from fedbias._contracts.noise import Noise, Shape, declared_tail, mixed, mixes
from fedbias._contracts.objective import Objective
from fedbias._contracts.row_noise import RowNoise, rescaled

from .wrapped import Wrapped, unwrapped

_SIGNS = {None: 0, 0: 1, 1: -1}
_STRAIGHT = 1e-5  # relative bend that an affine function may show, if it computes in float32


class Halved(Wrapped):
    """A model whose gradients are those of the half that the round asks for.

    Attributes:
        rows: The rows that one half's gradient reads, in whole batches.
    """

    parts: ClassVar[int] = 2
    rows: float = 0.5
    _fixed: int | None = None

    def on(self, half: int | None) -> Self:
        """Return a model with the same draws, whose every gradient is `half`'s, or the whole's."""
        fixed = copy.copy(self)
        vars(fixed)["_fixed"] = _SIGNS[half]
        return fixed

    def label(self) -> str:
        """See `Wrapped.label`."""
        half = {1: "half 0 of ", -1: "half 1 of "}.get(self._fixed or 0, "")
        return half + super().label()

    def shape(self, objective: Objective, clients: int) -> Shape:
        """See `Noise.shape`."""
        return (*self.inner.shape(objective, clients), self.parts)

    def owners(self, objective: Objective, clients: int) -> Tensor:
        """See `Noise.owners`."""
        return torch.stack([self.inner.owners(objective, clients)] * self.parts, -1)

    def tail(self, objective: Objective, chance: float) -> float | None:
        """See `Noise.tail`."""
        return declared_tail(self.inner, objective, chance)

    def forward(self, objective: Objective, theta: Tensor, innovation: Tensor) -> Tensor:
        """Apply the innovation ε, ε + ε′ or ε − ε′."""
        (whole, other), sign = innovation.unbind(-1), self._sign()
        noisy: Tensor = self.inner(objective, theta, whole + sign * other if sign else whole)
        return noisy

    def init(self, zero: Tensor) -> Tensor | None:
        """See `Noise.init`."""
        memory = self.inner.init(zero[..., 0].clone())
        return None if memory is None else torch.stack([memory] * self.parts, -1)

    def _sign(self) -> int:
        return _SIGNS[asked_half()] if self._fixed is None else self._fixed

    def _mixed(self, objective: Objective, values: Tensor, drawn: bool) -> Tensor:
        given = values.unbind(-1)
        parts = [mixed(self.inner, objective, part, drawn) for part in given]
        return values if parts[0] is given[0] else torch.stack(parts, -1)


class Shifted(Halved):
    """For noise that is affine in its innovations: ε′ is a second sample of them."""

    def sample(self, stream: Stream, shape: Shape) -> Tensor:
        """See `Noise.sample`."""
        return torch.stack([self.inner.sample(stream, shape[:-1]) for _ in range(2)], -1)

    def tail(self, objective: Objective, chance: float) -> float | None:
        """See `Noise.tail`."""
        return super().tail(objective, chance)

    def init(self, zero: Tensor) -> Tensor | None:
        """Hold the whole's memory, and what a half's adds to it."""
        memory = super().init(zero)
        return None if memory is None else memory * memory.new_tensor([1, 0])

    def advance(self, memory: Tensor, innovation: Tensor) -> Tensor:
        """See `Noise.advance`."""
        whole = self.inner.advance(memory[..., 0], innovation[..., 0])
        half = self.inner.advance(memory.sum(-1), innovation.sum(-1))
        return torch.stack([whole, half - whole], -1)


class Split(Halved):
    """For a batch of rows: e′ is a multiple c of the difference between its two parts' gradients.

    For parts of a and b rows and a batch of relative variance v, c² = v a b (B − 1) / (B² (1 − v)).
    That is ¼ for an even batch drawn with replacement, whose halves are then the parts themselves.
    """

    inner: RowNoise
    _contrast: Tensor  # c, (clients, 1)

    def __init__(self, inner: RowNoise, objective: Objective, clients: int) -> None:
        super().__init__(inner, objective, clients)
        size, variance = inner.size, inner.variance(inner.table(objective).sizes.double())
        self._sizes = [size - size // 2, size // 2]
        square = variance * math.prod(self._sizes) * (size - 1) / (size**2 * (1 - variance))
        self.register_buffer("_contrast", square.sqrt()[:, None])
        self._even = size % 2 == 0 and bool((variance == 1 / size).all())
        self.rows = 0.5 if self._even else 1.0

    def draw(self, stream: Stream, leading: Shape, objective: Objective, clients: int) -> Tensor:
        """See `Noise.draw`."""
        return self._shuffled(stream, self.inner.draw(stream, leading, objective, clients))

    def draw_among(
        self, stream: Stream, draws: int, objective: Objective, clients: Tensor
    ) -> Tensor:
        """See `Noise.draw_among`."""
        return self._shuffled(stream, self.inner.draw_among(stream, draws, objective, clients))

    def select(self, clients: Tensor) -> Self | None:
        """See `Noise.select`."""
        if (light := super().select(clients)) is not None:
            vars(light)["_buffers"] = {"_contrast": self._contrast.index_select(0, clients)}
        return light

    def perturb(
        self, objective: Objective, theta: Tensor, draw: Tensor, scale: Tensor | None
    ) -> Tensor:
        """See `Noise.perturb`."""
        sign, parts = self._sign(), (draw[:, : self._sizes[0]], draw[:, self._sizes[0] :])
        if not sign or self._even:
            return self.inner.perturb(objective, theta, parts[sign < 0] if sign else draw, scale)
        first, second = (self.inner.batch(objective, theta, part) for part in parts)
        weight = self._sizes[0] / self.inner.size + sign * self._contrast
        return rescaled(objective, theta, second + weight * (first - second), scale)

    def accumulate(self, objective: Objective, total: Tensor, draws: Tensor) -> None:
        """See `Noise.accumulate`."""
        places = torch.cat([2 * draws, 2 * draws + 1], -1).flatten(-2)
        tally(total.view(*total.shape[:-2], -1), places, self._worth(objective).flatten())

    def tail(self, objective: Objective, chance: float) -> float | None:
        """Bound ε′ by ε, of which it counts a part."""
        size, (whole, other) = super().tail(objective, chance), self._worth(objective).chunk(2, 1)
        return size and size * max(1.0, float((other / whole).abs().nan_to_num().max()))

    def _worth(self, objective: Objective) -> Tensor:
        """Return what each place of a batch adds to ε, and then to ε′: (clients, 2 B)."""
        worth, (first, second) = self.inner.worth(objective)[:, None], self._sizes
        difference = worth.new_tensor([1 / first] * first + [-1 / second] * second)
        whole = (worth / self.inner.size).expand(-1, self.inner.size)
        return torch.cat([whole, worth * self._contrast * difference], 1)

    def _shuffled(self, stream: Stream, rows: Tensor) -> Tensor:
        if self.inner.shuffled and declares(self.inner, "shuffled", "pick"):
            return rows
        return rows.gather(-1, stream.uniform(rows.shape).argsort(-1))

    def _mixed(self, objective: Objective, values: Tensor, drawn: bool) -> Tensor:
        return values


class Redrawn(Halved):
    """For any other noise: e′ is the difference of two further draws' gradients, over √2."""

    parts, rows = 3, 3.0

    def forward(self, objective: Objective, theta: Tensor, innovation: Tensor) -> Tensor:
        """See `Noise.forward`."""
        return self._combined(lambda part: self.inner(objective, theta, part), innovation)

    def perturb(
        self, objective: Objective, theta: Tensor, draw: Tensor, scale: Tensor | None
    ) -> Tensor:
        """See `Noise.perturb`."""
        return self._combined(lambda part: self.inner.perturb(objective, theta, part, scale), draw)

    def advance(self, memory: Tensor, innovation: Tensor) -> Tensor:
        """See `Noise.advance`."""
        return torch.stack([*map(self.inner.advance, memory.unbind(-1), innovation.unbind(-1))], -1)

    def draw(self, stream: Stream, leading: Shape, objective: Objective, clients: int) -> Tensor:
        """See `Noise.draw`."""
        draws = [self.inner.draw(stream, leading, objective, clients) for _ in range(3)]
        return torch.stack(draws, -1)

    def draw_among(
        self, stream: Stream, draws: int, objective: Objective, clients: Tensor
    ) -> Tensor:
        """See `Noise.draw_among`."""
        parts = [self.inner.draw_among(stream, draws, objective, clients) for _ in range(3)]
        return torch.stack(parts, -1)

    def accumulate(self, objective: Objective, total: Tensor, draws: Tensor) -> None:
        """See `Noise.accumulate`."""
        for part in range(3):
            own = total.new_zeros(total.shape[:-1])
            self.inner.accumulate(objective, own, draws[..., part].contiguous())
            total[..., part] += own

    def tail(self, objective: Objective, chance: float) -> float | None:
        """See `Noise.tail`."""
        return super().tail(objective, chance)

    def _combined(self, gradient: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        whole, sign = gradient(values[..., 0]), self._sign()
        if not sign:
            return whole
        return whole + sign * math.sqrt(0.5) * (gradient(values[..., 1]) - gradient(values[..., 2]))


def halve(noise: Noise, objective: Objective, clients: int, device: torch.device) -> Halved:
    """Return `noise` with half batches, made in the cheapest way that is right for it."""
    with blaming(noise, "shape"):
        noise.shape(objective, clients)
    if reason := unsplittable(noise):
        raise SettingError(reason)
    if isinstance(noise, RowNoise):
        hooks = ("forward", "draw", "batch", "perturb", "accumulate")
        if not mixes(noise) and all(getattr(type(noise), h) is getattr(RowNoise, h) for h in hooks):
            return Split(noise, objective, clients)
    plain = type(noise).draw is Noise.draw and not isinstance(noise, Wrapped)
    kind = Shifted if plain and _is_affine(noise, objective, device) else Redrawn
    return kind(noise, objective, clients)


def check_request(noise: Noise) -> None:
    """Refuse a gradient that is asked for on half a batch, unless `noise` gives halves."""
    if asked_half() is None:
        return
    while isinstance(noise, Wrapped):
        if isinstance(noise, Halved) and noise._fixed is None:
            return
        noise = noise.inner
    raise PluginError(
        "The algorithm asks for half a batch, but did not in a trial round on a few clients; "
        "ask for halves in every round, and for any number of clients that it allows."
    )


def unsplittable(noise: Noise) -> str:
    """Return the reason why `noise` has no halves, or ""."""
    if isinstance(own := unwrapped(noise), RowNoise) and own.size == 1:
        return "A batch of one row cannot be split into halves; use a batch of two rows or more."
    return ""


@torch.no_grad()
def is_silent(noise: Noise, objective: Objective, device: torch.device) -> bool:
    """Say whether the gradients are the same whatever the innovations."""
    clients, stream = objective.clients or noise.clients or 2, Probe.AFFINE.stream(device)
    with blaming(noise, "forward"):
        theta = stream.uniform((clients, objective.dim))
        first, second = (
            _response(noise, objective, theta, innovation)
            for innovation in 3 * stream.normal((2, *noise.shape(objective, clients)))
        )
    return torch.equal(first, second)


@torch.no_grad()
def _is_affine(noise: Noise, objective: Objective, device: torch.device) -> bool:
    """Say whether sums of innovations act as sums; if not, ε + ε′ would bias the gradients."""
    clients, stream = objective.clients or noise.clients or 2, Probe.AFFINE.stream(device)
    with blaming(noise, "forward"):
        theta = stream.uniform((clients, objective.dim))
        first, second = 3 * stream.normal((2, *noise.shape(objective, clients)))
        *ends, middle = (
            _response(noise, objective, theta, innovation)
            for innovation in (first, second, (first + second) / 2)
        )
    bend, slope = (ends[0] + ends[1] - 2 * middle).norm(), (ends[0] - ends[1]).norm()
    return bool(bend <= _STRAIGHT * slope)


def _response(noise: Noise, objective: Objective, theta: Tensor, innovation: Tensor) -> Tensor:
    """Return the gradients under `innovation`, which noise with memory has received twice."""
    if (memory := noise.init(torch.zeros_like(innovation))) is not None:
        innovation = noise.advance(noise.advance(memory, innovation), innovation)
    noisy: Tensor = noise(objective, theta, innovation)
    return noisy
