"""The Flower example: SCAFFOLD ends near the pooled fit, FedAvg does not, and the audit says so."""

import contextlib
import importlib
import re
import sys
import time
import tomllib
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from local_grid import Grid, distance, pooled_fit

EXAMPLE = Path(__file__).parents[2] / "examples" / "flower"
CONFIG = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
HUNG_SECONDS = 1200
SWITCHES = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}


@pytest.fixture
def app(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    names = ("task", "client_app", "server_app")
    yield SimpleNamespace(**{name: importlib.import_module(name) for name in names})
    for name in names:
        del sys.modules[name]


def assert_outcome(task, model, report, scaffold):
    data = [task.load_data(site).tensors for site in range(len(task.SITES))]
    truth = distance(torch.load(model), pooled_fit(task.make_model(), data, CONFIG["weight-decay"]))
    assert truth < 0.06 if scaffold else truth > 0.2
    assert float(re.search(r"The model is (\S+) from", report)[1]) == pytest.approx(truth, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("scaffold", [True, False])
def test_the_app_in_one_process(scaffold, app, tmp_path):
    config = CONFIG | {"scaffold": scaffold, "output": str(tmp_path)}
    grid = Grid(app.client_app.app, len(app.task.SITES), config=config)
    app.server_app.app(grid, SimpleNamespace(run_config=config))
    report = (tmp_path / "audit.txt").read_text("utf-8")
    assert_outcome(app.task, tmp_path / "model.pt", report, scaffold)


def watch(folder, arguments):
    """Run the example; return its output, its processes' variables and their sockets' hosts."""
    variables, hosts, deadline = {}, set(), time.monotonic() + HUNG_SECONDS
    with (folder / "output").open("wb") as output:
        command = [sys.executable, "-B", "-X", "utf8", EXAMPLE / "run.py", *arguments]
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


@pytest.mark.study
@pytest.mark.parametrize("scaffold", [True, False])
def test_the_app_in_a_real_federation(scaffold, app, tmp_path):
    printed, variables, hosts = watch(tmp_path, [] if scaffold else ["--fedavg"])
    assert hosts == {"127.0.0.1"}
    assert len(variables) >= 3  # the SuperLink and two SuperNodes
    assert all(SWITCHES.items() <= each.items() for each in variables.values() if each)
    assert not [each for each in variables if each.is_running() and each.status() != "zombie"]
    assert_outcome(app.task, tmp_path / "flower_results" / "model.pt", printed, scaffold)
