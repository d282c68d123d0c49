"""DiLoCo against `torch.optim`, and FedAdam and FedYogi against Flower's strategies."""

import numpy as np
import pytest
import torch
from fedbias.algorithms import DiLoCo, FedAdam, FedYogi
from fedbias.objectives import MultiLogCosh
from plugin_problems import CLIENTS, STEPS, gradient_of, unlike_clients

import fedbias

START, STEP_SIZE, ARRAYS = np.array([0.7, -1.1, 0.4]), 0.03, unlike_clients(2)
PROBLEM = {"noise": "none", "start": START, "step_size": STEP_SIZE, "compile": False}


@pytest.mark.parametrize(
    ("options", "steps", "present"),
    [
        ({}, [STEPS] * CLIENTS, [1] * CLIENTS),
        (
            {"clip": 1.5, "weight_decay": 1, "betas": (0.5, 0.8)},
            [2, 4, 1, 3, 4, 2],
            [1, 0, 1] * 2,
        ),
    ],
)
def test_diloco_is_adamw_inside_and_nesterov_outside(options, steps, present):
    path = fedbias.trajectory(
        algorithm=DiLoCo(**options),
        objective=MultiLogCosh(**ARRAYS),
        local_steps=fedbias.PerClient(*steps),
        participation=fedbias.Availability(present),
        rounds=7,
        **PROBLEM,
    )
    x, shares = torch.tensor(START), ARRAYS["weights"] * present / (ARRAYS["weights"] @ present)
    outer = torch.optim.SGD([x], 0.7, momentum=0.9, nesterov=True)
    thetas, options = [x.clone() for _ in steps], {"betas": (0.9, 0.95)} | options
    clip = options.pop("clip", np.inf)
    inner = [torch.optim.AdamW([theta], STEP_SIZE, **options) for theta in thetas]
    for found in path[0, 1:]:
        for client, theta in enumerate(thetas):
            theta.copy_(x)
            for _ in range(steps[client]):
                gradient = torch.tensor(gradient_of(ARRAYS, client, theta.numpy()))
                theta.grad = gradient / max(1, gradient.norm() / clip)
                inner[client].step()
        x.grad = x - torch.tensor(shares) @ torch.stack(thetas)
        outer.step()
        np.testing.assert_allclose(found, x, rtol=0, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "algorithm"),
    [("FedAdam", FedAdam(server_step_size=0.1, bias_correction=True)), ("FedYogi", FedYogi())],
)
def test_an_adaptive_server_is_flowers_round_by_round(name, algorithm):
    flower = pytest.importorskip("flwr.server.strategy", reason="Flower is not installed")
    from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays

    rows = np.array([3, 9, 4, 1, 7, 6])
    objective = MultiLogCosh(**ARRAYS | {"weights": rows})
    path = fedbias.trajectory(
        algorithm=algorithm, objective=objective, local_steps=STEPS, rounds=60, **PROBLEM
    )
    # This older interface needs no running grid; its default tau is 1e-9 for FedAdam.
    strategy = getattr(flower, name)(initial_parameters=ndarrays_to_parameters([START]), tau=1e-3)
    x = START
    for number, found in enumerate(path[0, 1:], 1):
        replies = []
        for client, count in enumerate(rows):
            theta = x
            for _ in range(STEPS):
                theta = theta - STEP_SIZE * gradient_of(ARRAYS, client, theta)
            reply = FitRes(Status(Code.OK, ""), ndarrays_to_parameters([theta]), int(count), {})
            replies.append((None, reply))
        (x,) = parameters_to_ndarrays(strategy.aggregate_fit(number, replies, [])[0])
        np.testing.assert_allclose(found, x, rtol=0, atol=1e-10)
