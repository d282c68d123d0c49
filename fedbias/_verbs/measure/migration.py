"""Bringing a checkpoint of format version 1 to the present form.

Such a file keeps less than a resumed job needs. Its plan lacks the mixing time that set its marks,
its anchor is a flat vector, and the centre that its sums are taken about is not stored.
"""

import math

import numpy as np

from fedbias._analysis.steady_state.outcomes import SteadyState
from fedbias._base.storage.store import Snapshot
from fedbias._base.validate import Array

# What version 1 planned with: mixing times to the first mark, their ratio, and the shortest run.
_FIRST_MARK, _MARK_RATIO, _SHORTEST = 10, 1.5, 22.5
_ALIKE = 1e-9  # of x's size: chains must agree on the centre that they imply, up to round-off


def upgraded(snapshot: Snapshot, steadies: list[SteadyState]) -> Snapshot:
    """Return `snapshot`, of the same job as `steadies`, in the present form."""
    if "schedule" in snapshot:
        return snapshot
    settings = snapshot["settings"]
    chains, burn_in, block, shortest = settings["planned"]
    # Today's mixing time gives the very same marks, if it is still the one that planned them.
    now = max(steady.mixing_time for steady in steadies)
    mixing_time = now if math.ceil(_SHORTEST * now) == shortest else shortest / _SHORTEST
    schedule = {"chains": chains, "burn_in": burn_in, "block": block, "shortest": shortest}
    schedule |= {"first_mark": _FIRST_MARK * mixing_time, "mark_ratio": _MARK_RATIO}
    stages = {
        name: snapshot[name] and _chains(snapshot[name], steadies, burn_in)
        for name in ("chains", "burnt_in")
    }
    return snapshot | stages | {"schedule": schedule, "scales": settings["noise_scales"]}


def _chains(stored: Snapshot, steadies: list[SteadyState], burn_in: int) -> Snapshot:
    tracks = []
    for track, steady in zip(stored["tracks"], steadies, strict=True):
        anchor = _named(track["anchor"], steady)
        tracks.append(track | {"anchor": anchor, "centre": _centre(track, anchor["x"], steady)})
    if all(track["centre"] is not None for track in tracks):
        return stored | {"tracks": tracks}
    # Nothing tells what the first few sums are taken about, so their rounds are run again.
    for track, steady in zip(tracks, steadies, strict=True):
        state = track["anchor"] if stored["position"] > burn_in else track["state"]
        track |= {"state": state, "sums": {}, "segments": [], "centre": steady.x.cpu().numpy()}
    position = stored["anchored"] if stored["position"] > burn_in else stored["position"]
    return stored | {"tracks": tracks, "totals": None, "position": position}


def _named(flat_state: Array, steady: SteadyState) -> dict[str, Array]:
    shapes, units = steady.flat.shapes, steady.flat.units
    ends = np.cumsum([shape.numel() for shape in shapes.values()])
    parts = dict(zip(shapes, np.split(flat_state, ends[:-1], -1), strict=True))
    return {
        key: (part * units[key]).reshape(*part.shape[:-1], *shapes[key])
        for key, part in parts.items()
    }


def _centre(track: Snapshot, anchor: Array, steady: SteadyState) -> Array | None:
    """Return the x that the track's sums are taken about, if that can be known."""
    now, optimum = (x.cpu().numpy() for x in (steady.x, steady.problem.optimum.point))
    if track["segments"]:
        implied = (anchor - track["segments"][-1]["last"])[0]
        if np.ptp(implied, 0).max() > _ALIKE * abs(anchor).max():
            return None
        return now if abs(implied[0] - now).max() <= steady.floor else np.asarray(implied[0])
    # It was the fixed point, the optimum, or the fixed point of a sample of the participants.
    had_prediction = len(anchor) > 1
    unambiguous = steady.linearisation is not None and abs(now - optimum).max() <= steady.floor
    return now if had_prediction or (unambiguous and not steady.flat.sampled) else None
