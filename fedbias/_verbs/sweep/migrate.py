"""Taking over the entries of a checkpoint that records no seeds, as fedbias 0.1 wrote them.

Its labels show simple options only, and its keys and seeds were derived from those labels.
"""

from typing import Any

from fedbias._base.storage.record import plain
from fedbias._base.storage.store import Snapshot
from fedbias._contracts.registry import CONTRACTS, abridged

from .grid import Point, seed_of

_PROBLEM = ("algorithm", "objective", "noise", "clients", "local_steps", "participation")
_SEEDED_BY = (*_PROBLEM, "sampling", "step_size")


def migrated(entry: Snapshot, points: list[Point], taken: set[int]) -> tuple[int, Snapshot] | None:
    """Return the first free point that `entry` belongs to, and the entry in that point's terms."""
    own = [i for i, p in enumerate(points) if i not in taken and _is(entry["settings"], p.job)]
    answered = [i for i in own if "asked" in entry and _is(entry["asked"], points[i].described)]
    if not own:
        return None
    index, stored = (answered or own)[0], entry["settings"]
    # Such rows have no columns of moments, but their snapshot holds the sums.
    whole = answered and not stored["moments"]
    return index, entry | {
        "settings": points[index].job,
        "asked": plain(points[index].described) if whole else None,
        "run_seed": seed_of(stored["seed"], {name: stored[name] for name in _SEEDED_BY}),
    }


def _is(stored: dict[str, Any], wanted: dict[str, Any]) -> bool:
    """Say whether settings agree; one that did not exist when they were stored must be unset."""
    before, now = plain(stored), plain(wanted)
    now |= {kind: abridged(now[kind]) for kind in CONTRACTS}
    return all(before.get(name) == now.get(name) for name in before | now)
