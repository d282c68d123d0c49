"""Testing what a noise model declares of its innovations, since the estimators rely on it."""

import math

import numpy as np
import torch
from torch import Tensor

from fedbias._base.errors import PluginError
from fedbias._base.random.probes import Probe
from fedbias._model.sampler import Sampler

SUSPICIOUS = 7.0  # standard errors, past which a sample refutes what a plugin declares
_FEWEST, _MOST = 64, 2**16  # steps in a sample: too few to judge by, and plenty
_STEPS_PER_WORK = 1 / 50  # however small a step is
_SYMMETRY_DRAWS = 1 / 16  # innovations for each unit of work
_SMALL = 1 / 64  # times an innovation, so that only its linear effect shows
_ASIDE = 0.01  # of the optimum's size, at which noise in proportion to the gradient shows
_STILL = 1e-9  # of the gradient: an effect that varies less is round-off
_HARMLESS = 1e-3  # relative: a flaw in a variance that no bias would show
_MET = 10  # occurrences, below which a sample may lack a value that a model declares
_HALVINGS = 60  # of a chance, over which a declared tail is read
_LAGS = (1, 2, 3)  # in steps; the sum over all pairs of steps stands for the longer ones


class NoiseCheck:
    """The tests of a sampler's innovations, for rounds of `steps` draws at `theta`.

    Args:
        step_work: What one step's gradients cost; None if they cannot be mapped over a sample.
    """

    def __init__(self, sampler: Sampler, theta: Tensor, steps: int, step_work: float | None):
        self._sampler, self._theta, self._steps, self._step_work = sampler, theta, steps, step_work
        self._shape = sampler.shape(len(theta))

    def once(self, work: float) -> None:
        """Run the tests that every measurement needs, unless this sampler has passed them."""
        if "moments" not in self._sampler.passed:
            self.moments(work)
            self.symmetry(work)
            self._sampler.passed.add("moments")

    @torch.no_grad()
    def moments(self, work: float) -> None:
        """Refuse innovations that are not centred, of variance 1 and uncorrelated.

        They are judged by their linear effect on the gradients, beside that of random signs. `work`
        buys the sample. Where it buys too few, the checks on the run itself must find a flaw.
        """
        most = _FEWEST if self._step_work is None else min(work * _STEPS_PER_WORK, _MOST)
        if (size := int(min(work / (self._step_work or 1), most))) < _FEWEST:
            return
        real, name = self.sample(Probe.INNOVATIONS, size).flatten(0, 1), self._sampler.name
        signs = Probe.SIGNS_BESIDE_INNOVATIONS.stream(real.device).signs(real.shape).double()
        rare_mean, rare_share = self._declared_beyond(_MET / real.numel())
        exact = self._gradients(0 * real[:1])
        real, signs = (
            (self._gradients(_SMALL * e) - self._gradients(-_SMALL * e)).flatten(1)
            for e in (real, signs)
        )
        # A sample that never varies has missed a rare value, and says nothing about the variance.
        varies = min(signs.abs().max(), real.std(0).max())
        if not varies > _STILL * (exact.abs() + real.abs().max()).max():
            return
        sums = [effect.sum(1) for effect in (real, signs)]
        # Where gradients sum to zero, as a softmax's do, these sums are round-off.
        harmless = _HARMLESS * float(signs.norm(dim=1).mean())
        chance = SUSPICIOUS * max(s.std() for s in sums) / math.sqrt(len(real))
        if sums[0].mean().abs() > chance + harmless + rare_mean * signs.abs().amax(0).sum():
            raise PluginError(f"{name}'s innovations do not have mean 0; centre them in sample.")
        for what, squares in (
            ("do not have variance 1", [effect.square().sum(1) for effect in (real, signs)]),
            ("are correlated", [total.square() for total in sums]),
        ):
            found, due = (float(sample.mean()) for sample in squares)
            error = math.sqrt(sum(float(sample.var()) for sample in squares) / len(real))
            slack = SUSPICIOUS * error + _HARMLESS * due + harmless**2
            if found > 0 and not -slack - rare_share * due <= found - due <= slack:
                raise PluginError(
                    f"{name}'s innovations {what} (they give {found / due:.3g} times the expected "
                    "variance); draw standard ones in sample, and scale or mix in forward. If rare "
                    "large values make up the rest, declare them in tail."
                )

    def symmetry(self, work: float) -> None:
        """Refuse noise that claims to be symmetric, if the sample that `work` buys is skewed."""
        size = int(work * _SYMMETRY_DRAWS) // math.prod(self._shape)
        if not self._sampler.noise.symmetric or size < _FEWEST:
            return
        steps = self.sample(Probe.SYMMETRY, size).flatten(0, 1).flatten(1)
        sums = steps.sum(1, keepdim=True)
        for odd in (steps.sign(), steps * steps * steps, sums * sums * sums):
            # Under symmetry each term is as likely as its negative, which bounds these ratios.
            totals = torch.cat([odd, odd.sum(1, keepdim=True)], 1)
            if (totals.sum(0).abs() > SUSPICIOUS * totals.norm(dim=0)).any():
                raise PluginError(
                    f"{self._sampler.name} has symmetric = True, but is skewed; set it to False."
                )

    def sample(self, probe: Probe, size: int) -> Tensor:
        """Draw the innovations of at least `size` steps, as (rounds, steps, ...)."""
        leading = (-(-size // self._steps), self._steps)
        draws = self._sampler.draw(probe.stream(self._theta.device), leading, len(self._theta))
        self._sampler.accumulate(total := self._theta.new_zeros(leading + self._shape), draws[None])
        return total

    def _gradients(self, innovations: Tensor) -> Tensor:
        theta = self._theta + _ASIDE * (self._theta.abs().max() or 1.0)
        if self._step_work is None:
            return torch.stack([self._sampler.smooth(theta, each) for each in innovations])
        return torch.vmap(self._sampler.smooth, (None, 0))(theta, innovations)

    def _declared_beyond(self, chance: float) -> tuple[float, float]:
        """Bound the mean and the variance that an innovation's values rarer than `chance` hold."""
        chances = min(chance, 1.0) / 2.0 ** np.arange(1, _HALVINGS)
        sizes = np.array([self._sampler.tail(each) or 0 for each in chances])
        return float(np.diff(sizes) @ chances[:-1]), float(np.diff(sizes**2) @ chances[:-1])


def steps_are_correlated(sample: Tensor) -> bool:
    """Say whether innovations, (rounds, steps, numbers), are correlated between a round's steps."""
    even = len(sample) // 2 * 2
    steps = sample[0:even:2] - sample[1:even:2]  # which removes the mean that a row's count has
    pairs = steps.sum(1).square() - steps.square().sum(1)
    for products in (pairs, *((steps[:, lag:] * steps[:, :-lag]).sum(1) for lag in _LAGS)):
        each = (products.sum(0).abs() > SUSPICIOUS * products.norm(dim=0)).any()
        if each or products.sum().abs() > SUSPICIOUS * products.norm():
            return True
    return False
