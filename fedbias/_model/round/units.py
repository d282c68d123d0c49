"""The size of each state entry's response to noise, which serves as its unit."""

import math

import torch
from torch import Tensor

from fedbias._base.random.probes import Probe
from fedbias._contracts.round import Step
from fedbias._model.optimum.search import Optimum

from .dynamics import Dynamics, Gradient
from .inputs import GRADIENTS, PARTICIPANTS, at

SMALL_KICK = 1e-3  # of a typical gradient; it stands in for the noise where there is none
_LEAST_RESPONSE = 1e-3  # of plain SGD's; a round that clips more than that would hide its scale
_OVERFLOW = 1e150  # a response whose square is barely a float
# A response that is this many times plain SGD's, and grows so in one round, is no unit.
_FAR_BEYOND_SGD, EXPLOSIVE = 1e4, 1e2


@torch.no_grad()
def measure_units(dynamics: Dynamics, optimum: Optimum) -> tuple[dict[str, float], float, str]:
    """Kick two rounds, and see how far each entry moves.

    Checkpoints of format version 1 hold a state in these units, so their values must not change.

    Returns:
        Each entry's unit, a power of two; the largest local iterate, in x's unit; and how the
        response explodes, or "" if it does not.
    """
    state = dynamics.init(optimum.point)
    loud_inputs = at(dynamics.innovations(dynamics.probe(Probe.UNITS, 1)), 0)
    loud_inputs.pop(PARTICIPANTS, None)  # an absent client's entries would not respond
    quiet_inputs = loud_inputs | dynamics.silence()
    theta = optimum.point.expand(dynamics.federation.clients, -1)
    noisy, exact = (
        dynamics.sampler.smooth(theta, e[GRADIENTS][0]) for e in (loud_inputs, quiet_inputs)
    )
    typical = optimum.smallest_curvature * (float(optimum.point.abs().max()) or 1.0)
    size = _rms(noisy - exact) or SMALL_KICK * max(optimum.gradient_size, typical)
    stream, reach = Probe.KICKS.stream(dynamics.device), [0.0]

    def kicked(real: Gradient, theta: Tensor, innovation: Tensor, step: Step) -> Tensor:
        return real(theta, innovation) + size * stream.normal(theta.shape)

    def watched(real: Gradient, theta: Tensor, innovation: Tensor, step: Step) -> Tensor:
        reach.append(float(theta.abs().max()))
        return real(theta, innovation)

    quiet, loud, responses = state, state, []
    for _ in range(2):
        quiet = dynamics.advance(quiet, quiet_inputs, watched)
        loud = dynamics.advance(loud, loud_inputs, kicked)
        responses.append({key: _rms(loud[key] - quiet[key]) for key in state})
    first, second = responses
    # One draw of a single number can be small by chance; the larger of two rarely is.
    units = {key: max(first[key], second[key]) for key in state}
    step, draws = size * dynamics.step_size, dynamics.draws_per_round
    plain, explosion = step * math.sqrt(draws / len(theta)), ""
    if not all(response < _OVERFLOW for response in second.values()):
        explosion = "the iterates overflow within two rounds"
    elif units["x"] > _FAR_BEYOND_SGD * step * draws and second["x"] > EXPLOSIVE * first["x"] > 0:
        explosion = "a disturbance grows more than a hundredfold each round"
    if explosion:
        units, reach = dict.fromkeys(state, plain), [0.0]
    units["x"] = max(units["x"], _LEAST_RESPONSE * plain) if units["x"] else plain
    # Powers of two make the change of units exact.
    units = {key: 2.0 ** round(math.log2(unit or units["x"])) for key, unit in units.items()}
    return units, max(reach) / units["x"], explosion


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt()) if values.numel() else 0.0
