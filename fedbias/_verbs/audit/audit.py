"""`fedbias.audit`."""

from typing import Any

from fedbias._base import validate
from fedbias._base.errors import SettingError
from fedbias._results.audit import Audit

from .summaries import from_summaries

_QUERIES = 100


def audit(
    model: Any,
    summaries: Any = None,
    l2: float = 0.0,
    *,
    standardize: bool | None = None,
    ask: Any = None,
    queries: int = _QUERIES,
    thorough: bool = False,
) -> Audit:
    """Find how far a trained model is from the optimum of the pooled loss, and correct it.

    Args:
        model: With summaries, coefficients by name, "intercept" among them, in the table's own
            units; or a JSON or two-column CSV file of them. With `ask`, a vector or a state dict.
        summaries: What `describe` made at each site with `model=model`, or the paths of that.
        l2: With summaries, the penalty that the model was trained with, as the objectives take it.
        standardize: Whether that penalty is on standardised features; by default, as the sites
            told `describe`.
        ask: In the place of summaries, a function that takes a model, and returns the whole
            federation's loss, with any penalty, and its gradient in the model's form. Entries
            without a gradient stay as they are.
        queries: The most calls of `ask`.
        thorough: Go on to round-off. Otherwise a well-conditioned search ends at 20 queries.

    >>> found = audit([0.0, 0.0], lambda x: (((x - [3, 4]) ** 2).sum() / 2, x - [3, 4]))
    >>> found.converged, round(found.norm, 6), found.corrected.round(6)
    (True, 5.0, array([3., 4.]))
    """
    l2, most = validate.non_negative("l2", l2), validate.count("queries", queries, minimum=4)
    thorough = validate.flag("thorough", thorough)
    if callable(summaries) and ask is None:
        summaries, ask = None, summaries
    if (summaries is None) != callable(ask):
        raise SettingError("Give the sites' summaries, or else a function ask(x) to query them.")
    if summaries is not None:
        if thorough or most != _QUERIES:
            raise SettingError("queries= and thorough= are for a function, and not for summaries.")
        standardize = None if standardize is None else validate.flag("standardize", standardize)
        return from_summaries(model, summaries, l2, standardize)
    if l2 or standardize is not None:
        raise SettingError("l2= and standardize= are for summaries; ask adds its own penalty.")
    from .queries import by_queries  # which imports torch

    return by_queries(model, ask, most, thorough)
