"""The search over step sizes, on scores whose minimum is known."""

import math

import pytest

from fedbias._verbs.forecast.ladder import Ladder

SCORES = {
    "a broad valley": (lambda step: step / 0.03 + 0.03 / step, 2),
    "a slope that ends in divergence": (
        lambda step: 1 / step if step <= 0.7 else math.inf,
        1 / 0.7,
    ),
    "a steep notch": (lambda step: max(abs(1 - step), abs(1 - 9 * step)) ** 10, 0.8**10),
}


@pytest.mark.parametrize("guess", [1e-4, 0.05, 0.3, 900])
@pytest.mark.parametrize("name", SCORES)
def test_the_least_score_is_found_from_afar(name, guess):
    score, least = SCORES[name]
    ladder = Ladder(score)
    assert ladder.bracket(guess)
    ladder.refine()
    assert score(ladder.best) < 1.03 * least
    assert len(ladder.tried) < 35


def test_a_score_without_a_minimum_is_not_bracketed():
    assert not Ladder(lambda step: step).bracket(1.0)


def test_a_flat_score_is_soon_left():
    ladder = Ladder(lambda step: 1.0)
    assert ladder.bracket(0.1)
    ladder.refine()
    assert (ladder.best, len(ladder.tried)) == (0.1, 5)
