"""Whether points that the iterates reached still belong to the optimum."""

import torch
from torch import Tensor

from fedbias._contracts.objective import Objective

from .descent import Descent, End
from .field import Field
from .search import Optimum

# Of the points whose gradients are looked at, by distance; the farthest may be up another's wall.
_RANKS = (0, 1, 2, 4, 8, 16, 32, 64)
_RESTORING = 0.5  # of the smallest curvature: a weaker pull back may mean another basin
_HOME = 0.05  # of a point's distance, within which descent from it has come back


@torch.no_grad()
def strays(objective: Objective, optimum: Optimum, points: Tensor, thorough: bool) -> bool:
    """Say whether descent from one of `points`, (rows, dim), ends away from the optimum.

    A descent costs as much as the search for the optimum, so only the point that is pulled back
    least is followed; and unless `thorough`, only if that pull is weak.
    """
    field, offsets = Field(objective, points.device), points - optimum.point
    distances = offsets.norm(dim=1)
    far = distances.argsort(descending=True)[[min(rank, len(points) - 1) for rank in _RANKS]]
    far = far[_HOME**2 * distances[far] > optimum.errors.norm()]
    if not len(far):
        return False
    pulls = torch.stack([field(points[k]) @ offsets[k] for k in far]) / distances[far] ** 2
    if not thorough and pulls.min() >= _RESTORING * optimum.smallest_curvature:
        return False
    weakest = far[pulls.argmin()]

    def home(x: Tensor) -> bool:
        return bool((x - optimum.point).norm() <= _HOME * distances[weakest])

    descent = Descent(field, points[weakest])
    return descent.run(until=home) in (End.ROOT, End.ENDLESS) and not home(descent.x)
