"""FedAvg, with a server step size, and momentum at the server or the clients."""

import torch
from torch import Tensor

from fedbias import Algorithm, Round, SettingError, State, register, validate

from ._options import decay


@register("fedavg")
class FedAvg(Algorithm):
    """Local gradient steps, then the average of the clients' models.

    With local steps from θᵢ = x and uᵢ = 0:

        uᵢ ← ρ uᵢ + gᵢ(θᵢ)
        θᵢ ← θᵢ − γ uᵢ
        Δ = x − average(θ)
        v⁺ = β v + Δ
        x⁺ = x − η v⁺                   heavy ball
        x⁺ = x − η (β v⁺ + Δ)           Nesterov

    Both momenta are those of `torch.optim.SGD`, with no factor 1 − β or 1 − ρ, and a client's
    starts afresh in each round. Published code for FedAvgM has either step: the one of
    google-research/federated is the heavy ball by default, and Flower's baseline takes Nesterov's.

    Args:
        server_step_size: η.
        server_momentum: β, from 0 up to but not including 1.
        nesterov: Whether the server takes Nesterov's step.
        client_momentum: ρ, from 0 up to but not including 1.

    >>> from fedbias import objectives, predict
    >>> unlike = objectives.Quadratic([[[1]], [[3]]], [[0], [4]])  # the optimum is 3
    >>> predict(algorithm=FedAvg(), objective=unlike, step_size=0.1).mean.round(3)
    array([2.914])

    References: McMahan et al., AISTATS 2017, arXiv:1602.05629. With momentum (FedAvgM): Hsu, Qi
    and Brown, arXiv:1909.06335.
    """

    supports_unequal_steps = True
    supports_partial_participation = True
    client_entries = ()

    def __init__(
        self,
        *,
        server_step_size: float = 1.0,
        server_momentum: float = 0.0,
        nesterov: bool = False,
        client_momentum: float = 0.0,
    ) -> None:
        super().__init__()
        self.server_step_size = validate.positive("server_step_size", server_step_size)
        self.server_momentum = decay("server_momentum", server_momentum)
        self.nesterov = validate.flag("nesterov", nesterov)
        self.client_momentum = decay("client_momentum", client_momentum)
        if self.nesterov and not self.server_momentum:
            raise SettingError("nesterov=True needs a server_momentum above 0, such as 0.9.")

    def init(self, x: Tensor, clients: int) -> State:
        """Start the velocity, if there is one, at zero."""
        return {"x": x, "velocity": torch.zeros_like(x)} if self.server_momentum else {"x": x}

    def forward(self, state: State, round_: Round) -> State:
        """Run one round."""
        x = state["x"]
        update = -self._mean_update(x, round_)
        if not self.server_momentum:
            return {"x": x - self.server_step_size * update}
        velocity = self.server_momentum * state["velocity"] + update
        direction = self.server_momentum * velocity + update if self.nesterov else velocity
        return {"x": x - self.server_step_size * direction, "velocity": velocity}

    def _mean_update(self, x: Tensor, round_: Round) -> Tensor:
        if not self.client_momentum:
            return round_.mean_update(x)

        def step(value: tuple[Tensor, Tensor], index: int | Tensor) -> tuple[Tensor, Tensor]:
            theta, velocity = value
            velocity = self.client_momentum * velocity + round_.gradient(theta, index)
            return theta - round_.step_size * velocity, velocity

        return round_.average(round_.repeat(step, (x, torch.zeros_like(x)))[0] - x)
