"""A sweep's DataFrame."""

from typing import TYPE_CHECKING

from fedbias._results.units import OWN, WORKING

from .ledger import Ledger
from .rows import MOMENT, TOTALS

if TYPE_CHECKING:
    import pandas as pd

_SETTINGS = ["algorithm", "objective", "noise", "step_size", "clients", "local_steps"]
_SETTINGS += ["participation", "sampling"]
_MEASURED = ["coordinate", "bias", "stderr", "low", "high", "predicted", "drift", "optimum"]
_DEBIASED = ["debiased", "debiased_stderr", "debiased_low", "debiased_high", "orders", "cure"]
_RUN = ["status", "checks_passed", "estimator", "chains", "burn_in", "rounds", "seed", "run_seed"]
_NOT_REACHED = ("interrupted", "Ctrl-C stopped the sweep before this setting had a result.")


def tabulate(ledger: Ledger, varied: list[str]) -> "pd.DataFrame":
    """Return one row per setting and coordinate, with a column for each of `varied` too."""
    import pandas as pd

    from fedbias._results.sweep_table import SweepTable

    rows = []
    for index, (point, entry) in enumerate(zip(ledger.points, ledger.entries, strict=True)):
        described = {k: tuple(v) if isinstance(v, list) else v for k, v in point.described.items()}
        status, message = (entry["failure"] if "rows" in entry else None) or _NOT_REACHED
        blank = [
            {"coordinate": name, "status": status, "message": message, "checks_passed": False}
            for name in point.federation.coordinates()
        ]
        measured = entry.get("rows") or ledger.partial.get(index) or blank
        rows += [described | {"run_seed": point.settings.seed} | row for row in measured]
    results = _MEASURED + _DEBIASED * ledger.points[0].debiased + _RUN + ["message", "per_chain"]
    columns = _SETTINGS + [name for name in varied if name not in _SETTINGS + results] + results
    frame = pd.DataFrame(rows)
    extra = [name for name in frame.columns if name.startswith(("fit_stderr", OWN, MOMENT))]
    frame = frame.reindex(columns=[*columns, *TOTALS, *extra])
    counted = not any(isinstance(p.described["participation"], str) for p in ledger.points)
    numbers = ["step_size"] + ["participation"] * counted
    floats = {name: frame[name].astype(float) for name in numbers}
    return SweepTable(frame.assign(**floats, units=WORKING))
