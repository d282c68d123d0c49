"""What the native generator decides from the whole graph, before it writes a statement."""

from torch import Tensor, fx

from . import indexing
from .graphs import name_of


def resident_entries(graph: fx.Graph, entries: int) -> dict[int, fx.Node]:
    """Find the state entries of which a round touches only some rows.

    Such an entry is only gathered from, and its output is itself or one indexed write to it. It can
    stay where torch keeps it, and be updated there.

    Args:
        graph: A round, whose first inputs and outputs are the state.
        entries: How many they are.

    Returns:
        The node that gives each such entry's output, by the entry's number.
    """
    output = graph.output_node()
    found = {}
    for number, entry in enumerate(graph.find_nodes(op="placeholder")[:entries]):
        while clones := [user for user in entry.users if name_of(user) == "clone"]:
            clones[0].replace_all_uses_with(entry)
            graph.erase_node(clones[0])
        results: list[fx.Node] = output.args[0]  # type: ignore[assignment]
        result, like = results[number], entry.meta["val"]
        written = name_of(result) in indexing.WRITES and list(result.users) == [output]
        others = (user for user in entry.users if user not in (result, output))
        if (
            isinstance(like, Tensor)
            and like.dtype.itemsize == 8
            and results.count(result) == 1
            and (result is entry or (written and result.args[0] is entry and entry not in results))
            and all(name_of(user) in indexing.READS and user.args[0] is entry for user in others)
        ):
            found[number] = result
    return found
