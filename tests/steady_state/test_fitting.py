"""Control variates for events: the right mean, and far less variance."""

import numpy as np
import pytest
from cases import sampled, uneven, z_scores
from event_cases import Sends, sparse, unlike
from fedbias.algorithms import ProxSkip
from fedbias.noise import Autoregressive, Minibatch, Multiplicative
from fedbias.objectives import Quadratic
from job_support import logistic

import fedbias

FOUR = {"objective": unlike(), "noise": "rademacher", "step_size": 0.02, "local_steps": 3}
# Measured outside the project, on 2,048 chains of 4,000 rounds, with exact control variates.
REFERENCE = {
    "fedavg": ({"algorithm": "fedavg", "participation": 2}, 5.8583e-3, 3.1e-6),
    "scaffold": ({"algorithm": "scaffold", "participation": 2}, -1.2039e-3, 2.3e-6),
    "sparse": ({"algorithm": sparse()}, 6.0422e-3, 2.7e-6),
    "proxskip": (
        {"algorithm": ProxSkip(p=0.4), "step_size": 0.03, "local_steps": 1},
        -1.1088e-3,
        3.8e-6,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", sampled(REFERENCE, {"scaffold"}))
def test_fitted_controls_do_as_well_as_exact_ones(name):
    settings, bias, error = REFERENCE[name]
    result = fedbias.run(**FOUR | settings, chains=128, rounds=1000)
    assert z_scores(result, bias, error) < 4
    assert result.stderr < 2 * error * (2048 * 4000 / (128 * 1000)) ** 0.5


@pytest.mark.slow
def test_ten_of_a_thousand_clients():
    settings = {"objective": unlike(1000), "step_size": 0.05, "local_steps": 4, "participation": 10}
    result = fedbias.run(**FOUR | settings, algorithm="fedavg", rounds=300)
    assert z_scores(result, 0.016776, 7e-5) < 4  # measured outside the project
    assert result.per_chain.var() < result.averages.var() / 100


@pytest.mark.study
def test_the_round_off_of_a_conserved_sum_is_no_covariate():
    # SCAFFOLD's controls sum to zero, and that sum's round-off differs with the order of the work.
    settings = {"algorithm": "scaffold", "objective": unlike(1000), "participation": 10}
    one, other = (
        fedbias.run(**FOUR | settings | {"step_size": step}, chains=16, rounds=300)
        for step in (0.05, 0.05 * (1 + 1e-13))
    )
    assert one.rung == "fitted response"
    assert one.per_chain == pytest.approx(other.per_chain, abs=1e-4 * one.stderr[0])


def quadratics(clients, dim=2):
    random = np.random.default_rng(1)
    hessians = random.uniform(0.7, 1.5, (clients, 1, 1)) * np.eye(dim)
    return Quadratic(hessians, random.normal(size=(clients, dim)), random.uniform(1, 3, clients))


def rounded(update, round_):
    return 0.05 * (update / 0.05 + round_.uniform(update.shape)).floor()


def private(update, round_):
    return update / (1 + update.square()) + 0.1 * round_.normal(update.shape)


def chosen(update, round_):
    return 3 * round_.choose(1, update.shape) * update


# Each with the least factor by which the variance must fall.
UNLIKE = {
    "unlisted clients": ({"objective": uneven(12), "participation": 4}, 20),
    "their own chances": (
        {"objective": uneven(9), "participation": fedbias.Availability(np.linspace(0.2, 0.9, 9))},
        8,
    ),
    "a weighted cohort": (
        {"objective": quadratics(32), "participation": 6, "sampling": "weighted"},
        10,
    ),
    "minibatches": ({"objective": logistic(), "noise": Minibatch(4), "participation": 2}, 20),
    "memory": ({"objective": uneven(), "noise": Autoregressive(0.5), "participation": 3}, 20),
    "multiplied": ({"objective": uneven(), "noise": Multiplicative(0.3), "participation": 3}, 20),
    "unequal steps": (
        {
            "objective": uneven(),
            "local_steps": fedbias.PerClient(1, 2, 3, 4, 2),
            "participation": 2,
        },
        20,
    ),
    "masks": ({"objective": uneven(), "algorithm": Sends(chosen)}, 8),
    "privacy": ({"objective": uneven(), "algorithm": Sends(private), "participation": 3}, 8),
    "rounding": ({"objective": uneven(), "algorithm": Sends(rounded)}, 8),
}


@pytest.mark.slow
@pytest.mark.study_beyond(3)
@pytest.mark.parametrize("name", sampled(UNLIKE, {"unlisted clients", "masks"}))
def test_the_control_has_mean_zero_and_takes_most_of_the_variance(name):
    settings, gain = UNLIKE[name]
    usual = {"algorithm": "scaffold", "noise": "gaussian", "step_size": 0.1, "local_steps": 3}
    result = fedbias.run(**usual | settings, chains=64, rounds=600)
    assert result.rung == "fitted response"
    controls = result.per_chain - result.averages
    assert (abs(controls.mean(0)) < 4 * controls.std(0) / 8).all()
    assert result.per_chain.var(0).sum() < result.averages.var(0).sum() / gain


@pytest.mark.slow
@pytest.mark.study_beyond(1)
@pytest.mark.parametrize("clients", sampled([4, 32], {4}))
def test_such_a_run_resumes_to_the_same_bits(clients, tmp_path):
    settings = {"algorithm": "fedvarp", "objective": quadratics(clients, 1), "participation": 3}
    settings |= {"noise": "gaussian", "step_size": 0.1, "chains": 5, "local_steps": 1}
    path = tmp_path / "run.checkpoint"
    fedbias.run(**settings, rounds=300, checkpoint=path, compile=False)
    resumed, unbroken = (
        fedbias.run(**settings, rounds=400, checkpoint=own, compile=False) for own in (path, None)
    )
    assert resumed.rung == "fitted response"
    np.testing.assert_array_equal(resumed.per_chain, unbroken.per_chain)
