"""Running one setting of a sweep."""

from fedbias._base.errors import DivergenceError, PredictionError, SettingError
from fedbias._base.settings import DebiasSettings
from fedbias._base.storage.store import Snapshot, Store
from fedbias._verbs.debias.debias import debias_with
from fedbias._verbs.measure.run import run_with

from .rows import Row, rows_of
from .workers import as_task

# The statuses that may be the machine's doing, and not the setting's.
REFUSED, FAILED = "refused", "failed"


def run_setting(settings: DebiasSettings, debiased: bool, store: Store | None) -> Snapshot:
    """Return the setting's "rows" or its "failure", and the "warnings" that it gave."""
    with as_task() as warnings:
        try:
            outcome: Snapshot = {"rows": _measure(settings, debiased, store)}
        except DivergenceError as error:
            outcome = {"rows": [], "failure": ["diverged", str(error)]}
        except (SettingError, PredictionError) as error:
            outcome = {"rows": [], "failure": [REFUSED, str(error)]}
    return outcome | {"warnings": warnings}


def run_elsewhere(settings: DebiasSettings, debiased: bool, store: Store | None) -> Snapshot:
    """Do `run_setting`, and add the final "snapshot" if one is to be kept."""
    return run_setting(settings, debiased, store) | {"snapshot": store and store.snapshot}


def _measure(settings: DebiasSettings, debiased: bool, store: Store | None) -> list[Row]:
    if not debiased:
        return rows_of(run_with(settings, store))
    try:
        return rows_of(debias_with(settings, store))
    except (DivergenceError, PredictionError) as error:
        # The plain bias may exist where its correction does not.
        rows = rows_of(run_with(settings, None))
        return [row | {"message": f"{row['message']} Not debiased: {error}"} for row in rows]
