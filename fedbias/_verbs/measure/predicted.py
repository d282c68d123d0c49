"""The prediction beside a measured bias. One that the run did not need is made when it is read."""

import dataclasses

import torch
from torch import Tensor

from fedbias._analysis.predict.validity import stands
from fedbias._base.errors import FallbackWarning, warn
from fedbias._base.random.probes import Probe
from fedbias._base.threads import engine_access
from fedbias._base.validate import SAME
from fedbias._model.round.flat import FlatRound
from fedbias._results.deferred import Pending
from fedbias._results.prediction import Prediction
from fedbias._results.result import Result

from .level import Level

_HELD = 2**19  # numbers in a round and its J; a result does not keep a larger problem alive
_QUICK = 2**14  # numbers in a round, below which a draft is finished in tenths of a second


def with_prediction(result: Result, level: Level) -> Result:
    """Return `result` with the prediction of its `level`, if that is cheap and it stands."""
    return dataclasses.replace(result, prediction=_standing(level, result))


def with_prediction_on_demand(result: Result, level: Level) -> Result:
    """Do `with_prediction`, but leave the work to the first reader of the prediction."""
    flat = level.steady.flat
    if level.steady.linearisation is None or flat.cost.numbers + flat.size**2 > _HELD:
        return with_prediction(result, level)
    before = _behaviour(flat)

    def predict() -> Prediction | None:
        with engine_access():
            # The plugins are copies, but what their functions refer to is the caller's.
            if torch.allclose(_behaviour(flat), before, SAME, SAME * float(before.abs().max())):
                return _standing(level, result)
        warn(
            "The result has no prediction, since the data or the plugins have changed after the "
            "run; read result.prediction before changing them.",
            FallbackWarning,
        )
        return None

    pending = Pending(predict, shown=level.is_drafted and flat.cost.numbers < _QUICK)
    return dataclasses.replace(result, prediction=pending)  # type: ignore[arg-type]


def _standing(level: Level, result: Result) -> Prediction | None:
    prediction = level.cheap_prediction()
    trusted = prediction is not None and stands(prediction, result.bias, result.stderr)
    return prediction if trusted else None


@torch.no_grad()
def _behaviour(flat: FlatRound) -> Tensor:
    """Return where a few real rounds lead, from states about the optimum."""
    states = flat.origin + flat.random(4, Probe.FINGERPRINT)
    return flat.x(flat.simulate(states, Probe.FINGERPRINT)).nan_to_num(0, 0, 0)
