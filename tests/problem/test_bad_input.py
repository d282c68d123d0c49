import math

import numpy as np
import pytest
import torch
from cases import LocalMomentum, toy
from fedbias.objectives import FromGradient, FromLoss

import fedbias


@pytest.mark.parametrize(
    ("settings", "kind", "words"),
    [
        ({"algorithm": "scafold"}, ValueError, r"did you mean 'scaffold'.*fedavg, feddyn"),
        ({"estimator": "balanse"}, ValueError, "did you mean 'balance'"),
        ({"objective": 3}, TypeError, "objective must be a name"),
        (
            {"noise": fedbias.algorithms.FedAvg()},
            TypeError,
            "noise must be a name or a fedbias.Noise",
        ),
        ({"objective": "logistic"}, TypeError, "it needs data=, and not its name alone"),
        ({"objective": abs}, TypeError, "FromLoss or FromGradient a function"),
        ({"noise": 0.5}, TypeError, "For its size"),
        ({"stepsize": 0.1}, TypeError, "did you mean 'step_size'"),
        ({"step_size": 0}, ValueError, "step_size must be positive"),
        ({"step_size": math.nan}, ValueError, "step_size must be finite"),
        ({"step_size": "1/24"}, TypeError, "step_size must be a number"),
        ({"clients": 2.5}, ValueError, "clients must be a whole number"),
        ({"clients": True}, TypeError, "clients must be a number"),
        ({"clients": math.inf}, ValueError, "clients must be finite"),
        ({"clients": 3, "objective": toy()}, ValueError, "clients=3, but the objective has 2"),
        ({"local_steps": 0}, ValueError, "local_steps must be at least 1"),
        ({"local_steps": [1, 4]}, TypeError, "PerClient"),
        ({"chains": 1}, ValueError, "chains must be at least 2"),
        ({"burn_in": -1}, ValueError, "burn_in must be at least 0"),
        ({"rtol": 0}, ValueError, "rtol must be positive"),
        ({"atol": -1}, ValueError, "atol must be"),
        ({"rounds": 10, "rtol": 0.1}, ValueError, "rounds fixes the length"),
        ({"budget": 0}, ValueError, "budget must be positive"),
        ({"seed": -1}, ValueError, "seed must be at least 0"),
        ({"start": [1, 2]}, ValueError, r"start must be a number or have shape \(1,\)"),
        ({"compile": "yes"}, ValueError, "compile must be 'auto', True or False"),
        ({"device": "nowhere"}, ValueError, "device 'nowhere' cannot be used"),
        ({"clients": 10**12}, ValueError, "GB of memory"),
        ({"chains": 10**10}, ValueError, "GB of memory|within the budget"),
    ],
)
def test_a_bad_setting_gets_one_sentence(settings, kind, words):
    with pytest.raises(kind, match=words) as caught:
        fedbias.run(**settings)
    assert isinstance(caught.value, fedbias.FedbiasError)
    assert "\n" not in str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    "gradient",
    [
        torch.exp,
        torch.ones_like,
        lambda x: -x,
        lambda x: x - x**3 - 5 * x,
        lambda x: torch.sigmoid(x) - 1,
        lambda x: x**2 + 1,
        lambda x: x**3,
        lambda x: x.sum(-1, keepdim=True).expand_as(x) - 1,
    ],
)
def test_an_objective_with_no_minimiser_is_refused(gradient):
    with pytest.raises(fedbias.SettingError, match=r"no (unique )?minimiser"):
        fedbias.run(objective=FromGradient(gradient, dim=2))


@pytest.mark.parametrize(
    ("gradient", "start", "optimum"),
    [
        (lambda x: torch.tanh(x - 1000), None, 1000),
        (lambda x: torch.exp(x) - 1e-8, None, math.log(1e-8)),
        (lambda x: torch.exp(x) - 1e8, None, math.log(1e8)),
        (lambda x: x**3 - x, 3.0, 1),
        (lambda x: torch.log(x) - 1, 1.0, math.e),
        (lambda x: np.tanh(x.detach().numpy() - 0.3), None, 0.3),
    ],
)
def test_awkward_optima_are_found_to_machine_precision(gradient, start, optimum):
    result = fedbias.run(objective=FromGradient(gradient, dim=1), noise="none", start=start)
    assert result.optimum[0] == pytest.approx(optimum, rel=1e-14)


def algorithm(forward):
    return type("Broken", (LocalMomentum,), {"forward": lambda self, s, r: forward(s, r)})()


def noise(sample):
    return type("Broken", (fedbias.AdditiveNoise,), {"sample": lambda self, *a: sample(*a)})()


class Skewed(fedbias.noise.Gaussian):
    """Inherits the claim of symmetry."""

    def sample(self, stream, shape):
        return fedbias.noise.TwoPoint(0.4).sample(stream, shape)


class Pooled(fedbias.Estimator):
    def estimate(self, window):
        return window.mean[0].mean(0)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (
            {"algorithm": algorithm(lambda s, r: s | {"x": r.descend(s["x"])})},
            r"Entry 'x' of Broken.forward must have shape \(1,\), not shape \(32, 1\)",
        ),
        ({"algorithm": algorithm(lambda s, r: s["x"])}, "must return a dict with the entries"),
        ({"algorithm": algorithm(lambda s, r: s | {"x": s["x"].float()})}, "must keep the dtype"),
        ({"algorithm": algorithm(lambda s, r: s | {"x": s["x"].add_(1)})}, "in place"),
        ({"algorithm": algorithm(lambda s, r: s["y"])}, "Broken.forward failed with KeyError"),
        (
            {"algorithm": algorithm(lambda s, r: r.gradient(s["x"], 2))},
            "declare more with extra_draws",
        ),
        ({"algorithm": algorithm(lambda s, r: s | {"x": r.average(s["x"])})}, "one row for each"),
        (
            {"algorithm": algorithm(lambda s, r: s | {"x": s["x"] + torch.rand_like(s["x"])})},
            "two results for one input",
        ),
        (
            {"objective": FromGradient(lambda x: x.sum(-1), 3)},
            r"shape \(clients, dim\) = \(32, 3\)",
        ),
        ({"objective": FromGradient(lambda x: x + x.mean(), 1)}, "mixes its clients"),
        (
            {"objective": FromGradient(lambda x: x - torch.ones(5, 1), 1)},
            "their number with clients=",
        ),
        ({"objective": FromLoss(lambda x: x**2, 3)}, "one loss per client"),
        (
            {"noise": noise(lambda stream, shape: stream.normal(shape[1:]))},
            "Broken.sample must have",
        ),
        ({"noise": noise(lambda stream, shape: torch.randn(shape))}, "from the stream"),
        ({"noise": noise(lambda stream, shape: stream.uniform(shape))}, "do not have mean 0"),
        ({"noise": noise(lambda stream, shape: stream.uniform(shape) - 0.5)}, "variance 1"),
        (
            {
                "noise": noise(
                    lambda stream, shape: stream.normal((*shape[:-2], 1, 1)).expand(shape)
                )
            },
            "are correlated",
        ),
        ({"noise": Skewed()}, "symmetric = True, but is skewed"),
        (
            {"objective": FromGradient(lambda x: x + (torch.arange(len(x))[:, None] > 9), 1)},
            "clients differ",
        ),
        ({"estimator": Pooled()}, r"shape \(chains, dim\)"),
    ],
)
def test_a_plugin_that_breaks_its_contract_is_named(settings, words):
    with pytest.raises(fedbias.PluginError, match=words):
        fedbias.run(**settings)


def test_settings_are_keyword_only():
    with pytest.raises(TypeError, match="by keyword"):
        fedbias.run("scaffold")


def test_a_trajectory_that_overflows_is_refused():
    assert abs(fedbias.trajectory(objective="quadratic", step_size=3, rounds=20)[0, -1, 0]) > 1e9
    with pytest.raises(fedbias.DivergenceError, match="no longer finite"):
        fedbias.trajectory(objective="quadratic", step_size=3, rounds=600)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: fedbias.run(batch_size=4), "Minibatch"),
        (lambda: fedbias.expand(step_size=0.1), "holds for every small one"),
        (lambda: fedbias.richardson([fedbias.predict()] * 2, step_sizes=[1, 2]), "result's bias"),
    ],
)
def test_a_natural_mistake_is_pointed_the_right_way(call, words):
    with pytest.raises(fedbias.SettingTypeError, match=words):
        call()
