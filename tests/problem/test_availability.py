"""Clients that come independently."""

import numpy as np
import pandas as pd
import pytest
import torch
from cases import toy
from plugin_problems import CLIENTS, DIM, assert_mean, assert_within, curved

import fedbias
from fedbias import Availability, algorithms
from fedbias._base.settings import FederationSettings
from fedbias._contracts.registry import label
from fedbias._model.resolve import resolve
from fedbias._model.round.inputs import PARTICIPANTS, at
from fedbias._model.round.preflight import prepare

TWO = {"algorithm": "fedavg", "objective": toy(), "step_size": 0.1, "local_steps": 1}
EVERY = [getattr(algorithms, name)() for name in algorithms.__all__] + [
    algorithms.FedAvg(server_momentum=0.5),
    algorithms.CompressedFedAvg(error_feedback=True),
    algorithms.Mime(0.5),
]


@pytest.mark.parametrize("noise", ["none", "rademacher"])
def test_the_mean_of_two_clients_leans_to_the_one_that_comes_more(noise):
    # The first comes alone with chance 0.63, the second with 0.03, and both with 0.27. So the mean
    # solves (0.63 + 0.135) x + (0.03 + 0.135) · 3 (x − 4) = 0.
    result = fedbias.run(**TWO, noise=noise, participation=Availability([0.9, 0.3]), atol=0.02)
    assert_within(result.optimum, 3, 1e-12)
    assert result.stderr < 0.02
    assert_within(result.mean, 11 / 7, 4 * result.stderr + 1e-12)


def test_clients_come_independently_of_each_other_and_of_the_last_round():
    class Attendance(fedbias.Algorithm):
        supports_partial_participation = True

        def forward(self, state, round_):
            return {"x": state["x"] + round_.present[:, 0]}

    chances = np.array([0.7, 0.2, 0.0, 0.5])
    paths = fedbias.trajectory(
        algorithm=Attendance(),
        objective=curved(clients=4, dim=4),
        step_size=0.1,
        participation=Availability(chances),
        chains=2000,
        rounds=3,
    )
    came = np.diff(paths, axis=1).round()  # (chains, rounds, clients)
    assert_mean(came.mean(1), chances)
    assert_mean(came[:, 0, 0] * came[:, 0, 3], 0.7 * 0.5)
    assert_mean(came[:, 0] * came[:, 1], chances**2)


@pytest.mark.parametrize(
    "algorithm", [each for each in EVERY if each.supports_partial_participation], ids=label
)
def test_a_round_to_which_nobody_comes_changes_nothing(algorithm):
    problem = {"algorithm": algorithm, "objective": curved(), "noise": "gaussian"}
    federation = resolve(FederationSettings(**problem, participation=Availability(0.5)))
    x = torch.ones(DIM, dtype=torch.float64)
    dynamics = prepare(federation, 0.1, x)
    inputs = at(dynamics.probe(0, 1), 0)
    everyone, nobody = (inputs | {PARTICIPANTS: x.new_full((CLIENTS,), n)} for n in (1, 0))
    state = dynamics.advance(dynamics.init(x), everyone)
    assert all(value.any() for value in state.values()), "a state of zeros would hide a decay"
    torch.testing.assert_close(dynamics.advance(state, nobody), state, rtol=0, atol=0)


def test_clients_that_always_come_are_all_clients():
    problem = TWO | {"algorithm": "proxskip", "noise": "gaussian", "rounds": 5}
    always = fedbias.trajectory(**problem, participation=Availability(1))
    np.testing.assert_array_equal(always, fedbias.trajectory(**problem))


@pytest.mark.parametrize(
    ("chances", "changes", "words"),
    [
        (1.5, {}, "from 0 to 1, not 1.5"),
        ([0.5, -0.1], {}, "from 0 to 1, not -0.1"),
        ([0.5, np.nan], {}, "Availability's chances"),
        ("often", {}, "Availability's chances"),
        ([0, 0], {}, "no client would ever come"),
        ([], {}, "Availability"),
        ([[0.5, 0.5]], {}, "one chance, or one for each client"),
        ([0.5] * 3, {}, "Availability lists 3"),
        (pd.Series([0.3, 0.9], index=[1, 0]), {}, "without labels"),
        (0.5, {"sampling": "weighted"}, "Availability does not"),
        (0.5, {"algorithm": "proxskip"}, "participation"),
        ([0, 0.5], {"objective": toy([1, 0])}, "weight"),
    ],
)
def test_bad_input_is_named(chances, changes, words):
    with pytest.raises(fedbias.FedbiasError, match=words):
        fedbias.trajectory(**TWO | changes, participation=Availability(chances), rounds=1)
