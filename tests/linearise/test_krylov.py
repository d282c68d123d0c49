"""Solves and eigenvalues from products alone, against dense linear algebra."""

import numpy as np
import pytest
import scipy.linalg
import torch

from fedbias._numerics import krylov

SIZE = 400


def jacobian(values, skew=0.3, seed=0):
    """Return a matrix that is not normal; a complex eigenvalue brings its conjugate."""
    blocks = [[[v.real, v.imag], [-v.imag, v.real]] if v.imag else v.real for v in values]
    blocks = scipy.linalg.block_diag(*blocks)
    size = len(blocks)
    basis = np.eye(size) + skew * np.random.default_rng(seed).normal(size=(size, size)) / size**0.5
    return basis @ blocks @ np.linalg.inv(basis)


def minus(matrix):
    tensor = torch.from_numpy(matrix)
    return lambda rows: rows - rows @ tensor.mT


def normal(*shape):
    return torch.from_numpy(np.random.default_rng(1).normal(size=shape))


SPECTRA = {
    "even": np.linspace(0, 0.96, SIZE),
    "overshooting": np.linspace(-0.98, 0.5, SIZE),
    "slow outliers": np.r_[np.linspace(0, 0.1, SIZE - 3), 0.99, 0.999, 0.9999],
    "fast outlier": np.r_[np.linspace(0.99, 0.999, SIZE - 1), 0],
    "momentum": 0.9 * np.exp(1j * np.linspace(0.05, 0.8, SIZE // 2)),
}


@pytest.mark.parametrize("name", SPECTRA)
def test_a_block_solve_is_numpys_whatever_the_size_of_a_row(name):
    matrix, sizes = jacobian(SPECTRA[name]), np.array([[1], [1e-60], [1e60], [0], [3]])
    rows = normal(5, SIZE) * torch.from_numpy(sizes)
    expected = np.linalg.solve(np.eye(SIZE) - matrix, rows.numpy().T).T
    errors = np.linalg.norm(krylov.solve(minus(matrix), rows).numpy() - expected, axis=1)
    assert (errors <= 1e-7 * np.linalg.norm(expected, axis=1)).all()


def test_restarts_finish_what_one_space_cannot(monkeypatch):
    monkeypatch.setattr(krylov, "_DEEPEST", 30)
    matrix, rows = jacobian(SPECTRA["even"]), normal(3, SIZE)
    expected = np.linalg.solve(np.eye(SIZE) - matrix, rows.numpy().T).T
    np.testing.assert_allclose(krylov.solve(minus(matrix), rows), expected, atol=1e-7)


def test_a_singular_solve_stays_in_the_range():
    matrix = jacobian(np.r_[np.linspace(0, 0.9, SIZE - 7), np.ones(7)])
    gap, vectors = np.eye(SIZE) - matrix, normal(3, SIZE).numpy()
    group_inverse = gap @ scipy.linalg.pinv(gap @ gap @ gap, rtol=1e-10) @ gap
    found = krylov.solve(minus(matrix), torch.from_numpy(vectors @ gap.T))
    np.testing.assert_allclose(found, vectors @ gap.T @ group_inverse.T, atol=1e-8)


def test_a_solve_that_stalls_or_meets_a_nan_says_so(monkeypatch):
    monkeypatch.setattr(krylov, "_DEEPEST", 30)
    first = torch.eye(1, SIZE, dtype=torch.float64)
    assert krylov.solve(lambda rows: rows.roll(1, 1), first) is None  # no progress before step 400
    assert krylov.solve(lambda rows: rows * torch.nan, first) is None


@pytest.mark.parametrize("name", SPECTRA)
@pytest.mark.parametrize("conserved", [0, 5])
def test_the_mixing_time_is_that_of_the_largest_eigenvalue(name, conserved):
    operator = minus(jacobian(np.r_[SPECTRA[name], np.ones(conserved)]))
    _, spectrum = krylov.explore(operator, operator(normal(1, SIZE + conserved))[0])
    assert spectrum.time == pytest.approx(-1 / np.log(abs(SPECTRA[name]).max()), rel=0.1)


@pytest.mark.parametrize("worst", [-1.002, 1.002, 1.002j])
def test_one_unstable_eigenvalue_is_found_at_the_edge_of_many(worst):
    operator = minus(jacobian(np.r_[np.linspace(-0.999, 0.9, SIZE), worst]))
    _, spectrum = krylov.explore(operator, operator(normal(1, SIZE + 1 + bool(worst.imag)))[0])
    assert spectrum.is_clear
    assert spectrum.radius == pytest.approx(1.002, abs=5e-4)


@pytest.mark.parametrize("name", SPECTRA)
@pytest.mark.parametrize("tolerance", [1e-2, pytest.param(1e-7, marks=pytest.mark.slow)])
def test_the_rough_inverse_is_linear_and_as_close_as_was_asked(name, tolerance):
    matrix, rows = jacobian(SPECTRA[name]), normal(4, SIZE)
    operator, rows[3] = minus(matrix), 5 * rows[1] - rows[2]
    spectrum = krylov.explore(operator, rows[0])[1]
    ball = krylov.design(operator, spectrum, rows[0], tolerance)
    found = ball(operator, rows[1:]).numpy()
    expected = np.linalg.solve(np.eye(SIZE) - matrix, rows[1:].numpy().T).T
    assert np.linalg.norm(found - expected) < 2 * tolerance * np.linalg.norm(expected)
    np.testing.assert_allclose(found[2], 5 * found[0] - found[1], atol=1e-11 * abs(found).max())
    if not SPECTRA[name].imag.any():  # Chebyshev's bound, which no polynomial beats on an interval
        gaps = 1 - SPECTRA[name]
        assert ball.steps < 2 * np.sqrt(gaps.max() / gaps.min()) * np.log(2 / tolerance) / 2


def test_a_misleading_spectrum_costs_time_and_no_accuracy():
    matrix, rows = jacobian(np.linspace(-0.9, 0.9, SIZE)), normal(2, SIZE)
    misleading = krylov.Spectrum(np.array([0.8, 0.9], complex))
    ball = krylov.design(minus(matrix), misleading, rows[0], 1e-3)
    residual = minus(matrix)(ball(minus(matrix), rows[1:])) - rows[1:]
    assert residual.norm() < 2e-3 * rows[1].norm()
