import pytest
import torch

from fedbias._engine.compile.proof import confirm, prove
from fedbias._engine.compile.toolchain import KernelError


def rounds(step, other=lambda v: v):
    def run(state):
        x, v = step(state["x"]), other(state["v"])
        return {"x": x, "v": v}, {"x": x.square()}

    return run


def start(chains, size=0.01):
    generator = torch.Generator().manual_seed(1)
    x = size * torch.randn(2, chains, 5, dtype=torch.float64, generator=generator)
    return {"x": x, "v": x.new_zeros(2, chains, 4, 5)}


@pytest.mark.parametrize("chains", [1, 7])
@pytest.mark.parametrize("bound", [0.3, 20])
def test_a_kernel_that_is_right_only_near_the_chains_fails(chains, bound):
    with pytest.raises(KernelError, match="'x' differs from the eager one, far from"):
        prove(rounds(lambda x: x.clamp(-bound, bound) / 2), rounds(lambda x: x / 2), start(chains))


def test_an_entry_that_must_stay_positive_is_proven_far_away_too():
    right, wrong = (
        rounds(torch.sin, lambda v, top=top: v.clamp(max=top).sqrt()) for top in (99, 9)
    )
    with pytest.raises(KernelError, match="'v' differs"):
        prove(wrong, right, start(3))


@pytest.mark.parametrize("size", [1e-9, 1, 1e9])
def test_a_small_error_fails_and_round_off_passes_at_any_scale(size):
    eager = rounds(lambda x: 0.9 * x)
    prove(rounds(lambda x: x - x / 10), eager, start(3, size))
    with pytest.raises(KernelError, match="differs from the eager one: "):
        prove(rounds(lambda x: 0.900001 * x), eager, start(3, size))


def test_a_wrong_constant_is_caught_even_in_an_entry_that_starts_at_zero():
    eager = rounds(torch.sin, lambda v: 0.9 * v + 1)
    confirm(eager, eager, start(3))
    with pytest.raises(KernelError, match="'v' differs"):
        confirm(rounds(torch.sin, lambda v: 0.8 * v + 1), eager, start(3))


def test_a_nan_that_eager_rounds_do_not_have_fails():
    with pytest.raises(KernelError, match="nan for"):
        prove(rounds(lambda x: x.sqrt().square()), rounds(torch.abs), start(3))


def test_round_off_that_a_round_magnifies_far_away_passes():
    def wild(factor):
        return rounds(lambda x: (factor(x) ** 7).sin())

    prove(wild(lambda x: x / 3), wild(lambda x: x * (1 / 3)), start(7))


def test_states_that_the_round_refuses_are_not_held_against_it():
    table = torch.zeros(3, dtype=torch.float64)
    indexed = rounds(torch.sin, lambda v: table[v.long()])
    prove(indexed, indexed, start(7))
    with pytest.raises(KernelError):
        prove(rounds(torch.tan, lambda v: table[v.long()]), indexed, start(7))
