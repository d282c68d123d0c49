"""Several dimensions, and clients that differ."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fedbias._base import validate as validate
from fedbias._base.errors import SettingError
from fedbias._base.validate import Array

from ._factors import noise_sources, per_client_share


@dataclass(frozen=True, eq=False)
class VectorCoefficients:
    """`Coefficients` in several dimensions, without `b21`. Each field has shape (dim,).

    Attributes:
        b11: Of γ/N.
        b20: Of γ². It is `local_noise + controls`.
        local_noise: The part of `b20` due to the noise drawn within a round.
        controls: The part of `b20` due to the control variates.
    """

    b11: Array
    b20: Array
    local_noise: Array
    controls: Array


@dataclass(frozen=True, eq=False)
class VectorBias:
    """`Bias` in several dimensions, without the γ²/N term. Each field has shape (dim,).

    Attributes:
        first_layer: The γ/N term.
        second_layer: The γ² term.
        two_layers: Their sum.
    """

    first_layer: Array
    second_layer: Array
    two_layers: Array


def vector_coefficients(
    *,
    algorithm: str = "scaffold",
    local_steps: int,
    hessian: ArrayLike,
    third_derivative: ArrayLike,
    covariance: ArrayLike,
) -> VectorCoefficients:
    """Return the coefficients of γ/N and γ² in several dimensions, for equally weighted clients.

        b11 = −½ A⁻¹ T[S],  where AS + SA = C
        b20 = −k A⁻¹ mean_c T_c[C_c]

    A, T and C are means over the clients, T[S]_i = Σ_jk T_ijk S_jk, and k is as in `coefficients`.
    For "fedavg" the clients must share a minimiser; if they do not, `fedavg_drift` leads.

    Args:
        algorithm: "scaffold" or "fedavg".
        local_steps: H.
        hessian: (dim, dim), or (clients, dim, dim).
        third_derivative: (dim, dim, dim), or (clients, dim, dim, dim).
        covariance: (dim, dim), or (clients, dim, dim).

    >>> vector_coefficients(local_steps=4, hessian=[[1]], third_derivative=[[[0.5]]],
    ...                     covariance=[[1]]).b20
    array([-0.59375])
    """
    fresh, carried = noise_sources(algorithm, local_steps)
    hessians = _per_client("hessian", hessian, axes=2)
    thirds = _per_client("third_derivative", third_derivative, axes=3)
    covariances = _covariances(covariance)
    _check_match(hessian=hessians, third_derivative=thirds, covariance=covariances)
    mean_hessian = _mean_hessian(hessians)
    spread = _lyapunov(mean_hessian, covariances.mean(axis=0))
    server_push = np.einsum("ijk,jk->i", thirds.mean(axis=0), spread)
    local_push = np.einsum("...ijk,...jk->...i", thirds, covariances).mean(axis=0)
    scale = np.linalg.solve(mean_hessian, local_push)
    return VectorCoefficients(
        b11=0.0 - np.linalg.solve(mean_hessian, server_push) / 2,
        b20=0.0 - (fresh + carried) * scale,
        local_noise=0.0 - fresh * scale,
        controls=0.0 - carried * scale,
    )


def vector_bias(
    *,
    algorithm: str = "scaffold",
    step_size: float,
    clients: float,
    local_steps: int,
    hessian: ArrayLike,
    third_derivative: ArrayLike,
    covariance: ArrayLike,
) -> VectorBias:
    """Return b11 γ/N + b20 γ² in several dimensions, which is the bias up to O(γ²/N + γ³).

    The arrays are those of `vector_coefficients`. Their client axis describes the mix of clients,
    so `clients` may differ from its length.

    >>> vector_bias(step_size=0.5, clients=2, local_steps=1, hessian=[[1]],
    ...             third_derivative=[[[0.5]]], covariance=[[1]]).two_layers
    array([-0.03125])
    """
    step_size, share = validate.positive("step_size", step_size), per_client_share(clients)
    found = vector_coefficients(
        algorithm=algorithm,
        local_steps=local_steps,
        hessian=hessian,
        third_derivative=third_derivative,
        covariance=covariance,
    )
    first, second = found.b11 * step_size * share, found.b20 * step_size**2
    return VectorBias(first, second, two_layers=first + second)


def iterate_covariance(
    *, step_size: float, clients: float, hessian: ArrayLike, covariance: ArrayLike
) -> Array:
    """Return Sγ/N with AS + SA = C: `iterate_moment` in several dimensions, shape (dim, dim).

    `hessian` and `covariance` are shared or have a leading client axis.

    >>> iterate_covariance(step_size=0.5, clients=4, hessian=[[2]], covariance=[[1]])
    array([[0.03125]])
    """
    scale = validate.positive("step_size", step_size) * per_client_share(clients)
    hessians, covariances = _per_client("hessian", hessian, axes=2), _covariances(covariance)
    _check_match(hessian=hessians, covariance=covariances)
    return scale * _lyapunov(_mean_hessian(hessians), covariances.mean(axis=0))


def fedavg_drift(
    *,
    step_size: float,
    local_steps: int,
    hessian: ArrayLike,
    gradient: ArrayLike,
    weights: ArrayLike | None = None,
) -> Array:
    """Return how far noise-free FedAvg settles from the optimum, up to O(γ²), shape (dim,).

        drift = γ (H−1)/2 · A⁻¹ mean_c (A_c − A) ∇f_c(x*)

    Args:
        step_size: γ.
        local_steps: H.
        hessian: A_c, (clients, dim, dim). A shared one, (dim, dim), gives zero.
        gradient: ∇f_c(x*), (clients, dim). At the optimum their weighted mean is zero.
        weights: The clients' positive weights in every mean, (clients,); equal by default.

    >>> fedavg_drift(step_size=0.125, local_steps=3, hessian=[[[1]], [[3]]], gradient=[[-1], [1]])
    array([0.0625])
    """
    step_size = validate.positive("step_size", step_size)
    local_steps = validate.count("local_steps", local_steps)
    hessians, gradients = _per_client("hessian", hessian, 2), validate.array("gradient", gradient)
    if gradients.ndim != 2 or gradients.size == 0:
        raise SettingError(f"gradient must have shape (clients, dim), not {gradients.shape}.")
    _check_match(hessian=hessians, gradient=gradients)
    clients = max(len(hessians), len(gradients))
    shares = np.ones(clients) if weights is None else validate.array("weights", weights)
    if shares.shape != (clients,) or (shares <= 0).any():
        raise SettingError(f"weights must be {clients} positive numbers, one for each client.")
    shares /= shares.sum()
    mean_hessian = _mean_hessian(hessians, shares if len(hessians) > 1 else None)
    push = shares @ np.einsum("...ij,...j->...i", hessians - mean_hessian, gradients)
    drift: Array = step_size * (local_steps - 1) / 2 * np.linalg.solve(mean_hessian, push)
    return drift


def _per_client(name: str, value: ArrayLike, axes: int) -> Array:
    """Return a square tensor with a leading client axis, of length 1 if it is shared."""
    given = validate.array(name, value)
    if given.ndim not in (axes, axes + 1) or len(set(given.shape[-axes:])) > 1 or given.size == 0:
        shape = ", ".join(["dim"] * axes)
        raise SettingError(
            f"{name} must have shape ({shape}) or (clients, {shape}), not {given.shape}."
        )
    return given if given.ndim > axes else given[None]


def _check_match(**arrays: Array) -> None:
    dims = {name: value.shape[-1] for name, value in arrays.items()}
    clients = {name: len(value) for name, value in arrays.items() if len(value) > 1}
    for what, sizes in (("dimension", dims), ("number of clients", clients)):
        if len(set(sizes.values())) > 1:
            listed = ", ".join(f"{name} has {size}" for name, size in sizes.items())
            raise SettingError(f"The arrays must agree on the {what}, but {listed}.")


def _check_symmetric(name: str, matrices: Array) -> None:
    # Loose enough for a matrix that was computed in single precision.
    if np.abs(matrices - matrices.mT).max() > 1e-6 * np.abs(matrices).max():
        raise SettingError(f"{name} must be symmetric.")


def _covariances(covariance: ArrayLike) -> Array:
    matrices = _per_client("covariance", covariance, axes=2)
    _check_symmetric("covariance", matrices)
    if np.linalg.eigvalsh(matrices).min() < -1e-6 * np.abs(matrices).max():
        raise SettingError("covariance must be positive semi-definite.")
    return matrices


def _mean_hessian(hessians: Array, weights: Array | None = None) -> Array:
    _check_symmetric("hessian", hessians)
    mean: Array = np.average(hessians, axis=0, weights=weights)
    spectrum = np.linalg.eigvalsh(mean)
    if spectrum[0] <= 1e-14 * spectrum[-1]:
        raise SettingError(
            "hessian must be positive definite on average over the clients, "
            f"but its smallest eigenvalue is {spectrum[0]:.3g}."
        )
    return mean


def _lyapunov(hessian: Array, covariance: Array) -> Array:
    """Solve AS + SA = C, which is entrywise in the eigenbasis of a symmetric A."""
    spectrum, basis = np.linalg.eigh(hessian)
    rotated = basis.T @ covariance @ basis / np.add.outer(spectrum, spectrum)
    solution: Array = basis @ rotated @ basis.T
    return solution
