"""The checks on a noise model."""

import torch
from torch import Tensor

from fedbias._base.errors import PluginError
from fedbias._base.random.probes import Probe
from fedbias._base.validate import SAME
from fedbias._contracts.calls import blaming, declares
from fedbias._model.checks.moments import SUSPICIOUS, NoiseCheck, steps_are_correlated
from fedbias._model.halves import unsplittable
from fedbias._model.round.inputs import GRADIENTS
from fedbias._model.sampler import Sampler

from . import rounds
from .bench import LOCAL_STEPS, Bench, Checks

_ROUNDS, _INNOVATIONS = 20_000, 2**22  # the most of each in a sample
_WORK = 2e7  # that buys the sample of a test of moments
_CHANCES = (0.3, 0.1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-12)  # at which a declared tail is tested
_FALSE_ALARMS = 1e-5  # of a test by Markov's inequality


def _moments(bench: Bench) -> None:
    _tests(bench).moments(_WORK)
    sampler, theta = bench.flat.dynamics.sampler, _off(bench)
    draws, innovations = _sample(bench)
    noisy = torch.vmap(lambda e: sampler.smooth(theta, e[0]))(innovations)
    if _differ(noisy, sampler.objective(theta)):
        raise PluginError("Its gradients are biased; their mean must be the exact gradient.")
    with blaming(sampler.noise, "mix"):
        received = sampler.mixed(draws[0], True)
        smoothly = sampler.mixed(innovations[0], False)
    for draw, innovation in zip(received, smoothly, strict=True):
        expected = sampler.smooth(theta, innovation)
        if (sampler.perturb(theta, draw) - expected).norm() > SAME * expected.norm():
            raise PluginError(
                "perturb disagrees with forward at the innovation that accumulate gives."
            )


def _independent_steps(bench: Bench) -> None:
    if steps_are_correlated(_sample(bench)[1].flatten(2)):
        raise PluginError(
            "Its innovations are correlated between local steps, which a prediction cannot "
            "see; draw independent ones in sample, and correlate them in mix or advance."
        )


def _symmetry(bench: Bench) -> object:
    if not bench.plugin.symmetric:
        return NotImplemented
    _tests(bench).symmetry(_WORK)
    return None


def _tail(bench: Bench) -> object:
    declared = {c: bench.flat.dynamics.sampler.tail(c) for c in _CHANCES}
    if not (sizes := {chance: size for chance, size in declared.items() if size is not None}):
        return NotImplemented
    sample = _sample(bench)[1].flatten(1).abs()
    for chance, size in sizes.items():
        # Rounds are independent; the innovations of one round need only be uncorrelated.
        beyond, allowed = (sample > size * (1 + SAME)).double().sum(1), chance * sample.numel()
        excess = beyond - allowed / len(sample)
        if excess.sum() > SUSPICIOUS * excess.norm() or _FALSE_ALARMS * beyond.sum() > allowed:
            raise PluginError(
                f"tail says that an innovation exceeds {size:.3g} with a chance of at most "
                f"{chance:g}, but {beyond.sum() / sample.numel():.2g} of them do; return a larger "
                "size, or None."
            )
    return None


def _halves(bench: Bench) -> object:
    federation, theta = bench.flat.problem.federation, _off(bench)
    if unsplittable(federation.noise) or federation.sampler.is_silent():
        return NotImplemented
    samplers = [federation.on_half(half).sampler_for(halves=False) for half in (None, 0, 1)]
    with blaming(federation.noise, "draw"):
        leading = (_rounds(bench), LOCAL_STEPS)
        draws = samplers[0].draw(Probe.CHECK_HALVES.stream(), leading, federation.clients)
    whole, *halves = (_errors(sampler, theta, draws) for sampler in samplers)
    for half in halves:
        if _differ(half, 0) or _differ(half.square().sum(-1), 2 * whole.square().sum(-1)):
            raise PluginError(
                "Half a batch is biased, or lacks twice the variance of a whole one, so the "
                "jackknife would not cancel; all pairs of a client's rows must be equally likely "
                "in a batch, and shuffled = True is for batches in random order."
            )
    return None


def _selection(bench: Bench) -> object:
    federation, theta, chosen = bench.flat.problem.federation, _off(bench), bench.chosen
    noise, sampler = federation.noise, federation.sampler
    fault = PluginError(
        "select and draw_among give the chosen clients other noise than they have among all; "
        "correct them, or let select return None."
    )
    if sampler.selection_obstacle(federation.clients):
        claimed = declares(noise, "select", "forward", "shape", "sample", "draw", "perturb")
        if claimed and noise.select(chosen) is not None:
            raise fault
        return NotImplemented
    with blaming(noise, "draw_among"):
        listed = chosen.expand(_rounds(bench), -1)
        draws = sampler.draw_among(Probe.CHECK_HALVES.stream(), LOCAL_STEPS, listed)
        own = _errors(sampler.select(chosen), theta[chosen], draws)
    usual = _errors(sampler, theta, _sample(bench)[0])[:, chosen]
    slack = SAME * float(federation.objective(theta).norm())
    if _differ(own, 0, slack) or _differ(own.square().sum(-1), usual.square().sum(-1), slack**2):
        raise fault
    return None


def _tests(bench: Bench) -> NoiseCheck:
    return bench.flat.dynamics.noise_check(bench.flat.problem.optimum.point)


def _off(bench: Bench) -> Tensor:
    """Return iterates off the optimum, where noise in proportion to the gradient shows."""
    return bench.flat.problem.optimum.point.expand(bench.settings["clients"], -1) + 0.3


def _rounds(bench: Bench) -> int:
    return max(min(_ROUNDS, _INNOVATIONS // bench.flat.dynamics.no_noise.numel()), 2)


def _sample(bench: Bench) -> tuple[Tensor, Tensor]:
    """Return draws for many rounds, and their innovations."""
    dynamics = bench.flat.dynamics
    drawn = dynamics.probe(Probe.CHECK_MOMENTS, _rounds(bench))
    return drawn[GRADIENTS], dynamics.innovations(drawn)[GRADIENTS]


def _errors(sampler: Sampler, theta: Tensor, draws: Tensor) -> Tensor:
    """Return the errors of the gradients at each round's first step: (rounds, clients, dim)."""
    noisy = torch.vmap(lambda draw: sampler.perturb(theta, draw[0]))(draws)
    return noisy - sampler.objective(theta)  # type: ignore[no-any-return]


def _differ(sample: Tensor, expected: Tensor | float, slack: float = 0.0) -> bool:
    """Say whether any entry of `sample`, whose rows are independent, has another mean."""
    gaps = sample - expected
    slack += SAME * float(sample.abs().max())
    return bool((gaps.mean(0).abs() > SUSPICIOUS * gaps.std(0) / len(gaps) ** 0.5 + slack).any())


CHECKS: Checks = (
    rounds.FIRST
    | {
        "moments": _moments,
        "independent steps": _independent_steps,
        "symmetry": _symmetry,
        "tail": _tail,
        "half batches": _halves,
        "selection": _selection,
    }
    | rounds.LAST
)
