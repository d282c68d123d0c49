"""Testing what a noise model declares of its innovations, since the estimators rely on it."""

import math

import numpy as np
import torch
from torch import Tensor

from fedbias._base.errors import PluginError
from fedbias._base.random.probes import Probe
from fedbias._contracts.noise import declared_tail
from fedbias._model.wrapped import unwrapped

from .dynamics import Dynamics
from .inputs import GRADIENTS
from .preflight import Profile

_SUSPICIOUS = 7.0  # standard errors
_FEWEST, _MOST = 64, 2**16  # steps in a sample: too few to judge by, and plenty
_STEPS_PER_WORK = 1 / 50  # however small a step is
_SMALL = 1 / 64  # times an innovation, so that only its linear effect shows
_ASIDE = 0.01  # of the optimum's size, at which noise in proportion to the gradient shows
_STILL = 1e-9  # of the gradient: an effect that varies less is round-off
_HARMLESS = 1e-3  # relative: a flaw in a variance that no bias would show
_MET = 10  # occurrences, below which a sample may lack a value that a model declares
_HALVINGS = 60  # of a chance, over which a declared tail is read


@torch.no_grad()
def check_innovations(dynamics: Dynamics, profile: Profile, x: Tensor, work: float) -> None:
    """Refuse noise whose innovations are not centred, of variance 1 and uncorrelated.

    Innovations are judged by their linear effect on the gradients, beside that of random signs.
    `work` buys the sample. A problem too large for a useful sample is not judged.
    """
    federation, per_round = dynamics.federation, dynamics.draws_per_round
    cost = profile.smooth_cost
    most = min(work * _STEPS_PER_WORK, _MOST) if cost.batched else _FEWEST
    size = int(min(work * per_round / cost.numbers, most))
    if size < _FEWEST:
        return
    real = _steps(dynamics, Probe.INNOVATIONS, -(-size // per_round))
    signs = Probe.SIGNS_BESIDE_INNOVATIONS.stream(x.device).signs(real.shape).double()
    rare_mean, rare_share = _declared_beyond(dynamics, _MET / real.numel())
    theta = (x + _ASIDE * (x.abs().max() or 1.0)).expand(federation.clients, -1)
    noisy = dynamics.map(lambda e: dynamics.smooth(theta, e, 0), 0)
    real, signs = ((noisy(_SMALL * e) - noisy(-_SMALL * e)).flatten(1) for e in (real, signs))
    name, exact = (
        type(unwrapped(federation.noise)).__name__,
        dynamics.smooth(theta, dynamics.no_noise[0], 0),
    )
    # A sample that never varies has missed a rare value, and says nothing about the variance.
    if (
        not min(signs.abs().max(), real.std(0).max())
        > _STILL * (exact.abs() + real.abs().max()).max()
    ):
        return
    sums = [effect.sum(1) for effect in (real, signs)]
    # Where gradients sum to zero, as a softmax's do, these sums are round-off.
    blur = _HARMLESS * float(signs.norm(dim=1).mean())
    chance = _SUSPICIOUS * max(s.std() for s in sums) / math.sqrt(len(real))
    if sums[0].mean().abs() > chance + blur + rare_mean * signs.abs().amax(0).sum():
        raise PluginError(f"{name}'s innovations do not have mean 0; centre them in sample.")
    for what, squares in (
        ("do not have variance 1", [effect.square().sum(1) for effect in (real, signs)]),
        ("are correlated", [total.square() for total in sums]),
    ):
        means = [float(sample.mean()) for sample in squares]
        error = math.sqrt(sum(float(sample.var()) for sample in squares) / len(real))
        slack = _SUSPICIOUS * error + _HARMLESS * means[1] + blur**2
        if means[0] > 0 and not -slack - rare_share * means[1] <= means[0] - means[1] <= slack:
            raise PluginError(
                f"{name}'s innovations {what} (they give {means[0] / means[1]:.3g} times the "
                "expected variance); draw standard ones in sample, and scale or mix in forward. "
                "If rare large values make up the rest, declare them in tail."
            )


def check_symmetry(dynamics: Dynamics, numbers: int) -> None:
    """Refuse noise that claims to be symmetric, if about `numbers` innovations show a skew."""
    noise, rounds = dynamics.federation.noise, numbers // dynamics.no_noise.numel()
    if not noise.symmetric or rounds * dynamics.draws_per_round < _FEWEST:
        return
    steps = _steps(dynamics, Probe.SYMMETRY, rounds).flatten(1)
    sums = steps.sum(1, keepdim=True)
    for odd in (steps.sign(), steps * steps * steps, sums * sums * sums):
        # Under symmetry each term is as likely as its negative, which bounds these ratios.
        totals = torch.cat([odd, odd.sum(1, keepdim=True)], 1)
        if (totals.sum(0).abs() > _SUSPICIOUS * totals.norm(dim=0)).any():
            name = type(unwrapped(noise)).__name__
            raise PluginError(f"{name} has symmetric = True, but is skewed; set it to False.")


def _declared_beyond(dynamics: Dynamics, chance: float) -> tuple[float, float]:
    """Bound the mean and the variance that an innovation's values rarer than `chance` hold."""
    federation, chances = dynamics.federation, min(chance, 1.0) / 2.0 ** np.arange(1, _HALVINGS)
    sizes = np.array(
        [declared_tail(federation.noise, federation.objective, q) or 0 for q in chances]
    )
    return float(np.diff(sizes) @ chances[:-1]), float(np.diff(sizes**2) @ chances[:-1])


def _steps(dynamics: Dynamics, key: Probe, rounds: int) -> Tensor:
    """Draw the gradients' innovations for `rounds` rounds, with one row for each step."""
    return dynamics.innovations(dynamics.probe(key, rounds))[GRADIENTS].flatten(0, 1)
