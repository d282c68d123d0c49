"""What a round's move is regressed on: numbers of the state, and numbers with a mean of zero.

Those means are exactly zero given the state and the listed events, by the laws of the inputs alone.
So any multiple of them can be taken from an average without biasing it.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbias._base.random.probes import Probe
from fedbias._contracts.algorithm import State
from fedbias._contracts.round import Step
from fedbias._model.round.dynamics import SHIFT, TOTAL, Dynamics, Loop, Selection
from fedbias._model.round.inputs import GRADIENTS, PARTICIPANTS, Inputs

_MOST_OUTCOMES = 64  # of all listed events together; each has a regression of its own
_FEW = 32  # numbers of an input that are taken as they are, whatever its shape
_SIZES = (1.0, 1e2, 1e4)  # times real innovations, at which a noise model must be linear
_LINEAR = 1e-9  # relative, in that test
_CODES = 2**30  # random whole numbers below this tell outcomes apart, and add up exactly

# A covariate, and what is subtracted from it. Kept apart, they show what is only round-off.
Term = tuple[Tensor, Tensor | float]


@dataclass(frozen=True)
class Detail:
    """How many covariates there are.

    Attributes:
        by_client: Whether each client has its own, and every number of the state is one.
        shapes: The polynomials in the local step by which a round's noise is summed.
        beyond_x: Whether other entries of the state count, those of clients by their mean.
    """

    by_client: bool
    shapes: int
    beyond_x: bool = True


DETAILS = (
    Detail(True, 3),
    Detail(True, 2),
    Detail(False, 2),
    Detail(False, 1),
    Detail(False, 1, False),
)


class OperatingPoint:
    """What the covariates of any detail need to know of a round near `centre`, (dim,).

    Args:
        dynamics: The round as it is simulated.
        masked: The same on all clients.
        centre: See above.
    """

    def __init__(self, dynamics: Dynamics, masked: Dynamics, centre: Tensor) -> None:
        self.dynamics, self.centre, self.is_masked = dynamics, centre, dynamics is masked
        federation, self.client_entries = masked.federation, masked.client_entries
        theta = centre.expand(federation.clients, -1)
        self.gradients: Tensor = federation.objective(theta)
        self.descent = torch.zeros_like(self.gradients)
        for step in range(federation.local_steps):
            slope = federation.objective(theta + self.descent)
            self.descent = self.descent - masked.step_size * slope * (step < masked.steps)
        self.descent = self.descent.nan_to_num(0, 0, 0)
        self.silent = masked.sampler.smooth(theta, masked.no_noise[0])
        self.is_plain = masked.sampler.draws_innovations and masked.noise_shape == theta.shape
        self.is_linear = self.is_alike = False
        if masked.first_memory is None:
            self._test_noise(masked, theta)

    def _test_noise(self, masked: Dynamics, theta: Tensor) -> None:
        """See whether gradients are linear in the innovations, and alike in all clients."""

        def error(innovation: Tensor) -> Tensor:
            return masked.sampler.smooth(theta, innovation) - self.silent

        def vanishes(gap: Tensor, like: Tensor) -> bool:
            return bool((gap.abs() <= _LINEAR * (like.abs() + self.silent.abs()).amax(0)).all())

        one, other = masked.innovations(masked.probe(Probe.LINEAR_NOISE, 2))[GRADIENTS][:, 0]
        self.is_linear = all(
            vanishes(
                error(size * (one + other)) + error(-size * one) - size * error(other),
                size * error(one),
            )
            for size in _SIZES
        )
        if self.is_plain:
            same = error(one[:1].expand_as(one))
            self.is_alike = vanishes(same - same[:1], same)


class Covariates:
    """The covariates of one chain's round.

    Attributes:
        listed: Every outcome of the events that are listed, (outcomes, ...).
        chances: Theirs, (outcomes,).
    """

    def __init__(self, near: OperatingPoint, detail: Detail, lists: bool) -> None:
        self._near, self._detail, dynamics = near, detail, near.dynamics
        self.listed, self.chances = _outcomes(near, lists)
        if self.listed:
            stream = Probe.FIT.stream(dynamics.device)
            self._keys = {
                name: stream.integers(values.shape[1:], 0, _CODES).double()
                for name, values in self.listed.items()
            }
            self._codes = torch.vmap(self._code)(self.listed)
        self._shapes = _step_shapes(dynamics, detail.shapes)
        if (law := dynamics.participants) is not None:
            expected = law.shares(law.expected[:, None], dynamics.weights)
            columns = [torch.ones_like(expected), near.gradients, near.descent]
            self._fixed = torch.cat(columns, 1)
            self._expected, self._expected_fixed = expected, expected[:, 0] @ self._fixed
            self._follows_weights = torch.allclose(
                expected / expected.sum(), dynamics.weights, 1e-12, 0
            )

    def watched(self, state: State) -> Tensor:
        """Return the numbers of a state, which may have leading axes, that count."""
        leading, weights = state["x"].shape[:-1], self._near.dynamics.weights[:, 0]
        parts = [state["x"]]
        for key, value in state.items():
            if key == "x" or key.endswith((SHIFT, TOTAL)) or not self._detail.beyond_x:
                continue
            if key + TOTAL in state:
                value = state[key + TOTAL]
            elif not self._detail.by_client and key in self._near.client_entries:
                value = value.movedim(len(leading), -1) @ weights
            parts.append(value.reshape(*leading, -1))
        return torch.cat(parts, -1)

    def magnitudes(self, state: State) -> Tensor:
        """Return the size of what each watched number sums. A conserved sum may itself be zero."""
        return self.watched({k: v.abs() for k, v in state.items() if not k.endswith(TOTAL)})

    def outcome(self, inputs: Inputs) -> Tensor:
        """Return the number of the listed outcome that has occurred, (1,)."""
        numbers = torch.arange(len(self._codes), device=self._codes.device)
        return ((self._codes == self._code(inputs)) * numbers).sum(0, keepdim=True)

    def terms(self, state: State, inputs: Inputs, loop: Loop) -> list[Term]:
        """Return the covariates of mean zero, as vectors."""
        selection = self._near.dynamics.selected(state, inputs)
        few = selection.dynamics
        shares = few.weights
        if few.participants is not None:
            shares = few.participants.shares(inputs[PARTICIPANTS][:, None], few.weights)
            total = shares.sum()
            shares = shares / torch.where(total > 0, total, 1.0)
        errors = self._errors(selection, loop)
        terms: list[Term] = [(self._pooled(shares * each), 0.0) for each in errors]
        factors = [self._rows(self._near.gradients, selection), state["x"] - self._near.centre]
        for name in few.own_inputs:
            if name in few.small:
                terms += [(values, 0.0) for values in self._spread(inputs[name], shares, [])]
            elif name not in self.listed:
                law = few.events[name]
                centred = law.features(inputs[name]) - law.expected
                spread = self._spread(centred, shares, [*factors, *errors[:1]])
                terms += [(values, 0.0) for values in spread]
        if few.participants is not None and PARTICIPANTS not in self.listed:
            terms += self._turnout(selection)
        return terms

    def _errors(self, selection: Selection, loop: Loop) -> list[Tensor]:
        """Return the noise of each client's gradients, summed by each polynomial: (rows, dim)."""
        near, sampler = self._near, selection.dynamics.sampler
        draws, shapes = selection.inputs[GRADIENTS], self._shapes
        if selection.clients is not None and shapes.shape[2] > 1:
            shapes = shapes.index_select(2, selection.clients)
        raw = self._detail.by_client or near.is_alike or not near.is_linear
        if near.is_plain and raw:
            return list((shapes * draws.double()[:, None]).sum(0).unbind())
        if not near.is_linear:
            return []
        draws = sampler.mixed(draws, True)
        silent = self._rows(near.silent, selection)
        theta = near.centre.expand(silent.shape)

        def add(sums: Tensor, step: Step) -> Tensor:
            noisy = sampler.perturb(theta, _at(draws, step))
            return sums + _at(shapes, step) * (noisy - silent)

        zeros = silent.new_zeros(shapes.shape[1], *silent.shape)
        return list(loop(add, zeros, len(draws)).unbind())

    def _spread(self, values: Tensor, shares: Tensor, factors: list[Tensor]) -> Iterator[Tensor]:
        """Yield an input, and where it acts on clients or coordinates, its products too."""
        rows, dim, shape = len(shares), len(self._near.centre), values.shape
        for last, laid in ((2, (rows, dim)), (2, (rows, 1)), (1, (1, dim)), (1, (rows, 1))):
            if len(shape) >= last and tuple(shape[-last:]) == (laid if last == 2 else (max(laid),)):
                weighed = shares * values.reshape(-1, *laid).sum(0)
                if values.numel() <= _FEW:
                    yield values.flatten()
                else:
                    yield self._pooled(weighed)
                yield from (self._pooled(weighed * factor) for factor in factors)
                return
        if values.numel() <= _FEW:
            yield values.flatten()
            yield from ((values.reshape(-1, 1) * (shares * f).sum(0)).flatten() for f in factors)

    def _turnout(self, selection: Selection) -> Iterator[Term]:
        """Yield sums over the clients that came, with their expectations."""
        few = selection.dynamics
        assert few.participants is not None
        drawn = few.participants.shares(selection.inputs[PARTICIPANTS][:, None], few.weights)
        entries = [
            value.reshape(len(drawn), -1)
            for key, value in selection.state.items()
            if self._detail.beyond_x and key in self._near.client_entries
        ]
        if self._detail.by_client:
            offset = (selection.state["x"] - self._near.centre).expand(len(drawn), -1)
            each = torch.cat([torch.ones_like(drawn), offset, *entries], 1)
            yield (drawn * each).flatten(), (self._expected * each).flatten()
            return
        yield (drawn * self._rows(self._fixed, selection)).sum(0), self._expected_fixed
        if selection.clients is None or self._follows_weights:
            expected = (
                self._expected if selection.clients is None else self._expected.sum() * few.weights
            )
            yield from (((drawn * rows).sum(0), (expected * rows).sum(0)) for rows in entries)

    def _pooled(self, values: Tensor) -> Tensor:
        return values.flatten() if self._detail.by_client else values.sum(0)

    def _code(self, inputs: Inputs) -> Tensor:
        events = self._near.dynamics.events
        parts = [(events[k].features(inputs[k]) * key).sum() for k, key in self._keys.items()]
        return sum(parts[1:], parts[0])

    @staticmethod
    def _rows(values: Tensor, selection: Selection) -> Tensor:
        return values if selection.clients is None else values.index_select(0, selection.clients)


def _outcomes(near: OperatingPoint, lists: bool) -> tuple[Inputs, Tensor]:
    """List together the events that have the fewest outcomes."""
    tables: dict[str, tuple[Tensor, Tensor]] = {}
    count = 1.0
    for name, law in sorted(near.dynamics.events.items(), key=lambda item: item[1].count):
        fits = lists and count * law.count <= _MOST_OUTCOMES
        if fits and (near.is_masked or name != PARTICIPANTS):
            tables[name], count = law.outcomes(), count * law.count
    ways = list(itertools.product(*(range(len(chances)) for _, chances in tables.values())))
    chances, listed = near.centre.new_ones(len(ways)), {}
    for (name, (values, own)), picks in zip(tables.items(), zip(*ways, strict=True), strict=True):
        listed[name], chances = values[list(picks)], chances * own[list(picks)]
    return listed, chances


def _step_shapes(dynamics: Dynamics, count: int) -> Tensor:
    """Return powers of the time in a round, and a flag for extra draws: (draws, some, rows, 1)."""
    local, steps = dynamics.federation.local_steps, dynamics.steps
    steps = steps[:1] if isinstance(dynamics.federation.steps, int) else steps
    draws = torch.arange(dynamics.draws_per_round, device=steps.device)[:, None, None]
    time = (2 * draws + 1) / steps - 1
    shapes = [time**power * (draws < steps) for power in range(min(count, local))]
    if dynamics.draws_per_round > local:
        shapes.append((draws >= local).double().expand_as(time))
    return torch.stack(shapes, 1)


def _at(values: Tensor, step: Step) -> Tensor:
    return values.index_select(0, step.reshape(1))[0] if isinstance(step, Tensor) else values[step]
