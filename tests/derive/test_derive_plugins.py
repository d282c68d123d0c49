"""What `derive` follows in a user's plugin, and what it refuses."""

import copy
import math
import pickle

import numpy as np
import pytest
import sympy
import torch

import fedbias
from fedbias import algorithms as built_in

H, a, tau, sigma, rate = sympy.symbols("H a tau sigma rate")


class Server(fedbias.Algorithm):
    """FedAvg whose server's step is `step(x, theta, rate)`."""

    def __init__(self, step, rate=0.25):
        super().__init__()
        self.step, self.rate = step, rate

    def forward(self, state, round_):
        return {"x": self.step(state["x"], round_.descend(state["x"]), self.rate)}


def server_step_size(algorithm, symbols=("rate",)):
    """Return the η for which FedAvg has this algorithm's γ/N term."""
    law = fedbias.derive(algorithm, symbols=symbols, local_steps=2, order=1)
    return sympy.cancel(law.coefficient(1, 1) * -4 * a**2 / (tau * sigma**2))


def in_place(x, theta, r):
    new = torch.empty_like(x)
    new[:] = x
    new[0:1].mul_(1 - r).add_(theta.mean(), alpha=r)
    return new


LINEAR = {
    "lerp": lambda x, theta, r: x.lerp(theta.mean(0), r),
    "sub": lambda x, theta, r: torch.sub(x, x - theta.sum(0) / len(theta), alpha=r),
    "addcmul": lambda x, theta, r: torch.addcmul(x, theta.mean(0) - x, torch.ones(1), value=r),
    "addcdiv": lambda x, theta, r: torch.addcdiv(x, theta.mean(0) - x, x.new_full((1,), 1 / r)),
    "matmul": lambda x, theta, r: x.new_tensor([1 - r, r]) @ torch.stack([x, theta.mean(0)]),
    "rows": lambda x, theta, r: x + r * (sum(theta.unbind()) / len(theta) - x),
    "cumsum": lambda x, theta, r: x + r * (theta - x).flip(0).cumsum(0)[-1] / float(len(theta)),
    "powers": lambda x, theta, r: x + (r ** torch.arange(3))[2] * r**-1 * (theta.mean(0) - x),
    "single": lambda x, theta, r: x + 10 * r * torch.tensor(0.1).float() * (theta.mean(0) - x),
    "branch": lambda x, theta, r: x + min(abs(-r), 1) * (theta.mean(0) - x) if r else x,
    "in_place": in_place,
}


@pytest.mark.parametrize("name", LINEAR)
def test_any_linear_operation_is_followed(name):
    assert server_step_size(Server(LINEAR[name])) == rate


def test_other_options_enter_as_exact_fractions():
    step = LINEAR["lerp"]
    for value, exact in ((0.1, "1/10"), (1 / 3, "1/3"), (0.12345678901234, "0.12345678901234")):
        assert server_step_size(Server(step, value), []) == sympy.Rational(exact)
    changed = Server(step)
    changed.rate = 0.7
    assert server_step_size(changed, []) == sympy.Rational(7, 10)
    assert server_step_size(changed) == rate
    assert changed.rate == 0.7
    assert torch.get_default_dtype() == torch.float32


def test_what_the_constructor_computes_follows_the_symbol():
    class Squared(built_in.FedAvg):
        def __init__(self, rate=0.5, gamma=1):
            super().__init__(server_step_size=gamma * fedbias.validate.positive("rate", rate) ** 2)

    own = sympy.Symbol("option_gamma")
    assert server_step_size(Squared(), ["rate", "gamma"]) == own * rate**2
    with pytest.raises(fedbias.SettingError, match="one of 'rate', 'gamma'"):
        server_step_size(Squared(), ["server_step_size"])


def test_a_number_that_the_constructor_sets_itself_can_be_a_symbol():
    class Fixed(built_in.FedAvg):
        def __init__(self):
            super().__init__()
            self.rate = 0.25
            self.server_step_size = 1 - self.rate

    assert server_step_size(Fixed()) == 1 - rate


def test_a_copy_of_an_algorithm_keeps_its_arguments():
    class Summed(built_in.FedAvg):
        def __init__(self, parts):
            super().__init__(server_step_size=sum(parts))

    assert copy.deepcopy(Summed(part for part in (0.25, 0.5))).server_step_size == 0.75
    again = pickle.loads(pickle.dumps(copy.deepcopy(built_in.FedAvg(server_step_size=0.75))))
    assert server_step_size(again, []) == sympy.Rational(3, 4)


def test_a_law_holds_on_the_branch_of_the_given_value():
    capped = Server(lambda x, theta, r: x.lerp(theta.mean(0), r if r < 0.5 else 1.0))
    law = fedbias.derive(capped, symbols=["rate"], local_steps=1)
    assert law.conditions == [rate < sympy.Rational(1, 2)]
    with pytest.raises(fedbias.SettingError, match="holds where rate < 1/2"):
        law.evaluate(gamma=0.1, N=4, a=1, tau=1, sigma=1, rate=0.75)


class Stepwise(fedbias.Algorithm):
    def __init__(self, size):
        super().__init__()
        self.size = size

    def forward(self, state, round_):
        x = state["x"]
        return {"x": x - self.size(round_.local_steps) * round_.average(x - round_.descend(x))}


@pytest.mark.slow
def test_the_dependence_on_the_steps_is_confirmed():
    law = fedbias.derive(Stepwise(lambda h: 1 / (h - 1)), order=1)
    assert law.conditions == [H >= 2]
    assert law.coefficient(1, 1) == -tau * sigma**2 / (4 * a**2 * (H - 1))
    for size in (lambda h: 1 if h < 8 else 2, lambda h: 1 + h % 2):
        with pytest.raises(fedbias.PredictionError, match="not rational in H"):
            fedbias.derive(Stepwise(size), order=1)


class Lagged(fedbias.Algorithm):
    def init(self, x, clients):
        return {"x": x, "past": x.new_zeros(20, len(x))}

    def forward(self, state, round_):
        x = round_.average(round_.descend(state["past"].mean(0)))
        return {"x": x, "past": torch.cat([x[None], state["past"][:-1]])}


def moved(change):
    return Server(lambda x, theta, r: x + change(theta - x, r).mean(0))


@pytest.mark.parametrize(
    ("algorithm", "reason"),
    [
        (built_in.DPFedAvg(), r"square, clamp, sqrt, div, round_\.normal"),
        (built_in.FedMedian(), "sort"),
        (built_in.ProxSkip(), r"round_\.bernoulli"),
        (moved(lambda d, r: d.clamp(-1000, 1000)), "clamp"),
        (moved(lambda d, r: d + d * d), "mul"),
        (moved(lambda d, r: d if d.sum() < 1e6 else 0 * d), "lt"),
        (moved(lambda d, r: torch.from_numpy(np.clip(d.numpy(), -9, 9))), "numpy"),
        (moved(lambda d, r: d * math.sqrt(2)), r"rounded number 1\.41421"),
        (moved(lambda d, r: d + 0.5), "constant"),
        (moved(lambda d, r: -d), "no small step size is stable"),
        (moved(lambda d, r: d[:1]), "treats its clients differently"),
        (built_in.GradientTracking(), "treats its clients differently"),
        (built_in.DecentralizedSGD(np.full((3, 3), 1 / 3)), "fixes the number of clients"),
        (Lagged(), "limit of 8 numbers of state"),
        (built_in.Mime(extra_draws=100), "limit of 60 gradients"),
    ],
)
def test_other_rounds_are_refused(algorithm, reason):
    with pytest.raises(fedbias.PredictionError, match=reason):
        fedbias.derive(algorithm)


@pytest.mark.slow
def test_a_derivation_ends_at_its_limit_of_work():
    symbols = ["client_momentum", "server_momentum", "server_step_size"]
    with pytest.raises(fedbias.PredictionError, match="limit of 10,000,000 products"):
        fedbias.derive("fedavg", symbols=symbols, local_steps=20, order=4)


@pytest.mark.parametrize("lose", [math.sqrt, lambda r: 1 - float(r), lambda r: round(r, 2)])
def test_a_symbol_that_cannot_be_followed_never_becomes_a_number(lose):
    with pytest.raises(fedbias.FedbiasError, match="rounded"):
        server_step_size(moved(lambda d, r: d * lose(r)))


def test_a_step_size_that_cannot_be_followed_never_becomes_a_number():
    class Decayed(fedbias.Algorithm):
        def forward(self, state, round_):
            return {"x": (1 - float(round_.step_size)) * round_.average(round_.descend(state["x"]))}

    with pytest.raises(fedbias.PredictionError, match=r"rounded number 0\.999"):
        fedbias.derive(Decayed())


@pytest.mark.parametrize(
    ("settings", "error", "reason"),
    [
        ({"symbols": ["server_stepsize"]}, fedbias.SettingError, "mean 'server_step_size'"),
        ({"symbols": [1]}, fedbias.SettingTypeError, "list of the options' names"),
        ({"order": 9}, fedbias.SettingError, "at most 4"),
        ({"local_steps": 0}, fedbias.SettingError, "at least 1"),
        ({"local_steps": 10**5}, fedbias.PredictionError, "limit of 60 gradients"),
        ({"participation": 2}, fedbias.SettingTypeError, "no setting"),
    ],
)
def test_bad_settings_are_refused(settings, error, reason):
    with pytest.raises(error, match=reason):
        fedbias.derive("scaffold", **settings)
