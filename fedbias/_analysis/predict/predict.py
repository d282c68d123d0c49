"""`fedbias.predict`."""

import numpy as np

from fedbias._base import validate
from fedbias._base.errors import ApproximationWarning, warn
from fedbias._base.settings import PredictSettings, takes
from fedbias._base.threads import engine_access
from fedbias._model.problem import pose
from fedbias._model.resolve import resolve
from fedbias._results.prediction import Prediction

from .law import Effort
from .predictor import draft
from .validity import warn_if_poor


@takes(PredictSettings)
def predict(settings: PredictSettings) -> Prediction:
    """Predict the stationary bias by differentiating one round.

    The result is exact at order σ², at any step size. It is sampled instead, and has a standard
    error, where the round's events have too many outcomes to list or its state is too large. For
    identical clients that the algorithm treats alike, the cost does not depend on their number,
    which may be `math.inf`.

    >>> print(f"{predict(step_size=1 / 24, clients=32, local_steps=2).bias[0]:.6e}")
    -4.839461e-04

    Raises:
        PredictionError: If the round is not twice differentiable, or the job is too large. `run`
            can measure the bias all the same.
        DivergenceError: If the step size is unstable.
    """
    effort = Effort(
        method=validate.choice("method", settings.method, ("auto", "exact", "sampled")),
        rtol=None if settings.rtol is None else validate.positive("rtol", settings.rtol),
        seed=validate.count("seed", settings.seed, minimum=0),
    )
    with engine_access():
        federation = resolve(settings, allow_infinite=True)
        found = draft(*pose(federation, settings.step_size), effort=effort)
        prediction = found.prediction
    warn_if_poor(*found.errors)
    error, bias = np.linalg.norm(prediction.stderr), np.linalg.norm(prediction.bias)
    if effort.rtol is not None and error > effort.rtol * bias > prediction.round_off:
        warn(
            f"Sampling ended with a standard error of {error / bias:.2g} of the bias, above "
            f"rtol={effort.rtol:g}; average the predictions of several seeds.",
            ApproximationWarning,
        )
    return prediction
