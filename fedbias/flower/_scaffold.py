"""The two halves of SCAFFOLD: a strategy for the server, and a mod for the sites."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp.typing import ClientAppCallable
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
from torch import Tensor

from fedbias._base.errors import PluginError

from ._correction import Correction
from ._queries import tensors_of

# The records that travel beside the app's own, which never sees them.
_SERVER = "fedbias.server-control"
_COPY = "fedbias.copy-of-control"  # for a site that has lost its own before
_SITE = "fedbias.control"  # in a reply, and in the site's context
_LOST = "fedbias.had-no-control"
_REFUSED = "scaffold_mod: "


class _Site(NamedTuple):
    """What the server keeps of a site. `joined` and `replied` count the strategy's rounds."""

    control: dict[str, Tensor]
    weight: float
    joined: int
    replied: int
    forgets: bool


class Scaffold(FedAvg):
    """SCAFFOLD for a Flower app whose `ClientApp` has `scaffold_mod`. It takes FedAvg's arguments.

    Each site's control is the mean of its gradients in its last round. The server keeps a copy of
    each, and sends their weighted mean with the model, so a lost reply cannot put the mean wrong.

    Raises:
        PluginError: From `start`, if a site lacks the mod, or the mod cannot correct its training.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._sites: dict[int, _Site] = {}
        self._rounds = 0  # unlike `server_round`, it goes on if `start` is called again

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Add the server's control to FedAvg's messages."""
        messages = list(super().configure_train(server_round, arrays, config, grid))
        control = ArrayRecord(self._control({*grid.get_node_ids()}))
        for message in messages:
            message.content = RecordDict({**message.content, _SERVER: control})
            if (site := self._sites.get(message.metadata.dst_node_id)) and site.forgets:
                message.content[_COPY] = ArrayRecord(site.control)
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Keep the sites' controls, and average their models as FedAvg does."""
        replies, taken = list(replies), []
        for reply in replies:
            failure = f"Node {reply.metadata.src_node_id} cannot run SCAFFOLD"
            if reply.has_error():
                if reply.error.reason and reply.error.reason.startswith(_REFUSED):
                    raise PluginError(f"{failure}: {reply.error.reason.removeprefix(_REFUSED)}.")
            elif _SITE not in reply.content:
                raise PluginError(
                    f"{failure}: its reply holds no control. Make its app with "
                    "ClientApp(mods=[fedbias.flower.scaffold_mod])."
                )
            else:
                taken.append((reply, _take(reply, _SITE, _LOST)))
        aggregated = super().aggregate_train(server_round, replies)  # which checks the weights
        self._rounds += 1
        for reply, records in taken:
            old = self._sites.get(node := reply.metadata.src_node_id)
            metrics: Any = next(iter(reply.content.metric_records.values()))
            self._sites[node] = _Site(
                control=records[_SITE].to_torch_state_dict(),
                weight=metrics[self.weighted_by_key],
                joined=old.joined if old else self._rounds,
                replied=self._rounds,
                forgets=old is not None and (old.forgets or _LOST in records),
            )
        return aggregated

    def _control(self, connected: set[int]) -> dict[str, Tensor]:
        """Return each parameter's mean control, over the sites that train it."""
        # A site that restarts comes back as a new node, and must not count twice. So one that is
        # away, and was last heard before another joined, is left out until it returns.
        newest = max((site.joined for site in self._sites.values()), default=0)
        parts = defaultdict(list)
        for node, site in self._sites.items():
            if site.weight and (node in connected or site.replied >= newest):
                for name, control in site.control.items():
                    parts[name].append((site.weight, control))
        return {name: _mean(each) for name, each in parts.items()}


def scaffold_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Make a site train by SCAFFOLD: `ClientApp(mods=[scaffold_mod])`, under `Scaffold`.

    While the train function runs, each step of a torch optimiser has the server's control minus
    the site's added to its gradients. The mean of the raw gradients is the site's next control,
    which is kept in its context and sent with the reply. Other strategies' messages pass through.
    """
    if _SERVER not in message.content:
        return call_next(message, context)
    records = _take(message, _SERVER, _COPY)
    server = records[_SERVER].to_torch_state_dict()
    own = records.get(_COPY, context.state.get(_SITE, ArrayRecord())).to_torch_state_dict()
    # Without a control of its own, a site takes one round of plain steps.
    shifts = {name: control - own.get(name, control) for name, control in server.items()}
    correction = Correction(tensors_of(message), shifts)
    with correction.applied():
        reply = call_next(message, context)
    if reply.has_error():
        return reply
    try:
        control = ArrayRecord(correction.control(tensors_of(reply)))
    except PluginError as error:  # the server would take a mere exception for a passing failure
        refusal = Error(ErrorCode.MOD_FAILED_PRECONDITION, f"{_REFUSED}{error}")
        return Message(refusal, reply_to=message)
    context.state[_SITE] = reply.content[_SITE] = control
    if not own:
        reply.content[_LOST] = ConfigRecord()
    return reply


def _take(message: Message, *keys: str) -> dict[str, Any]:
    """Take records out of `message`, but not out of a content that other messages may share."""
    content = dict(message.content)
    taken = {key: content.pop(key) for key in keys if key in content}
    message.content = RecordDict(content)
    return taken


def _mean(parts: list[tuple[float, Tensor]]) -> Tensor:
    first, total = parts[0][1], sum(weight for weight, _ in parts)
    mean = torch.zeros_like(first, dtype=torch.promote_types(first.dtype, torch.float64))
    for weight, control in parts:
        mean.add_(control, alpha=weight / total)
    return mean.to(first.dtype)
