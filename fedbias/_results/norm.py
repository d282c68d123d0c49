"""The norm of a mean over chains, without the inflation that sampling error gives it."""

import math

import numpy as np

from fedbias._base.validate import Array

_SIGMAS = 4.0  # standard errors, out to which a symmetric interval holds the lopsided true one


def deflated_norm(per_chain: Array, floor: Array) -> tuple[float, float]:
    """Return the norm of the chains' common mean, and its standard error.

    The squared norm of an average is too large by the sum of its coordinates' variances, which in
    many dimensions can be all of it. What is left after subtracting that sum is unbiased.

    The norm before the subtraction is nearly normal, so its interval is carried through the
    subtraction. That stretches the interval where the norm is close to zero, and the standard
    error is stretched to match.

    Args:
        per_chain: (chains, dim). Independent estimates.
        floor: (dim,). The error that they share.
    """
    chains, shifted = len(per_chain), per_chain - per_chain[0]
    mean, deviations = per_chain[0] + shifted.mean(0), shifted - shifted.mean(0)
    raw, shared = float(np.linalg.norm(mean)), float(np.linalg.norm(floor))
    noise = float(np.linalg.norm(deviations)) / math.sqrt(chains * (chains - 1))
    along = float(np.linalg.norm(deviations @ (mean / raw))) if raw else 0.0
    error = along / math.sqrt(chains * (chains - 1)) or noise

    def deflated(size: float) -> float:
        return 0.0 if size <= noise else size * math.sqrt(1 - (noise / size) ** 2)

    norm = deflated(raw)
    if not error > 0:  # the chains agree, or hold NaN
        return norm, error + shared
    sigmas = min(max((raw - noise) / error, 1.0), _SIGMAS)
    below = (norm - deflated(raw - sigmas * error)) / sigmas
    above = (deflated(max(raw, noise) + 2 * error) - norm) / 2
    return norm, math.hypot(max(below, above), shared)
