"""Schedules, averaging, a larger batch and the cures on one budget of rows, for a ReLU network.

Usage: python examples/equal_rows.py [--quick]
"""

import sys

import torch
from fedbias.noise import Minibatch
from sklearn.datasets import load_digits
from torch import nn

import fedbias

quick = "--quick" in sys.argv
torch.manual_seed(0)

# Five clients, each of which holds four of the ten digits. Every fifth image is held out.
pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
pixels, numbers = pixels.float() / 16, torch.arange(len(digits))
held, owner = numbers % 5 == 0, (digits // 2 + numbers % 2) % 5
clients = [(pixels[~held & (owner == k)], digits[~held & (owner == k)]) for k in range(5)]
module = nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10))


def evaluate(module):
    outputs = module(pixels[held])
    loss = nn.functional.cross_entropy(outputs, digits[held])
    return {"loss": loss, "accuracy": (outputs.argmax(1) == digits[held]).float().mean()}


objective = fedbias.objectives.FromModule(module, nn.functional.cross_entropy, clients)
plain = {"algorithm": "fedavg", "objective": objective, "evaluate": evaluate}
plain |= {"noise": Minibatch(8), "local_steps": 5, "tail": 1, "chains": 4 if quick else 16}
changes = {
    "last iterate": {},
    "averaged": {"tail": None},  # the last half of the iterates
    "cosine": {"schedule": "cosine"},
    "wsd": {"schedule": "wsd"},
    "double batch": {"noise": Minibatch(16)},
    "jackknife": {"method": "jackknife"},
    "extrapolation": {"method": "richardson"},
}
rows, steps = (2_000, [0.2]) if quick else (20_000, [0.1, 0.2, 0.3, 0.5, 0.7])

# Each gets its own best step size, and the rounds that the rows pay for.
best = {}
print(f"{'':14}rounds  step size   held-out loss  accuracy")
for name, change in changes.items():
    tuned = fedbias.tune(**plain | change, rows=rows, step_size=steps)
    best[name] = f = tuned.forecast
    loss = f"{f.metrics['loss']:.3f} ± {f.metrics_stderr['loss']:.3f}"
    print(
        f"{name:14}{f.rounds:6}{f.settings['step_size']:11}{loss:>16}{f.metrics['accuracy']:10.1%}"
    )

ax = fedbias.plot.forecast(best, x="rows")
ax.set_yscale("log")
ax.figure.savefig("equal_rows.png", dpi=120)

run = {name: best["last iterate"].settings[name] for name in ("step_size", "rounds")}
print()
print(fedbias.explain(**plain, **run))
