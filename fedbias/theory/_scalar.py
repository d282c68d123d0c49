"""Identical clients in one dimension."""

import math
from dataclasses import dataclass

import numpy as np

from fedbias._base import validate as validate
from fedbias._base.errors import SettingError
from fedbias._base.validate import Array

from ._factors import has_controls, noise_sources, per_client_share

_MOST_LISTED = 10**7  # local steps, each of which gets an entry


@dataclass(frozen=True)
class Coefficients:
    """The coefficients of the bias for identical scalar clients; `bjk` multiplies γʲ/Nᵏ.

    Attributes:
        b11: Of γ/N.
        b20: Of γ². It is `local_noise + controls`.
        b21: Of γ²/N.
        local_noise: The part of `b20` due to the noise drawn within a round.
        controls: The part of `b20` due to the control variates; zero for FedAvg.
    """

    b11: float
    b20: float
    b21: float
    local_noise: float
    controls: float


@dataclass(frozen=True)
class Bias:
    """The bias of identical scalar clients, term by term.

    Attributes:
        first_layer: The γ/N term, which more clients shrink.
        second_layer: The γ² term, which they do not.
        cross_term: The γ²/N term.
        two_layers: `first_layer + second_layer`, the right side of equation 7 less its remainder.
        total: `two_layers + cross_term`.
    """

    first_layer: float
    second_layer: float
    cross_term: float
    two_layers: float
    total: float


def coefficients(
    *,
    algorithm: str = "scaffold",
    local_steps: int,
    curvature: float,
    third_derivative: float,
    variance: float,
) -> Coefficients:
    """Return the coefficients of γ/N, γ² and γ²/N for identical scalar clients.

        b11         = −τσ²/(4a²)
        local_noise = −(H−1)/4 · τσ²/a                (equation 13)
        controls    = −(H−1)(2H−1)/(12H) · τσ²/a      (equation 14; zero for "fedavg")
        b20         = local_noise + controls = −k τσ²/a
        b21         = (k − 1/8) τσ²/a

    >>> found = coefficients(local_steps=4, curvature=1, third_derivative=0.5, variance=1)
    >>> found.b11, found.b20, found.b21
    (-0.125, -0.59375, 0.53125)
    """
    fresh, carried = noise_sources(algorithm, local_steps)
    curvature = validate.positive("curvature", curvature)
    third_derivative = validate.real("third_derivative", third_derivative)
    scale = third_derivative * validate.non_negative("variance", variance) / curvature
    # Subtracting from zero keeps a term that vanishes from printing as -0.0.
    return Coefficients(
        b11=0.0 - scale / (4 * curvature),
        b20=0.0 - (fresh + carried) * scale,
        b21=0.0 - (1 / 8 - fresh - carried) * scale,
        local_noise=0.0 - fresh * scale,
        controls=0.0 - carried * scale,
    )


def bias(
    *,
    algorithm: str = "scaffold",
    step_size: float,
    clients: float,
    local_steps: int,
    curvature: float,
    third_derivative: float,
    variance: float,
) -> Bias:
    """Return b11 γ/N + b20 γ² + b21 γ²/N, which is the bias up to O(γ²/N² + γ³).

    >>> floor = bias(step_size=0.125, clients=math.inf, local_steps=2,
    ...              curvature=1, third_derivative=0.5, variance=1)
    >>> floor.total
    -0.0029296875
    """
    step_size, share = validate.positive("step_size", step_size), per_client_share(clients)
    found = coefficients(
        algorithm=algorithm,
        local_steps=local_steps,
        curvature=curvature,
        third_derivative=third_derivative,
        variance=variance,
    )
    first = found.b11 * step_size * share
    second = found.b20 * step_size**2
    cross = found.b21 * step_size**2 * share
    return Bias(first, second, cross, two_layers=first + second, total=first + second + cross)


def crossover(
    *, algorithm: str = "scaffold", step_size: float, local_steps: int, curvature: float
) -> float:
    """Return 1/(4kaγ), the client count at which the γ/N and γ² layers are equal.

    Beyond it, adding clients can at most halve the two layers' sum. With one local step there is
    no γ² layer, and the answer is `math.inf`.

    >>> crossover(step_size=1 / 24, local_steps=2, curvature=1)
    16.0
    """
    factor = sum(noise_sources(algorithm, local_steps))
    rate = validate.positive("step_size", step_size) * validate.positive("curvature", curvature)
    return 1 / (4 * factor * rate) if factor else math.inf


def control_moment(*, clients: float, local_steps: int, variance: float) -> float:
    """Return Q = (1 − 1/N) σ²/H, the mean square of a SCAFFOLD control, up to O(γ) (equation 11).

    >>> control_moment(clients=4, local_steps=2, variance=1)
    0.375
    """
    variance = validate.non_negative("variance", variance)
    return (1 - per_client_share(clients)) * variance / validate.count("local_steps", local_steps)


def local_moments(
    *,
    algorithm: str = "scaffold",
    step_size: float,
    clients: float,
    local_steps: int,
    variance: float,
) -> Array:
    """Return U_h = γ² (hσ² + h²Q) for h = 0 … H ≤ 10⁷, up to O(γ²/N + γ³) (equation 12).

    U_h = E[(θ_h − x*)²] − E[(x − x*)²] is what h local steps add to a client's second moment.
    Q is `control_moment` for "scaffold" and zero for "fedavg".

    >>> local_moments(step_size=0.5, clients=math.inf, local_steps=2, variance=1).tolist()
    [0.0, 0.375, 1.0]
    """
    step_size = validate.positive("step_size", step_size)
    variance = validate.non_negative("variance", variance)
    if (count := validate.count("local_steps", local_steps)) > _MOST_LISTED:
        raise SettingError(f"local_moments lists at most {_MOST_LISTED:,} local steps.")
    steps = np.arange(count + 1, dtype=np.float64)
    control = control_moment(clients=clients, local_steps=local_steps, variance=variance)
    if not has_controls(algorithm):
        control = 0.0
    return step_size**2 * (steps * variance + steps**2 * control)


def iterate_moment(*, step_size: float, clients: float, curvature: float, variance: float) -> float:
    """Return E[(x − x*)²] = σ²/(2a) · γ/N, up to O(γ²/N + γ³) (equation 16).

    >>> iterate_moment(step_size=0.5, clients=4, curvature=2, variance=1)
    0.03125
    """
    scale = validate.positive("step_size", step_size) * per_client_share(clients)
    variance = validate.non_negative("variance", variance)
    return scale * variance / (2 * validate.positive("curvature", curvature))
