"""Write jobs between two marks, and the results of longer runs of them that nothing stops.

`extensible/0.1.0` and `extensible/0.2.0` are this script's output under those releases, so they
are never written again. Its argument is the folder to make.
"""

import contextlib
import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import released_plugins as theirs

import fedbias

SHORT, LONG = 1050, 1400
_SMALL = {"step_size": 0.2, "clients": 3, "local_steps": 2, "chains": 8, "compile": False}
_SMALL |= {"noise": "gaussian"}


class Mine(fedbias.algorithms.FedAvg):
    """It has no defaults, so its label lists every option, and one of them is NumPy's."""

    def __init__(self, tenths):
        super().__init__(server_momentum=float(tenths / 10))
        self.tenths = tenths


def jobs():
    """Return each job's verb and settings."""
    unlike = {"objective": theirs.Tilted(), "estimator": "balance"}
    slow = {"step_size": 0.005, "estimator": "balance", "burn_in": 500}
    found = {
        "controls": ("run", unlike),
        "momentum": ("run", unlike | {"algorithm": Mine(np.int64(5))}),
        "short": ("run", slow),
        "killed": ("run", slow),
        "subclasses": (
            "sweep",
            {"algorithm": [Mine(k) for k in np.arange(2, 4)], "estimator": "balance"},
        ),
        "debias": ("debias", {"step_size": 0.05}),
        "debiased_sweep": (
            "sweep",
            {"step_size": [0.04, 0.05], "debias": True, "estimator": "balance"},
        ),
    }
    return {name: (getattr(fedbias, verb), _SMALL | own) for name, (verb, own) in found.items()}


def table_sweep():
    """Return the settings of a sweep that is stored when it is finished."""
    rows = {"site": list("abc") * 8, "ill": [0, 1, 1, 0] * 6}
    rows["age"] = 50 + 9 * np.sin(np.arange(24)).round(2)
    objective = fedbias.objectives.Logistic(rows, client="site", target="ill", l2=0.5)
    return _SMALL | {"objective": objective, "estimator": "balance", "rounds": [150, 100]}


def estimate(result):
    names = ("debiased", "debiased_stderr") if hasattr(result, "debiased") else ("bias", "stderr")
    return [list(map(float, getattr(result, name))) for name in names]


def main(folder):
    folder.mkdir(parents=True)
    expected = {}
    for name, (verb, settings) in jobs().items():
        path = folder / f"{name}.checkpoint"
        if name == "killed":  # in its fifth write, after the burn-in and before any mark
            kill = mock.patch("os.fsync", side_effect=[None] * 4 + [SystemExit])
            with kill, contextlib.suppress(SystemExit):
                verb(**settings, rounds=LONG, checkpoint=path, checkpoint_seconds=0)
        else:
            verb(**settings, rounds=SHORT, checkpoint=path)
        expected[name] = estimate(verb(**settings, rounds=LONG))
    fedbias.sweep(**table_sweep(), checkpoint=folder / "table.checkpoint")
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
