"""DiLoCo."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedbias import Algorithm, Round, State, register, validate

from ._options import decay, decays, root


@register("diloco")
class DiLoCo(Algorithm):
    """AdamW at each client, whose state is kept between rounds, and Nesterov's step at the server.

    With local steps from θᵢ = x, taken coordinate by coordinate, of which t counts client i's:

        mᵢ ← β₁ mᵢ + (1 − β₁) gᵢ(θᵢ)
        vᵢ ← β₂ vᵢ + (1 − β₂) gᵢ(θᵢ)²
        θᵢ ← (1 − γ λ) θᵢ − γ (mᵢ / (1 − β₁ᵗ)) / (√(vᵢ / (1 − β₂ᵗ)) + ε)
        Δ = x − average(θ)
        u⁺ = β u + Δ
        x⁺ = x − η (β u⁺ + Δ)

    These are `torch.optim.AdamW` and `torch.optim.SGD(nesterov=True)`. The defaults are those of
    the reference code but for `clip`, which is 1 there; that code also warms γ up and then lowers
    it, as `schedule=` can. The round has no second derivative at v = 0, so its bias is measured
    and not predicted.

    Args:
        server_step_size: η.
        server_momentum: β, from 0 up to but not including 1.
        betas: β₁ and β₂, each from 0 up to but not including 1.
        eps: ε.
        weight_decay: λ. It is no part of the objective, so what it shrinks counts as bias.
        clip: The norm to which a longer gradient is shortened first, or None.

    A local step is about γ long, whatever the gradient:

    >>> from fedbias import trajectory
    >>> plain = DiLoCo(server_step_size=1, server_momentum=0, weight_decay=0)
    >>> trajectory(algorithm=plain, noise="none", step_size=0.1, start=5, rounds=1).round(2)
    array([[[5. ],
            [4.8]]])

    Reference: Douillard et al., arXiv:2311.08105, as coded in PrimeIntellect-ai/diloco_simple.
    """

    supports_unequal_steps = True
    supports_partial_participation = True
    # The last holds 1 − β₁ᵗ and 1 − β₂ᵗ, which settle where t itself would grow for ever.
    client_entries = ("first_moment", "second_moment", "corrections")

    def __init__(
        self,
        *,
        server_step_size: float = 0.7,
        server_momentum: float = 0.9,
        betas: Sequence[float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        clip: float | None = None,
    ) -> None:
        super().__init__()
        self.server_step_size = validate.positive("server_step_size", server_step_size)
        self.server_momentum = decay("server_momentum", server_momentum)
        self.betas, self.eps = decays("betas", betas), validate.positive("eps", eps)
        self.weight_decay = validate.non_negative("weight_decay", weight_decay)
        self.clip = None if clip is None else validate.positive("clip", clip)

    def init(self, x: Tensor, clients: int) -> State:
        """Start the velocity and the clients' moments at zero."""
        widths = zip(self.client_entries, (len(x), len(x), 2), strict=True)
        own = {name: x.new_zeros(clients, width) for name, width in widths}
        return {"x": x, "velocity": torch.zeros_like(x)} | own

    def forward(self, state: State, round_: Round) -> State:
        """Run one round."""
        x, betas = state["x"], state["x"].new_tensor(self.betas)

        def step(value: tuple[Tensor, ...], index: int | Tensor) -> tuple[Tensor, ...]:
            theta, first, second, corrections = value
            gradient = round_.gradient(theta, index)
            if self.clip is not None:
                excess = (gradient / self.clip).square().sum(1, keepdim=True).clamp(min=1)
                gradient = gradient / excess.sqrt()
            first = self.betas[0] * first + (1 - self.betas[0]) * gradient
            second = self.betas[1] * second + (1 - self.betas[1]) * gradient.square()
            corrections = betas * corrections + (1 - betas)
            direction = first / corrections[:, :1] / (root(second / corrections[:, 1:]) + self.eps)
            theta = theta - round_.step_size * (direction + self.weight_decay * theta)
            return theta, first, second, corrections

        theta, *moved = round_.repeat(step, (x, *(state[name] for name in self.client_entries)))
        own = {
            name: torch.where(round_.present, value, state[name])
            for name, value in zip(self.client_entries, moved, strict=True)
        }
        update = round_.average(x - theta)
        velocity = self.server_momentum * state["velocity"] + update
        direction = self.server_momentum * velocity + update
        return {"x": x - self.server_step_size * direction, "velocity": velocity} | own
