"""The exact covariance of a round that is affine in its state, while its noise multiplies it.

Least squares with minibatches is the usual case. The gradient at a local iterate θ then errs by
Σₖ εₖ Cₖ (θ − θ̄) beyond what G accounts for. That kick is uncorrelated with all that came before, so
it acts as additive noise whose covariance is Σₖ Cₖ Cov(θ) Cₖᵀ. The kicks change Cov(θ) in turn, and
the loop is one linear system. For any other round this is one of several terms of order σ⁴, which
the prediction leaves out alike.
"""

import torch
from torch import Tensor

from fedbias._analysis.linearise import krylov
from fedbias._analysis.linearise.derivative import pull_back
from fedbias._analysis.steady_state.outcomes import SteadyState
from fedbias._base.random.probes import Probe
from fedbias._contracts.round import Step
from fedbias._model.round.dynamics import Gradient
from fedbias._model.round.inputs import Inputs, at

from . import given
from .covariance import Lyapunov, require_positive
from .directions import owners
from .refusals import solved

_LARGEST = 2**24  # numbers in the derivatives of all local iterates, or in those of the gradients
_LARGEST_STATE = 500  # numbers; each iteration solves for Σ
_MOST_SCENARIOS = 256  # each is differentiated by itself
_SAME = 1e-9  # relative: two ways to the same affine map agree far better
_BLUR = 100  # round-offs of one round, by which they may differ besides


def scatters(steady: SteadyState) -> bool:
    """Say whether the round is affine in its state, with a slope that the noise changes."""
    flat, point = steady.flat, steady.point
    noise = flat.sample_signs().expand(4, -1)
    moves = flat.length(point) * flat.random(2, Probe.MULTIPLICATIVE)
    states = point + torch.stack([0 * point, *moves, moves.sum(0)])
    loud, quiet = flat(states, noise), flat(states[:2])
    slope = loud[1] - loud[0]
    blur = _SAME * (slope - moves[0]).norm() + _BLUR * flat.round_off(point) * flat.size**0.5
    return bool((loud[3] - loud[2] - slope).norm() <= blur < (quiet[1] - quiet[0] - slope).norm())


def is_affordable(steady: SteadyState, clients: int | None = None) -> bool:
    """Say whether `exact_covariance` is cheap; if `clients` is given, on so many like these."""
    clients = clients or steady.problem.federation.clients
    flat, growth = steady.flat, clients / steady.problem.federation.clients
    size, iterates = flat.size * growth, flat.dynamics.draws_per_round * clients * flat.dim
    slopes = flat.scenarios.size * iterates * (size + iterates + growth * flat.innovation_size)
    gains = flat.dim**2 * max(clients * flat.dim**2, growth * flat.dynamics.no_noise[0].numel())
    few = flat.scenarios.size <= _MOST_SCENARIOS and size <= _LARGEST_STATE
    return few and max(slopes, gains) <= _LARGEST and not flat.dynamics.sampler.mixes


def exact_covariance(steady: SteadyState, lyapunov: Lyapunov, covariance: Tensor) -> Tensor:
    """Return Σ with the kicks, given that without them, for a round that `scatters`."""
    flat, (events, chances) = steady.flat, steady.flat.scenarios.draws
    clients, dim, size = flat.problem.federation.clients, flat.dim, flat.size
    if (gains := _gains(steady)) is None:
        return covariance
    steps = _steps(steady, at(events, 0))
    shape = (len(chances), len(steps), clients, dim)
    slopes = torch.stack([_slopes(steady, at(events, k), shape[1:]) for k in range(len(chances))])
    kicks = len(steps) * clients * dim
    of_state = slopes[:, :size, size : size + kicks].unflatten(2, shape[1:])
    to_theta = slopes[:, size:].unflatten(1, shape[1:])
    from_state, from_kicks, from_noise = to_theta.tensor_split([size, size + kicks], -1)
    from_kicks, together = from_kicks.unflatten(-1, shape[1:]), steps[:, None] == steps

    # Scenario s and client n have a covariance of the coordinates a and b in the calls h and k.
    def kicked(thetas: Tensor) -> Tensor:
        return torch.einsum("naibj,snhikj,hk->snhakb", gains, thetas, together.to(thetas.dtype))

    def added(blocks: Tensor) -> Tensor:
        moved = torch.einsum("s,szhna,snhakb->szknb", chances, of_state, blocks)
        return lyapunov(torch.einsum("szknb,syknb->zy", moved, of_state))

    def paired(left: Tensor, right: Tensor) -> Tensor:
        return torch.einsum("shnaz,sknbz->snhakb", left.flatten(4), right.flatten(4))

    plain = kicked(paired(from_state @ covariance, from_state) + paired(from_noise, from_noise))

    def operator(rows: Tensor) -> Tensor:
        blocks = rows.reshape(plain.shape)
        moved = torch.einsum("sgmihna,snhakb->sgmiknb", from_kicks, blocks)
        thetas = paired(from_state @ added(blocks), from_state) + paired(moved, from_kicks)
        return rows - kicked(thetas).reshape(1, -1)

    blocks = solved(krylov.solve(operator, plain.reshape(1, -1))).reshape(plain.shape)
    require_positive(steady, covariance := covariance + added(blocks))
    return covariance


def _steps(steady: SteadyState, events: Inputs) -> Tensor:
    """Return the step whose noise each of the round's gradients takes."""
    steps = []

    def oracle(real: Gradient, theta: Tensor, innovation: Tensor, step: Step) -> Tensor:
        steps.append(step)
        return real(theta, innovation)

    given.one(steady.flat, steady.point, None, events, oracle)
    return torch.tensor(steps, device=steady.point.device)


def _slopes(steady: SteadyState, events: Inputs, shape: tuple[int, ...]) -> Tensor:
    """Differentiate the next state and the local iterates in the state, kicks and innovations."""
    flat, point, thetas = steady.flat, steady.point, list[Tensor]()
    sizes = [flat.size, torch.Size(shape).numel(), flat.innovation_size]
    with torch.enable_grad():
        leaf = point.new_zeros(sum(sizes), requires_grad=True)
        move, kicks, noise = leaf.split(sizes)

        def oracle(real: Gradient, theta: Tensor, innovation: Tensor, step: Step) -> Tensor:
            kick = kicks.reshape(shape)[len(thetas)]
            thetas.append(theta.flatten())
            return real(theta, innovation).add(kick)

        value = torch.cat([given.one(flat, point + move, noise, events, oracle), *thetas])
    identity = torch.eye(len(value), dtype=point.dtype, device=point.device)
    return pull_back(value, leaf, identity, flat.profile.smooth_cost.widest)


def _gains(steady: SteadyState) -> Tensor | None:
    """Return each client's Σₖ Cₖ ⊗ Cₖ, (clients, dim, dim, dim, dim), if its noise is its own."""
    dynamics, dim, whose = steady.flat.dynamics, steady.flat.dim, owners(steady)
    clients, stream = dynamics.federation.clients, Probe.MULTIPLICATIVE.stream(whose.device)
    here, scale = steady.x.expand(clients, -1), steady.flat.x_scale
    identity = torch.eye(dim, dtype=here.dtype, device=here.device)

    def effects(theta: Tensor) -> Tensor:
        with torch.enable_grad():
            leaf = here.new_zeros(len(whose), requires_grad=True)
            total = dynamics.sampler.smooth(theta, leaf.reshape(dynamics.noise_shape)).sum(0)
        return pull_back(total, leaf, identity, steady.flat.profile.smooth_cost.widest).mT

    slopes = (
        torch.stack([effects(here + row) for row in identity * scale], -1)
        - effects(here)[..., None]
    ) / scale
    move, noise = scale * stream.normal(here.shape), stream.normal(dynamics.noise_shape)
    far, near = (
        dynamics.sampler.smooth(theta, noise) - dynamics.sampler.smooth(theta, 0 * noise)
        for theta in (here + move, here)
    )
    each = torch.einsum("kab,kb,k->ka", slopes, move[whose], noise.flatten())
    if (far - near - torch.zeros_like(far).index_add(0, whose, each)).norm() > _SAME * far.norm():
        return None
    owned = (slopes[whose == client] for client in range(clients))
    return torch.stack([torch.einsum("kai,kbj->aibj", own, own) for own in owned])
