"""Runs that get no kernel repeat a recording of the eager round."""

import logging

import numpy as np
import pytest
import torch
from cases import uneven
from fedbias.objectives import FromLoss
from job_support import logistic
from kernel_cases import EXACT, ROUNDED, alone, operands, random_graph

import fedbias
from fedbias._engine import stepper
from fedbias._engine.compile import shortcut

ROUNDS = 30


class Counted(fedbias.algorithms.Scaffold):
    calls = 0

    def forward(self, state, round_):
        Counted.calls += 1
        return super().forward(state, round_)


@pytest.fixture
def no_compiler(monkeypatch):
    """Make every run seem worth compiling, on a machine that cannot."""
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(stepper.Stepper, "saving", lambda *_: 1e9)


PROBLEMS = {
    "scaffold": {"objective": uneven(), "local_steps": 3},
    "rows changed in place": {"clients": 500, "participation": 3},
    "minibatches": {"objective": logistic(), "algorithm": "fedadam"},
    "autograd": {"objective": FromLoss(lambda x: (x - 1).cosh().sum(-1), 3), "noise": "gaussian"},
    "own draws": {"algorithm": "compressed_fedavg", "participation": fedbias.Availability(0.5)},
    "memory": {"noise": "autoregressive", "algorithm": "fedmedian"},
}


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.usefixtures("no_compiler")
def test_a_recording_gives_the_same_bits(name, caplog):
    settings = PROBLEMS[name] | {"step_size": 0.05, "chains": 7, "rounds": ROUNDS, "start": 0.4}
    caplog.set_level(logging.INFO, shortcut.__name__)
    with pytest.warns(fedbias.FallbackWarning, match="compiler"):
        quick = fedbias.trajectory(**settings)
    np.testing.assert_array_equal(quick, fedbias.trajectory(**settings, compile=False))
    assert not caplog.records


@pytest.mark.usefixtures("no_compiler")
@pytest.mark.filterwarnings("ignore::fedbias.FallbackWarning")
@pytest.mark.slow
def test_plugins_are_called_in_every_round_only_with_compile_false():
    calls, results = [], []
    for compile in ("auto", False):
        Counted.calls = 0
        results.append(fedbias.run(algorithm=Counted(), rounds=400, chains=4, compile=compile))
        calls.append(Counted.calls)
    assert calls[1] - calls[0] > 400
    np.testing.assert_array_equal(results[0].per_chain, results[1].per_chain)


def both_ways(round_, state, block):
    """Return the outcomes of the recorded rounds, or None, and of the eager ones."""
    rounds = range(len(next(iter(block.values()))))
    before = {key: value.clone() for key, value in state.items()}
    quick = shortcut.Shortcut().run(round_, state, block, rounds)
    torch.testing.assert_close(state, before, rtol=0, atol=0)
    return quick, shortcut.eagerly(round_, before, block, rounds)


def assert_same(quick, eager):
    torch.testing.assert_close(quick, eager, rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
def test_every_operation_is_repeated_with_its_bits():
    cases = [alone(name) for name in EXACT | ROUNDED] + [random_graph(k)[1] for k in range(60)]
    block = dict(zip("xyijm", operands(0, ROUNDS), strict=True))
    first = [value[0] for value in block.values()]

    def round_(state, inputs):
        return {str(k): case(*inputs.values())[None, None] for k, case in enumerate(cases)}, {}

    state = {str(k): torch.zeros_like(case(*first))[None, None] for k, case in enumerate(cases)}
    quick = shortcut.Shortcut()
    assert quick.run(round_, state, block, range(ROUNDS))
    for rounds in (range(k, k + 1) for k in range(1, ROUNDS, 3)):
        got = quick.run(round_, state, block, rounds)[0]
        wanted = shortcut.eagerly(round_, state, block, rounds)[0]
        assert_same(got, wanted)
        for key, value in wanted.items():
            assert ((got[key].signbit() == value.signbit()) | value.isnan()).all()


def counted(x, y, push):
    total = torch.zeros_like(x)
    before = total + 1
    total += push
    return before + (total + 1) * y, torch.zeros_like(x).add_(x).tanh()


def copied(x, y, push):
    kept, once = x.clone(), x * 1.0
    doubled = x * 2
    x += push
    return x * 2 - doubled + kept, once


def literal(x, y, push):
    total = torch.tensor([1.0, 2.0, 3.0], dtype=x.dtype)
    total[1:] *= push[1:]
    return total + x.T.reshape(-1)[:3] + y, (push * 0.0).copysign(push * -0.0).atan2(-x.abs())


TRAPS = {
    "entries change places": lambda x, y, push: (y, x),
    "an entry is turned round": lambda x, y, push: (x.T, (x + push).T),
    "equal constants, of which one changes": counted,
    "copies of an entry that changes": copied,
    "constants from Python": literal,
    "a copy of a part": lambda x, y, push: ((x + push)[1].clone()[1:2] + y, (y * push)[2] * 1 + x),
}


@pytest.mark.parametrize("name", TRAPS)
def test_what_only_looks_constant_or_repeated_is_computed(name):
    def round_(state, inputs):
        x, y = TRAPS[name](state["x"], state["y"], inputs["push"])
        return {"x": x, "y": y}, {"sum": x - y}

    x, y, push = (fedbias.Stream(k).normal((n, 3)) for k, n in enumerate((3, 3, ROUNDS + 1)))
    assert_same(*both_ways(round_, {"x": x, "y": y}, {"push": push}))


@pytest.mark.parametrize("read", [float, lambda push: push.expand(3)[push.expand(3) > 9].sum()])
def test_a_round_that_reads_a_value_is_not_recorded(read):
    def round_(state, inputs):
        return {"x": state["x"] + read(inputs["push"])}, {}

    assert both_ways(round_, {"x": torch.zeros(2)}, {"push": torch.arange(20.0)})[0] is None


def test_sums_in_an_order_that_changes_are_recorded():
    terms = fedbias.Stream(0).normal((40, 3))
    terms, generator = terms - terms.mean(0), torch.Generator().manual_seed(0)

    def round_(state, inputs):
        order = torch.randperm(40, generator=generator)  # as on a GPU
        total = terms.new_zeros(1, 3).index_add(0, 0 * order, (inputs["push"] * terms)[order])
        return {"x": state["x"] / 2 + total[0]}, {}

    quick, eager = both_ways(round_, {"x": terms.new_zeros(1, 1, 3)}, {"push": torch.ones(ROUNDS)})
    torch.testing.assert_close(quick, eager, rtol=0, atol=1e-13)


def test_a_state_that_was_handed_out_is_changed_only_when_it_is_given_up():
    def round_(state, inputs):
        return {"x": state["x"] + inputs["push"]}, {}

    quick, block, rounds = shortcut.Shortcut(), {"push": torch.ones(ROUNDS)}, range(ROUNDS)
    one, other = (
        quick.run(round_, {"x": torch.tensor([x])}, block, rounds, overwrite=True)[0]
        for x in (0.0, 1.0)
    )
    later = quick.run(round_, other, block, rounds)[0]
    assert [float(s["x"]) for s in (one, other, later)] == [ROUNDS, ROUNDS + 1, 2 * ROUNDS + 1]
