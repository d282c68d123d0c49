"""Exact laws, against published formulas and against `expand`."""

import numpy as np
import pytest
import sympy
from fedbias.objectives import FromGradient, Quadratic
from linear_methods import (
    ElasticAveraging,
    Extragradient,
    FedACG,
    LateWeights,
    LeaveOneOut,
    ScaffoldM,
)

import fedbias
from fedbias import algorithms as built_in

H, N, a, tau, sigma, gamma, cov = sympy.symbols("H N a tau sigma gamma cov")
eta, beta, mu = sympy.symbols("server_step_size server_momentum mu")
ORDERS = ((1, 1), (2, 0), (2, 1))


def same(found, expected):
    return not found.atoms(sympy.Float) and sympy.cancel(found - expected) == 0


def test_scaffold_is_the_papers_theorem():
    law = fedbias.derive("scaffold")
    assert law.coefficient(1, 1) == -tau * sigma**2 / (4 * a**2)
    assert law.coefficient(2) == -tau * sigma**2 * (H - 1) * (5 * H - 1) / (12 * H * a)
    assert law.drift == law.coefficient(1) == law.coefficient(0, 1) == 0
    assert same(law.expression, sum(law.coefficient(j, k) * gamma**j / N**k for j, k in ORDERS))


# Coefficients over τσ², which a separate program derived.
REFERENCE = {
    "scaffold": (
        -eta / (4 * a**2),
        -(H - 1) * (5 * H - 1) / (12 * H * a),
        (4 * H**2 - 6 * H + 2 + 9 * eta * H * (H - 1) - 3 * eta**2 * H**2) / (24 * H * a),
    ),
    "fedavg": (
        -eta / (4 * a**2 * (1 - beta)),
        -(H - 1) / (4 * a),
        eta * (3 * (H - 1) * (1 + beta) - eta * H) / (8 * a * (1 - beta**2)),
    ),
    "fedprox": (
        -1 / (4 * a**2),
        -(H - 1) / (4 * a),
        ((2 * H - 3) * a + (H - 1) * mu) / (8 * a**2),
    ),
}


@pytest.mark.parametrize("name", REFERENCE)
def test_the_reference_laws_come_out(name):
    symbols = sorted(s.name for s in REFERENCE[name][2].free_symbols - {H, a})
    law = fedbias.derive(name, symbols=symbols)
    for orders, expected in zip(ORDERS, REFERENCE[name], strict=True):
        assert same(law.coefficient(*orders), tau * sigma**2 * expected)
    assert same(law.drift, 0 if name == "scaffold" else gamma * (H - 1) * cov / (2 * a))


@pytest.mark.slow
def test_the_jackknife_has_no_floor():
    law = fedbias.derive("jackknife_scaffold", symbols=["server_step_size"], order=3)
    assert law.coefficient(2) == law.coefficient(3) == law.drift == 0
    assert law.coefficient(1, 1) == -eta * tau * sigma**2 / (4 * a**2)


SERVER = ("server_step_size", "server_momentum")
METHODS = {  # a class, the options that are symbols, and other options
    "fedavg": (built_in.FedAvg, SERVER, {}),
    "scaffold_m": (ScaffoldM, ["beta"], {}),
    "feddyn": (built_in.FedDyn, ["alpha"], {}),
    "fedacg": (FedACG, ["momentum", "penalty"], {}),
    "elastic": (ElasticAveraging, ["pull"], {}),
    "extragradient": (Extragradient, ["reach"], {}),
    "late_weights": (LateWeights, [], {}),
    "nesterov": (built_in.FedAvg, SERVER, {"nesterov": True}),
    "client_momentum": (built_in.FedAvg, ["client_momentum", *SERVER], {}),
    "decentralized": (built_in.DecentralizedSGD, [], {"topology": "complete"}),
    "tracking": (built_in.GradientTracking, [], {"topology": "complete"}),
    "fednova": (built_in.FedNova, [], {}),
    "fedprox": (built_in.FedProx, ["mu"], {}),
    "fedvarp": (built_in.FedVARP, ["server_step_size"], {}),
    "jackknife": (built_in.JackknifeScaffold, ["server_step_size"], {}),
    "mime": (built_in.Mime, ["momentum", "server_step_size"], {"extra_draws": 2}),
    "minibatch": (built_in.MinibatchSGD, [], {}),
    "scaffold": (built_in.Scaffold, ["server_step_size"], {}),
    "scaffold_1": (built_in.Scaffold, ["server_step_size"], {"option": 1}),
}


def cubic(curvature, third):
    return FromGradient(lambda x: curvature * x + third * x**2 / 2, 1)


@pytest.mark.slow
@pytest.mark.study_beyond(3)
@pytest.mark.parametrize("name", METHODS)
def test_a_law_agrees_with_expand_at_random_values(name):
    cls, symbols, fixed = METHODS[name]
    random = np.random.default_rng(list(name.encode()))
    options = {symbol: random.uniform(0.2, 0.7) for symbol in symbols}
    at = {key: random.uniform(0.6, 1.4) for key in ("a", "tau", "sigma", "cov")}
    at["H"] = steps = int(random.integers(2, 6))
    law = fedbias.derive(
        cls(**fixed, **dict.fromkeys(symbols, 0.5)),
        symbols=symbols,
        local_steps=steps if name == "client_momentum" else None,
    )
    values = {sympy.Symbol(key): value for key, value in (at | options).items()}
    method = {"algorithm": cls(**fixed, **options), "local_steps": steps}
    noise = fedbias.noise.Gaussian(at["sigma"])
    found = fedbias.expand(**method, objective=cubic(at["a"], at["tau"]), noise=noise)
    for orders in ((0, 0), (0, 1), (1, 0), *ORDERS):
        exact = float(law.coefficient(*orders).xreplace(values))
        assert found.coefficient(*orders)[0] == pytest.approx(exact, rel=1e-6, abs=1e-6)
        assert law.is_complete(*orders) == found.term(*orders).complete

    # Curvatures a ± 0.3, and gradients ± cov / 0.3 at the optimum, which is 0.
    curvatures, gradients = at["a"] + np.array([0.3, -0.3]), at["cov"] / np.array([0.3, -0.3])
    unlike = Quadratic(curvatures[:, None, None], (-gradients / curvatures)[:, None])
    drift = fedbias.expand(**method, objective=unlike, noise="none").coefficient(1)[0]
    assert drift == pytest.approx(float(law.drift.xreplace(values | {gamma: 1})), abs=1e-6)


@pytest.mark.slow
def test_a_round_that_counts_its_clients_has_higher_terms_in_them():
    law = fedbias.derive(LeaveOneOut(), local_steps=3)
    at = {"a": 1, "tau": 1, "sigma": 1}
    errors = []
    for clients in (8, 16):
        found = fedbias.expand(
            algorithm=LeaveOneOut(), objective=cubic(1, 1), clients=clients, local_steps=3
        )
        terms = (law.coefficient(2, k).subs(at) / clients**k for k in range(3))
        errors.append(found.coefficient(2)[0] - float(sum(terms)))
    assert errors[0] / errors[1] == pytest.approx(8, rel=0.1)  # what is left is of order 1/N³


def test_an_option_that_counts_can_be_a_symbol():
    law = fedbias.derive("mime", symbols=["extra_draws"], local_steps=2, order=1)
    assert law.coefficient(1, 1) == -tau * sigma**2 / (2 * a**2 * sympy.Symbol("extra_draws"))


def test_a_law_that_is_not_rational_in_the_steps_is_derived_at_a_number_of_them():
    with pytest.raises(fedbias.PredictionError, match=r"not rational in H.*local_steps"):
        fedbias.derive("fedavg", symbols=["client_momentum"])
    law = fedbias.derive(built_in.FedAvg(client_momentum=0.5), local_steps=2)
    # The two gradients have the weights 3/2 and 1, and only the second has a local spread.
    assert law.coefficient(2) == -tau * sigma**2 / (5 * a)
