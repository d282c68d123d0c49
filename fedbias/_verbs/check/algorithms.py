"""The checks on an algorithm."""

import warnings

import torch

from fedbias._base.errors import FallbackWarning, PluginError
from fedbias._base.random.probes import Probe
from fedbias._base.settings import Availability, PerClient
from fedbias._base.validate import SAME
from fedbias._model.round.cohort import Cohort, cheapest
from fedbias._model.round.flat import FlatRound
from fedbias._model.round.inputs import GRADIENTS, PARTICIPANTS, at

from . import rounds
from .bench import DIM, Bench, Bent, Checks, visited

_MANY_CLIENTS = 64  # enough for a round to be run on the drawn ones alone


def _support(bench: Bench) -> object:
    algorithm, clients = bench.plugin, bench.settings["clients"]
    cases: dict[str, dict[str, object]] = {}
    if algorithm.supports_unequal_steps and clients > 1:
        cases["supports_unequal_steps"] = {"local_steps": _unequal(clients)}
    if algorithm.supports_partial_participation and clients > 1:
        cases["supports_partial_participation"] = {"participation": clients // 2}
    for flag, changes in cases.items():
        flat = FlatRound(bench.problem(**changes))
        dynamics, state = flat.dynamics, flat.unpack(visited(flat, 1)[0])
        step = torch.arange(dynamics.draws_per_round)[:, None, None]
        idle = (step >= dynamics.steps) & (step < dynamics.federation.local_steps)
        drawn = dynamics.probe(Probe.CHECK_SUPPORT, rounds.TRIALS)
        for inputs in (at(drawn, index) for index in range(rounds.TRIALS)):
            unused = idle | (inputs[PARTICIPANTS] == 0)[:, None] if PARTICIPANTS in inputs else idle
            noise = inputs[GRADIENTS]  # with half batches, it has one more axis
            changed = noise + unused.reshape(*unused.shape, *[1] * (noise.ndim - unused.ndim))
            both = (dynamics.simulate(state, inputs | {GRADIENTS: e}) for e in (noise, changed))
            one, other = map(flat.pack, both)
            if not torch.allclose(one, other, SAME, SAME, equal_nan=True):
                raise PluginError(
                    f"It sets {flag}, but uses gradients that a client never computes; mask with "
                    "round_.present or round_.steps, and average with round_.average."
                )
    return None if cases else NotImplemented


def _client_entries(bench: Bench) -> object:
    algorithm = bench.plugin
    if not algorithm.supports_partial_participation or algorithm.clients is not None:
        return NotImplemented
    many: dict[str, object] = {"objective": Bent(DIM, _MANY_CLIENTS), "clients": _MANY_CLIENTS}
    if algorithm.supports_unequal_steps:
        many["local_steps"] = _unequal(_MANY_CLIENTS)
    ways = (
        {"participation": 5},
        {"participation": 5, "sampling": "weighted"},
        {"participation": Availability(1 / _MANY_CLIENTS)},
    )
    checked = False
    for way in ways if algorithm.client_entries is not None else ():
        flat = FlatRound(bench.problem(**many | way))
        with warnings.catch_warnings():
            warnings.simplefilter("error", FallbackWarning)
            try:
                found = cheapest(flat.dynamics, flat.problem.optimum.point)
            except FallbackWarning as flaw:
                raise PluginError(
                    f"{str(flaw).partition(' All clients')[0]} List every entry that has a row for "
                    "each client and let absent ones count only in sums weighted by "
                    "round_.weights, or set client_entries = None."
                ) from None
        checked |= isinstance(found, Cohort)
    return None if checked else NotImplemented


def _unequal(clients: int) -> PerClient:
    return PerClient(*(1 + client % 4 for client in range(clients)))


CHECKS: Checks = (
    rounds.FIRST | {"declared support": _support, "client entries": _client_entries} | rounds.LAST
)
