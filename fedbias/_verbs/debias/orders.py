"""Choosing a cure and its orders, by the bias that each would leave."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fedbias._base.errors import ApproximationWarning, warn
from fedbias._base.storage.store import Store
from fedbias._verbs.measure.request import Request

from .cures import Cure, Ladder, Orders
from .survey import ENOUGH, Predicted, Survey, Tried

_ORDERS: tuple[Orders, ...] = ((1,), (2,), (1, 2), (2, 3), (1, 2, 3))
_JACKKNIFE = Cure(jackknife=True)
EXTRAPOLATIONS = tuple(Cure(orders) for orders in _ORDERS)
JACKKNIVES = (_JACKKNIFE, *(Cure(orders, jackknife=True) for orders in _ORDERS))

_ASSUMED = (1, 2)  # the orders that lead in the bias of a smooth round


class Choice(NamedTuple):
    """A cure, and the reason for it.

    Attributes:
        warned: Whether the caller has been warned that it does not help.
        gradients: Those that trial runs took to choose it.
    """

    cure: Cure
    reason: str
    warned: bool = False
    gradients: int = 0


_NOTHING = Choice(Cure(), "No bias is predicted, so there is nothing to cancel.")


def choose_orders(ladder: Ladder) -> Choice:
    """Choose an extrapolation by the predictions, or else assume one."""
    (survey := Predicted(ladder)).judge(EXTRAPOLATIONS)
    if survey.is_unbiased:
        return _NOTHING
    if not survey.left:
        cure = _assumed(ladder)
        return Choice(cure, f"The bias cannot be predicted cheaply here, so {cure} is assumed.")
    return _best(survey) or _helpless(survey)


def choose_cure(ladder: Ladder, request: Request, has_halves: bool) -> Choice:
    """Choose among all cures: by the predictions, or where they show no gain by trial runs.

    Each level takes a set-up, so the cures with fewest levels are judged first.
    """
    if (predicted := Predicted(ladder)).is_unbiased:
        return _NOTHING
    predicted.judge([_JACKKNIFE] * has_halves)
    _grow(predicted, EXTRAPOLATIONS)
    _grow(predicted, JACKKNIVES[1:] if _halves_matter(predicted) else ())
    if choice := _best(predicted):
        return choice
    tried = Tried(ladder, request)
    _grow(tried, [cure for cure in EXTRAPOLATIONS if cure.runs == 2])
    _grow(tried, [_JACKKNIFE] * has_halves)
    _grow(tried, [cure for cure in EXTRAPOLATIONS if cure.runs == 3])
    _grow(tried, [cure for cure in JACKKNIVES if cure.runs == 2 and _halves_matter(tried)])
    if (choice := _best(tried)) is None:
        if tried.left and all(size - doubt >= tried.plain for size, doubt in tried.left.values()):
            choice = _helpless(tried)
        else:
            cure = _JACKKNIFE if has_halves and ladder.is_stable(_JACKKNIFE) else _assumed(ladder)
            reason = f"No prediction or trial run tells the cures apart, so {cure} is assumed."
            choice = Choice(cure, reason)
    return choice._replace(gradients=tried.gradients)


def _grow(survey: Survey, cures: Sequence[Cure]) -> None:
    """Judge `cures` by their number of step sizes, for as long as one more earns its cost."""
    for runs in sorted({cure.runs for cure in cures}):
        best = survey.best(cures)
        if survey.is_decided() or (best is not None and best.runs < runs - 1):
            return
        survey.judge([cure for cure in cures if cure.runs == runs])


def _halves_matter(survey: Survey) -> bool:
    """Say whether the jackknife may have something to add to an extrapolation."""
    if (alone := survey.left.get(_JACKKNIFE)) is None:
        return False
    if (best := survey.best(EXTRAPOLATIONS)) and sum(survey.left[best]) < ENOUGH * survey.plain:
        return False
    return abs(survey.plain - alone.size) > alone.doubt


def asked_for(ladder: Ladder, cure: Cure) -> Choice:
    """Return the caller's own choice, with a warning if its orders are predicted to do harm."""
    reason = _sentence(f"{cure} was asked for.")
    if not cure.orders:
        return Choice(cure, reason)
    (survey := Predicted(ladder)).judge([cure])
    if not survey.left:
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
    stored, spent = store.snapshot["settings"]["weights"], store.snapshot.get("trial_gradients", 0)
    for cure in (Cure(), *cures):
        if len(cure.places) == len(stored) and np.allclose(cure.weights(ratio), stored):
            unrecorded = _sentence(f"{cure} was chosen when the checkpoint was begun.")
            return Choice(cure, store.snapshot.get("reason", unrecorded), gradients=spent)
    return None


def _assumed(ladder: Ladder) -> Cure:
    """Return the usual orders, or the first alone; asking for an unstable level then refuses it."""
    return Cure(_ASSUMED if ladder.is_stable(Cure(_ASSUMED)) else _ASSUMED[:1])


def _best(survey: Survey) -> Choice | None:
    if (best := survey.best()) is None:
        return None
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
