"""FedAdam."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedbias import Algorithm, Round, SettingError, State, register, validate

from ._options import decay


@register("fedadam")
class FedAdam(Algorithm):
    """FedAvg whose server steps by Adam, with the mean update in place of a gradient.

    With local steps from θᵢ = x, and the server's lines taken coordinate by coordinate:

        θᵢ ← θᵢ − γ gᵢ(θᵢ)
        Δ = average(θ) − x
        m⁺ = β₁ m + (1 − β₁) Δ
        v⁺ = β₂ v + (1 − β₂) Δ²
        x⁺ = x + η m⁺ / (√v⁺ + τ)

    Both moments start at 0, and are not debiased. Debiasing would change the first few times
    1 / (1 − β₂) rounds, but not the stationary law. The round has no second derivative at v = 0,
    so its bias is measured and not predicted.

    Args:
        server_step_size: η.
        betas: β₁ and β₂, each from 0 up to but not including 1.
        tau: τ.

    The first step is about η long, whatever the update:

    >>> from fedbias import trajectory
    >>> trajectory(algorithm=FedAdam(), noise="none", step_size=0.1, start=5, rounds=1).round(3)
    array([[[5.  ],
            [4.99]]])

    Reference: the code of Reddi et al., Adaptive Federated Optimization, arXiv:2003.00295, in
    google-research/federated. That code debiases the moments.
    """

    supports_unequal_steps = True
    supports_partial_participation = True
    client_entries = ()

    def __init__(
        self,
        server_step_size: float = 0.01,
        betas: Sequence[float] = (0.9, 0.99),
        tau: float = 1e-3,
    ) -> None:
        super().__init__()
        self.server_step_size = validate.positive("server_step_size", server_step_size)
        if (pair := validate.array("betas", betas)).shape != (2,):
            raise SettingError(f"betas must be two numbers, such as (0.9, 0.99), not {betas!r}.")
        self.betas = decay("betas[0]", pair[0]), decay("betas[1]", pair[1])
        self.tau = validate.positive("tau", tau)

    def init(self, x: Tensor, clients: int) -> State:
        """Start both moments at zero."""
        return {"x": x, "first_moment": torch.zeros_like(x), "second_moment": torch.zeros_like(x)}

    def forward(self, state: State, round_: Round) -> State:
        """Run one round."""
        x = state["x"]
        update = round_.average(round_.descend(x) - x)
        first = self.betas[0] * state["first_moment"] + (1 - self.betas[0]) * update
        second = self._second_moment(state["second_moment"], update.square())
        # The slope of √v is infinite at 0, where autograd would make NaN of m times it.
        root = torch.where(second > 0, second, 1.0).sqrt() * (second > 0)
        step = self.server_step_size * first / (root + self.tau)
        return {"x": x + step, "first_moment": first, "second_moment": second}

    def _second_moment(self, old: Tensor, square: Tensor) -> Tensor:
        return self.betas[1] * old + (1 - self.betas[1]) * square
