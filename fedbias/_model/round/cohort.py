"""Rounds that cost only the clients that take part.

The algorithm runs, unchanged, on the drawn clients and on one more row, which is absent and holds
the weighted mean of all the others. What that row gains, every absent row has gained.
"""

import copy
import dataclasses

import torch
from torch import Tensor

from fedbias._base.errors import FallbackWarning, PluginError, warn
from fedbias._base.random.probes import Probe
from fedbias._base.random.stream import Stream
from fedbias._contracts.algorithm import State
from fedbias._contracts.calls import blaming, declares
from fedbias._contracts.noise import selects
from fedbias._contracts.round import Step

from .cost import count_cost
from .dynamics import MEMORY, SHIFT, TOTAL, Dynamics, Seating
from .events import Masks
from .inputs import GRADIENTS, PARTICIPANTS, Inputs, at
from .preflight import Profile, own_inputs

CLIENTS = "clients"  # the input that lists the drawn clients; `PARTICIPANTS` then counts each seat

# Gathering rows costs about what computing them does, so masking wins below these.
_FEWEST_CLIENTS, _CLIENTS_PER_SEAT = 32, 4
_SAME = 1e-9  # relative: two orders of summing agree far better, and a broken promise far worse
_OF_COHORTS = 1  # tells their streams from those of masked rounds, which a checkpoint may have used


class Cohort(Dynamics):
    """The simulation of `masked`, on the drawn clients alone.

    A client entry is carried as three: rows that only their own client's rounds change, the shift
    that they have all gained since, and their weighted total.
    """

    def __init__(self, masked: Dynamics, x: Tensor) -> None:
        vars(self).update(vars(masked))
        assert masked.participants is not None
        self._law, self._masked = masked.participants, masked
        declared = masked.federation.algorithm.client_entries or ()
        self._entries = (*declared, *[MEMORY] * (masked.first_memory is not None))
        self.inputs = {name: masked.inputs[name] for name in (GRADIENTS, PARTICIPANTS)}
        seating = self.seated(self.init(x), at(self.probe(Probe.COHORT, 1), 0))
        self.inputs = self.inputs | own_inputs(*seating[:3], seating.inputs)

    def init(self, x: Tensor) -> State:
        """See `Dynamics.init`."""
        return self.carried(super().init(x))

    def carried(self, state: State) -> State:
        """See `Dynamics.carried`."""
        state, axis = dict(state), state["x"].ndim - 1
        for key in self._entries:
            if key + SHIFT not in state:
                total = state[key].movedim(axis, -1) @ self.weights[:, 0]
                state |= {key + SHIFT: torch.zeros_like(total), key + TOTAL: total}
        return state

    def writable(self, state: State) -> State:
        """See `Dynamics.writable`."""
        return state | {key: state[key].clone() for key in self._entries}

    def seated(self, state: State, inputs: Inputs) -> Seating:
        """See `Dynamics.seated`."""
        clients, counts, whole = inputs[CLIENTS], inputs[PARTICIPANTS], self.federation
        last = torch.arange(len(clients), device=self.device) == len(clients) - 1
        weights = self.weights.index_select(0, clients) * (counts > 0)[:, None]
        absent = 1 - weights.sum()
        few = copy.copy(self._masked)
        few.federation = dataclasses.replace(
            whole,
            objective=whole.objective.select(clients),  # type: ignore[arg-type]
            noise=whole.noise.select(clients),  # type: ignore[arg-type]
            clients=len(clients),
        )
        few.inputs, few.weights = self.inputs, weights + last[:, None] * absent
        few.steps, few.everyone = self.steps.index_select(0, clients), self.everyone[: len(clients)]
        rows = {key: value for key, value in state.items() if not key.endswith((SHIFT, TOTAL))}
        for key in self._entries:
            drawn = state[key].index_select(0, clients) + state[key + SHIFT]
            others = state[key + TOTAL] - (_by_row(weights, drawn) * drawn).sum(0)
            others = others / torch.where(absent > 0, absent, 1.0)
            rows[key] = torch.where(_by_row(last, drawn), others, drawn)
        return Seating(few, rows, inputs, clients)

    def simulate(  # type: ignore[override]
        self,
        state: State,
        inputs: Inputs,
        scale: Tensor | None = None,
        watch: None = None,
        in_place: bool = False,
        **options: object,
    ) -> State:
        """See `Dynamics.simulate`."""
        seating = self.seated(state, inputs)
        after = seating.dynamics.simulate(seating.state, inputs, scale, **options)  # type: ignore[arg-type]
        return self._stored(state, seating, after, in_place)

    def flaw(self, x: Tensor) -> str:
        """Return the entry in which a round differs from the masked one, or ""."""
        masked, stream = self._masked, Probe.COHORT.stream(self.device)
        start, inputs = masked.init(x), at(self.probe(Probe.COHORT, 1), 0)
        for key in self._entries:
            start[key] = start[key] + stream.uniform(start[key].shape)
        clients = inputs[CLIENTS]
        full = at(masked.probe(Probe.COHORT, 1), 0)
        full[PARTICIPANTS] = full[PARTICIPANTS].zero_().index_add(0, clients, inputs[PARTICIPANTS])
        if len(self.own_inputs) != len(masked.own_inputs):
            return "its draws"
        for name, theirs in zip(self.own_inputs, masked.own_inputs, strict=True):
            value, shape = full[theirs], inputs[name].shape
            axes = [axis for axis, size in enumerate(value.shape) if size != shape[axis]]
            if len(axes) > 1 or (isinstance(self.inputs[name], Masks) and value.ndim - 1 in axes):
                return "its draws"
            inputs[name] = value.index_select(axes[0], clients) if axes else value
        seating = self.seated(state := self.carried(start), inputs)
        found = self.whole(self._stored(state, seating, _exact_round(*seating[:3]), False))
        for key, value in _exact_round(masked, start, full).items():
            size = float(value.nan_to_num().abs().max()) if value.numel() else 0.0
            if key != MEMORY and not torch.allclose(found[key], value, 0, _SAME * size, True):
                return f"state[{key!r}]"
        return ""

    def _stored(self, state: State, seating: Seating, after: State, in_place: bool) -> State:
        """Write the seats' new rows back."""
        result, clients = dict(after), seating.inputs[CLIENTS]
        for key in self._entries:
            change = after[key] - seating.state[key]
            own = (change - change[-1]) * _by_row(seating.inputs[PARTICIPANTS] > 0, change)
            if in_place:
                result[key] = state[key].index_put_((clients,), own, accumulate=True)
            else:
                result[key] = state[key].index_add(0, clients, own)
            gained = (_by_row(seating.dynamics.weights, change) * change).sum(0)
            result[key + SHIFT] = state[key + SHIFT] + change[-1]
            result[key + TOTAL] = state[key + TOTAL] + gained
        return result

    def _draw(self, seed: int, key: tuple[int, ...], leading: tuple[int, ...]) -> Inputs:
        federation = self.federation
        noise, participants, *own = (
            Stream(seed, *key, number, _OF_COHORTS, device=self.device)
            for number in range(len(self.inputs))
        )
        listed = self._law.listed(participants, leading).contiguous()
        # The last seat is that of the absent row.
        clients = listed.new_zeros(*leading, listed.shape[-1] + 1)
        counts = torch.zeros_like(clients, dtype=torch.float64)
        clients[..., :-1], counts[..., :-1] = listed, listed >= 0
        clients.clamp_(min=0)
        if self._law.may_repeat:  # a client's first seat counts for all of them
            ends = [torch.searchsorted(listed, listed, right=right) for right in (False, True)]
            counts[..., :-1] *= (ends[1] - ends[0]) * (listed.diff(prepend=listed[..., :1] - 1) > 0)
        steps = self.draws_per_round
        return {
            GRADIENTS: federation.noise.draw_among(noise, steps, federation.objective, clients),
            PARTICIPANTS: counts,
            CLIENTS: clients,
        } | {
            name: self.inputs[name].draw(stream, leading)
            for name, stream in zip(self.own_inputs, own, strict=True)
        }


@torch.no_grad()
def cheapest(dynamics: Dynamics, profile: Profile, x: Tensor) -> tuple[Dynamics, Profile]:
    """Return a `Cohort` and its size, if the plugins allow one and it pays; else what was given."""
    if not _suits(dynamics, x):
        return dynamics, profile
    algorithm = dynamics.federation.algorithm
    with blaming(algorithm, "forward"):
        cohort = Cohort(dynamics, x)
        if flaw := cohort.flaw(x):
            warn(
                f"{type(algorithm).__name__} declares client_entries, but {flaw} changes when a "
                "round runs on the drawn clients alone. All clients are computed, which is slower.",
                FallbackWarning,
            )
            return dynamics, profile
        state, drawn = cohort.writable(cohort.init(x)), cohort.probe(Probe.COHORT, 1)
        cost = count_cost(
            lambda: cohort.simulate(state, at(drawn, 0), in_place=True), cohort.vectorised
        )
    draw_bytes = sum(value.nbytes for value in drawn.values())
    carried = sum(value.numel() for value in state.values())
    return cohort, Profile(cost, cost, profile.gradients, draw_bytes, carried)


def _suits(dynamics: Dynamics, x: Tensor) -> bool:
    federation, law = dynamics.federation, dynamics.participants
    algorithm, objective, clients = federation.algorithm, federation.objective, federation.clients
    if law is None or algorithm.client_entries is None or algorithm.clients is not None:
        return False
    if clients < max(_FEWEST_CLIENTS, _CLIENTS_PER_SEAT * (law.seats + 1)):
        return False
    if not declares(algorithm, "client_entries", "forward", "init"):
        return False
    state = dynamics.init(x)
    for key in algorithm.client_entries:
        if key == "x" or key not in state or state[key].shape[:1] != (clients,):
            raise PluginError(
                f"{type(algorithm).__name__}.client_entries names {key!r}, which is not a state "
                "entry with one row for each client."
            )
    with blaming(objective, "select"):
        selected = objective.select(torch.zeros(1, dtype=torch.int64, device=dynamics.device))
    return selected is not None and selects(federation.noise, objective, clients)


def _exact_round(dynamics: Dynamics, state: State, inputs: Inputs) -> State:
    def exact(theta: Tensor, draw: Tensor, step: Step) -> Tensor:
        return dynamics.federation.objective(theta)  # type: ignore[no-any-return]

    return dynamics.advance(state, inputs, exact, drawn=True)


def _by_row(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (like.ndim - 1))
