"""The two halves of an audit's queries: the server's questions, and a site's answer."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from torch import Tensor

import fedbias
from fedbias._base.errors import DataError
from fedbias._verbs.series.labels import matched


class Totals(NamedTuple):
    """The loss of all sites' rows, its gradient, and the first name of each tied parameter."""

    loss: float
    gradient: dict[str, Tensor]
    ties: dict[str, str]


def answer(
    message: Message,
    module: torch.nn.Module,
    loss: Callable[[Any, Tensor], Tensor],
    data: Any,
    weight_decay: float = 0.0,
) -> Message:
    """Reply to a query of `Audited` with the site's loss and gradient, over all of its rows.

    They are computed in float64 and in eval mode, and the module is left as it is.

    Args:
        message: What the app's query function was given.
        module: The model, with the same layers frozen as in training. The query has its values.
        loss: Maps (outputs, targets) to a mean over rows.
        data: The site's training rows, as an (inputs, targets) pair or a Dataset of fixed items.
        weight_decay: The optimiser's, which adds ½ · weight_decay · |x|² to the loss.
    """
    given, own = tensors_of(message), module.state_dict(keep_vars=True)
    listed = list(given) == list(map(str, range(len(own))))  # a record made from a list
    problem = "The query must have the entries of the module's state dict"
    places = range(len(own)) if listed else matched(own, given, problem)
    keys = {name: list(given)[place] for name, place in zip(own, places, strict=True)}
    for name, key in keys.items():
        if given[key].shape != own[name].shape:
            raise DataError(f"{problem}, but {name!r} has shape {tuple(given[key].shape)} in it.")
    fixed = {name: given[key] for name, key in keys.items() if not own[name].requires_grad}
    with _evaluating(module, fixed):
        site = fedbias.objectives.FromModule(module, loss, [data], weight_decay)
        x = torch.cat([given[keys[name]].double().ravel() for name, _ in site.parameter_shapes])
        value, gradient = site.loss(x[None]).item(), site.unflatten(site(x[None])[0])
    owners = {own[name]: keys[name] for name in gradient}
    content = RecordDict()
    content["gradient"] = ArrayRecord({keys[name]: part for name, part in gradient.items()})
    content["metrics"] = MetricRecord({"loss": value, "num-examples": int(site.sizes.sum())})
    content["ties"] = ConfigRecord({keys[n]: owners[p] for n, p in own.items() if p in owners})
    return Message(content, reply_to=message)


def totals(grid: Grid, nodes: Collection[int], model: dict[str, Tensor], timeout: float) -> Totals:
    """Ask every node about `model`. Without one of them, the totals would be another problem's."""
    content = RecordDict({"arrays": ArrayRecord(model)})
    messages = [Message(content, node, MessageType.QUERY) for node in nodes]
    replies = {r.metadata.src_node_id: r for r in grid.send_and_receive(messages, timeout=timeout)}
    for node in nodes:
        if node not in replies or replies[node].has_error():
            why = replies[node].error.reason if node in replies else "no reply came"
            raise DataError(f"Node {node} did not answer a query ({why}).")
        if replies[node].content.keys() != {"gradient", "metrics", "ties"}:
            raise DataError(f"The query function of node {node} must return flower.answer(...).")
    answers: list[Any] = [replies[node].content for node in nodes]
    if len({frozenset(each["gradient"]) for each in answers}) > 1:
        raise DataError("The sites train different parameters, so no one loss is minimised.")
    rows = sum(each["metrics"]["num-examples"] for each in answers)
    loss, gradient = 0.0, dict[str, Tensor]()
    for each in answers:
        share = each["metrics"]["num-examples"] / rows
        loss += share * each["metrics"]["loss"]
        for name, part in each["gradient"].to_torch_state_dict().items():
            gradient[name] = share * part + gradient.get(name, 0)
    return Totals(loss, gradient, dict(answers[0]["ties"]))


def tensors_of(message: Message) -> dict[str, Tensor]:
    """Return the arrays of a message, whatever its record is called."""
    records = message.content.array_records.values()
    return {name: entry for each in records for name, entry in each.to_torch_state_dict().items()}


@contextlib.contextmanager
def _evaluating(module: torch.nn.Module, entries: Mapping[str, Tensor]) -> Iterator[None]:
    """Give `module` some entries and eval mode for a while. A loss may close over it."""
    before = {name: entry.clone() for name, entry in module.state_dict().items() if name in entries}
    modes = {layer: layer.training for layer in module.modules()}
    try:
        module.eval().load_state_dict(entries, strict=False)
        yield
    finally:
        module.load_state_dict(before, strict=False)
        for layer, mode in modes.items():
            layer.training = mode
