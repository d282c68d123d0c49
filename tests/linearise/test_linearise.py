"""The fixed point, the mixing time and W, against the matrices of quadratic problems."""

import itertools

import numpy as np
import pytest
import torch
from cases import sampled, uneven, z_scores
from fedbias.objectives import Quadratic
from rounds import Gradient, bend, flat_round
from torch.utils._python_dispatch import TorchDispatchMode

import fedbias
from fedbias._analysis.linearise import outcome
from fedbias._analysis.linearise.linearise import expected_work, linearise
from fedbias._base import progress
from fedbias._numerics import derivatives, krylov

STEP, STEPS = 0.1, 3


def quadratic(clients, dim):
    """Return unlike quadratic clients, their minimisers, and what their local steps multiply by."""
    rng = np.random.default_rng(0)
    roots, centres = rng.normal(size=(clients, dim, dim)), rng.normal(size=(clients, dim))
    hessians = roots @ roots.mT / dim + 0.2 * np.eye(dim)
    factors = np.linalg.matrix_power(np.eye(dim) - STEP * hessians, STEPS)
    return Quadratic(hessians, centres), centres, factors


def linearised(**settings):
    flat = flat_round(**{"step_size": STEP, "local_steps": STEPS} | settings)
    return flat, linearise(flat)


def check_fedavg(flat, found, shares, centres, factors, time=1e-6):
    """Compare with x' = x + Σ shares (I − factor)(centre − x)."""
    pulls = shares[:, None, None] * (np.eye(flat.dim) - factors)
    gap, push = pulls.sum(0), np.einsum("cij,cj->i", pulls, centres)
    np.testing.assert_allclose(flat.x(found.point), np.linalg.solve(gap, push), atol=1e-11)
    radius = abs(1 - np.linalg.eigvals(gap)).max()
    assert found.mixing_time == pytest.approx(-1 / np.log(radius), rel=time)
    pushes = flat.random(6, 1).unflatten(0, (2, 3))
    expected = flat.x(pushes).numpy() @ np.linalg.inv(gap).T
    np.testing.assert_allclose(found.respond(pushes), expected, atol=1e-9 * abs(expected).max())


# A Krylov space places the edge of a crowded spectrum a little inside it.
@pytest.mark.parametrize(("dim", "time"), [(4, 1e-9), (320, 0.05)])
def test_fedavg_has_the_fixed_point_time_and_response_of_its_matrices(dim, time):
    objective, centres, factors = quadratic(5, dim)
    check_fedavg(*linearised(objective=objective), np.full(5, 0.2), centres, factors, time)


def test_ten_of_a_thousand_clients_have_the_mean_round_of_them_all():
    objective, centres, factors = quadratic(1000, 2)
    flat, found = linearised(objective=objective, participation=10)
    check_fedavg(flat, found, np.full(1000, 1e-3), centres, factors)
    assert flat.cost.numbers < flat.scenarios.size * flat.profile.smooth_cost.numbers / 3


def test_availability_weighs_each_client_by_its_mean_share():
    objective, centres, factors = quadratic(3, 2)
    chances, ways = np.array([0.9, 0.3, 0.5]), np.array(list(itertools.product((0, 1), repeat=3)))
    odds = np.where(ways, chances, 1 - chances).prod(1)
    shares = odds[1:] @ (ways[1:] / ways[1:].sum(1, keepdims=True))
    flat, found = linearised(objective=objective, participation=fedbias.Availability(chances))
    check_fedavg(flat, found, shares, centres, factors)


@pytest.mark.parametrize("clients", sampled([3, 40], quick=[40]))
def test_a_rounds_own_masks_are_averaged(clients):
    class Lossy(fedbias.Algorithm):
        def forward(self, state, round_):
            update = round_.descend(state["x"]) - state["x"]
            return {"x": state["x"] + round_.average(round_.bernoulli(0.25, update.shape) * update)}

    objective, centres, factors = quadratic(clients, 2)
    flat, found = linearised(objective=objective, algorithm=Lossy())
    check_fedavg(flat, found, np.full(clients, 0.25 / clients), centres, factors)


@pytest.fixture(scope="module")
def scaffold():
    return linearised(objective=uneven(clients=17, dim=23), algorithm="scaffold")


def test_what_is_conserved_is_left_out_of_the_response(scaffold):
    flat, found = scaffold
    jacobian = torch.autograd.functional.jacobian(flat.single, found.point, vectorize=True).numpy()
    limit = np.linalg.matrix_power(jacobian, 4096)
    inverse = np.linalg.inv(np.eye(flat.size) - jacobian + limit) - limit
    expected, pushes = flat.x(torch.from_numpy(inverse.T)).mT, flat.random(3, 1)
    np.testing.assert_allclose(found.response, expected, atol=1e-9)
    np.testing.assert_allclose(found.respond(pushes), pushes @ expected.mT, atol=1e-8)
    radius = abs(np.linalg.eigvals(jacobian - limit)).max()
    assert found.mixing_time == pytest.approx(-1 / np.log(radius), rel=0.01)
    resting = pushes @ torch.from_numpy(limit).mT
    assert found.leak(resting).shape == (3, 24)
    assert found.leak(pushes - resting).abs().max() < 1e-9 * found.leak(resting).abs().max()


def test_a_rough_response_is_one_linear_map_for_few_pushes_or_many(scaffold):
    flat, found = scaffold
    pushes = found.linear.operator(flat.random(30, 1))
    many, exact = found.respond(pushes, rough=True), found.respond(pushes)
    few = found.respond(torch.stack([pushes[0], pushes.sum(0)]), rough=True)
    np.testing.assert_allclose(few, torch.stack([many[0], many.sum(0)]), atol=1e-12)
    assert 1e-9 < (many - exact).norm() / exact.norm() < outcome.COARSEST


@pytest.mark.slow
def test_balance_is_unbiased_under_skewed_noise_however_rough_the_solve(monkeypatch):
    monkeypatch.setattr(outcome, "COARSEST", 0.5)
    monkeypatch.setattr(outcome, "_FINEST", 1e20)
    rates = torch.linspace(0.3, 5, 330, dtype=torch.float64)
    problem = {
        "objective": Gradient(lambda x: rates * x, 330),
        "noise": fedbias.noise.TwoPoint(0.05),
    }
    settings = {"algorithm": "fedavg", "clients": 1, "local_steps": 1, "step_size": 0.2}
    result = fedbias.run(
        **problem, **settings, estimator="balance", chains=64, rounds=200, compile=False
    )
    scores = result.bias / result.stderr
    assert result.stderr.max() > 1e-3
    assert abs(scores.mean()) < 4 / 330**0.5
    assert z_scores(result, 0).max() < 5


class Widest(TorchDispatchMode):
    """Notes the largest array that torch makes."""

    numbers = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.numbers = max(self.numbers, result.untyped_storage().nbytes() // 8)
        return result


@pytest.fixture
def products(monkeypatch):
    """The number of rows in each product with a derivative."""
    counts, product = [], derivatives.pull_back

    def counted(output, leaf, rows, widest):
        counts.append(len(rows))
        return product(output, leaf, rows, widest)

    monkeypatch.setattr(derivatives, "pull_back", counted)
    return counts


def wide(dim):
    rates = torch.linspace(0.5, 3, dim, dtype=torch.float64)
    centres = torch.tensor([[-1.0], [0.5], [2.0]], dtype=torch.float64)
    objective = Gradient(lambda x: rates * bend(x - centres) + 0.1 * x.roll(1, 1), dim)
    objective.clients = 3
    return objective


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", sampled(["fedavg", "scaffold"], quick=["fedavg"]))
def test_a_large_run_forms_no_matrix_and_takes_no_product_for_each_coordinate(algorithm, products):
    dim, settings = 2600, {"step_size": 0.2, "local_steps": 2, "chains": 4, "compile": False}
    with Widest() as widest:
        result = fedbias.run(objective=wide(dim), algorithm=algorithm, rounds=30, **settings)
    of_run = sum(products)
    products.clear()
    flat_round(objective=wide(dim))  # whose search for the optimum takes products too
    assert result.estimator == "balance"
    assert dim < widest.numbers < dim**2 * 0.9
    assert 10 < of_run - sum(products) < dim / 10
    assert sum(products) < dim / 10


@pytest.mark.slow
def test_the_watch_on_matrices_would_see_one():
    found = linearised(objective=wide(310))[1]
    with Widest() as widest:
        assert found.response.shape == (310, 310)
    assert widest.numbers >= 310**2


@pytest.mark.slow_beyond(1)
@pytest.mark.parametrize("algorithm", ["fedavg", "scaffold"])
@pytest.mark.parametrize("step_size", sampled([0.1, 0.01], quick=[0.1]))
def test_the_expected_work_is_near_the_products_that_are_taken(algorithm, step_size, products):
    flat = flat_round(objective=wide(2000), algorithm=algorithm, step_size=step_size)
    products.clear()  # those of the search for the optimum
    each = flat.cost.work(1) / flat.profile.cost.work(1)
    expected = expected_work(flat), expected_work(flat, marks=10) - expected_work(flat)
    assert not products
    found = linearise(flat)
    assert 1 / 3 < each * sum(products) / expected[0] < 3
    found.respond(flat.random(1, 1), rough=True)
    products.clear()
    found.respond(flat.random(1, 1), rough=True)
    assert 1 / 5 < 10 * each * sum(products) / expected[1] < 5


def test_a_long_set_up_shows_progress_and_ctrl_c_stops_it(monkeypatch):
    shown = []

    def show(self, activity, done, total):
        shown.append((activity, done, total))
        if activity == "Solving a linear system" and 0 < total / 2 < done:
            raise KeyboardInterrupt

    monkeypatch.setattr(progress.Progress, "show", show)
    with pytest.raises(KeyboardInterrupt):
        fedbias.run(objective=wide(400), algorithm="fedavg", step_size=STEP, progress=True)
    progress.announce("Too late", 0, 1)
    assert shown[-1][0] == "Solving a linear system"


@pytest.mark.parametrize("step_size", sampled([1e-3, 1e-4, 1e-5, 1e-7], quick=[1e-4]))
def test_slow_directions_are_not_confused_with_conserved_ones(step_size, monkeypatch):
    settings = {"objective": uneven(30, 10), "algorithm": "scaffold", "step_size": step_size}
    flat, found = linearised(**settings)
    monkeypatch.setattr("fedbias._analysis.linearise.linearise.LARGEST_DENSE", flat.size)
    dense = linearise(flat)
    # A Krylov space grows until its Ritz residual is a quarter of the gap below 1.
    assert found.mixing_time == pytest.approx(dense.mixing_time, rel=0.25)
    assert (flat.x(found.point) - flat.problem.optimum.point).abs().max() <= found.round_off < 1e-7
    pushes = dense.derivative.noise(flat.sample_noise(2, 1))
    expected = dense.respond(pushes)
    assert (found.respond(pushes) - expected).norm() < 1e-6 * expected.norm()


@pytest.mark.slow
def test_a_solve_that_stalls_is_finished_by_the_heavy_ball(scaffold, monkeypatch):
    flat, found = scaffold
    pushes, again = flat.random(2, 1), linearise(flat)
    expected, matrix = found.respond(pushes), found.response
    monkeypatch.setattr(krylov, "solve", lambda *_, **__: None)
    np.testing.assert_allclose(again.respond(pushes), expected, atol=1e-8)
    np.testing.assert_allclose(again.response, matrix, atol=1e-8)
