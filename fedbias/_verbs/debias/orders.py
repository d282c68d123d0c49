"""Choosing a cure and its orders, by the bias that each would leave."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fedbias._base.errors import ApproximationWarning, warn
from fedbias._base.storage.store import Store
from fedbias._verbs.measure.request import Request

from .cures import Cure, Ladder, Orders
from .survey import Survey, piloted, predicted

_ORDERS: tuple[Orders, ...] = ((1,), (2,), (1, 2), (2, 3), (1, 2, 3))
_JACKKNIFE = Cure(jackknife=True)
EXTRAPOLATIONS = tuple(Cure(orders) for orders in _ORDERS)
JACKKNIVES = (_JACKKNIFE, *(Cure(orders, jackknife=True) for orders in _ORDERS))

_WORTH_A_LEVEL = 2.0  # the factor by which one more level, or the jackknife, must lower the bias
_ASSUMED = (1, 2)  # the orders that lead in the bias of a smooth round


class Choice(NamedTuple):
    """A cure, the reason for it, and whether the caller has been warned that it does not help."""

    cure: Cure
    reason: str
    warned: bool = False


def choose_orders(ladder: Ladder) -> Choice:
    """Choose an extrapolation by the predictions, or else assume one."""
    if (survey := predicted(ladder, EXTRAPOLATIONS)) is None:
        cure = _assumed(ladder)
        return Choice(cure, f"The bias cannot be predicted cheaply here, so {cure} is assumed.")
    return _unbiased(ladder) or _best(survey) or _helpless(survey)


def choose_cure(ladder: Ladder, request: Request) -> Choice:
    """Choose among all cures: by the predictions, or where they show no gain by a pilot run."""
    cures = EXTRAPOLATIONS
    if ladder.has_halves:
        alone = predicted(ladder, [_JACKKNIFE])
        # Orders can cancel only what the prediction knows of; any other gain would be an accident.
        complete = alone and alone.left[_JACKKNIFE].size <= alone.left[_JACKKNIFE].doubt
        cures += (_JACKKNIFE,) if complete else JACKKNIVES
    if (survey := predicted(ladder, cures)) and (choice := _unbiased(ladder) or _best(survey)):
        return choice
    survey = piloted(ladder, [c for c in cures if len(c.orders) <= len(_ASSUMED)], request)
    if choice := _best(survey):
        return choice
    if survey.left and all(size - doubt >= survey.plain for size, doubt in survey.left.values()):
        return _helpless(survey)
    cure = _JACKKNIFE if _JACKKNIFE in survey.left else _assumed(ladder)
    return Choice(cure, f"No prediction or pilot run tells the cures apart, so {cure} is assumed.")


def asked_for(ladder: Ladder, cure: Cure) -> Choice:
    """Return the caller's own choice, with a warning if its orders are predicted to do harm."""
    reason = _sentence(f"{cure} was asked for.")
    if not cure.orders or (survey := predicted(ladder, [cure])) is None:
        return Choice(cure, reason)
    size, doubt = survey.left[cure]
    if not size - doubt > survey.plain > 0:
        return Choice(cure, reason)
    remedy = "use method='auto'" if cure.jackknife else "leave orders out"
    cause = survey.failure_to_shrink() or (
        f"It amplifies the orders that it does not cancel; {remedy} to have them chosen."
    )
    finding = f"{cure} is predicted to make the bias worse, {size / survey.plain:.3g} times"
    warn(f"{_sentence(finding)} the plain one. {cause}", ApproximationWarning)
    return Choice(cure, reason, warned=True)


def stored_cure(store: Store | None, cures: Iterable[Cure], ratio: float) -> Choice | None:
    """Return the one of `cures` whose weights a checkpoint holds, or no cure, if it holds that."""
    if store is None or store.snapshot is None:
        return None
    stored = store.snapshot["settings"]["weights"]
    for cure in (Cure(), *cures):
        if len(cure.places) == len(stored) and np.allclose(cure.weights(ratio), stored):
            unrecorded = _sentence(f"{cure} was chosen when the checkpoint was begun.")
            return Choice(cure, store.snapshot.get("reason", unrecorded))
    return None


def _assumed(ladder: Ladder) -> Cure:
    """Return the usual orders, or the first alone; asking for an unstable level then refuses it."""
    stable = all(ladder.is_stable((power + 1, None)) for power in range(len(_ASSUMED)))
    return Cure(_ASSUMED if stable else _ASSUMED[:1])


def _unbiased(ladder: Ladder) -> Choice | None:
    prediction = ladder.plain.guide
    assert prediction is not None
    if np.linalg.norm(prediction.bias) > prediction.round_off * len(prediction.bias) ** 0.5:
        return None
    return Choice(Cure(), "No bias is predicted, so there is nothing to cancel.")


def _best(survey: Survey) -> Choice | None:
    """Return the cure that gains most for its cost, unless none is sure to gain."""
    errors = {
        cure: math.hypot(*left) for cure, left in survey.left.items() if sum(left) < survey.plain
    }
    if not errors:
        return None
    best = min(errors, key=lambda c: errors[c] * _WORTH_A_LEVEL ** (len(c.orders) + c.jackknife))
    reason = f"{best} gains most for its number of levels: {survey.shares(best)}."
    return Choice(best, _sentence(reason))


def _helpless(survey: Survey) -> Choice:
    nor = ", nor does the jackknife" if _JACKKNIFE in survey.left else ""
    reason = (
        f"No extrapolation over the stable step sizes helps{nor}, so none is made: "
        f"{survey.shares()}."
    )
    advice = survey.failure_to_shrink() or "Lower step_size, or use ratio=0.5."
    warn(f"{reason} {advice}", ApproximationWarning)
    return Choice(Cure(), reason, warned=True)


def _sentence(text: str) -> str:
    return text if text.startswith("orders=") else text[0].upper() + text[1:]
