"""`fedbias.trajectory`."""

import math

import numpy as np
import torch

from fedbias._analysis.steady_state.rungs import stable_steady_state
from fedbias._base import memory, validate
from fedbias._base.settings import TrajectorySettings, takes
from fedbias._base.threads import engine_access
from fedbias._base.validate import Array
from fedbias._engine.fusion import Compiler, read_compile
from fedbias._engine.runner import Chains, Runner, Stretch
from fedbias._engine.stepper import Stepper, block_length
from fedbias._model.problem import declared_step_size, pose
from fedbias._model.resolve import resolve
from fedbias._model.round.cohort import cheapest
from fedbias._model.round.preflight import prepare
from fedbias._model.round.schedule import read_schedule, scheduled_draws


@takes(TrajectorySettings)
def trajectory(settings: TrajectorySettings) -> Array:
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
        schedule = read_schedule(settings.schedule)
        step_size = declared_step_size(settings.step_size, federation)
        step_size = step_size or stable_steady_state(*pose(federation, None)).problem.step_size
        dynamics = cheapest(
            prepare(federation.as_trained(), step_size, start, bool(schedule)), start
        )
        profile = dynamics.profile
        size = chains * (
            8.0 * (rounds + 1) * len(start) + 160 * profile.cost.widest + 16 * profile.carried
        )
        memory.require(torch.device("cpu"), size, "The trajectory", "fedbias.run keeps no history")
        model = Chains.at(Stepper(dynamics), start, chains)
        model.limit = math.inf  # a path that runs away is worth seeing, as long as it is finite
        draw = scheduled_draws(dynamics, seed, schedule, rounds)
        runner = Runner([model], draw, block_length(profile, chains), compiler, overwrite=True)
        path = np.empty((chains, rounds + 1, len(start)))
        path[:, 0] = start.cpu().numpy()

        def record(stretch: Stretch) -> None:
            path[:, stretch.rounds.stop] = model.state["x"][0].cpu().numpy()

        runner.expect(rounds / 2)  # one round a call gains less from compiling than a block does
        runner.advance(rounds, record, every=1)
    return path
