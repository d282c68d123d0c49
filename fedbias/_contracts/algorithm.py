"""The contract of an algorithm."""

from typing import Any, NamedTuple, Self

from torch import Tensor

from .plugin import Plugin
from .round import Round

State = dict[str, Tensor]


class _Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __deepcopy__(self, _: object) -> Self:
        return self  # an argument that the algorithm does not keep need not allow a copy


class Algorithm(Plugin):
    """One round of a federated optimiser, as a pure function of one chain's state.

    The state is a dict of float64 tensors, whose entry "x" is the iterate that is reported.
    A round must not change its arguments or itself, and takes all randomness from `round_`.

    Attributes:
        extra_draws: Independent gradient draws that a round needs beyond `local_steps`.
        supports_unequal_steps: Whether the round is right when `round_.steps` differ, as under
            `PerClient` and `Epochs`.
        supports_partial_participation: Whether it is right when some clients are absent, and
            leaves their own state alone.
        client_entries: The state entries that have a row for each client, if a round may be run on
            the drawn clients alone; docs/plugins.md says what that promises. () if there are none.
        clients: The number of clients, if the algorithm fixes it.
    """

    clients: int | None = None
    client_entries: tuple[str, ...] | None = None
    extra_draws: int = 0
    supports_unequal_steps: bool = False
    supports_partial_participation: bool = False
    _arguments: _Arguments

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Keep the constructor's arguments, so that `derive` can call it again with symbols."""
        self = super().__new__(cls)
        vars(self)["_arguments"] = _Arguments(args, kwargs)
        return self

    def init(self, x: Tensor, clients: int) -> State:
        """Return the state of a run that starts at `x`, (dim,)."""
        return {"x": x}

    def forward(self, state: State, round_: Round) -> State:
        """Return the state after one round: the same entries, with the same shapes."""
        raise NotImplementedError("an algorithm must define forward(state, round_)")
