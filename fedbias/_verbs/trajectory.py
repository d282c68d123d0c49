"""`fedbias.trajectory`."""

import numpy as np
import torch

from fedbias._analysis.steady_state.rungs import stable_steady_state
from fedbias._base import memory, validate
from fedbias._base.errors import DivergenceError
from fedbias._base.settings import SimulationSettings, takes
from fedbias._base.threads import engine_access
from fedbias._base.validate import Array
from fedbias._engine.fusion import Compiler, read_compile
from fedbias._engine.stepper import Stepper, block_length
from fedbias._model.federation import resolve
from fedbias._model.problem import declared_step_size, pose
from fedbias._model.round.cohort import cheapest
from fedbias._model.round.preflight import prepare


@takes(SimulationSettings)
def trajectory(settings: SimulationSettings) -> Array:
    """Return every iterate of a simulation, as (chains, rounds + 1, dim); row 0 is the start.

    By default one chain runs for 100 rounds from 0. With the same seed and number of chains, the
    noise is that of `run`. Nothing is asked of the method's stability unless values overflow.

    >>> trajectory(objective="quadratic", noise="none", step_size=0.5, start=8, rounds=2)[0, :, 0]
    array([8. , 2. , 0.5])
    """
    with engine_access():
        federation = resolve(settings)
        chains = validate.count("chains", 1 if settings.chains is None else settings.chains)
        rounds = validate.count("rounds", 100 if settings.rounds is None else settings.rounds, 0)
        start = federation.first_x
        seed = validate.count("seed", settings.seed, 0)
        compiler = Compiler(read_compile(settings.compile))
        step_size = declared_step_size(settings.step_size, federation)
        step_size = step_size or stable_steady_state(*pose(federation, None)).problem.step_size
        dynamics = cheapest(prepare(federation, step_size, start), start)
        profile = dynamics.profile
        size = chains * (
            8.0 * (rounds + 1) * len(start) + 160 * profile.cost.widest + 16 * profile.carried
        )
        memory.require(torch.device("cpu"), size, "The trajectory", "fedbias.run keeps no history")
        stepper, block = Stepper(dynamics, profile, start), block_length(profile, chains)
        state = {k: v.expand(1, chains, *v.shape).clone() for k, v in dynamics.init(start).items()}
        inputs = dynamics.draw_block(seed, 0, (block, chains))
        # One round a call gains less from compiling than a whole block does.
        if compiler.due(stepper.saving(chains, rounds / 2)):
            compiler.attempt([stepper], [state], inputs)
        path = np.empty((chains, rounds + 1, len(start)))
        path[:, 0] = start.cpu().numpy()
        for first in range(0, rounds, block):
            inputs = dynamics.draw_block(seed, first // block, (block, chains)) if first else inputs
            rows = []
            for index in range(min(block, rounds - first)):
                state, _ = stepper.run(state, inputs, range(index, index + 1), overwrite=True)
                rows.append(state["x"][0].clone())
            path[:, first + 1 : first + 1 + len(rows)] = values = torch.stack(rows, 1).cpu().numpy()
            if not np.isfinite(values).all():
                raise DivergenceError(
                    f"The iterates diverge at step_size={step_size:g}: they are no longer finite "
                    f"by round {first + len(rows)}; lower step_size."
                )
    return path
