"""What the command `tune` has of its own."""

from collections.abc import Callable
from typing import Any

from .options import SWEEP, Option

# --target is the column of a table that a model predicts, so the target error is named in full.
TUNE = [
    Option("target_rmse", "number", "Find the fewest rounds to this rmse.", "Settings"),
    Option("target_se", "number", "The same, in SEs of a table's worst coefficient.", "Settings"),
    *(option for option in SWEEP if option.name in ("csv", "zip", "workers", "scheduler")),
]


def tune(verb: Callable[..., Any], values: dict[str, Any], extra: dict[str, Any]) -> Any:
    """Call `fedbias.tune` on the executor that the options ask for."""
    from fedbias._base import validate
    from fedbias._base.errors import SettingError

    from .parsing import zip_axes
    from .workers import executor_for

    goal: dict[str, Any] = {
        name: extra[name] for name in ("target_rmse", "target_se") if name in extra
    }
    if len(goal) > 1 or not (goal or "rounds" in values):
        raise SettingError("Give --rounds as a budget, or one of --target-rmse and --target-se.")
    if "target_rmse" in goal:
        goal = {"target": validate.positive("--target-rmse", goal["target_rmse"])}
    values = zip_axes(values) if extra.get("zip") else values
    with executor_for(extra.get("workers"), extra.get("scheduler")) as executor:
        return verb(**values, **goal, executor=executor)
