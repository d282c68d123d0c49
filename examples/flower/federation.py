"""Run this folder's Flower app on one machine: a SuperLink, and a SuperNode for each site."""

import contextlib
import os
import socket
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

import psutil
import tomli_w

HOST = "127.0.0.1"
POLL_SECONDS = 0.2
PATIENCE_SECONDS = 10  # for a process to stop when it is asked to; then it is killed


def environment(home):
    """Return variables under which Flower reports to nobody, and has no settings but ours."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("FLWR_")}
    return inherited | {
        "FLWR_HOME": home,
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "no_proxy": HOST,
        # Flower starts its own commands by name.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
    }


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def stop(processes):
    """End the processes, and all that they started."""
    family = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            family += [process, *process.children(recursive=True)]
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    for process in psutil.wait_procs(family, PATIENCE_SECONDS)[1]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def run(sites, config, log):
    """Run the app with so many `sites`. `config` overrides the app's; Flower writes to `log`."""
    link, *nodes = free_ports(1 + sites)
    processes, failure = [], f"The federation failed; see {log}"
    with contextlib.ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory())
        output = stack.enter_context(log.open("wb"))
        stack.callback(stop, processes)

        def start(name, *arguments):
            command = [Path(sysconfig.get_path("scripts"), name), *map(str, arguments)]
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            processes.append(psutil.Popen(command, env=environment(home), **streams))

        def wait_until(condition):
            while not condition():
                if any(each.poll() is not None for each in processes[: 1 + len(nodes)]):
                    raise SystemExit(failure)
                time.sleep(POLL_SECONDS)

        def write(name, settings):
            Path(home, name).write_text(tomli_w.dumps(settings), "utf-8")
            return Path(home, name)

        def listening():
            return any(each.status == psutil.CONN_LISTEN for each in processes[0].net_connections())

        address, local = f"{HOST}:{link}", ["--insecure", "--host", HOST, "--port"]
        start("flower-superlink", *local, link)
        wait_until(listening)
        for number, port in enumerate(nodes):
            site = write(f"site{number}.toml", {"site": number})
            start("flower-supernode", *local, port, "--superlink", address, "--node-config", site)
        write("config.toml", {"superlink": {"here": {"address": address, "insecure": True}}})
        overrides = write("run.toml", config)
        start("flwr", "run", Path(__file__).parent, "here", "--stream", "--run-config", overrides)
        wait_until(lambda: processes[-1].poll() is not None)
