import itertools

import pytest
import torch

from fedbias import Stream
from fedbias._model.round import designs
from fedbias._model.round.events import Coins, Masks, Uniform
from fedbias._model.round.inputs import PARTICIPANTS
from fedbias._model.round.participants import WithoutReplacement, WithReplacement

CPU = torch.device("cpu")


def tensor(*values):
    return torch.tensor(values, dtype=torch.float64)


LAWS = {
    "7 of 30": {PARTICIPANTS: WithoutReplacement(7, (30,), CPU)},
    "equal picks": {PARTICIPANTS: WithReplacement(3, tensor(1).repeat(50) / 50)},
    "unequal picks": {PARTICIPANTS: WithReplacement(3, tensor(0.5, 0.3, 0, 0.199, 0.001))},
    "round chances": {"coins": Coins(tensor(0.9, 0.3, 0.25, 1, 0).repeat(40, 1))},
    "odd chances": {"coins": Coins(tensor(2**-0.5, 3**-0.5, 0.0271828))},
    "masks": {"masks": Masks(2, (3, 20, 5), CPU)},
    "uniform": {"uniform": Uniform((2, 3), CPU)},
}


@pytest.mark.parametrize("name", LAWS)
def test_every_entry_occurs_exactly_as_often_as_it_should(name):
    events = LAWS[name]
    drawn, weights = designs.design(events, designs.rows_near(events, 130), Stream(1))
    assert weights.min() > 0
    assert float(weights.sum()) == pytest.approx(1)
    for key, law in events.items():
        mean = torch.tensordot(weights, law.features(drawn[key]), 1)
        torch.testing.assert_close(mean, law.expected, rtol=0, atol=1e-12)


def test_each_client_meets_each_mask_entry():
    events = {PARTICIPANTS: WithoutReplacement(2, (10,), CPU), "masks": Masks(1, (10, 3), CPU)}
    drawn, weights = designs.design(events, designs.rows_near(events, 1), Stream(2))
    met = torch.einsum("s,sc,scd->cd", weights, drawn[PARTICIPANTS], drawn["masks"])
    assert len(weights) == 15
    torch.testing.assert_close(met, torch.full_like(met, 1 / 15))


@pytest.mark.parametrize(
    "events",
    [
        {PARTICIPANTS: WithoutReplacement(2, (5,), CPU), "coins": Coins(tensor(0.3, 0.55))},
        {PARTICIPANTS: WithReplacement(3, tensor(0.6, 0.3, 0.1)), "masks": Masks(1, (2, 2), CPU)},
    ],
)
def test_a_design_has_the_second_moments_of_the_listing(events):
    def moments(drawn, weights):
        rows = [law.features(drawn[key]).flatten(1) for key, law in events.items()]
        values = torch.cat(rows, 1)
        return values.mT @ (weights[:, None] * values)

    outcomes, chances = designs.listing(events)
    assert len(chances) == designs.count(events)
    rows = designs.rows_near(events, 300)
    found = torch.stack([moments(*designs.design(events, rows, Stream(k))) for k in range(40)])
    error = (found.mean(0) - moments(outcomes, chances)).abs()
    assert (error <= 4.5 * found.std(0) / 40**0.5 + 1e-12).all()


def test_the_listing_multiplies_the_chances():
    events = {"first": Coins(tensor(0.2)), "second": Coins(tensor(0.7))}
    wanted = [a * b for a, b in itertools.product((0.8, 0.2), (0.3, 0.7))]
    assert designs.listing(events)[1].tolist() == pytest.approx(wanted)
