"""Mixing times read from snapshots, against processes whose time is known."""

import math

import numpy as np
import pytest
import torch

from fedbias._analysis.pilots.forgetting import SNAPSHOTS, longest_memory

CHAINS = 2000


def autoregressive(*times, seed=0):
    """Stationary snapshots, (snapshots, chains, len(times)), of unit variance."""
    kept, random = np.exp(-1 / np.array(times)), np.random.default_rng(seed)
    path = [random.normal(size=(CHAINS, len(times)))]
    for _ in range(SNAPSHOTS - 1):
        path.append(kept * path[-1] + np.sqrt(1 - kept**2) * random.normal(size=path[0].shape))
    return torch.from_numpy(np.array(path))


@pytest.mark.parametrize("time", [1, 2.5, 6])
@pytest.mark.parametrize("bend", [lambda z: z, lambda z: (3 * z).sinh()], ids=["normal", "heavy"])
def test_the_slowest_entry_sets_the_time(time, bend):
    found = longest_memory({"x": autoregressive(0.3), "v": bend(autoregressive(time, seed=1))}, 0)
    assert (found.entry, found.plateau) == ("v", 0)
    assert found.time == pytest.approx(time, rel=0.25)


def test_a_slow_direction_shows_however_little_it_varies():
    fast, slow = autoregressive(0.3, 6).unbind(-1)
    x = torch.stack([fast + 1e-3 * slow, fast - 1e-3 * slow], -1)
    assert longest_memory({"x": x}, 0).time == pytest.approx(6, rel=0.25)


def test_a_trend_is_memory_but_round_off_and_a_schedule_are_not():
    x, trend = autoregressive(0.3), torch.arange(SNAPSHOTS).double()[:, None, None]
    assert longest_memory({"x": x + trend}, 1e-9).time > 8
    others = {"sum": 1e-12 * autoregressive(50), "schedule": 0 * x + trend}
    assert longest_memory({"x": x} | others, 1e-9).time < 1


def test_chains_in_separate_basins_give_a_plateau():
    side = torch.arange(CHAINS)[:, None] % 2
    found = longest_memory({"x": autoregressive(0.3) + 10 * side}, 0)
    # Half of the order is fixed, which is three quarters of the ranks' variance.
    assert math.isclose(found.plateau, 0.75, abs_tol=0.03)
