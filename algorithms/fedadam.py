"""FedAdam."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedbias import Algorithm, Round, State, register, validate

from ._options import decays, root


@register("fedadam")
class FedAdam(Algorithm):
    """FedAvg whose server steps by Adam, with the mean update in place of a gradient.

    With local steps from θᵢ = x, and the server's lines taken coordinate by coordinate:

        θᵢ ← θᵢ − γ gᵢ(θᵢ)
        Δ = average(θ) − x
        m⁺ = β₁ m + (1 − β₁) Δ
        v⁺ = β₂ v + (1 − β₂) Δ²
        x⁺ = x + η m⁺ / (√v⁺ + τ)

    Both moments start at 0. The round has no second derivative at v = 0, so its bias is measured
    and not predicted.

    Two defaults differ from those of `flwr.serverapp.strategy.FedAdam`, which is
    `FedAdam(server_step_size=0.1, bias_correction=True)` round by round; the older one in
    `flwr.server` also has tau=1e-9. The correction leaves the stationary law alone, but not a
    finite run: with the default betas it makes the step 0.47 times as long in round 10, 0.80 times
    in round 100, and 0.98 times in round 300.

    Args:
        server_step_size: η.
        betas: β₁ and β₂, each from 0 up to but not including 1.
        tau: τ.
        bias_correction: Whether η is multiplied by √(1 − β₂ᵗ⁺¹) / (1 − β₁ᵗ⁺¹) in round t = 1, 2, …
            The power is Flower's; Adam's own is t.

    The first step is about η long, whatever the update:

    >>> from fedbias import trajectory
    >>> trajectory(algorithm=FedAdam(), noise="none", step_size=0.1, start=5, rounds=1).round(3)
    array([[[5.  ],
            [4.99]]])

    Reference: the code of Reddi et al., Adaptive Federated Optimization, arXiv:2003.00295, in
    google-research/federated. That code corrects the bias too.
    """

    supports_unequal_steps = True
    supports_partial_participation = True
    client_entries = ()

    def __init__(
        self,
        server_step_size: float = 0.01,
        betas: Sequence[float] = (0.9, 0.99),
        tau: float = 1e-3,
        *,
        bias_correction: bool = False,
    ) -> None:
        super().__init__()
        self.server_step_size = validate.positive("server_step_size", server_step_size)
        self.betas, self.tau = decays("betas", betas), validate.positive("tau", tau)
        self.bias_correction = validate.flag("bias_correction", bias_correction)

    def init(self, x: Tensor, clients: int) -> State:
        """Start both moments at zero."""
        state = {"x": x, "first_moment": torch.zeros_like(x), "second_moment": torch.zeros_like(x)}
        if self.bias_correction:  # the two 1 − βᵗ settle, where t itself would grow for ever
            state["corrections"] = 1 - x.new_tensor(self.betas)
        return state

    def forward(self, state: State, round_: Round) -> State:
        """Run one round."""
        x = state["x"]
        update = round_.mean_update(x)
        first = self.betas[0] * state["first_moment"] + (1 - self.betas[0]) * update
        second = self._second_moment(state["second_moment"], update.square())
        step = self.server_step_size * first / (root(second) + self.tau)
        kept = {"first_moment": first, "second_moment": second}
        if self.bias_correction:
            betas = x.new_tensor(self.betas)
            kept["corrections"] = corrections = betas * state["corrections"] + (1 - betas)
            step = step * corrections[1].sqrt() / corrections[0]
        return {"x": x + step} | kept

    def _second_moment(self, old: Tensor, square: Tensor) -> Tensor:
        return self.betas[1] * old + (1 - self.betas[1]) * square
