"""The checks on a noise model."""

import torch
from torch import Tensor

from fedbias._base.errors import PluginError
from fedbias._base.random.probes import Probe
from fedbias._contracts.calls import blaming, declares
from fedbias._contracts.noise import Noise, declared_tail, mixed, selects
from fedbias._contracts.objective import Objective
from fedbias._model.halved import halve, is_silent, unsplittable
from fedbias._model.round.innovations import check_innovations, check_symmetry
from fedbias._model.round.inputs import GRADIENTS

from . import rounds
from .bench import LOCAL_STEPS, Bench, Checks

_ROUNDS, _INNOVATIONS = 20_000, 2**22  # the most of each in a sample
_SUSPICIOUS = 6.0  # standard errors
_SAME = 1e-9  # relative: two ways to compute one gradient agree far better
_CHANCES = (0.3, 0.1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-12)  # at which a declared tail is tested
_FALSE_ALARMS = 1e-5  # of a test by Markov's inequality


def _moments(bench: Bench) -> None:
    flat, dynamics = bench.flat, bench.flat.dynamics
    check_innovations(dynamics, flat.profile, flat.problem.optimum.point, work=2e7)
    noise, objective, theta = dynamics.federation.noise, dynamics.federation.objective, _off(bench)
    draws, innovations = _sample(bench)
    noisy = torch.vmap(lambda e: dynamics.smooth(theta, e[0], 0))(innovations)
    if _differ(noisy, objective(theta)):
        raise PluginError("Its gradients are biased; their mean must be the exact gradient.")
    with blaming(noise, "mix"):
        received = mixed(noise, objective, draws[0], True)
        smoothly = mixed(noise, objective, innovations[0], False)
    for draw, innovation in zip(received, smoothly, strict=True):
        expected = dynamics.smooth(theta, innovation, 0)
        if (
            noise.perturb(objective, theta, draw, None) - expected
        ).norm() > _SAME * expected.norm():
            raise PluginError(
                "perturb disagrees with forward at the innovation that accumulate gives."
            )


def _independent_steps(bench: Bench) -> None:
    innovations = _sample(bench)[1].flatten(2)
    # Differences of distant rounds have none of the mean that a row's count has.
    centred = torch.sub(*innovations[: len(innovations) // 2 * 2].chunk(2))
    for lag in range(1, LOCAL_STEPS):
        products = centred[:, lag:] * centred[:, :-lag]
        if _differ(products, 0) or _differ(products.sum((1, 2)), 0):
            raise PluginError(
                "Its innovations are correlated between local steps, which a prediction cannot "
                "see; draw independent ones in sample, and correlate them in mix or advance."
            )


def _symmetry(bench: Bench) -> object:
    if not bench.plugin.symmetric:
        return NotImplemented
    check_symmetry(bench.flat.dynamics, 2**21)
    return None


def _tail(bench: Bench) -> object:
    federation = bench.flat.problem.federation
    declared = {c: declared_tail(federation.noise, federation.objective, c) for c in _CHANCES}
    if not (sizes := {chance: size for chance, size in declared.items() if size is not None}):
        return NotImplemented
    sample = _sample(bench)[1].flatten(1).abs()
    for chance, size in sizes.items():
        # Rounds are independent; the innovations of one round need only be uncorrelated.
        beyond, allowed = (sample > size * (1 + _SAME)).double().sum(1), chance * sample.numel()
        excess = beyond - allowed / len(sample)
        if excess.sum() > _SUSPICIOUS * excess.norm() or _FALSE_ALARMS * beyond.sum() > allowed:
            raise PluginError(
                f"tail says that an innovation exceeds {size:.3g} with a chance of at most "
                f"{chance:g}, but {beyond.sum() / sample.numel():.2g} of them do; return a larger "
                "size, or None."
            )
    return None


def _halves(bench: Bench) -> object:
    federation, theta = bench.flat.problem.federation, _off(bench)
    noise, objective = federation.noise, federation.objective
    if unsplittable(noise) or is_silent(noise, objective, federation.device):
        return NotImplemented
    halved = halve(noise, objective, federation.clients, federation.device)
    with blaming(noise, "draw"):
        leading = (_rounds(bench), LOCAL_STEPS)
        draws = halved.draw(Probe.CHECK_HALVES.stream(), leading, objective, federation.clients)
    whole, *halves = (_errors(halved.on(half), objective, theta, draws) for half in (None, 0, 1))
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
    noise, objective = federation.noise, federation.objective
    fault = PluginError(
        "select and draw_among give the chosen clients other noise than they have among all; "
        "correct them, or let select return None."
    )
    if not selects(noise, objective, federation.clients):
        claimed = declares(noise, "select", "forward", "shape", "sample", "draw", "perturb")
        if claimed and noise.select(chosen) is not None:
            raise fault
        return NotImplemented
    few, among = noise.select(chosen), objective.select(chosen)
    assert few is not None
    assert among is not None
    with blaming(noise, "draw_among"):
        listed = chosen.expand(_rounds(bench), -1)
        draws = noise.draw_among(Probe.CHECK_HALVES.stream(), LOCAL_STEPS, objective, listed)
        own = _errors(few, among, theta[chosen], draws)
    usual = _errors(noise, objective, theta, _sample(bench)[0])[:, chosen]
    blur = _SAME * float(objective(theta).norm())
    if _differ(own, 0, blur) or _differ(own.square().sum(-1), usual.square().sum(-1), blur**2):
        raise fault
    return None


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


def _errors(noise: Noise, objective: Objective, theta: Tensor, draws: Tensor) -> Tensor:
    """Return the errors of the gradients at each round's first step: (rounds, clients, dim)."""
    noisy = torch.vmap(lambda draw: noise.perturb(objective, theta, draw[0], None))(draws)
    return noisy - objective(theta)  # type: ignore[no-any-return]


def _differ(sample: Tensor, expected: Tensor | float, blur: float = 0.0) -> bool:
    """Say whether any entry of `sample`, whose rows are independent, has another mean."""
    gaps = sample - expected
    blur += _SAME * float(sample.abs().max())
    return bool((gaps.mean(0).abs() > _SUSPICIOUS * gaps.std(0) / len(gaps) ** 0.5 + blur).any())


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
