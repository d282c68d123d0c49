"""Figures of sweeps, results and trajectories.

Each function draws on `ax`, or on a new pyplot figure, and returns the Axes. None needs a display
or changes matplotlib's settings. Names from your data are shown as written, never as formulas.
"""

from ._forecast import explanation, forecast
from ._results import debiasing, forest
from ._sweep import bias
from ._trace import trace

__all__ = ["bias", "debiasing", "explanation", "forecast", "forest", "trace"]
