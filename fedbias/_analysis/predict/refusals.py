"""The reasons why a bias cannot be predicted, in words."""

import contextlib
from collections.abc import Iterator

from torch import Tensor

from fedbias._analysis.linearise.derivative import Autograd
from fedbias._analysis.linearise.outcome import Linearisation, Unresolved
from fedbias._analysis.steady_state.outcomes import SteadyState
from fedbias._base.errors import NotSmoothError, PredictionError

USE_RUN = "fedbias.run can still measure the bias"


def not_smooth(reason: str) -> NotSmoothError:
    """Word the refusal of a round that cannot be expanded."""
    return NotSmoothError(f"The bias cannot be predicted: {reason}; {USE_RUN}.")


def differentiable(steady: SteadyState) -> tuple[Linearisation, Autograd]:
    """Return `steady`'s linearisation and its derivative, which must come from autograd."""
    found = steady.linearisation
    if found is None:
        raise not_smooth(steady.obstacle)
    if not isinstance(found.derivative, Autograd):
        raise not_smooth(found.derivative.reason)
    return found, found.derivative


def solved(solution: Tensor | None) -> Tensor:
    """Return the result of a solve with I − J, which must not have stalled."""
    if solution is None:
        raise PredictionError(f"The bias cannot be predicted: {Unresolved().reason}; {USE_RUN}.")
    return solution


def finite(derivative: Tensor, which: str) -> Tensor:
    """Return one of the round's derivatives, which must be finite."""
    if not derivative.isfinite().all():
        raise not_smooth(
            f"the round's {which} is NaN or infinite at its fixed point (a norm or a root at 0 "
            "does this, even under a clamp; clamp the square and then take the root)"
        )
    return derivative


@contextlib.contextmanager
def differentiating() -> Iterator[None]:
    """Turn torch's failure to take a derivative into a refusal."""
    try:
        yield
    except (RuntimeError, NotImplementedError) as error:
        reason = str(error).splitlines()[0].rstrip(".")
        raise not_smooth(f"torch cannot differentiate the round twice ({reason})") from error
