"""`fedbias.audit`."""

from typing import Any

from fedbias._base import validate
from fedbias._base.errors import SettingTypeError
from fedbias._results.audit import Audit

from .queries import by_queries


def audit(model: Any, ask: Any, *, queries: int = 100, thorough: bool = False) -> Audit:
    """Find how far a trained model is from the optimum of the pooled loss, and correct it.

    Args:
        model: A vector or a state dict.
        ask: A function that takes a model of that form, and returns the whole federation's loss
            and its gradient, with any penalty. Entries without a gradient stay as they are.
        queries: The most calls of that function.
        thorough: Go on to round-off. Otherwise a well-conditioned search ends at 20 queries.

    >>> found = audit([0.0, 0.0], lambda x: (((x - [3, 4]) ** 2).sum() / 2, x - [3, 4]))
    >>> found.converged, round(found.norm, 6), found.corrected.round(6)
    (True, 5.0, array([3., 4.]))
    """
    if not callable(ask):
        raise SettingTypeError("ask must be a function that returns a loss and its gradient.")
    most = validate.count("queries", queries, minimum=4)
    return by_queries(model, ask, most, validate.flag("thorough", thorough))
