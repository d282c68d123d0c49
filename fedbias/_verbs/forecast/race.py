"""The stages in which `tune` compares its choices."""

import contextlib
import math
from collections.abc import Generator, Mapping
from dataclasses import replace
from typing import Any

from fedbias._base.progress import Progress
from fedbias._model.optimum.search import Optimum
from fedbias._verbs.sweep.grid import seed_of
from fedbias._verbs.sweep.task import FAILED, REFUSED
from fedbias._verbs.sweep.workers import KILLS, Task, Workers

from .choices import Choice, rank
from .effort import Effort
from .search import COMPLETED, MISSED, REACHED, Goal, Outcome, Stage, Trial, search

# Step sizes share their noise, so few runs rank them. Choices share none, so ties are replayed.
_SEARCH, _REPLAY = Effort(32, 1024, seconds=0.2), Effort(64, 4096, seconds=3.0)
# Among so many choices, all get few runs and a rough step size, and only the leaders a fine one.
_CROWD, _HEAT, _FINALISTS = 16, Effort(24, 24, seconds=0), 4
_TIED = 2  # standard errors of a difference
_MOST_REPLAYED = 4  # choices at once
_FIRST_HORIZON, _GROWTH = 16, 4  # rounds, and their factor from one stage to the next
# Without `rounds`, every choice gets the first number of rounds, and a promising one the second.
_SURE_HORIZON, _LAST_HORIZON = 1024, 65536
# Times the winner's rounds, for which the others are followed: a step size that is not yet
# refined may be off by that factor.
_RUNNERS_UP = 2


class Race:
    """Fills in the choices' trials.

    Attributes:
        warnings: The kind and the text of each that a trial gave, in a fixed order.
    """

    def __init__(
        self,
        choices: list[Choice],
        goal: Goal,
        optimum: Optimum | None,
        executor: Any,
        bar: Progress,
    ) -> None:
        self._choices, self._goal, self._optimum, self._bar = choices, goal, optimum, bar
        self._workers = None if executor is None else Workers(executor)
        self.warnings = [["FedbiasWarning", t.message] for c in choices for t in c.trials]

    def hold(self) -> None:
        """Search every choice, on runs of its rounds, or with a target of at most so many."""
        most = self._choices[0].request.rounds
        if self._goal.target is not None:
            self._lengthen(self._goal.target, most)
        elif sum(choice.settings.step_size is None for choice in self._choices) >= _CROWD:
            self._sift()
        else:
            self._search({c: self._stage(c.rounds) for c in self._choices if not c.trials})
        self._replay_ties(most)

    def _sift(self) -> None:
        """Find every choice's step size to a factor of 2, and refine those of the leaders."""
        stages = {c: Stage(self._goal, self._optimum, c.rounds, _HEAT) for c in self._choices}
        self._search({c: replace(stages[c], final=False) for c in self._choices if not c.trials})
        leaders = sorted(self._choices, key=lambda each: rank(each.best))[:_FINALISTS]
        self._search(
            {
                c: replace(stages[c], tried=tuple((t.step_size, t.score) for t in c.trials))
                for c in leaders
                if c.settings.step_size is None and c.best.status == COMPLETED
            }
        )

    def _lengthen(self, target: float, most: int | None) -> None:
        """Lengthen the runs until a choice reaches the target, or none is likely to."""
        waiting, horizon, limit = self._choices, _FIRST_HORIZON, most or _LAST_HORIZON
        won: list[float] = []
        while waiting:
            horizon = min(horizon, limit)
            final = not won and (horizon == limit or (most is None and horizon >= _SURE_HORIZON))
            before = {choice: choice.best for choice in waiting if choice.trials}
            stages = {}
            for choice in waiting:
                guess = before[choice].step_size if choice in before else None
                tail = choice.request.tail or 1  # which no run can be shorter than
                rounds = max(min(horizon + tail - 1, limit), tail)
                stages[choice] = self._stage(rounds, guess=guess, final=final)
            self._search(stages)
            won = [c.best.numbers["rounds"] for c in self._choices if c.best.status == REACHED]
            limit = int(min([limit, *(_RUNNERS_UP * rounds for rounds in won)]))
            waiting = [c for c in waiting if c.best.status == MISSED and horizon < limit]
            if final and most is None and not won:
                waiting = [c for c in waiting if _promising(before[c], c.best, target, limit)]
            horizon *= _GROWTH

    def _replay_ties(self, most: int | None) -> None:
        """Score again, on more runs and other noise, the choices that luck may have ordered."""
        replayed: list[Choice] = []
        while True:
            leader, *others = sorted(self._choices, key=lambda choice: rank(choice.best))
            tied = [other for other in others if _tied(leader.best, other.best)]
            fresh = [c for c in (leader, *tied) if c not in replayed and c.best.error[1]]
            if not (tied and fresh) or leader in replayed or leader.request.chains:
                return
            tasks = {}
            for choice in fresh[:_MOST_REPLAYED]:
                trial, seed = choice.best, seed_of(choice.settings.seed, {"for": "a replay"})
                rounds = int(trial.numbers["rounds"]) * (1 if trial.status == COMPLETED else 2)
                settings = replace(choice.settings, step_size=trial.step_size, seed=seed)
                stage = Stage(self._goal, self._optimum, min(rounds, most or rounds), _REPLAY)
                tasks[choice] = Task(search, settings, (stage,))
            for choice, outcome in self._run("Close choices", tasks).items():
                choice.replay(outcome.trials[0])
                replayed.append(choice)

    def _stage(self, rounds: int, guess: float | None = None, final: bool = True) -> Stage:
        return Stage(self._goal, self._optimum, rounds, _SEARCH, guess, final)

    def _search(self, stages: Mapping[Choice, Stage]) -> None:
        tasks = {each: Task(search, each.settings, (stage,)) for each, stage in stages.items()}
        rounds = max((stage.rounds for stage in stages.values()), default=0)
        for choice, outcome in self._run(f"Choices at {rounds:,} rounds", tasks).items():
            choice.trials += outcome.trials
            choice.bracketed = outcome.bracketed

    def _run(self, activity: str, tasks: Mapping[Choice, Task]) -> dict[Choice, Outcome]:
        numbered = dict(enumerate(tasks.values()))
        found: dict[int, Outcome | None] = {}
        arrivals = _here(numbered) if self._workers is None else self._workers.run(numbered)
        with contextlib.closing(arrivals):
            for arrived in arrivals:
                found |= arrived
                self._bar.show(activity, len(found), len(tasks))
        outcomes = {}
        for number, (choice, task) in enumerate(tasks.items()):
            step_size = getattr(task.settings, "step_size", None) or math.nan
            outcome = found[number] or Outcome([Trial(step_size, FAILED, message=KILLS)])
            lost = [trial for trial in outcome.trials if trial.status in (REFUSED, FAILED)]
            self.warnings += outcome.warnings + [["FedbiasWarning", t.message] for t in lost]
            outcomes[choice] = outcome
        return outcomes


def _here(tasks: Mapping[int, Task]) -> Generator[dict[int, Any], None, None]:
    yield {}
    for number, task in tasks.items():
        yield {number: task.function(task.settings, *task.arguments)}


def _promising(earlier: Trial, later: Trial, target: float, limit: int) -> bool:
    """Say whether the error would reach `target` by `limit`, if it fell on as a power of rounds."""
    longer = math.log(later.numbers["rounds"] / earlier.numbers["rounds"])
    if longer <= 0 or not later.error[0]:
        return False
    power = math.log(earlier.error[0] / later.error[0]) / longer
    return power * math.log(limit / later.numbers["rounds"]) >= math.log(later.error[0] / target)


def _tied(leader: Trial, other: Trial) -> bool:
    if leader.status != other.status or leader.status not in (COMPLETED, REACHED):
        return False
    if leader.status == COMPLETED:
        return other.score < leader.score + _TIED * math.hypot(leader.error[1], other.error[1])
    # An error that falls as one over the root of the rounds has twice its doubt in them.
    doubt = 2 * math.hypot(*(t.error[1] / t.error[0] if t.error[0] else 0 for t in (leader, other)))
    return other.score < leader.score * (1 + _TIED * doubt)
