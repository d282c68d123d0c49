"""Which figures show a result, and turning one into a file's bytes."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedbias._results.debiased import Debiased
from fedbias._results.forecast import Forecast
from fedbias._results.prediction import Prediction
from fedbias._results.result import Result
from fedbias._results.sweep_table import is_sweep
from fedbias._results.tuning import Tuning

from ._canvas import HEIGHT, WIDTH
from ._forecast import forecast
from ._results import debiasing, forest, height_of
from ._sweep import bias
from ._units import STANDARD_ERRORS


@dataclass(frozen=True)
class Drawing:
    """A figure that is yet to be drawn, by `draw(ax=ax)`."""

    caption: str
    draw: Callable[..., Axes]
    height: float = HEIGHT

    def image(self, kind: str) -> bytes:
        """Return the figure as a "png", "pdf" or "svg" file. No window is involved."""
        figure = Figure((WIDTH, self.height), layout="constrained")
        self.draw(ax=figure.subplots())
        undated: dict[str, Any] = {"metadata": {"Date": None}} if kind == "svg" else {}
        with mpl.rc_context({"svg.hashsalt": "fedbias"}):  # one result, one file
            figure.savefig(image := io.BytesIO(), format=kind, dpi=150, **undated)
        return image.getvalue()


def figures_of(result: Any, units: str | None = None) -> list[Drawing]:
    """Return the figures of `result`, the main one first; none if there is nothing to draw."""
    if isinstance(result, pd.DataFrame) and is_sweep(result):
        caption = "The bias at each setting, with 95% intervals."
        return [Drawing(caption, partial(bias, result, units=units))]
    if isinstance(result, Forecast | Tuning):
        caption = "The error of one run by its length, and the three parts of that error."
        return [Drawing(caption, partial(forecast, result, units=units))]
    if not isinstance(result, Result | Prediction) or pd.isna(result.bias).any():
        return []
    caption, draw = "The bias and its parts.", partial(forest, result)
    if isinstance(result, Debiased):
        caption, draw = "The bias before and after the correction.", partial(debiasing, result)
    figures = [Drawing(caption, partial(draw, units=units), height_of(result))]
    if result.fit is not None and (result.fit.stderr > 0).all():
        caption = "The same in standard errors of the pooled fit, in which coefficients compare."
        figures.append(Drawing(caption, partial(draw, units=STANDARD_ERRORS), height_of(result)))
    return figures
