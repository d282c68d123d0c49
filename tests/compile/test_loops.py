"""`Round.repeat` with several tensors: eager, and compiled as a loop."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from cases import sampled, uneven

import fedbias
from fedbias._engine import fusion
from fedbias._engine.compile import graphs, tracing
from fedbias._engine.compile.outcomes import Declined

STEPS = (1, 17, 3, 7, 2)
PATH = {"objective": uneven(), "step_size": 0.03, "chains": 11, "rounds": 4, "start": 0.4}
Pair = namedtuple("Pair", "theta velocity")


class Looped(fedbias.Algorithm):
    supports_unequal_steps = True

    def __init__(self, local):
        super().__init__()
        self.local = local

    def forward(self, state, round_):
        return {"x": round_.average(self.local(state["x"], round_))}


def momentum(x, round_):
    def body(value, step):
        theta, velocity = value
        velocity = 0.5 * velocity + round_.gradient(theta, step)
        return theta - round_.step_size * velocity, velocity

    return round_.repeat(body, (x, torch.zeros_like(x)))[0]


def named(x, round_):
    def body(value, step):
        velocity = 0.5 * value.velocity + round_.gradient(value.theta, step)
        return Pair(value.theta - round_.step_size * velocity, velocity)

    return round_.repeat(body, Pair(x, x.new_zeros(()))).theta  # the velocity grows an axis


def mixed(x, round_):
    """Carries a matrix and a whole number, and returns its keys in another order."""

    def body(value, step):
        theta, (outer, count) = value["theta"], value["sums"]
        gradient = round_.gradient(theta, step)
        outer = outer + gradient[:, :, None] * gradient[:, None, :]
        scale = 1 + outer.diagonal(0, 1, 2) / (count + 1)
        return {"sums": [outer, count + 1], "theta": theta - round_.step_size * gradient / scale}

    sums = torch.zeros(1, len(x), len(x), dtype=x.dtype), torch.tensor(0)
    return round_.repeat(body, {"theta": x, "sums": sums})["theta"]


def relayed(x, round_):
    """The last value is shared by the chains until the third step; the first is never read."""

    def body(value, step):
        _, first, second, third = value
        return ones, round_.gradient(x, step), first, (second + third) / 2

    ones = torch.ones(5, len(x), dtype=x.dtype)
    last = round_.repeat(body, (ones, 0 * ones, 0 * ones, 0 * ones))
    return x - round_.step_size * (last[3] + last[1]) * last[0]


def drawing(x, round_):
    """Draws at each step, and changes a value in place."""

    def body(value, step):
        theta, error = value
        error += round_.gradient(theta, step) + round_.normal(theta.shape) / 9
        sent = error * round_.bernoulli(0.5, theta.shape)
        error -= sent
        return theta - round_.step_size * sent, error

    return round_.repeat(body, (x, 0 * round_.gradient(x, 0)))[0]


LOCAL = {f.__name__: f for f in (momentum, named, mixed, relayed, drawing)}


@pytest.mark.parametrize("local", [momentum, named])
def test_each_client_stops_after_its_own_steps(local):
    objective, x = PATH["objective"], torch.full((3,), 0.4, dtype=torch.float64)
    expected = 0
    for client, steps in enumerate(STEPS):
        theta, velocity = x, 0
        for _ in range(steps):
            velocity = 0.5 * velocity + objective(theta.expand(5, 3))[client]
            theta = theta - 0.03 * velocity
        expected += objective.weights[client] * theta
    path = fedbias.trajectory(
        **PATH, algorithm=Looped(local), local_steps=fedbias.PerClient(*STEPS), noise="none"
    )
    np.testing.assert_allclose(path[0, 1], expected, rtol=1e-13)


def assert_compiled_as_loops(local, count, steps, monkeypatch):
    loops, usual = [], tracing.trace

    def spy(*args):
        traced = usual(*args)
        loops.extend(part for part in traced.graph.modules() if isinstance(part, graphs.Loop))
        return traced

    monkeypatch.setattr(tracing, "trace", spy)
    settings = PATH | {"algorithm": Looped(local), "local_steps": steps}
    eager, fused = (fedbias.trajectory(**settings, compile=c) for c in (False, True))
    np.testing.assert_allclose(fused, eager, rtol=1e-12, atol=1e-14)
    assert [(loop.steps.stop, loop.carried > 1) for loop in loops] == [(17, True)] * count


@pytest.mark.slow_beyond(1)
@pytest.mark.parametrize("name", sampled(LOCAL, {"mixed", "drawing"}))
def test_the_native_loop_follows_the_eager_one(name, monkeypatch):
    monkeypatch.delattr(fusion, "_general")
    steps = 17 if name in ("relayed", "drawing") else fedbias.PerClient(*STEPS)
    assert_compiled_as_loops(LOCAL[name], 1, steps, monkeypatch)


@pytest.mark.study
def test_torch_compiles_loops_follow_the_eager_ones(monkeypatch):
    monkeypatch.setattr(fusion, "_native", lambda *_: Declined("the test wants torch.compile"))
    assert_compiled_as_loops(
        lambda *given: (mixed(*given) + relayed(*given)) / 2, 2, 17, monkeypatch
    )


@pytest.mark.parametrize(
    ("start", "body", "words"),
    [
        (lambda x: (x, 0.0), lambda v, _: v, "carries tensors, in tuples or dicts, and not 0.0"),
        (lambda x: (x, x), lambda v, _: v[0], "given 2 values, and returned one tensor"),
        (lambda x: {"a": x}, lambda v, _: {"b": v["a"]}, r"returned a dict with the keys \['b'\]"),
        (lambda x: x, lambda v, _: None, "given one tensor, and returned None"),
    ],
)
def test_a_value_that_cannot_be_carried_is_named(start, body, words):
    with pytest.raises(fedbias.PluginError, match=words):
        fedbias.trajectory(algorithm=Looped(lambda x, round_: round_.repeat(body, start(x))))
