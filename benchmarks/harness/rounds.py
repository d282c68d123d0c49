"""fedbias's rounds without the set-up of a call, reached through its private names."""

import time

import torch

from fedbias._base.settings import SimulationSettings
from fedbias._engine.stepper import Stepper, block_length
from fedbias._model.resolve import resolve
from fedbias._model.round.cohort import cheapest
from fedbias._model.round.preflight import prepare

from .answers import require_same


def least(function, laps):
    """Return the seconds of the quickest lap, by the processor's clock."""
    seconds = []
    for _ in range(laps):
        start = time.process_time()
        function()
        seconds.append(time.process_time() - start)
    return min(seconds)


@torch.no_grad()
def paces(problem, chains, laps, rounds=None, eager=True):
    """Return the seconds of a round of all chains on each back end, and the gradients in a chain's.

    So many `rounds` are timed on noise that is drawn beforehand. By default, a whole block is
    timed as a run does it, with its drawing.
    """
    federation = resolve(SimulationSettings(**problem.settings()))
    x = federation.first_x
    dynamics = cheapest(prepare(federation, problem.step_size, x), x)
    stepper, length = Stepper(dynamics), rounds or block_length(dynamics.profile, chains)
    state = {k: v.expand(1, chains, *v.shape).clone() for k, v in dynamics.init(x).items()}
    block, seconds, ends = dynamics.draw_block(0, 0, (length, chains)), {}, []

    def lap():
        noise = block if rounds else dynamics.draw_block(0, 0, (length, chains))
        return stepper.run(state, noise, range(length))[0]["x"].numpy()

    def measure(name):
        ends.append(lap())
        require_same(f"The {name} round", ends[-1], ends[0])
        seconds[name] = least(lap, laps) / length

    if eager:
        measure("eager")
    stepper.take_shortcut()
    measure("recorded")
    stepper.compile(state, block, False)
    if not stepper.compiled:
        raise RuntimeError("The round got no kernel.")
    measure("native")
    return seconds, dynamics.profile.gradients
