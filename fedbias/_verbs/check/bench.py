"""A small problem to try a plugin in."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fedbias._analysis.steady_state.rungs import Needs, set_up
from fedbias._base.errors import FedbiasError
from fedbias._base.random.probes import Probe
from fedbias._base.random.stream import Stream
from fedbias._base.settings import FederationSettings, RunSettings
from fedbias._contracts.noise import Noise
from fedbias._contracts.objective import RowObjective
from fedbias._contracts.row_noise import RowNoise
from fedbias._model.problem import Problem, pose
from fedbias._model.resolve import resolve
from fedbias._model.round.flat import FlatRound
from fedbias._verbs.measure.level import Level
from fedbias._verbs.measure.measurement import Measurement, Target
from fedbias._verbs.measure.request import read_request
from fedbias._verbs.measure.span import Span

# All different, so that a swapped axis shows.
CLIENTS, LOCAL_STEPS, DIM, CHAINS = 6, 4, 3, 5
_WARM_UP = 3  # rounds, after which every entry of a state has moved


class Bent(RowObjective):
    """Unequal clients with the row gradient θ − a + softplus(θ − a), for a point a in each row."""

    points: Tensor
    padded: Tensor  # (clients, the most rows, dim)
    shares: Tensor  # of each of those in its client's mean

    def __init__(self, dim: int, clients: int, fewest: int = 2) -> None:
        sizes = [fewest + client % 3 for client in range(clients)]
        super().__init__(dim, sizes, weights=sizes)
        self.register_buffer("points", Stream(0).normal((sum(sizes), dim)))
        for name, rows in (
            ("padded", self.points),
            ("shares", 1 / self.sizes[self.owner].double()),
        ):
            self.register_buffer(name, pad_sequence(list(rows.split(sizes)), batch_first=True))

    def forward(self, theta: Tensor) -> Tensor:
        """Return the gradients."""
        return (_bent(theta[:, None] - self.padded) * self.shares[..., None]).sum(1)

    def select(self, clients: Tensor) -> "Bent":
        """Return the objective of some clients."""
        return self.narrowed(clients, "padded", "shares")

    def weighted_gradient(self, theta: Tensor, row_weights: Tensor) -> Tensor:
        """Return the gradients under the given row weights."""
        rows = _bent(theta.index_select(0, self.owner) - self.points) * row_weights[:, None]
        return torch.zeros_like(theta).index_add(0, self.owner, rows)

    def batch_gradient(self, theta: Tensor, rows: Tensor) -> Tensor:
        """Return the gradients over the given rows."""
        return _bent(theta[:, None] - self.points[rows]).mean(1)


class Bench:
    """A plugin, with sound ones in the other roles."""

    def __init__(self, kind: str, plugin: Any) -> None:
        self.plugin = plugin
        clients = getattr(plugin, "clients", None) or CLIENTS
        fewest = 2 + (plugin.size if isinstance(plugin, RowNoise) else 0)  # rows of a client
        dim = _accepted_dim(plugin, clients, fewest) if kind == "noise" else DIM
        self.settings: dict[str, Any] = {
            "algorithm": "fedavg",
            "objective": Bent(dim, clients, fewest),
            "noise": "gaussian",
            "clients": clients,
            "local_steps": LOCAL_STEPS,
        } | ({} if kind == "estimator" else {kind: plugin})

    def problem(self, **changes: Any) -> Problem:
        """Return the problem, with other settings if they are given."""
        return pose(resolve(FederationSettings(**self.settings | changes)), None)[0]

    @property
    def chosen(self) -> Tensor:
        """A few of the clients: out of order, and one of them twice."""
        return torch.tensor([-1, 0, -1, 1]) % self.flat.problem.federation.clients

    @functools.cached_property
    def flat(self) -> FlatRound:
        """The problem's round. Building it checks shapes, dtypes and purity."""
        return FlatRound(self.problem())

    @functools.cached_property
    def span(self) -> Span:
        """A short run with the plugin as its estimator."""
        problem = self.problem()
        settings = RunSettings(estimator=self.plugin, chains=64, rounds=400, compile=False)
        target = Target(
            [Level(set_up(problem, False, Needs(analysis=True)))], np.ones(1), np.zeros(DIM)
        )
        measurement = Measurement(target, read_request(settings, problem.federation), None)
        measurement.run()
        return measurement.spans()[0]


# Each check raises with the remedy, or returns NotImplemented if it does not apply. One that could
# be made only in part returns the name of that part.
Checks = dict[str, Callable[[Bench], object]]


@torch.no_grad()
def visited(flat: FlatRound, rows: int) -> Tensor:
    """Return states that runs reach. Unlike random ones, they keep a variance positive, say."""
    dynamics, x = flat.dynamics, flat.problem.optimum.point
    starts = x + flat.x(flat.random(rows, Probe.CHECK_COMPILED))
    states = torch.stack([flat.pack(dynamics.init(start)) for start in starts])
    for index in range(_WARM_UP):
        states = flat.simulate(states, Probe.GROWTH + index)
    return states


def _bent(offset: Tensor) -> Tensor:
    return offset + offset.exp().log1p()


def _accepted_dim(noise: Noise, clients: int, fewest: int) -> int:
    """Return the dimension that `noise` is made for, as by its covariance."""
    for dim in (DIM, *range(1, 1000)):
        try:
            noise.shape(Bent(dim, clients, fewest), clients)
        except FedbiasError:
            continue
        except Exception:  # the first check reports this properly
            break
        return dim
    return DIM
