"""An objective's optional members: `loss` and `select`."""

import mpmath
import numpy as np
import pandas as pd
import pytest
import torch
from cases import uneven
from fedbias.objectives import FromGradient, FromLoss, FromModule, LinearSystem, LogCosh, Quadratic
from fedbias.objectives.logcosh import log_cosh_integral
from torch.fx.experimental.proxy_tensor import make_fx

import fedbias

CLIENTS, DIM = 5, 3
UNEVEN = uneven(CLIENTS, DIM)
THETA = torch.from_numpy(np.random.default_rng(3).normal(0, 2, (CLIENTS, DIM)))
TABLE = [(THETA[:n, :2].repeat(n * n, 1), THETA[:n, 2:].repeat(n * n, 1)) for n in range(1, 6)]
ROWS = np.random.default_rng(4).normal(size=(700, DIM))
FRAME = pd.DataFrame({"a": ROWS[:, 0], "b": ROWS[:, 1], "days": np.exp(ROWS[:, 2] / 4)}).assign(
    site=np.repeat(range(CLIENTS), [400, 1, 37, 250, 12]), y=(ROWS.sum(1) > 0).astype(int)
)
MODEL = {"client": "site", "target": "y", "features": ["a", "b"], "l2": 0.2}
OBJECTIVES = {
    "least_squares": fedbias.objectives.LeastSquares(FRAME, **MODEL),
    "logistic": fedbias.objectives.Logistic(FRAME, **MODEL),
    "poisson": fedbias.objectives.Poisson(FRAME, **MODEL, exposure="days"),
    "logcosh": LogCosh(0.4, DIM),
    "multi_logcosh": UNEVEN,
    "quadratic": Quadratic(UNEVEN.hessian, UNEVEN.minimizer),
    "shared_hessian": Quadratic(UNEVEN.hessian[0], UNEVEN.minimizer, UNEVEN.weights),
    "linear_system": LinearSystem(UNEVEN.hessian + UNEVEN.hessian.mT, UNEVEN.minimizer[0]),
    "from_loss": FromLoss(lambda theta: theta.cosh().sum(-1), DIM),
    "from_module": FromModule(torch.nn.Linear(2, 1), torch.nn.MSELoss(), TABLE, 0.1),
}


@pytest.mark.parametrize("objective", OBJECTIVES.values(), ids=OBJECTIVES)
def test_the_gradient_of_the_loss_is_forward(objective):
    assert objective.loss(THETA).shape == (CLIENTS,)
    gradient = torch.func.grad(lambda theta: objective.loss(theta).sum())(THETA)
    torch.testing.assert_close(gradient, objective(THETA), rtol=1e-14, atol=1e-13)


def test_a_field_that_is_no_gradient_has_no_loss():
    assert LinearSystem().loss(THETA[:2, :2]) is None
    assert FromGradient(torch.sinh, DIM).loss(THETA) is None


def test_the_integral_of_log_cosh_has_full_relative_accuracy():
    sizes = [1e-9, 1e-3, 0.5, 1.999, 2.0, 2.001, 5.0, 40.0, 1e4]
    points = [0.0, *sizes, *(-size for size in sizes)]

    def integral(x):
        def integrand(t):
            return mpmath.log(mpmath.cosh(t * x))

        return float(x * mpmath.quad(integrand, [0, 1e-3, 1e-2, 0.1, 1]))

    with mpmath.workdps(40):
        exact = [integral(x) for x in points]
    found = log_cosh_integral(torch.tensor(points, dtype=torch.float64))
    np.testing.assert_allclose(found, exact, rtol=5e-15)


@pytest.mark.parametrize("objective", OBJECTIVES.values(), ids=OBJECTIVES)
def test_selected_clients_have_their_own_gradients_when_mapped_and_traced(objective):
    chosen = torch.tensor([[4, 0, 4, 2], [1, 3, 2, 0]])
    expected = objective(THETA)
    mapped = torch.vmap(lambda clients, theta: objective.select(clients)(theta))
    traced = make_fx(lambda c, t: mapped(c, t))(torch.zeros_like(chosen), THETA[chosen])
    for function in (mapped, traced):
        torch.testing.assert_close(function(chosen, THETA[chosen]), expected[chosen])
    assert objective(THETA).equal(expected)


@pytest.mark.parametrize("name", ["least_squares", "logistic", "poisson"])
def test_selected_clients_take_the_whole_tables_row_numbers(name):
    objective, chosen = OBJECTIVES[name], torch.tensor([[4, 0, 4, 2], [1, 3, 2, 0]])
    rows = objective.first_row[:, None] + torch.arange(0, 60, 10) % objective.sizes[:, None]
    few = torch.vmap(lambda c: objective.select(c).batch_gradient(THETA[c], rows[c]))(chosen)
    torch.testing.assert_close(few, objective.batch_gradient(THETA, rows)[chosen])


def test_another_link_has_no_loss_until_it_gives_one():
    class Probit(fedbias.objectives.Logistic):
        def mean(self, score):
            return torch.special.ndtr(score)

    assert Probit(FRAME, **MODEL).loss(THETA) is None


def test_a_function_of_unlike_clients_cannot_select():
    assert FromGradient(torch.sinh, DIM, CLIENTS).select(torch.tensor([1])) is None


class Cubic:
    def forward(self, theta):
        return theta**3 - self.minimizer


@pytest.mark.parametrize(
    "kind", [type("A", (Quadratic,), {"forward": Cubic.forward}), type("B", (Cubic, Quadratic), {})]
)
def test_new_gradients_inherit_no_claims_about_the_old(kind):
    objective = kind(UNEVEN.hessian, UNEVEN.minimizer)
    assert objective.select(torch.tensor([1])) is None
    assert objective.loss(THETA) is None
    assert not objective.unique_optimum


def test_a_plugin_may_use_the_name_loss_for_its_own_ends():
    class Parent(fedbias.Objective):
        def loss(self, theta, centre):
            return (theta - centre).square().sum() / 2

    class Child(Parent):
        def forward(self, theta):
            return torch.func.grad(self.loss)(theta, 1)

    class Holder(fedbias.Objective):
        def __init__(self):
            super().__init__()
            self.loss = torch.nn.MSELoss(reduction="sum")

        def forward(self, theta):
            return torch.func.grad(self.loss)(theta, torch.ones_like(theta)) / 2

    for objective in (Child(), Holder()):
        torch.testing.assert_close(objective(THETA), THETA - 1)


def test_labelled_weights_go_by_label():
    for weights in (pd.Series([0, 1, 1, 1]).value_counts(), {1: 3, 0: 1}):
        assert Quadratic(1, [[0], [1]], weights).weights.tolist() == [0.25, 0.75]


def test_a_gradient_from_numpy_goes_to_the_device_of_theta():
    objective = FromGradient(lambda theta: np.ones(theta.shape), DIM)
    assert objective(THETA.to("meta")).device.type == "meta"


@pytest.mark.parametrize(
    "build",
    [
        lambda: LogCosh(dim=10**12),
        lambda: FromGradient(torch.sinh, 10**12),
        lambda: FromLoss(torch.sum, 10**30),
        lambda: Quadratic(np.broadcast_to(1.0, (10**7, 10**7))),
        lambda: LinearSystem(1.0, torch.ones(1).expand(10**14, 1)),
    ],
)
def test_an_absurd_size_is_refused_before_anything_is_made(build):
    with pytest.raises(fedbias.SettingError, match=r"GB of memory, and this process may use"):
        build()
