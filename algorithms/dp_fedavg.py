"""DP-FedAvg."""

from fedbias import Algorithm, Round, State, register, validate


@register("dp_fedavg")
class DPFedAvg(Algorithm):
    """FedAvg that clips each client's update, and adds normal noise to their mean.

    With local steps from θᵢ = x, client i's share sᵢ of the average, and a standard normal ζ:

        θᵢ ← θᵢ − γ gᵢ(θᵢ)
        Δᵢ = (θᵢ − x) / max(1, |θᵢ − x| / C)
        x⁺ = x + average(Δ) + z C max(sᵢ) ζ

    C max(sᵢ) bounds any one client's part of the mean, whatever its weight and however often it
    is drawn. For n clients that count equally it is C / n.

    Args:
        clip: C.
        noise_multiplier: z; 0 leaves only the clipping.

    >>> from fedbias import trajectory
    >>> clipped = DPFedAvg(clip=0.5, noise_multiplier=0)
    >>> trajectory(algorithm=clipped, noise="none", step_size=0.1, start=5, rounds=2)[0, :, 0]
    array([5. , 4.5, 4. ])

    Reference: the code of Differentially Private Learning with Adaptive Clipping,
    arXiv:1905.03871, in google-research/federated, with a fixed clip.
    """

    supports_unequal_steps = True
    supports_partial_participation = True
    client_entries = ()

    def __init__(self, clip: float = 1.0, noise_multiplier: float = 1.0) -> None:
        super().__init__()
        self.clip = validate.positive("clip", clip)
        self.noise_multiplier = validate.non_negative("noise_multiplier", noise_multiplier)

    def forward(self, state: State, round_: Round) -> State:
        """Run one round."""
        x = state["x"]
        update = round_.descend(x) - x  # (clients, dim)
        # Clamping before the root keeps the derivative finite for an update of zero.
        excess = (update / self.clip).square().sum(1, keepdim=True).clamp(min=1).sqrt()
        mean = round_.average(update / excess)
        if not self.noise_multiplier:
            return {"x": x + mean}
        sensitivity = self.clip * round_.shares.amax()
        return {"x": x + mean + self.noise_multiplier * sensitivity * round_.normal(x.shape)}
