"""Predicting a problem's bias, on its own clients or from a few that stand for any number."""

import dataclasses
import functools
import math

import torch
from torch import Tensor

from fedbias._analysis.steady_state.outcomes import SteadyState
from fedbias._analysis.steady_state.rungs import stable_steady_state
from fedbias._base.errors import NotSmoothError, PredictionError
from fedbias._base.validate import Array
from fedbias._contracts.calls import blaming
from fedbias._model.federation import Federation
from fedbias._model.problem import Problem
from fedbias._results.base import versions
from fedbias._results.prediction import Prediction

from . import multiplicative
from .effort import Effort
from .exchangeable import ENOUGH_CLIENTS, Axes, client_axes, rescale_states
from .innovations import check_independent_steps, sample_innovations
from .law import Estimate, Law, factorised, standard_error
from .layers import FEW, layers
from .loss import losses
from .nonlinearity import Typical, gaussian_states, nonlinearity
from .refusals import USE_RUN
from .route import find_law
from .second_order import is_still
from .validity import check_jumps, check_round

# Below both of these, a few clients that stand for the rest save nothing.
_SMALL_STATE, _FEW_CLIENTS = 100, 1000
_MOST_CLIENTS = 6_000_000  # that are expanded one by one; a round of more takes seconds
_LARGEST_ASKED = 1e8  # numbers in the clients' iterates, past which a state is not even built


@dataclasses.dataclass(frozen=True)
class Draft:
    """The law of a round that is smooth where the state goes, before its error is judged.

    Attributes:
        innovations: A sample of them; None if nothing random moves the state.
    """

    problem: Problem
    steady: SteadyState
    law: Law
    typical: Typical
    innovations: Tensor | None

    def __post_init__(self) -> None:
        if self.innovations is not None:
            check_round(self.law.steady, self.typical.states)

    @functools.cached_property
    def noise_shift(self) -> Array:
        """That of the prediction."""
        return self.law.average("shift").cpu().numpy()

    @functools.cached_property
    def rough_nonlinearity(self) -> float:
        """That of the prediction, from few probes: enough to choose an estimator by."""
        return self._nonlinearity(self.typical.few())

    @functools.cached_property
    def prediction(self) -> Prediction:
        """The finished prediction."""
        return _record(self.problem, self.steady, self.law, self._nonlinearity(self.typical))

    def _nonlinearity(self, typical: Typical) -> float:
        if self.innovations is None:
            return 0.0
        # A sampled shift that chance has made small is no reason for a warning.
        law, shift = self.law, self.law.average("shift")
        shift = shift.abs().maximum(law.stderr).copysign(shift)
        return nonlinearity(law.steady, typical, law.average("drift"), shift, self.innovations)


def draft(
    problem: Problem,
    derived: bool = False,
    steady: SteadyState | None = None,
    effort: Effort | None = None,
) -> Draft:
    """Begin to predict the bias. `steady` is the problem's linearisation, if it is at hand."""
    federation, effort = problem.federation, effort or Effort()
    large = federation.clients > _FEW_CLIENTS or _state_size(federation) > _SMALL_STATE
    axes = client_axes(problem) if large and effort.method != "sampled" else None
    if axes is not None:
        few = problem.with_clients(min(federation.clients, ENOUGH_CLIENTS))
        some = steady or stable_steady_state(few, derived)
        exact = multiplicative.is_affordable(some, federation.clients)
        try:
            if not (exact and multiplicative.scatters(some)):
                return _from_few(problem.at(some.problem.step_size), some, axes, effort)
        except PredictionError as error:
            # If even a few clients are too large a job, all of them may still be sampled.
            hopeless = isinstance(error, NotSmoothError) or federation.clients > _MOST_CLIENTS
            if hopeless or effort.method == "exact":
                raise
    steady = steady or whole_steady_state(problem, derived)
    check_jumps(steady.flat, steady.point)
    innovations = _checked_innovations(steady)
    law = find_law(steady, effort)
    typical = Typical(*gaussian_states(law.steady, law.factor), law.mean)
    return Draft(steady.problem, steady, law, typical, innovations)


def whole_steady_state(problem: Problem, derived: bool = False) -> SteadyState:
    """Linearise the problem on all of its clients."""
    if problem.federation.clients > _MOST_CLIENTS:
        raise PredictionError(
            "A few clients cannot stand for so many: the round does not treat its clients alike, "
            "or samples them, or draws numbers of its own, or method is 'sampled'; give a smaller "
            f"number of clients, for which {USE_RUN} too."
        )
    return stable_steady_state(problem, derived)


def _from_few(problem: Problem, steady: SteadyState, axes: Axes, effort: Effort) -> Draft:
    found, clients = layers(problem, effort.work), problem.federation.clients
    few, scale = found.terms[1].law, found.steady.flat.x_scale
    shift, covariance, long_run = (
        found.at(n, clients) for n in ("shift", "covariance", "long_run")
    )
    rows = factorised(covariance / scale.outer(scale)) * scale
    drift = steady.x - problem.optimum.point
    estimate = Estimate(drift, shift, covariance.diagonal(), rows, float(long_run))
    law = dataclasses.replace(few, estimates=[estimate], covariance=covariance)
    states, unit = gaussian_states(few.steady, few.factor)
    whole = float((few.average("shift") / scale).norm())
    share = min(float((shift / scale).norm()) / whole, 1.0) if whole else 1.0
    states = rescale_states(few.steady.flat, states, axes, clients)
    typical = Typical(states, unit, share * few.mean, FEW[1] / clients)
    return Draft(problem, steady, law, typical, _checked_innovations(few.steady))


def _checked_innovations(steady: SteadyState) -> Tensor | None:
    """Return a sample of the innovations, or None if nothing random moves the state."""
    if is_still(steady):
        return None
    sample = sample_innovations(steady.flat.dynamics)
    check_independent_steps(steady.flat.dynamics, sample)
    return sample


def _state_size(federation: Federation) -> int:
    x = torch.zeros(federation.objective.dim, dtype=torch.float64, device=federation.device)
    if federation.clients * len(x) > _LARGEST_ASKED:
        return federation.clients * len(x)
    with blaming(federation.algorithm, "init"):
        state = federation.algorithm.init(x, federation.clients)
    values = state.values() if isinstance(state, dict) else ()
    return sum(value.numel() for value in values if isinstance(value, Tensor))


def _record(problem: Problem, steady: SteadyState, law: Law, measure: float) -> Prediction:
    drift, shift, sampled = law.average("drift"), law.average("shift"), len(law.estimates) > 1
    bias, costs = drift + shift, losses(problem, law)
    square = float(bias.square().sum() - law.stderr.square().sum())
    long_run = sum(each.long_run for each in law.estimates) / len(law.estimates)
    matters = square > steady.floor**2 * len(bias)
    squares = torch.stack([each.variance.sum() for each in law.estimates]) + 2 * law.biases @ bias
    return Prediction(
        bias=bias.cpu().numpy(),
        drift=drift.cpu().numpy(),
        noise_shift=shift.cpu().numpy(),
        stderr=law.stderr.cpu().numpy(),
        replicates=law.biases.cpu().numpy() if sampled else None,
        optimum=problem.optimum.point.cpu().numpy(),
        covariance=None if law.covariance is None else law.covariance.cpu().numpy(),
        variance=law.average("variance").cpu().numpy(),
        mse_stderr=float(standard_error(squares)),
        bias_loss=None if costs is None else float(costs[:, 0].mean()),
        variance_loss=None if costs is None else float(costs[:, 1].mean()),
        excess_loss_stderr=None if costs is None else float(standard_error(costs.sum(1))),
        mixing_time=steady.mixing_time,
        rounds_to_matter=long_run / square if matters else math.inf,
        nonlinearity=measure,
        round_off=steady.floor,
        coordinates=problem.federation.coordinates(),
        local_optimum=problem.optimum.local,
        fit=problem.optimum.fit,
        settings=problem.describe(),
        versions=versions(),
    )
