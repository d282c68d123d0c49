"""Leaving to torch what a kernel would not speed up."""

import pytest
import torch
from fedbias.objectives import FromGradient

import fedbias
from fedbias._engine import stepper
from fedbias._engine.compile import inductor, native

MATRIX = torch.eye(400, dtype=torch.float64)


class BuiltError(BaseException):
    """Stops a run at the moment when it would spend time on compiling."""


def builds(gradient, monkeypatch, **settings):
    def stop(*_):
        raise BuiltError

    monkeypatch.setattr(native, "code_of", stop)
    monkeypatch.setattr(inductor, "_compile", stop)
    monkeypatch.setattr(stepper.Stepper, "saving", lambda *_: 1e9)
    problem = {"objective": FromGradient(gradient, 400), "step_size": 0.1, "clients": 8}
    try:
        fedbias.trajectory(**problem, algorithm="fedavg", local_steps=1, rounds=1, **settings)
    except BuiltError:
        return True
    return False


def dense(x):
    return x @ MATRIX


@pytest.mark.parametrize(
    ("gradient", "settings", "expected"),
    [
        (dense, {"chains": 1}, False),
        (dense, {"chains": 1, "compile": True}, True),
        (lambda x: dense(x).tanh() + x.sin() + x / 3, {"chains": 8}, True),
        (lambda x: x.cummax(-1).values, {"chains": 8}, True),
        (lambda x: dense(dense(dense(x))).cummax(-1).values, {"chains": 64}, False),
        (lambda x: torch.fft.fft(x).real, {"chains": 8}, False),
    ],
    ids=["idle lanes", "asked for", "full lanes", "fusable", "mostly BLAS", "never fused"],
)
def test_auto_builds_nothing_that_would_gain_little(gradient, settings, expected, monkeypatch):
    assert builds(gradient, monkeypatch, **settings) == expected
