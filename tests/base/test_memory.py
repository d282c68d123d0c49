"""A job that its process would be killed for is refused."""

import psutil
import pytest
import torch
from job_support import child, exit_code

import fedbias
from fedbias._base import memory

UNLIMITED = 2**63 - 4096


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/slurm/job/step", {"slurm/job/memory.max": 2e8, "slurm/job/step/memory.max": "max"}),
        ("0::/slurm/job", {"slurm/memory.max": 9e8, "slurm/job/memory.max": 2e8}),
        ("0::/hidden/by/a/container", {"memory.max": 2e8, "other/memory.max": 1e8}),
        (
            "5:cpu,cpuacct:/other\n4:memory:/slurm/job\n0::/",
            {
                "memory/memory.limit_in_bytes": UNLIMITED,
                "memory/other/memory.limit_in_bytes": 1e8,
                "memory/slurm/job/memory.limit_in_bytes": 2e8,
            },
        ),
    ],
)
def test_the_tightest_control_group_counts(membership, files, tmp_path, monkeypatch):
    for name, limit in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit if limit == 'max' else int(limit)}\n")
    (tmp_path / "cgroup").write_text(membership + "\n")
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert memory.capacity(torch.device("cpu")) == 2e8
    with pytest.raises(fedbias.SettingError, match=r"may use 0\.2 GB"):
        fedbias.trajectory(rounds=10**6, chains=100)


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces these limits")
@pytest.mark.parametrize(("kind", "held"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_what_is_left_under_a_ulimit_counts(kind, held):
    def limited():
        process = psutil.Process()
        limit = getattr(process.memory_info(), held) + 5 * 10**8
        process.rlimit(getattr(psutil, kind), (limit, limit))
        # Its 0.6 GB are within the limit, but not within what is left of it.
        with pytest.raises(fedbias.SettingError, match=r"about 0\.6 GB .* may use 0\.[45] GB"):
            fedbias.trajectory(rounds=75_000, chains=1000, compile=False)
        assert len(fedbias.trajectory(rounds=3, chains=4, compile=False))

    fedbias.trajectory(rounds=3, chains=4, compile=False)  # loads what the child would have to
    with child(limited) as process:
        assert exit_code(process) == 0


def test_a_dask_workers_limit_counts():
    from distributed import Client

    local = {"processes": False, "dashboard_address": None, "host": "127.0.0.1"}
    with Client(protocol="tcp://", n_workers=1, memory_limit=3 * 10**9, **local) as client:
        inside = client.submit(memory.capacity, torch.device("cpu")).result()
        assert inside == min(3e9, memory.capacity(torch.device("cpu")))
