"""Forecasts of ReLU networks against the torch loops that people write, and the usual choices."""

import copy
import itertools
import math
import time
from typing import NamedTuple

import numpy as np
import problems
from harness import fresh, report
from harness.answers import DisagreementError

STEP_SIZE, LOCAL_STEPS, BATCH, WIDEST_GAP = 0.1, 5, 16, 4  # the last in standard errors


class Size(NamedTuple):
    hidden: tuple[int, ...]
    runs: int
    rounds: int
    looped: int  # the runs of the usual loop, whose time is scaled up to `runs`


SIZES = {"small": Size((28,), 32, 100, 4), "large": Size((1000, 940), 2, 50, 2)}
ROWS = (*SIZES, "usual")


class Task:
    """FedAvg on the digits, in float32. Every fifth row is held out."""

    def __init__(self, size):
        import torch
        from torch import nn

        torch.manual_seed(0)
        data, self.size, self.evaluating = problems.digits(), size, 0.0
        inputs, labels = torch.tensor(data["features"]).float(), torch.tensor(data["labels"])
        rows = torch.arange(len(labels))
        self.held = inputs[::5], labels[::5]
        kept = (own[own % 5 > 0] for own in rows.split(data["sizes"].tolist()))
        self.clients = [(inputs[own], labels[own]) for own in kept]
        self.sizes = torch.tensor([len(labels) for _, labels in self.clients])
        self.weights = self.sizes / self.sizes.sum()
        widths = itertools.pairwise([inputs.shape[1], *size.hidden, problems.CLASSES])
        layers = [layer for pair in widths for layer in (nn.Linear(*pair), nn.ReLU())]
        self.module, self.loss = nn.Sequential(*layers[:-1]), nn.functional.cross_entropy

    def evaluate(self, module):
        start = time.perf_counter()
        loss = self.loss(module(self.held[0]), self.held[1]).item()
        self.evaluating += time.perf_counter() - start
        return loss

    def settings(self):
        import fedbias

        objective = fedbias.objectives.FromModule(self.module, self.loss, self.clients)
        run = {"step_size": STEP_SIZE, "local_steps": LOCAL_STEPS, "rounds": self.size.rounds}
        run |= {"algorithm": "fedavg", "noise": fedbias.noise.Minibatch(BATCH)}
        return run | {"objective": objective, "chains": self.size.runs}


def forecast(task, settings):
    import fedbias

    f = fedbias.forecast(**settings, tail=1, evaluate=task.evaluate)
    return f.metrics["score"], f.metrics_stderr["score"] * math.sqrt(f.chains), f.chains


def bare(task, settings):
    import fedbias

    fedbias.trajectory(**settings)


def usual_loop(task, _):
    import torch

    losses, local = [], copy.deepcopy(task.module)
    optimiser = torch.optim.SGD(local.parameters(), STEP_SIZE)
    for _ in range(task.size.looped):
        server = task.module.state_dict()
        for _ in range(task.size.rounds):
            total = dict.fromkeys(server, 0)
            for (inputs, labels), weight in zip(task.clients, task.weights, strict=True):
                local.load_state_dict(server)
                for rows in torch.randint(len(labels), (LOCAL_STEPS, BATCH)):
                    optimiser.zero_grad()
                    task.loss(local(inputs[rows]), labels[rows]).backward()
                    optimiser.step()
                total = {k: total[k] + weight * v for k, v in local.state_dict().items()}
            server = total
        local.load_state_dict(server)
        losses.append(task.evaluate(local))
    return np.mean(losses), np.std(losses, ddof=1), len(losses)


def batched_loop(task, _):
    """Every run's clients at once, by `baddbmm`."""
    import torch

    runs, clients, module = task.size.runs, len(task.clients), copy.deepcopy(task.module)
    inputs, labels = map(torch.cat, zip(*task.clients, strict=True))
    first, sizes = (
        (v.repeat(runs)[:, None]) for v in (task.sizes.cumsum(0) - task.sizes, task.sizes)
    )
    server = [p.detach().expand(runs, *p.shape) for p in module.parameters()]
    for _ in range(task.size.rounds):
        local = [p.repeat_interleave(clients, 0).requires_grad_() for p in server]
        for rows in first + (torch.rand(LOCAL_STEPS, runs * clients, BATCH) * sizes).long():
            outputs = inputs[rows]
            for layer, (weight, bias) in enumerate(zip(local[::2], local[1::2], strict=True)):
                outputs = torch.baddbmm(
                    bias[:, None], outputs.relu() if layer else outputs, weight.mT
                )
            loss = task.loss(outputs.flatten(0, 1), labels[rows].flatten()) * len(rows)
            for p, gradient in zip(local, torch.autograd.grad(loss, local), strict=True):
                p.data.sub_(gradient, alpha=STEP_SIZE)
        server = [p.detach().unflatten(0, (runs, -1)).movedim(1, -1) @ task.weights for p in local]
    losses = []
    for run in zip(*server, strict=True):
        module.load_state_dict(dict(zip(module.state_dict(), run, strict=True)))
        losses.append(task.evaluate(module))
    return np.mean(losses), np.std(losses, ddof=1), len(losses)


def timed(way, size):
    """Return a way's held-out loss, its seconds, those in `evaluate`, and the peak memory."""
    task = Task(size._replace(rounds=1, runs=2, looped=2))
    way(task, task.settings())  # imports and first calls, which a session pays once
    task = Task(size)
    settings, start = task.settings(), time.perf_counter()
    loss = way(task, settings)
    return loss, time.perf_counter() - start, task.evaluating, fresh.peak()


def require_agreement(ours, theirs):
    # The loop may have too few runs to know its own spread.
    error = max(ours[1], theirs[1]) * math.sqrt(1 / ours[2] + 1 / theirs[2])
    if not abs(ours[0] - theirs[0]) < WIDEST_GAP * error:
        raise DisagreementError(f"The held-out losses are {ours[0]:.4f} and {theirs[0]:.4f}.")


def compare(name, size):
    ours, seconds, evaluating, peak = fresh.call(timed, forecast, size)
    theirs, looped, *_ = fresh.call(timed, usual_loop, size)
    require_agreement(ours, theirs)
    gain = looped * size.runs / size.looped / seconds
    report.row(name, f"{size.runs} runs of {size.rounds} rounds, s", report.figure(seconds))
    report.row(
        name,
        "Times quicker than the usual loop",
        report.at_least(gain, 25 if name == "small" else 1),
    )
    if name == "large":
        report.row(name, "Peak, GB", report.at_most(peak, 4))
        return
    theirs, batched, *_ = fresh.call(timed, batched_loop, size)
    require_agreement(ours, theirs)
    report.row(name, "Time over a loop batched by hand", report.at_most(seconds / batched, 1.5))
    least = fresh.call(timed, bare, size)[1] + evaluating
    report.row(name, "Time over `trajectory` and `evaluate`", report.at_most(seconds / least, 1.2))


def usual_choices(heart):
    import pandas as pd

    import fedbias

    data = problems.heart(heart)
    table = pd.DataFrame(data["features"]).add_prefix("x")
    table = table.assign(y=data["labels"], site=np.arange(len(data["sizes"])).repeat(data["sizes"]))
    start = time.perf_counter()
    objective = fedbias.objectives.Logistic(table, client="site", target="y", l2=0.1)
    fedbias.tune(objective=objective, rounds=200, choices="usual")
    return time.perf_counter() - start


def main(options, rows):
    report.header("Row", "What", "Measured")
    for name in rows:
        if name in SIZES:
            compare(name, SIZES[name])
        else:
            what = "The usual choices for 200 rounds" + ", on made-up rows" * (not options.heart)
            report.row(
                name, f"{what}, s", report.at_most(fresh.call(usual_choices, options.heart), 60)
            )
