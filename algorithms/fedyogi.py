"""FedYogi."""

from torch import Tensor

from fedbias import register

from .fedadam import FedAdam


@register("fedyogi")
class FedYogi(FedAdam):
    """FedAdam whose second moment moves by a step that does not grow with its own size.

    The options and the round are those of `FedAdam`, but for

        v⁺ = v + (1 − β₂) Δ² sign(Δ² − v)

    The round jumps where Δ² = v, so its bias is measured and not predicted. The defaults are
    those of Flower's `FedYogi`, which corrects no bias.

    >>> from fedbias import trajectory
    >>> trajectory(algorithm=FedYogi(), noise="none", step_size=0.1, start=5, rounds=1).round(3)
    array([[[5.  ],
            [4.99]]])

    Reference: the code of Reddi et al., Adaptive Federated Optimization, arXiv:2003.00295, in
    google-research/federated. That code corrects the bias.
    """

    def _second_moment(self, old: Tensor, square: Tensor) -> Tensor:
        return old + (1 - self.betas[1]) * square * (square - old).sign()
