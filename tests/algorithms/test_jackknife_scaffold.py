"""SCAFFOLD with a jackknife inside each client: its rounds, and its law."""

from unittest import mock

import numpy as np
import pytest
from cases import sampled
from fedbias.algorithms import JackknifeScaffold
from fedbias.noise import Minibatch
from row_problems import SIZES, Rows, row_gradient

import fedbias
from fedbias._model.round.dynamics import Dynamics
from fedbias._model.round.inputs import GRADIENTS, PARTICIPANTS


@pytest.mark.parametrize("participation", [None, 2])
@pytest.mark.parametrize("steps", [(3, 3, 3), (2, 5, 1)])
def test_rounds_match_a_plain_loop_on_split_batches(steps, participation):
    blocks, draw_block, gamma, eta = [], Dynamics.draw_block, 0.1, 0.8

    def recording(*arguments):
        blocks.append(draw_block(*arguments))
        return blocks[-1]

    with mock.patch.object(Dynamics, "draw_block", recording):
        (path, *_) = fedbias.trajectory(
            algorithm=JackknifeScaffold(server_step_size=eta),
            objective=Rows(),
            noise=Minibatch(4),
            local_steps=fedbias.PerClient(*steps),
            participation=participation,
            step_size=gamma,
            start=0.5,
            rounds=6,
            compile=False,
        )
    points, p, drawn = Rows().points.numpy(), np.array(SIZES) / sum(SIZES), blocks[0]
    x, c, own, apart = np.full(2, 0.5), np.zeros(2), np.zeros((3, 2)), np.zeros((3, 2))

    def descend(batches, correction):
        theta = x
        for rows in batches:
            theta = theta - gamma * (row_gradient(theta - points[rows]).mean(0) + correction)
        return theta

    for index, found in enumerate(path[1:]):
        present = np.flatnonzero(drawn[PARTICIPANTS][index, 0]) if participation else range(3)
        sent = []
        for i in present:
            batches = drawn[GRADIENTS][index, 0, : steps[i], i].numpy()
            first = descend(batches[:, :2], c - own[i] + apart[i])
            second = descend(batches[:, 2:], c - own[i] - apart[i])
            sent.append(2 * descend(batches, c - own[i]) - (first + second) / 2)
            own[i] += (x - sent[-1]) / (gamma * steps[i]) - c
            apart[i] += (first - second) / (2 * gamma * steps[i])
        x, c = x + eta * (np.average(sent, 0, p[list(present)]) - x), p @ own
        np.testing.assert_allclose(found, x, 0, 1e-13)


@pytest.mark.slow
@pytest.mark.study_beyond(1)
@pytest.mark.parametrize("steps", sampled(range(2, 9), {4}))
def test_no_term_of_the_law_is_free_of_the_number_of_clients(steps):
    law = fedbias.expand(algorithm="jackknife_scaffold", local_steps=steps)
    free = [term for term in law.terms if term.client_order == 0]
    assert {term.step_order for term in free} >= {1, 2, 3}
    assert all(abs(term.value) <= term.error < 1e-3 for term in free)
    assert law.coefficient(1, 1) == pytest.approx(-1 / 8)
    if steps == 4:  # SCAFFOLD's own coefficient
        assert law.coefficient(2, 1) == pytest.approx(17 / 32)


@pytest.mark.study
def test_the_measured_bias_falls_as_one_over_the_number_of_clients():
    problem = {"step_size": 1 / 64, "local_steps": 4, "estimator": "balance", "rtol": 0.04}
    counts = np.array([16, 128, 1024])
    results = [fedbias.run(algorithm="jackknife_scaffold", clients=n, **problem) for n in counts]
    bias, error = (np.ravel([getattr(r, name) for r in results]) for name in ("bias", "stderr"))
    slope = (-1 / 8 / 64 + 17 / 32 / 64**2) / counts
    # SCAFFOLD's floor is -1.4e-4 here. What is left of it has the order σ⁴: a thousandth.
    assert (abs(bias - slope) < 4 * error + 0.01 * abs(slope) + 1.4e-7).all()
    assert np.polyfit(np.log(counts), np.log(-bias), 1)[0] == pytest.approx(-1, abs=0.05)
