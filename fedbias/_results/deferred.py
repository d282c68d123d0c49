"""A prediction that a result holds back until it is read."""

from collections.abc import Callable
from typing import NamedTuple

from .prediction import Prediction


class Pending(NamedTuple):
    """What a result is given in place of its prediction. Printing calls for it only if `shown`."""

    predict: Callable[[], Prediction | None]
    shown: bool


class LazyPrediction:
    """The field `prediction`, which resolves a `Pending` when it is first read."""

    def __set__(self, result: object, value: Prediction | Pending | None) -> None:
        vars(result)["prediction"] = value

    def __get__(self, result: object, owner: type) -> Prediction | None:
        if result is None:  # a dataclass asks so for the field's default
            return None
        held: Prediction | Pending | None = vars(result)["prediction"]
        if isinstance(held, Pending):
            vars(result)["prediction"] = held = held.predict()
        return held


def is_too_dear_to_show(result: object) -> bool:
    """Say whether printing `result` should leave its prediction unmade."""
    return isinstance(held := vars(result)["prediction"], Pending) and not held.shown
