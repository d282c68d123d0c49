"""What the caller asks of a measurement, validated before any long work."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fedbias._analysis.steady_state.rungs import Needs
from fedbias._base import validate
from fedbias._base.errors import SettingError
from fedbias._base.settings import MOST_ROUNDS, RunSettings
from fedbias._contracts import registry
from fedbias._contracts.calls import overrides
from fedbias._contracts.estimator import Estimator
from fedbias._engine.fusion import read_compile
from fedbias._model.federation import Federation


@dataclass(frozen=True)
class Request:
    """The sampling settings of `RunSettings`. An estimator of None means "auto".

    Attributes:
        spent: The gradients of the budget that trial runs have already taken.
    """

    estimator: Estimator | None
    chains: int | None
    burn_in: int | None
    rounds: int | None
    rtol: float | None
    atol: float | None
    budget: float | None
    start: Tensor | None
    seed: int
    compile: bool | None  # None means "auto"
    moments: bool
    progress: bool | None
    spent: int = 0

    def needs(self) -> Needs:
        """Return what the measurement asks of its steady state."""
        copies = self.estimator is not None and overrides(self.estimator, Estimator, "scales")
        return Needs(self.burn_in, copies, self.moments, self.compile, self.progress)

    def describe(self) -> dict[str, Any]:
        """Return the settings that decide a result, as plain values."""
        names = ("chains", "burn_in", "rounds", "rtol", "atol", "budget", "seed", "moments")
        return {name: getattr(self, name) for name in names} | {
            "estimator": "auto" if self.estimator is None else registry.label(self.estimator),
            "start": None if self.start is None else self.start.tolist(),
            "compile": "auto" if self.compile is None else self.compile,
        }


def read_request(settings: RunSettings, federation: Federation) -> Request:
    """Validate the sampling settings."""

    def optional(name: str, check: Any, *limits: int) -> Any:
        value = getattr(settings, name)
        return None if value is None else check(name, value, *limits)

    rtol, atol = (optional(name, validate.non_negative) for name in ("rtol", "atol"))
    if (rtol, atol) != (None, None) and not (rtol or atol):
        raise SettingError(f"{'atol' if rtol is None else 'rtol'} must be positive, not 0.")
    if settings.rounds is not None and (rtol or atol or settings.budget is not None):
        raise SettingError(
            "rounds fixes the length of the run, so it excludes rtol, atol and budget."
        )
    automatic = isinstance(settings.estimator, str) and settings.estimator.casefold() == "auto"
    return Request(
        estimator=None if automatic else registry.resolve("estimator", settings.estimator),
        chains=optional("chains", validate.count, 2),
        burn_in=optional("burn_in", validate.count, 0, MOST_ROUNDS),
        rounds=optional("rounds", validate.count, 1, MOST_ROUNDS),
        rtol=rtol,
        atol=atol,
        budget=optional("budget", validate.positive),
        start=federation.start,
        seed=validate.count("seed", settings.seed, 0),
        compile=read_compile(settings.compile),
        moments=validate.flag("moments", settings.moments),
        progress=optional("progress", validate.flag),
    )
