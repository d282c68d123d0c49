"""The Flower example: a real federation agrees with fedbias, and the jackknife cures it."""

import contextlib
import re
import runpy
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from plugin_problems import assert_mean, assert_within

import fedbias

EXAMPLE = Path(__file__).parents[1] / "examples" / "flower"
HUNG_SECONDS = 600  # ten times what the example takes on an idle machine
SWITCHES = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}


def watch(folder):
    """Run the example; return its output, its processes' variables and their sockets' hosts."""
    variables, hosts, deadline = {}, set(), time.monotonic() + HUNG_SECONDS
    with (folder / "output").open("wb") as output:
        command = [sys.executable, "-B", "-X", "utf8", EXAMPLE / "run.py"]
        example = psutil.Popen(command, cwd=folder, stdout=output, stderr=output)
    try:
        while example.poll() is None and time.monotonic() < deadline:
            for child in example.children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # it ended
                    for socket in child.net_connections():
                        hosts |= {end.ip for end in (socket.laddr, socket.raddr) if end}
                        variables[child] = child.environ() or variables.get(child)
            time.sleep(2)
    finally:
        if example.poll() is None:
            example.terminate()
    code, printed = example.wait(), (folder / "output").read_text("utf-8")
    assert code == 0, printed
    return printed, variables, hosts


@pytest.mark.slow
def test_a_real_federation_agrees_with_fedbias_and_is_cured(tmp_path):
    printed, variables, hosts = watch(tmp_path)
    assert hosts == {"127.0.0.1"}
    assert len(variables) >= 5  # the SuperLink and four SuperNodes
    assert all(SWITCHES.items() <= each.items() for each in variables.values() if each)
    assert not [each for each in variables if each.is_running() and each.status() != "zombie"]

    results = tmp_path / "flower_results"
    sites = [pd.read_csv(results / f"site{n}.csv").assign(site=n) for n in range(4)]
    objective = fedbias.objectives.Logistic(
        pd.concat(sites), client="site", target="ill", l2=0.1, standardize=False
    )
    problem = {"algorithm": "fedavg", "objective": objective, "step_size": 1, "local_steps": 30}
    quiet = fedbias.predict(**problem, noise="none")
    with np.load(results / "models.npz") as saved:
        assert_within(saved["exact"][-1], quiet.mean, 1e-8)
        whole, first, second = (
            saved[name][2:].mean(0) - quiet.optimum for name in ("whole", "first", "second")
        )
    assert (abs(quiet.bias) > 1e-3).all(), "FedAvg's fixed point could pass for the optimum"

    def simulated(batch):
        noise = fedbias.noise.Minibatch(batch)
        length = {"chains": len(whole), "rounds": 4, "start": 0, "compile": False}
        paths = fedbias.trajectory(**problem, noise=noise, **length)
        return paths[:, 3:].mean(1) - quiet.optimum

    on_halves = simulated(2)
    assert_mean(first - on_halves, 0)
    assert_mean(second - on_halves, 0)
    assert_mean(whole - simulated(4), 0)
    plain, stderr = whole.mean(0), whole.std(0, ddof=1) / np.sqrt(len(whole))
    assert (abs(plain) > 10 * stderr).all()

    cured = fedbias.jackknife(whole, first, second)
    assert (abs(cured.mean(0)) + 10 * stderr < abs(plain)).all()
    assert cured.var(0) == pytest.approx(whole.var(0), rel=0.15)

    def shown(name):
        (line,) = re.findall(rf"^{name}.*", printed, re.MULTILINE)
        return np.array(re.findall(r"([-+]\d\S+) ± (\S+)", line), float).T

    assert_within(shown("Flower, minibatches"), [plain, stderr], 1e-4)
    assert_within(shown("Flower, jackknifed"), [cured.mean(0), stderr], 1e-4)
    measured, error = shown("fedbias, minibatches")
    assert_within(plain, measured, 4 * np.hypot(stderr, error))
    assert "more --rounds" not in printed


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--batch-size", "0"], "--batch-size must be at least"),
        (["--replicas", "3"], "--replicas must be at least"),
        (["--step-size", "-1"], "step_size must be positive"),
    ],
)
def test_a_bad_setting_is_refused_before_flower_starts(
    arguments, words, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE)
    monkeypatch.setattr(sys, "argv", ["run.py", *arguments])
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with pytest.raises(SystemExit) as stopped:
        runpy.run_path(str(EXAMPLE / "run.py"), run_name="__main__")
    assert words in str(stopped.value) + capsys.readouterr().err
    assert not list(tmp_path.rglob("flower.log"))
