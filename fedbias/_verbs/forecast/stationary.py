"""The stationary bias, which tells what is left of the start from what would stay for ever."""

import dataclasses
import warnings

from fedbias._base.errors import (
    DivergenceError,
    FedbiasWarning,
    Interrupted,
    PredictionError,
    SettingError,
)
from fedbias._base.settings import DebiasSettings, ForecastSettings, ProblemSettings
from fedbias._results.result import Result
from fedbias._verbs.debias.debias import debias_with
from fedbias._verbs.measure.run import run_with

from .request import NONE, Correction

_CHAINS = 32  # enough for a standard error; fewer chains reach a longer burn-in on one budget
_RTOL = 0.01  # a part that is known so well needs no more


def stationary_bias(
    settings: ForecastSettings, correction: Correction, seed: int, atol: float, budget: float
) -> Result | str:
    """Measure the bias that `run` or `debias` would, or say why that cannot be done.

    A run of finite length has an error even where its chains have no stationary law, or would take
    too long to reach it, so neither is an error here.
    """
    names = (item.name for item in dataclasses.fields(ProblemSettings))
    asked = DebiasSettings(
        **{name: getattr(settings, name) for name in names},
        chains=_CHAINS,
        seed=seed,
        compile=settings.compile,
        rtol=_RTOL,
        atol=atol,
        budget=budget,
        progress=settings.progress,
    )
    # What these warn of is in the result's error or in its diagnostics, which are read below.
    with warnings.catch_warnings(action="ignore", category=FedbiasWarning):
        try:
            if (cure := correction.describe())["method"] == NONE:
                result = run_with(asked, None)
            else:
                result = debias_with(dataclasses.replace(asked, **cure), None)
        except (DivergenceError, PredictionError, SettingError) as error:
            return str(error)
        except Interrupted:  # whose result is not a forecast
            raise KeyboardInterrupt from None
    failed = [check.remedy for check in result.diagnostics.values() if not check.passed]
    return failed[0] if failed else result
