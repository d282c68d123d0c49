"""The scales of a flat state, and the round-off that is measured in them."""

import numpy as np
import pytest
import torch
from rounds import Gradient, bend, flat_round, rescaled

import fedbias
from fedbias._base.validate import EPS
from fedbias._numerics.round_off import measure_round_off

SINGLE = 2.0**-23


@pytest.mark.parametrize("algorithm", ["fedavg", "scaffold"])
@pytest.mark.parametrize("scales", [(1, 1e-6), (1e6, 1), (1e-6, 1, 1e5)])
def test_every_number_responds_to_noise_by_about_its_scale(algorithm, scales):
    flat = flat_round(**rescaled(scales), algorithm=algorithm, clients=5)
    spread = flat.simulate(flat.origin.expand(100, -1), 1).std(0)
    assert 1 / 100 < spread.min() <= spread.max() < 100


def test_even_coordinates_share_their_entrys_unit():
    flat = flat_round(**rescaled((1, 3, 0.2)), algorithm="scaffold", clients=5)
    assert {key: float(scale) for key, scale in flat.scales.items()} == flat.units


def test_packing_is_exact():
    flat = flat_round(**rescaled((1e-6, 1, 1e5)), algorithm="scaffold", clients=5)
    rows = torch.randn(2, 4, flat.size, dtype=torch.float64, generator=torch.Generator())
    assert torch.equal(flat.pack(flat.unpack(rows)), rows)
    assert torch.equal(flat.x(rows), flat.unpack(rows)["x"])


@pytest.mark.slow_beyond(2)
@pytest.mark.parametrize("scale", [1e-12, 1e-6, 1e6])
def test_a_prediction_follows_the_units_of_its_coordinates(scale):
    problem = {"algorithm": "scaffold", "clients": 3, "local_steps": 2, "step_size": 0.05}
    plain, scaled = (fedbias.predict(**rescaled((1, s)), **problem) for s in (1, scale))
    np.testing.assert_allclose(scaled.bias, plain.bias * [1, scale], rtol=1e-9)


@pytest.mark.parametrize(
    ("gradient", "low", "high"),
    [
        (bend, EPS, EPS),
        (lambda x: bend(x - 1e6), EPS, EPS),
        (lambda x: bend(x).clamp(-0.01, 0.01), EPS, EPS),
        (lambda x: bend(x.float() - 0.3).double(), SINGLE / 1000, 10 * SINGLE),
    ],
)
def test_the_precision_is_that_of_the_plugins(gradient, low, high):
    assert low <= flat_round(objective=Gradient(gradient), clients=3).precision <= high


@pytest.mark.parametrize("function", [torch.sin, torch.abs, torch.round, lambda x: x.exp().relu()])
def test_bends_kinks_and_jumps_are_not_round_off(function):
    assert not measure_round_off(function, torch.full((7,), -1.1, dtype=torch.float64), 1.0).any()


def test_round_off_is_measured_output_by_output():
    def function(rows):
        return torch.stack([rows[:, 0].float().double(), rows[:, 1].sin()], 1)

    single, double = measure_round_off(function, torch.full((2,), 8.0, dtype=torch.float64), 8.0)
    assert 8 * SINGLE / 2 < single < 8 * SINGLE * 2  # rounding errs by half a step at most
    assert double < 1e-3 * single
