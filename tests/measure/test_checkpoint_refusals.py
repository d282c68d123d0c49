"""A checkpoint that is not this job's is refused with the cause, and is left as it was."""

import errno
import json
import os
import shutil
import zipfile

import numpy as np
import pytest
import torch
from job_support import SMALL, assert_same, logistic, patients, watching

import fedbias
from fedbias import StorageError

RUN = SMALL | {"rounds": 60}
VERBS = ["run", "debias", "sweep"]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    for verb in VERBS:
        getattr(fedbias, verb)(**RUN, checkpoint=folder / verb)
    return folder


@pytest.fixture
def folder(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "copies")


def assert_refused(verb, path, cause, **settings):
    before, beside = path.read_bytes(), sorted(path.parent.iterdir())
    with watching() as stretches, pytest.raises(StorageError, match=cause) as error:
        getattr(fedbias, verb)(**RUN | settings, checkpoint=path)
    assert str(path) in str(error.value)
    assert "left untouched" in str(error.value)
    assert (path.read_bytes(), sorted(path.parent.iterdir())) == (before, beside)
    assert not stretches


@pytest.mark.parametrize("verb", ["run", "sweep"])
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"step_size": 0.21}, "step_size=0.2"),
        ({"seed": 1}, "seed=0"),
        ({"chains": 6}, "chains=5"),
        ({"algorithm": "fedavg"}, "algorithm=scaffold"),
        ({"estimator": "direct"}, "estimator=balance"),
        ({"objective": fedbias.objectives.LogCosh(0.4)}, "objective=logcosh"),
        ({"rounds": 30}, "already holds"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_settings(verb, changes, cause, folder):
    assert_refused(verb, folder / verb, cause, **changes)


@pytest.mark.slow
def test_another_correction(folder):
    assert_refused("debias", folder / "debias", "other settings", orders=(1,), ratio=1.5)


@pytest.mark.parametrize(("verb", "other"), [("run", "sweep"), ("debias", "run"), ("sweep", "run")])
def test_another_verb(verb, other, folder):
    assert_refused(verb, folder / other, f"holds a {other} checkpoint")


@pytest.mark.slow_beyond(1)
@pytest.mark.parametrize("verb", ["run", "sweep"])
def test_one_other_cell_in_the_table(verb, tmp_path):
    table, settings = patients(), {"noise": "minibatch", "rounds": 100}
    getattr(fedbias, verb)(**RUN | settings, objective=logistic(table), checkpoint=tmp_path / "w")
    table.loc[7, "age"] += 0.1
    assert_refused(verb, tmp_path / "w", "other data", **settings, objective=logistic(table))


@pytest.mark.slow_beyond(1)
@pytest.mark.parametrize("verb", ["run", "sweep"])
def test_other_data_in_a_closure(verb, tmp_path):
    def objective(weight):
        return fedbias.objectives.FromGradient(lambda x: x + weight * torch.sin(x) ** 2, dim=1)

    for _ in range(2):  # an equal closure is accepted
        getattr(fedbias, verb)(**RUN, objective=objective(0.3), checkpoint=tmp_path / "w")
    assert_refused(verb, tmp_path / "w", "other data", objective=objective(0.3001))


def rezip(path, edit):
    with zipfile.ZipFile(path) as archive:
        members = edit({name: archive.read(name) for name in archive.namelist()})
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def newer(members):
    manifest = json.loads(members["fedbias.json"])
    return members | {"fedbias.json": json.dumps(manifest | {"version": manifest["version"] + 1})}


def flip_a_number(path):
    content = bytearray(path.read_bytes())
    content[content.rindex(b"\x93NUMPY") + 130] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "upgrade fedbias": lambda path: rezip(path, newer),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-30]),
    "damaged": flip_a_number,
    "is empty": lambda path: path.write_bytes(b""),
    "not a fedbias file, or": lambda path: path.write_text("my notes\n"),
    "not a fedbias file;": lambda path: rezip(path, lambda _: {"notes.txt": "mine"}),
    "holds a result": lambda path: path.unlink() or fedbias.save(np.zeros(3), path),
}


@pytest.mark.parametrize("verb", VERBS)
@pytest.mark.parametrize("cause", DAMAGE)
def test_a_file_that_cannot_be_resumed(verb, cause, folder):
    DAMAGE[cause](folder / verb)
    assert_refused(verb, folder / verb, cause)


@pytest.mark.parametrize("verb", VERBS)
@pytest.mark.parametrize(
    ("name", "cause"),
    [("missing/work", "No such file"), ("run/work", "Not a directory"), (".", "is a directory")],
)
def test_an_unwritable_path_is_reported_first(verb, name, cause, folder):
    with watching() as stretches, pytest.raises(StorageError, match=cause):
        getattr(fedbias, verb)(**RUN, checkpoint=folder / name)
    assert not stretches


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["run", pytest.param("debias", marks=pytest.mark.slow), "sweep"])
def test_a_full_disk_keeps_the_last_good_checkpoint(verb, tmp_path, monkeypatch):
    function, path, good = getattr(fedbias, verb), tmp_path / "work", []

    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill_the_disk(stretches):
        if len(stretches) == 3:
            good.append(path.read_bytes())
            monkeypatch.setattr(np.lib.format, "write_array", full)

    with watching(fill_the_disk), pytest.raises(StorageError, match=r"No space left.*intact"):
        function(**RUN, checkpoint=path, checkpoint_seconds=0)
    monkeypatch.undo()
    assert [file.read_bytes() for file in tmp_path.iterdir()] == good
    assert_same(function(**RUN, checkpoint=path), function(**RUN))


def test_a_job_does_not_overwrite_one_that_took_its_path(folder):
    path = folder / "work"

    def take_the_path(_):
        shutil.copy(folder / "run", path)

    with watching(take_the_path), pytest.raises(StorageError, match="taken by another job"):
        fedbias.run(**RUN, seed=1, checkpoint=path)
    assert path.read_bytes() == (folder / "run").read_bytes()
