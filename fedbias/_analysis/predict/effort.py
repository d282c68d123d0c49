"""How much a prediction may cost, and when a sampled one is precise enough."""

from dataclasses import dataclass

import torch

from .law import Law, standard_error

# Work is that of `Cost`: 1e9 takes about a second.
LARGEST_WORK = 1e12  # a prediction that would take more is refused
PATIENCE = 7e9  # after this much, a sampled prediction settles for `_ROUGH`
_PERSISTENCE = 1e11  # after this much, it settles for what it has
REPLICATES = 16  # independent estimates, whose spread gives the standard error to about a fifth

# Standard errors, in norm.
_FINE, _ROUGH = 0.002, 0.25  # of the bias; the expansion's own error is rarely below the first
_OF_SPREAD = 0.002  # of x's standard deviation: enough, in the end, for a bias that may be zero
_VARIANCE = 10  # times the tolerance on the bias: that on x's total variance


@dataclass(frozen=True)
class Effort:
    """What the caller asks of a prediction.

    Attributes:
        method: "exact", "sampled", or "auto" for the exact one where it is affordable.
        rtol: The standard error, over the bias, that a sampled prediction must reach.
        seed: Selects its samples.
        work: The most that it may cost.
    """

    method: str = "auto"
    rtol: float | None = None
    seed: int = 0
    work: float = LARGEST_WORK

    def is_met(self, law: Law, spent: float) -> bool:
        """Say whether `law`, which has cost `spent`, is precise enough."""
        variances = torch.stack([each.variance.sum() for each in law.estimates])
        error, bias = standard_error(law.biases).norm(), law.biases.mean(0).norm()
        least = torch.as_tensor(law.blur).norm() + law.steady.floor
        if self.rtol is None and spent > PATIENCE:
            return bool(error <= max(_ROUGH * bias, _OF_SPREAD * variances.mean().sqrt(), least))
        rtol = self.rtol or _FINE
        return bool(
            error <= max(rtol * bias, least)
            and standard_error(variances) <= _VARIANCE * rtol * variances.mean()
        )

    def next_stop(self, spent: float) -> float:
        """Return the total work at which sampling should pause for `is_met`, at the latest."""
        if self.rtol is not None:
            return self.work
        return min(PATIENCE if spent <= PATIENCE else _PERSISTENCE, self.work)

    def is_spent(self, spent: float) -> bool:
        """Say whether sampling must end."""
        return spent >= (self.work if self.rtol else min(_PERSISTENCE, self.work))
