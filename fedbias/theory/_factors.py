"""How the algorithm, the local steps and the clients enter every formula."""

import math
import numbers

from fedbias._base import validate as validate


def has_controls(algorithm: str) -> bool:
    """Say whether the algorithm is SCAFFOLD, and not FedAvg."""
    return validate.choice("algorithm", algorithm, ("scaffold", "fedavg")) == "scaffold"


def noise_sources(algorithm: str, local_steps: int) -> tuple[float, float]:
    """Return the parts of k that come from fresh noise and from the controls."""
    steps = validate.count("local_steps", local_steps)
    carried = (steps - 1) * (2 * steps - 1) / (12 * steps) if has_controls(algorithm) else 0.0
    return (steps - 1) / 4, carried


def per_client_share(clients: object) -> float:
    """Return 1/N."""
    if isinstance(clients, numbers.Real) and clients == math.inf:
        return 0.0
    return 1 / validate.count("clients", clients)
