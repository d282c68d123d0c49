import numpy as np
import pytest
import torch
from fedbias.objectives import FromGradient

import fedbias
from fedbias._engine.compile.proof import confirm, prove


def rounds(step, other=lambda v: v):
    def run(state):
        x, v = step(state["x"]), other(state["v"])
        return {"x": x, "v": v}, {"x": x.square()}

    return run


def halve(x):
    return x / 2


def start(chains, size=0.01):
    generator = torch.Generator().manual_seed(1)
    x = size * torch.randn(2, chains, 5, dtype=torch.float64, generator=generator)
    return {"x": x, "v": x.new_zeros(2, chains, 4, 5)}


@pytest.mark.parametrize("chains", [1, 7])
@pytest.mark.parametrize("bound", [0.3, 20])
def test_a_kernel_that_is_right_only_near_the_chains_fails(chains, bound):
    flaw = prove(rounds(lambda x: x.clamp(-bound, bound) / 2), rounds(halve), start(chains))
    assert "'x' differs from the eager one, far from" in flaw.reason


def test_an_entry_that_must_stay_positive_is_proven_far_away_too():
    right, wrong = (
        rounds(torch.sin, lambda v, top=top: v.clamp(max=top).sqrt()) for top in (99, 9)
    )
    assert "'v' differs" in prove(wrong, right, start(3)).reason


@pytest.mark.parametrize("size", [1e-9, 1, 1e9])
def test_a_small_error_fails_and_round_off_passes_at_any_scale(size):
    eager = rounds(lambda x: 0.9 * x)
    assert prove(rounds(lambda x: x - x / 10), eager, start(3, size)) is None
    assert "eager one: " in prove(rounds(lambda x: 0.900001 * x), eager, start(3, size)).reason


def test_a_wrong_constant_is_caught_even_in_an_entry_that_starts_at_zero():
    eager = rounds(torch.sin, lambda v: 0.9 * v + 1)
    assert confirm(eager, eager, start(3)) is None
    assert (
        "'v' differs" in confirm(rounds(torch.sin, lambda v: 0.8 * v + 1), eager, start(3)).reason
    )


def test_a_nan_that_eager_rounds_do_not_have_fails():
    flaw = prove(rounds(lambda x: x.sqrt().square()), rounds(torch.abs), start(3))
    assert "nan for" in flaw.reason


def test_round_off_that_a_round_magnifies_far_away_passes():
    def wild(factor):
        return rounds(lambda x: (factor(x) ** 7).sin())

    assert prove(wild(lambda x: x / 3), wild(lambda x: x * (1 / 3)), start(7)) is None


def test_states_that_the_round_refuses_are_not_held_against_it():
    table = torch.zeros(3, dtype=torch.float64)
    indexed = rounds(torch.sin, lambda v: table[v.long()])
    assert prove(indexed, indexed, start(7)) is None
    assert prove(rounds(torch.tan, lambda v: table[v.long()]), indexed, start(7)).of_round


def cancelling(*shape):
    """Terms of about 1 whose sums along the first axis are round-off."""
    terms = fedbias.Stream(0).normal(shape)
    return terms - terms.mean(0)


TERMS = cancelling(40, 5)
ROWS = torch.zeros(40, dtype=torch.int64)
SUMS = {
    "sum": lambda terms: terms.sum(0),
    "product": lambda terms: terms.new_ones(1, 40) @ terms,
    "index_add": lambda terms: terms.new_zeros(1, 5).index_add(0, ROWS, terms),
    "in place": lambda terms: terms.new_zeros(1, 5).index_put_((ROWS,), terms, accumulate=True),
    "single precision": lambda terms: terms.float().sum(0),
}


@pytest.mark.parametrize("size", [1e-9, 1e9])
@pytest.mark.parametrize("name", SUMS)
def test_the_tolerance_follows_the_terms_of_a_sum(name, size):
    def adding(terms):
        return rounds(lambda x: x / 2 + SUMS[name](size * terms))

    eager, state = adding(TERMS), start(3, size=0)
    assert not torch.equal(eager(state)[0]["x"], adding(TERMS.flip(0))(state)[0]["x"])
    assert prove(adding(TERMS.flip(0)), eager, state) is None
    error = 1e-4 if name == "single precision" else 1e-10
    assert "'x' differs" in confirm(adding(TERMS + error), eager, state).reason


def test_a_count_is_not_taken_for_a_rounded_sum():
    def counting(factor):
        return rounds(lambda x: torch.where(torch.ones_like(x).sum() == x.numel(), factor * x, 0))

    assert confirm(counting(0.5), counting(0.9), start(3)).of_round


def test_clients_whose_gradients_cancel_at_the_start_are_compiled():
    pulls = cancelling(37, 3)
    settings = {"objective": FromGradient(lambda x: x - pulls, 3, clients=37), "noise": "none"}
    settings |= {"algorithm": "fedavg", "step_size": 0.1, "start": 0.0, "local_steps": 2}
    np.testing.assert_allclose(fedbias.trajectory(**settings, compile=True), 0, atol=1e-15)
