"""`audit(model, ask)`: the distance, its bound, and the forms of a model."""

import copy
import itertools
import json
import math
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from scipy import special
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy

import fedbias


def quadratic(curvatures, optimum, dtype=np.float64, rotation=None):
    """Return `ask` for a loss that is 1 at the optimum."""
    matrix = np.diag(curvatures) if rotation is None else (rotation * curvatures) @ rotation.T
    matrix, optimum = matrix.astype(dtype), optimum.astype(dtype)

    def ask(x):
        gradient = matrix @ (x - optimum)
        return 1 + (x - optimum) @ gradient / 2, gradient

    return ask


def logistic(features, target, l2):
    def ask(x):
        score = features @ x
        loss = np.mean(np.logaddexp(0, score) - target * score) + l2 * x @ x / 2
        return loss, features.T @ (special.expit(score) - target) / len(score) + l2 * x

    return ask


def newton(features, target, l2):
    x, ask = np.zeros(features.shape[1]), logistic(features, target, l2)
    for _ in range(60):
        chance = special.expit(features @ x)
        hessian = (features.T * chance * (1 - chance)) @ features / len(target)
        x -= np.linalg.solve(hessian + l2 * np.eye(len(x)), ask(x)[1])
    return x


def asker(module, inputs, labels, decay):
    """Return `ask` as a torch user writes it."""
    module = copy.deepcopy(module).eval()

    def ask(state):
        module.load_state_dict(state)
        module.zero_grad()
        loss = cross_entropy(module(inputs), labels)
        loss = loss + decay / 2 * sum(p.square().sum() for p in module.parameters())
        loss.backward()
        return loss, {name: p.grad for name, p in module.named_parameters()}

    return ask


def flat(state):
    return torch.cat([each.double().flatten() for each in state.values()]).numpy()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_digits_to_one_percent_in_twenty_queries(dtype):
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    pixels = pixels[:, pixels.std(0) > 0]
    pixels = (pixels - pixels.mean(0)) / pixels.std(0, correction=0)
    owner, module = (labels - torch.arange(len(labels)) % 2) % 10, torch.nn.Linear(61, 10).double()
    sites = [asker(module, pixels[owner == c], labels[owner == c], 0.1) for c in range(10)]
    whole, shares = asker(module, pixels, labels, 0.1), owner.bincount() / len(owner)

    def descend(ask, state, steps, size):
        for _ in range(steps):
            state = {name: state[name] - size * g for name, g in ask(state)[1].items()}
        return state

    model = {name: torch.zeros_like(each) for name, each in module.state_dict().items()}
    optimum = descend(whole, model, 300, 0.8)
    assert np.linalg.norm(flat(optimum)) == pytest.approx(2.551007, abs=1e-6)
    for _ in range(40):  # FedAvg
        ends = [descend(site, model, 4, 0.2) for site in sites]
        model = {k: sum(w * end[k] for w, end in zip(shares, ends, strict=True)) for k in model}

    ask, calls = asker(module.to(dtype), pixels.to(dtype), labels, 0.1), []
    model = {name: each.to(dtype) for name, each in model.items()}
    audit = fedbias.audit(model, lambda x: calls.append(0) or ask(x))
    assert audit.converged
    assert audit.queries == len(calls) <= 20
    assert audit.norm == pytest.approx(np.linalg.norm(flat(model) - flat(optimum)), rel=1e-3)
    assert np.linalg.norm(flat(audit.corrected) - flat(optimum)) <= audit.error < 0.05 * audit.norm
    assert audit.excess_loss == pytest.approx(whole(model)[0].item() - 0.76990947, rel=1e-3)


def random_quadratic(rng, dtype):
    dim, decades = int(rng.choice([1, 2, 5, 20, 60])), rng.uniform(0, 8)
    spectra = [
        np.logspace(0, -decades, dim),
        np.linspace(1, 10**-decades, dim),
        10 ** -rng.choice([0, decades / 2, decades], dim),
        np.r_[rng.uniform(0.5, 1, dim - 1), 10**-decades],
    ]
    curvatures = spectra[rng.integers(4)] * 10 ** rng.uniform(-3, 3)
    optimum = (rng.normal(size=dim) * 10 ** rng.uniform(-2, 2)).astype(dtype)
    rotation = np.linalg.qr(rng.normal(size=(dim, dim)))[0]
    gap = rng.normal(size=dim) * np.abs(optimum).max() * 10 ** rng.uniform(-2, 1)
    # Training has removed the steep directions' part, so that little of the gap shows.
    gap *= np.exp(-rng.choice([0, 3, 30]) * curvatures / curvatures.max())
    model = (optimum + rotation @ gap).astype(dtype)
    return model, quadratic(curvatures, optimum, dtype, rotation), optimum


def random_logistic(rng, dtype):
    rows, dim = int(rng.choice([60, 400])), int(rng.choice([2, 6, 25]))
    features = rng.normal(size=(rows, dim)) + rng.choice([0, 3]) * rng.normal(size=(rows, 1))
    target = rng.random(rows) < special.expit(features @ rng.normal(size=dim) / dim)
    features *= 10 ** (rng.choice([0, 1, 2]) * rng.uniform(-1, 1, dim))
    l2 = 10 ** rng.uniform(-5, -1)
    optimum = newton(features, target, l2)
    model = optimum * (1 + rng.normal(size=dim) * 10 ** rng.uniform(-2, 1))
    return model.astype(dtype), logistic(features.astype(dtype), target, dtype(l2)), optimum


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [30, pytest.param(250, marks=pytest.mark.study)])
@pytest.mark.parametrize("thorough", [True, False])
def test_error_against_the_truth(thorough, seeds):
    problems, misses = (random_quadratic, random_logistic), []
    for problem, dtype, seed in itertools.product(problems, (np.float64, np.float32), range(seeds)):
        model, ask, optimum = problem(np.random.default_rng(seed), dtype)
        audit = fedbias.audit(model, ask, thorough=thorough)
        assert audit.reason in ("", "unfinished", "round-off"), seed
        assert audit.converged == math.isfinite(audit.error)
        if audit.converged:
            misses.append(np.linalg.norm(audit.corrected - optimum) > audit.error)
    print(f"{len(misses)} of {4 * seeds} converged, and {sum(misses)} of those missed.")
    assert len(misses) > 2 * seeds  # the rest are too flat for the precision or the queries
    # For twenty queries, one very flat direction among ordinary ones looks like none.
    assert np.mean(misses) <= (0 if thorough else 0.03)


def test_a_direction_whose_gradient_is_below_round_off_is_found():
    ask = quadratic(np.r_[np.linspace(0.5, 1, 9), 1e-9], np.ones(10), np.float32)
    audit = fedbias.audit(np.r_[np.zeros(9), 3].astype(np.float32), ask)
    assert (audit.reason, audit.error) == ("round-off", math.inf)


def test_equal_numbers_are_not_tied_and_whole_numbers_are_refused():
    def ask(x):
        return (x["a"] - 1) ** 2 + (x["b"] - 2) ** 2, {"a": 2 * x["a"] - 2, "b": 2 * x["b"] - 4}

    assert fedbias.audit({"a": 0.0, "b": 0.0}, ask).corrected == pytest.approx({"a": 1, "b": 2})
    with pytest.raises(fedbias.DataError, match="no floating-point entry"):
        fedbias.audit({"a": 0.0, "b": 0}, ask)


def test_a_search_that_is_cut_short_claims_no_distance():
    ask = quadratic(np.logspace(0, -6, 50), np.ones(50))
    audit = fedbias.audit(np.zeros(50), ask, queries=12)
    assert (audit.reason, audit.error, audit.queries) == ("unfinished", math.inf, 12)
    assert audit.excess_loss == pytest.approx(ask(np.zeros(50))[0] - ask(audit.corrected)[0])
    assert "is not known" in str(audit)


def test_separable_classes_never_converge():
    features = np.random.default_rng(0).normal(size=(40, 3))
    for start in (0.0, 5.0):
        audit = fedbias.audit(np.array([start, 0, 0]), logistic(features, features[:, 0] > 0, 0))
        assert (audit.converged, audit.error) == (False, math.inf)


def test_a_network_is_not_convex():
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2))
    inputs = torch.randn(70, 3)
    ask = asker(module, inputs, (inputs[:, 0] * inputs[:, 1] > 0).long(), 1e-3)
    audit = fedbias.audit(module.state_dict(), ask)
    assert (audit.reason, audit.error) == ("not convex", math.inf)
    fall = ask(module.state_dict())[0] - ask(audit.corrected)[0]
    assert audit.excess_loss == pytest.approx(fall.item(), rel=1e-5)
    assert audit.excess_loss > 0.1


def test_a_maximum_is_not_an_optimum():
    audit = fedbias.audit(np.zeros(2), lambda x: (np.cos(x).sum(), -np.sin(x)))
    assert audit.reason == "not convex"


@pytest.mark.parametrize("factor", [-1, 0.01, 100])
def test_a_gradient_of_another_loss(factor):
    ask = quadratic(np.array([1.0, 3.0]), np.ones(2))
    audit = fedbias.audit(np.zeros(2), lambda x: (ask(x)[0], factor * ask(x)[1]))
    assert (audit.reason, audit.error) == ("not convex", math.inf)


@pytest.mark.parametrize(("noise", "reason"), [(1e-9, ""), (0.02, "noisy"), (3, "noisy")])
def test_noise(noise, reason):
    rng, ask = np.random.default_rng(1), quadratic(np.linspace(0.2, 1, 7), np.ones(7))
    audit = fedbias.audit(
        np.zeros(7), lambda x: [a + noise * rng.normal(size=a.shape) for a in ask(x)]
    )
    assert audit.reason == reason
    assert np.linalg.norm(audit.corrected - 1) <= audit.error


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("gap", [0, 1e-6])
def test_a_model_at_the_optimum(dtype, gap):
    optimum = np.arange(1.0, 6)
    audit = fedbias.audit((optimum + gap).astype(dtype), quadratic(optimum, optimum, dtype))
    assert audit.converged
    assert audit.queries <= 20
    assert audit.norm < 1e-5


def test_a_step_into_overflow_is_taken_back():
    def ask(x):
        with np.errstate(over="ignore"):
            return (np.exp(x) - 1e4 * x).sum(), np.exp(x) - 1e4

    assert fedbias.audit([-20.0], ask).corrected == pytest.approx(math.log(1e4))


def test_buffers_frozen_and_tied_entries_keep_their_form(tmp_path):
    weight = torch.zeros(2, 3)
    model = {"weight": weight, "mean": torch.ones(3), "count": torch.tensor(7), "tied": weight}
    model["frozen"] = torch.ones(4, dtype=torch.float64)

    def ask(x):
        assert [(k, v.dtype) for k, v in x.items()] == [(k, v.dtype) for k, v in model.items()]
        assert x["tied"].equal(x["weight"])
        gap = x["weight"].sub_(2)  # which must not harm the search
        return gap.square().sum() / 2, {"frozen": None, "weight": gap}

    audit = fedbias.audit(model, ask)
    assert not weight.any()
    assert audit.unflatten(audit.bias)["weight"] == pytest.approx(np.full((2, 3), -2))
    audit.save(tmp_path / "audit")
    for each in (audit, fedbias.load(tmp_path / "audit"), pickle.loads(pickle.dumps(audit))):
        assert str(each) == str(audit)
        expected = model | {"weight": weight + 2, "tied": weight + 2}
        torch.testing.assert_close(each.corrected, expected, check_dtype=each is audit)
    assert json.loads(json.dumps(audit.to_dict(), allow_nan=False))["converged"] is True


@pytest.mark.parametrize("model", [[0, 0], np.zeros((2, 1), np.float32), torch.zeros(2), 0.0])
def test_one_array(model):
    audit = fedbias.audit(model, lambda x: (((x - 3) ** 2).sum(), 2 * (x - 3)))
    assert torch.is_tensor(audit.corrected) == torch.is_tensor(model)
    assert np.asarray(audit.corrected) == pytest.approx(np.full(np.shape(model), 3))


def test_a_list_of_layers():
    def ask(x):
        return sum(((layer - 1) ** 2).sum() for layer in x), [2 * (layer - 1) for layer in x]

    audit = fedbias.audit([np.zeros((2, 3), np.float32), np.zeros(2, np.float32)], ask)
    assert [layer.dtype for layer in audit.corrected] == [np.float32] * 2
    assert audit.norm == pytest.approx(math.sqrt(8))


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (1.0, "must return a pair"),
        ((np.ones(2), {"w": np.ones(2)}), "one number"),
        ((1.0, {"w": np.ones(3)}), r"must have shape \(2,\)"),
        ((1.0, {"v": np.ones(2)}), "the entry 'v'"),
        ((1.0, np.ones(2)), "form"),
        ((1.0, {"w": None}), "no gradient"),
        ((math.nan, {"w": np.ones(2)}), "not finite"),
    ],
)
def test_answers_that_cannot_be_read(answer, words):
    with pytest.raises(fedbias.FedbiasError, match=words):
        fedbias.audit({"w": np.zeros(2)}, lambda _: answer)


@pytest.mark.slow
def test_memory_is_linear_in_a_million_parameters():
    curvatures = np.linspace(0.1, 1, 10**6)
    tracemalloc.start()
    audit = fedbias.audit(np.ones(10**6), lambda x: (x @ (curvatures * x) / 2, curvatures * x))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert audit.norm == pytest.approx(1000, rel=0.01)
    assert peak < 50 * curvatures.nbytes
