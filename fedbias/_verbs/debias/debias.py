"""`fedbias.debias`."""

import dataclasses

import numpy as np

from fedbias._analysis.predict.validity import warn_if_poor
from fedbias._base import validate
from fedbias._base.errors import Interrupted, SettingError
from fedbias._base.settings import DebiasSettings, takes
from fedbias._base.storage.store import Store, open_store
from fedbias._base.threads import engine_access
from fedbias._model.federation import Federation
from fedbias._model.halves import unsplittable
from fedbias._model.resolve import resolve
from fedbias._results.debiased import Debiased
from fedbias._results.result import Result
from fedbias._verbs.measure.level import Level
from fedbias._verbs.measure.measurement import Target
from fedbias._verbs.measure.report import measure
from fedbias._verbs.measure.request import Request, read_request
from fedbias._verbs.measure.run import first_setup
from fedbias._verbs.series.richardson import check_orders

from .cures import Cure, Ladder, Orders, batches_read
from .orders import (
    EXTRAPOLATIONS,
    JACKKNIVES,
    Choice,
    asked_for,
    choose_cure,
    choose_orders,
    stored_cure,
)
from .remainder import warn_of_remainder

_METHODS = ("richardson", "jackknife", "auto", "prediction")


@takes(DebiasSettings)
def debias(settings: DebiasSettings) -> Debiased:
    """Remove the stationary bias, and measure what remains of it.

    Richardson extrapolation runs the method at γ, γ·ratio, γ·ratio², ... on the same noise, and
    combines the levels chain by chain. The jackknife trains on whole batches and on their halves,
    which cancels the shift that gradient noise causes; with `orders` it extrapolates too. With
    neither `method` nor `orders`, the best of those is chosen. The "prediction" method needs no
    further run, but needs the round's derivatives at its fixed point, which a real federation may
    not have. `rtol` is relative to the plain bias. It warns if more than half of the bias remains.

    >>> problem = {"step_size": 1 / 64, "clients": 128, "local_steps": 4, "rtol": 1e-3}
    >>> result = debias(**problem, orders=(1, 2))
    >>> f"{result.plain.bias[0]:.2e} becomes {result.bias[0]:.1e}"
    '-1.56e-04 becomes 2.5e-05'
    >>> f"{debias(**problem).bias[0]:.0e}"
    '-1e-07'

    Raises:
        DivergenceError: If a level is unstable.
        Interrupted: On Ctrl-C; its `result` holds the estimate so far.
    """
    store = open_store(settings.checkpoint, settings.checkpoint_seconds, "debias")
    return debias_with(settings, store)


def read_correction(settings: DebiasSettings) -> tuple[str, Orders | None, float]:
    """Return the validated method, orders and ratio."""
    implied = "auto" if settings.orders is None else "richardson"
    how = validate.choice(
        "method", implied if settings.method is None else settings.method, _METHODS
    )
    ratio = validate.positive("ratio", settings.ratio)
    if ratio == 1:
        raise SettingError("ratio must not be 1, which would repeat the step size.")
    if how in ("prediction", "auto") and settings.orders is not None:
        raise SettingError(
            f"orders belongs to method='richardson' or 'jackknife', not to method={how!r}."
        )
    return how, None if settings.orders is None else check_orders(settings.orders), ratio


def debias_with(settings: DebiasSettings, store: Store | None) -> Debiased:
    """Do `debias`, keeping its checkpoints in `store`."""
    with engine_access():
        federation = resolve(settings)
        request = read_request(settings, federation)
        how, _, ratio = read_correction(settings)
        offset = np.zeros(federation.objective.dim)
        if how == "prediction":
            ladder = _ladder(federation, settings, store, halves=False)
            offset = ladder.first.drafted().prediction.bias
            choice = Choice(Cure(), "The predicted bias is subtracted.")
            warn_if_poor(ladder.first.drafted().errors.shift)
        else:
            ladder, choice = _chosen(federation, settings, request, store)
            how = choice.cure.method
        if store is not None:
            store.notes |= {"reason": choice.reason, "trial_gradients": choice.gradients}
        request = dataclasses.replace(request, spent=choice.gradients)
        cure = choice.cure
        levels, weights = ladder.levels(cure), cure.weights(ratio)

        def build(results: list[Result]) -> Debiased:
            combined, *each = results
            fields = {
                item.name: getattr(combined, item.name) for item in dataclasses.fields(Result)
            }
            asked = {"method": how, "orders": list(cure.orders), "ratio": ratio}
            fields.update(drift=None, prediction=None, moments={})
            fields.update(settings=combined.settings | asked)
            fields.update(gradients=combined.gradients + choice.gradients)
            return Debiased(
                **fields,
                method=how,
                orders=cure.orders,
                step_sizes=np.array([level.steady.problem.step_size for level in levels]),
                weights=weights,
                levels=tuple(each),
                total_rounds=cure.runs * (combined.burn_in + combined.rounds),
                reason=choice.reason,
                halves=tuple(half for _, half in cure.places),
                _batches=tuple(map(batches_read, levels)),
            )

        try:
            result = build(measure(Target(levels, weights, offset), request, store))
        except Interrupted as stop:
            raise Interrupted(build(stop.result)) from None
    if not choice.warned:
        warn_of_remainder(result, ladder.first.steady.flat)
    return result


def _chosen(
    federation: Federation, settings: DebiasSettings, request: Request, store: Store | None
) -> tuple[Ladder, Choice]:
    """Return the cure that the settings ask for, or leave open, and the levels to take it from."""
    how, orders, ratio = read_correction(settings)
    if orders is not None or how == "jackknife":
        cure = Cure(orders or (), jackknife=how == "jackknife")
        ladder = _ladder(federation, settings, store, cure.jackknife)
        return ladder, asked_for(ladder, cure)
    if kept := stored_cure(store, EXTRAPOLATIONS + JACKKNIVES * (how == "auto"), ratio):
        return _ladder(federation, settings, store, kept.cure.jackknife), kept
    ladder = _ladder(federation, settings, store, halves=False)
    if how == "richardson":
        return ladder, choose_orders(ladder)
    obstacle = _obstacle_to_halves(federation)
    choice = choose_cure(ladder, request, has_halves=not obstacle)
    return ladder, choice._replace(reason=f"{choice.reason} {obstacle}".strip())


def _ladder(
    federation: Federation, settings: DebiasSettings, store: Store | None, halves: bool
) -> Ladder:
    if halves:
        if obstacle := _obstacle_to_halves(federation):
            raise SettingError(f"{obstacle} method='richardson' extrapolates without halves.")
        federation = federation.on_half(None)
    plain = Level(first_setup(federation, settings, store))
    needs = read_request(settings, federation).needs()
    return Ladder(plain, read_correction(settings)[2], needs)


def _obstacle_to_halves(federation: Federation) -> str:
    """Return the reason why the jackknife does not apply, or ""."""
    if federation.sampler.is_silent():
        return "The gradients have no noise, so the jackknife has no shift to cancel."
    return unsplittable(federation.noise)
