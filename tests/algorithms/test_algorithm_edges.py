"""The algorithms' docstrings, options and declarations, and their rounds at special values."""

import numpy as np
import pytest
import torch
from fedbias.algorithms import (
    CompressedFedAvg,
    DPFedAvg,
    FedAdam,
    FedAvg,
    FedMedian,
    FedVARP,
    Mime,
    ProxSkip,
)
from fedbias.objectives import FromGradient, Quadratic
from plugin_problems import CLIENTS, DIM, curved

import fedbias
from fedbias import algorithms
from fedbias._base.settings import FederationSettings
from fedbias._contracts.registry import label
from fedbias._model.resolve import resolve
from fedbias._model.round.inputs import PARTICIPANTS, at
from fedbias._model.round.preflight import prepare

BUILT_IN = [getattr(algorithms, name)() for name in algorithms.__all__]
VARIANTS = [CompressedFedAvg(2, "top", error_feedback=True), Mime(0.5)]
SAMPLED = [each for each in BUILT_IN + VARIANTS if each.supports_partial_participation]


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: FedAvg(nesterov=True), "needs a server_momentum"),
        (lambda: FedAvg(server_momentum=0.5, nesterov="no"), "True or False"),
        (lambda: FedAvg(client_momentum=1), "client_momentum must be below 1"),
        (lambda: FedAdam(betas=0.9), "two numbers"),
        (lambda: FedAdam(betas=(0.9, 1)), r"betas\[1\] must be below 1"),
        (lambda: FedAdam(tau=0), "tau must be positive"),
        (lambda: DPFedAvg(clip=0), "clip must be positive"),
        (lambda: DPFedAvg(noise_multiplier=-1), "noise_multiplier"),
        (lambda: ProxSkip(0), "p must be positive"),
        (lambda: ProxSkip(1.5), "at most 1"),
        (lambda: CompressedFedAvg(0.1), "whole number"),
        (lambda: CompressedFedAvg(compressor="topk"), "'random', 'top'"),
        (lambda: CompressedFedAvg(DIM + 1), "at most the dimension, 3, not 4"),
        (lambda: Mime(extra_draws=0), "at least 1"),
        (lambda: FedVARP(0), "server_step_size"),
    ],
)
def test_a_bad_option_is_named(build, words):
    with pytest.raises(fedbias.FedbiasError, match=words):
        fedbias.trajectory(algorithm=build(), objective=curved(), step_size=0.1, rounds=1)


def test_options_that_are_off_stay_out_of_labels():
    assert label(FedAvg(client_momentum=0.5)) == "fedavg(client_momentum=0.5)"
    nesterov = FedAvg(server_momentum=0.5, nesterov=True)
    assert label(nesterov) == "fedavg(server_momentum=0.5, nesterov=True)"


@pytest.mark.parametrize("algorithm", SAMPLED, ids=label)
def test_the_entries_with_a_row_for_each_client_are_declared(algorithm):
    state = algorithm.init(torch.zeros(DIM), CLIENTS)
    assert set(algorithm.client_entries) == {key for key in state if len(state[key]) == CLIENTS}


@pytest.mark.parametrize("algorithm", SAMPLED, ids=label)
@pytest.mark.parametrize("present", [0, 1])
def test_derivatives_are_finite_where_nothing_moves(algorithm, present):
    # At the optimum of identical clients every update is zero, and so is a root of its square.
    settings = FederationSettings(
        algorithm=algorithm,
        objective=Quadratic(np.eye(DIM)),
        clients=CLIENTS,
        participation=fedbias.Availability(0.5),
    )
    x = torch.zeros(DIM, dtype=torch.float64)
    dynamics = prepare(resolve(settings), 0.1, x)
    inputs = at(dynamics.probe(0, 1), 0) | dynamics.silence()
    inputs[PARTICIPANTS] = torch.full_like(inputs[PARTICIPANTS], present)

    def size(state):
        return sum((value + 1).square().sum() for value in dynamics.advance(state, inputs).values())

    second = torch.func.jacrev(torch.func.jacrev(size))(dynamics.init(x))
    assert all(block.isfinite().all() for row in second.values() for block in row.values())


def test_the_median_does_not_hide_a_client_that_fails():
    # The third client's first step leaves the domain of its gradient.
    centres = torch.tensor([[1.0], [2.0], [1e-3]], dtype=torch.float64)
    problem = {"objective": FromGradient(lambda x: (x / centres).log(), 1, clients=3)}
    with pytest.raises(fedbias.DivergenceError):
        fedbias.trajectory(algorithm=FedMedian(), **problem, noise="none", step_size=0.2, start=1)


def test_top_k_sends_the_first_k_of_equal_coordinates():
    problem = {"objective": Quadratic(np.eye(40)), "noise": "none", "local_steps": 1, "rounds": 1}
    start = np.resize([2, -2], 40)
    path = fedbias.trajectory(
        algorithm=CompressedFedAvg(3, "top"), **problem, step_size=0.5, start=start
    )
    np.testing.assert_array_equal(path[0, 1], [1, -1, 1, *start[3:]])
