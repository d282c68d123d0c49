"""Recognising the job that a checkpoint belongs to."""

import hashlib

import numpy as np
import torch

from fedbias._base.random import stream
from fedbias._base.random.probes import Probe
from fedbias._base.storage import migrations
from fedbias._base.storage.record import plain
from fedbias._base.storage.store import Snapshot, Store
from fedbias._base.validate import SAME
from fedbias._contracts.plugin import digest, options_of, shown_options
from fedbias._model.federation import Federation
from fedbias._model.round.inputs import at
from fedbias._model.round.preflight import prepare

# The settings in which a call may differ from the one whose checkpoint it resumes.
EXTENSIBLE = ("rounds", "rtol", "atol", "budget", "compile", "device")


def fingerprint(federation: Federation, step_size: float, near: torch.Tensor) -> Snapshot:
    """Return a hash of the plugins' tensors, and a few outputs of their round `near` a point.

    The outputs show a change in a plugin's code, or in data that a closure holds.
    """
    dynamics, path = prepare(federation, step_size, near), [near]
    algorithm, objective, noise = (
        [*plugin.parameters(), *plugin.buffers()]
        for plugin in (federation.algorithm, federation.objective, federation.noise)
    )
    tensors = (*algorithm, *objective, *dynamics.sampler.derived(), *noise)
    data = hashlib.sha256("".join(map(digest, tensors)).encode()).hexdigest()
    inputs = dynamics.probe(Probe.FINGERPRINT, 2)
    state = dynamics.init(near + Probe.FINGERPRINT.stream(near.device).uniform(near.shape))
    for index in range(2):
        state = dynamics.simulate(state, at(inputs, index))
        path.append(state["x"])
    gradients = federation.objective(near.expand(federation.clients, -1) + 1).sum(0)
    prints = {"behaviour": torch.cat(path), "gradients": gradients}
    arrays = {name: value.nan_to_num(0, 0, 0).cpu().numpy() for name, value in prints.items()}
    return {"data": data, "generation": stream.GENERATION, "spelling": migrations.SPELLING} | arrays


def labelled_options(federation: Federation, estimator: object) -> migrations.Options:
    """Return the options that the labels of a job's plugins stand for."""
    plugins = {kind: getattr(federation, kind) for kind in ("algorithm", "objective", "noise")}
    return {
        kind: {f"{name}={text}": options_of(plugin)[name] for name, text in shown_options(plugin)}
        for kind, plugin in (plugins | {"estimator": estimator}).items()
    }


def check_same_job(store: Store, stored: Snapshot, wanted: Snapshot) -> None:
    """Refuse unless two snapshots agree in "settings", "data" and "behaviour"."""
    before, now = plain(stored["settings"]), plain(wanted["settings"])
    if stored["data"] != wanted["data"] and before["objective"] == now["objective"]:
        raise store.refuse("was made with other data, or other plugin options")
    for name in now:
        if before.get(name) != now[name]:
            raise store.refuse(f"has other settings: {name}={before.get(name)}, not {now[name]}")
    # Rounds can be compared only on the same draws.
    same_draws = stored["generation"] == wanted["generation"]
    for name in ["behaviour"] * same_draws + ["gradients"]:
        old, new = stored[name], wanted[name]
        if old.shape != new.shape or not np.allclose(old, new, SAME, SAME * abs(new).max()):
            raise store.refuse("was made with other data or plugins, which compute another round")
