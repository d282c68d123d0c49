"""What the built-in plugins refuse, and in which words."""

import numpy as np
import pytest
import torch
from fedbias.algorithms import DecentralizedSGD, FedAvg, FedDyn, FedProx, GradientTracking, Scaffold
from fedbias.noise import Autoregressive, Gaussian, Minibatch, Multiplicative, TwoPoint, Uniform
from fedbias.objectives import (
    FromGradient,
    FromLoss,
    LeastSquares,
    LogCosh,
    Logistic,
    MultiLogCosh,
    Poisson,
    Quadratic,
)
from plugin_problems import clinics, toy

import fedbias
from fedbias import PerClient, run

NAN, TWO = float("nan"), [[[1]], [[3]]]


def on_toy(**settings):
    return run(**toy() | settings)


def fit(kind=Logistic, changes=None, **options):
    roles = {"client": "site", "target": "ill", "features": "age,dose"}
    return kind(clinics().assign(**changes or {}), **roles | options)


def with_word(table):
    return table["age"].astype(object).mask(table.index == 17, "old")


WRONG_VALUE = [
    (lambda: run(algorithm="scafold"), "did you mean 'scaffold'"),
    (lambda: run(objective="logcos"), "did you mean 'logcosh'"),
    (lambda: run(noise="gausian"), "did you mean 'gaussian'"),
    (lambda: FedAvg(server_step_size=0), "server_step_size must be positive"),
    (lambda: FedAvg(server_momentum=1), "server_momentum must be below 1"),
    (lambda: FedAvg(server_momentum=-0.1), "server_momentum must be zero or positive"),
    (lambda: FedProx(-1), "mu must be zero or positive"),
    (lambda: FedProx(NAN), "mu must be finite"),
    (lambda: FedDyn(0), "alpha must be positive"),
    (lambda: Scaffold(option=3), "option must be 1 or 2"),
    (lambda: Scaffold(option=0), "option must be 1 or 2"),
    (lambda: DecentralizedSGD("rign"), "did you mean 'ring'"),
    (lambda: DecentralizedSGD([[0.5, 0.5]]), "must be square"),
    (lambda: DecentralizedSGD([[0.5, 0.4], [0.5, 0.6]]), "not doubly stochastic: row"),
    (lambda: DecentralizedSGD([[0.5, 0.5], [0.2, 0.8]]), "not doubly stochastic: column"),
    (lambda: GradientTracking([[1.5, -0.5], [-0.5, 1.5]]), "negative entry"),
    (lambda: GradientTracking(np.kron(np.eye(2), np.full((2, 2), 0.5))), "not connected.* 2 gro"),
    (lambda: run(algorithm=DecentralizedSGD("torus"), clients=7), "torus.* 7 "),
    (lambda: on_toy(algorithm=DecentralizedSGD(np.full((4, 4), 0.25))), "2 clients.*4 clients"),
    (lambda: on_toy(algorithm="gradient_tracking", participation=1), "not support partial"),
    (lambda: on_toy(algorithm="decentralized_sgd", local_steps=PerClient(1, 4)), "not support un"),
    (lambda: on_toy(participation=0), "participation must be"),
    (lambda: on_toy(participation=3), "participation must be between 1 and clients=2"),
    (lambda: on_toy(participation=1, sampling="weigted"), "did you mean 'weighted'"),
    (lambda: on_toy(local_steps=PerClient(1, 0)), "local_steps must be at least 1"),
    (lambda: on_toy(local_steps=PerClient(1, 2, 3)), "2 clients.*local_steps lists 3"),
    (lambda: on_toy(clients=5), "clients=5, but the objective has 2"),
    (lambda: Gaussian(-1), "sigma must be zero or positive"),
    (lambda: Gaussian(2, covariance=[[1]]), "either sigma or covariance"),
    (lambda: Uniform(covariance=[[1, 2], [2, 1]]), "positive semi-definite.*eigenvalue -1"),
    (lambda: Uniform(covariance=[[1, 0.5], [0, 1]]), "symmetric"),
    (lambda: Gaussian(covariance=[1, 2]), r"covariance must be \(dim, dim\)"),
    (lambda: on_toy(noise=Gaussian(covariance=np.eye(2))), "2 by 2, but the objective has dim=1"),
    (lambda: on_toy(noise=Gaussian(covariance=np.ones((3, 1, 1)))), "the noise has 3 clients"),
    (lambda: TwoPoint(0), "p must lie strictly between 0 and 1"),
    (lambda: TwoPoint(1), "p must lie strictly between 0 and 1"),
    (lambda: Autoregressive(1), "rho must lie strictly between -1 and 1"),
    (lambda: Autoregressive(-1), "rho must lie strictly between -1 and 1"),
    (lambda: Autoregressive(NAN), "rho must be finite"),
    (lambda: Multiplicative(-1), "scale must be zero or positive"),
    (lambda: Minibatch(0), "size must be at least 1"),
    (lambda: Minibatch(2.5), "size must be a whole number"),
    (lambda: run(noise="minibatch"), "rows of data.*LogCosh is not"),
    (lambda: LogCosh(NAN), "weight must be finite"),
    (lambda: Quadratic(TWO, weights=[1, -1]), "weights must not be negative"),
    (lambda: Quadratic(TWO, weights=[1, 2, 3]), "weights must hold one number for each of the 2"),
    (lambda: Quadratic(TWO, weights=[0, 0]), "weights must not all be zero"),
    (lambda: Quadratic(TWO, [[0], [1], [2]]), "hessian has 2 and minimizer has 3"),
    (lambda: Quadratic(TWO, [0, 4]), r"minimizer must be \(1,\) or \(clients, 1\)"),
    (lambda: Quadratic([1, 3]), r"hessian must be \(dim, dim\)"),
    (lambda: Quadratic([[1, 2], [0, 1]]), "symmetric; LinearSystem"),
    (lambda: Quadratic([[1, 2], [0]]), "hessian is ragged"),
    (lambda: Quadratic([[NAN]]), "hessian must be finite"),
    (lambda: MultiLogCosh(weight=[[0.1]]), "weight must be a number, or one"),
    (lambda: run(objective=Quadratic(-1)), "no minimiser"),
    (lambda: run(objective=Quadratic([[1, 1], [1, 1]])), "no unique minimiser"),
    (lambda: run(objective=FromGradient(torch.exp, 1)), "no (unique )?minimiser"),
    (lambda: run(objective=FromLoss(lambda theta: theta.sum(-1), 2)), "no minimiser"),
    (
        lambda: run(objective=FromGradient(lambda theta: theta.sum(-1), 3)),
        r"\(32, 3\), not.*\(32,\)",
    ),
    (lambda: run(objective=FromLoss(torch.square, 3)), r"one loss per client.*\(32, 3\)"),
    (lambda: run(objective=FromLoss(lambda theta: theta.square().sum(), 3)), "one loss per client"),
    (lambda: FromGradient(torch.sinh, 0), "dim must be at least 1"),
    (lambda: fit(l2=-1), "l2 must be zero or positive"),
    (lambda: fit(weights="row"), "did you mean 'rows'"),
    (lambda: fit(weights=[1, 2]), "each of the 4 clients"),
    (lambda: fit(features="age,doze"), "did you mean 'dose'"),
    (lambda: fit(changes={"ill": np.resize([0, 1, 2], 300)}), "'ill'.*positive"),
    (lambda: fit(changes={"ill": 1}, l2=0.1), "'ill'"),
    (lambda: fit(changes={"dose": 2.0}), "'dose'.*(constant|same)"),
    (lambda: fit(changes={"age": with_word}), "'old'.*1[78]|1[78].*'old'"),
    (lambda: fit(Poisson, {"ill": np.resize([2, -1], 300)}), "negative"),
    (lambda: fit(Poisson, {"ill": 0}, l2=0.1), "'ill'"),
    (lambda: fit(Poisson, {"years": 0.0}, exposure="years"), "'years'.*positive|positive.*'years'"),
    (lambda: fit(LeastSquares, exposure="years"), "exposure"),
    (lambda: Logistic(fedbias.data.read(clinics(), client="site", target="ill")), "'binary'"),
]
WRONG_TYPE = [
    (lambda: FedProx("1"), "mu must be a number"),
    (lambda: Scaffold(server_step_size=None), "server_step_size must be a number"),
    (lambda: Gaussian([1, 2]), "sigma must be a number"),
    (lambda: Minibatch(True), "size must be a number"),
    (lambda: Quadratic("steep"), "hessian must be a rectangular array"),
    (lambda: FromLoss("loss", 1), "fn must be a function"),
    (lambda: on_toy(local_steps=[1, 4]), "PerClient"),
    (lambda: fit(feature="age"), "did you mean 'features'"),
    (lambda: fit(L2=0.1), "did you mean 'l2'"),
]


@pytest.mark.parametrize(
    ("call", "words", "kind"),
    [
        pytest.param(call, words, kind, id=words)
        for kind, cases in ((ValueError, WRONG_VALUE), (TypeError, WRONG_TYPE))
        for call, words in cases
    ],
)
def test_a_refusal_names_its_cause(call, words, kind):
    with pytest.raises(fedbias.FedbiasError, match=words) as error:
        call()
    assert isinstance(error.value, kind)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("name", ["logistic", "least_squares", "poisson", "from_loss"])
def test_an_objective_that_needs_arguments_says_so(name):
    with pytest.raises(fedbias.FedbiasError, match=r"data|fn"):
        run(objective=name)


def test_a_mixing_matrix_in_single_precision_is_accepted():
    matrix, settings = torch.full((3, 3), 1 / 3), {"clients": 3, "local_steps": 4}
    rounded = fedbias.predict(algorithm=GradientTracking(matrix), **settings)
    np.testing.assert_allclose(rounded.bias, fedbias.predict(**settings).bias, rtol=1e-6)
