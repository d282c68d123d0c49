"""`Scaffold` and `scaffold_mod` end at the pooled fit, which Newton's method finds separately."""

import copy
import functools
import subprocess
import sys

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord
from flwr.clientapp.mod import LocalDpMod
from flwr.serverapp.strategy import FedAvg
from local_grid import (
    DECAY,
    Grid,
    client_app,
    descend,
    distance,
    exact_steps,
    line,
    log_loss,
    pooled_fit,
    sites,
)
from plugin_problems import assert_within
from torch import nn
from torch.optim import SGD

import fedbias
from fedbias.flower import Scaffold, scaffold_mod

DATA = sites()
FIT = pooled_fit(line(), DATA)


def train(grid, rounds=50, model=None, strategy=Scaffold, each_round=None, **options):
    start = ArrayRecord((model or line()).state_dict())
    strategy = strategy(fraction_evaluate=0.0, **options)
    return strategy.start(grid, start, num_rounds=rounds, evaluate_fn=each_round).arrays


def test_it_ends_at_the_pooled_fit_and_fedavg_does_not():
    assert distance(train(Grid(client_app(DATA), 4)), FIT) < 1e-6
    assert distance(train(Grid(client_app(DATA), 4), 20, strategy=FedAvg), FIT) > 0.05


def test_half_of_the_sites_in_each_round_are_enough():
    assert distance(train(Grid(client_app(DATA), 4), 100, fraction_train=0.5), FIT) < 1e-6


def groups(model, rows, site):
    """Each site lists the parameters in its own order, and has a schedule."""
    both = [{"params": [model.weight], "lr": 0.3}, {"params": [model.bias], "momentum": 0.3}]
    optimiser = SGD(both[:: (-1) ** site], lr=0.5, weight_decay=DECAY)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.9)
    for _ in range(3):
        descend(model, optimiser, [rows])
        schedule.step()


def two_optimisers(model, rows, site):
    optimisers = [SGD([p], lr=0.4, weight_decay=DECAY) for p in model.parameters()]
    for _ in range(3):
        model.zero_grad()
        log_loss(model(rows[0]), rows[1]).backward()
        before = copy.deepcopy([p.grad for p in model.parameters()])
        for optimiser in optimisers:
            optimiser.step()
        assert all(map(torch.equal, before, [p.grad for p in model.parameters()]))


def closure(model, rows, site):
    optimiser = SGD(model.parameters(), lr=0.4, weight_decay=DECAY)

    def loss():
        optimiser.zero_grad()
        log_loss(model(rows[0]), rows[1]).backward()

    optimiser.step(loss)
    optimiser.step(closure=loss)
    optimiser.step(loss)


class Subclass(SGD):
    def step(self):
        super().step()


def subclass(model, rows, site):
    SGD(model.parameters())  # torch gives a class its hooks when it is first made
    descend(model, Subclass(model.parameters(), lr=0.4, weight_decay=DECAY), [rows] * 3)


def own_decay(model, rows, site):
    """Only one site has a penalty, which is that of the whole federation."""
    exact_steps(model, rows, 1, weight_decay=(site == 1) * DECAY * 125 / 53)


def scaled(model, rows, site):
    optimiser = SGD(model.parameters(), lr=0.4, weight_decay=DECAY, fused=bool(site % 2))
    scaler = torch.amp.GradScaler("cpu")
    for factor in (1, torch.inf, 1, 1):
        optimiser.zero_grad()
        scaler.scale(factor * log_loss(model(rows[0]), rows[1])).backward()
        scaler.step(optimiser)
        scaler.update()


momentum = functools.partial(exact_steps, lr=0.3, momentum=0.5, nesterov=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "steps", [groups, closure, subclass, momentum, two_optimisers, own_decay, scaled]
)
def test_any_use_of_an_optimiser_is_corrected(steps):
    assert distance(train(Grid(client_app(DATA, steps), 4), 70), FIT) < 1e-6


@pytest.mark.slow
def test_a_frozen_layer_and_buffers_in_single_precision():
    layers = nn.Linear(2, 3).requires_grad_(False), nn.BatchNorm1d(3, affine=False).eval()
    model, data = nn.Sequential(*layers, nn.Linear(3, 1)), sites(torch.float32)
    steps = functools.partial(exact_steps, lr=1.0)
    end = train(Grid(client_app(data, steps, lambda: copy.deepcopy(model)), 4), 45, model)
    assert distance(end, pooled_fit(model, data)) < 1e-5
    assert end["2.weight"].dtype == "float32"


class Offsets(nn.Module):
    """Parameters that start alike; a sparse one; and one that only some sites' losses use."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.rare = (nn.Parameter(torch.zeros(1)) for _ in range(3))
        self.table = nn.Embedding.from_pretrained(torch.zeros(2, 1), freeze=False, sparse=True)
        self.double()

    def forward(self, x):
        outputs = x[:, :1] * self.first + x[:, 1:] * self.second + self.table((x[:, 0] > 0).long())
        return outputs + (x[:, :1] > 1.5) * self.rare if (x[:, 0] > 1.5).any() else outputs


@pytest.mark.slow
def test_parameters_that_are_alike_sparse_or_unused():
    def steps(model, rows, site):
        others = {"params": [model.first, model.second, model.rare][:: (-1) ** site]}
        optimiser = SGD([others | {"weight_decay": DECAY}, {"params": model.table.weight}], lr=0.6)
        for _ in range(3):
            optimiser.zero_grad()
            penalty = DECAY / 2 * model.table(torch.arange(2)).square().sum()
            (log_loss(model(rows[0]), rows[1]) + penalty).backward()
            optimiser.step()

    assert not (DATA[0][0][:, 0] > 1.5).any()
    dense = Offsets()
    dense.table.sparse = False
    end = train(Grid(client_app(DATA, steps, Offsets), 4), 70, dense)
    assert distance(end, pooled_fit(dense, DATA)) < 1e-6


@pytest.mark.slow
def test_failures_and_lost_replies_leave_the_sum_right():
    generator = np.random.default_rng(0)
    grid = Grid(client_app(DATA), 4, lambda *_: generator.choice(["fails", "lost", "", "", ""]))
    assert distance(train(grid, 80), FIT) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("event", ["always forgets", "restarts", "forgets", "joins", "is away"])
def test_a_site_that_comes_and_goes(event):
    grid = Grid(client_app(DATA), 4)

    def each_round(number, _):
        if event == "always forgets" or (event, number) == ("forgets", 3):
            grid.states.pop(11, None)
        elif (event, number) in [("restarts", 3), ("joins", 0), ("is away", 3)]:
            del grid.sites[11]
        if number == 6 and 11 not in grid.sites:
            grid.sites[99 if event == "restarts" else 11] = 1

    assert distance(train(grid, 60, each_round=each_round), FIT) < 1e-6


@pytest.mark.study
def test_with_minibatches_the_long_run_mean_is_that_of_run():
    def steps(model, rows, site):
        batches = ([part[at] for part in rows] for at in torch.randint(len(rows[0]), (3, 1)))
        descend(model, SGD(model.parameters(), lr=1.0, weight_decay=DECAY), batches)

    monitor = fedbias.Monitor()
    train(Grid(client_app(DATA, steps), 4), 2500, each_round=lambda _, x: monitor.update(x))
    ours = monitor.summary()
    objective = fedbias.objectives.FromModule(line(), log_loss, DATA, weight_decay=DECAY)
    setting = {"step_size": 1.0, "local_steps": 3, "noise": fedbias.noise.Minibatch(1)}
    length = {"chains": 64, "rounds": 300, "compile": False, "estimator": "direct"}
    theirs = fedbias.run(algorithm="scaffold", objective=objective, **setting, **length)
    error = np.hypot(ours.stderr, theirs.stderr)
    assert_within(ours.mean, theirs.mean, 3 * error)
    assert abs(theirs.bias / error).max() > 6, "the optimum itself would pass"


def by_hand(model, rows, site):
    log_loss(model(rows[0]), rows[1]).backward()
    model.weight.data -= model.weight.grad


def line_search(model, rows, site):
    def loss():
        model.zero_grad()
        (value := log_loss(model(rows[0]), rows[1])).backward()
        return value

    torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe").step(loss)


def resets(model, rows, site):
    model.reset_parameters()
    exact_steps(model, rows, site)


def one_site_lacks_it(message, context, call_next):
    mod = scaffold_mod if context.node_id != 12 else lambda m, c, f: f(unseen(m), c)
    return mod(message, context, call_next)


def unseen(message):
    message.content = type(message.content)({k: message.content[k] for k in ("arrays", "config")})
    return message


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mods": [one_site_lacks_it]}, r"Node 12 .* ClientApp\(mods="),
        ({"train": by_hand}, "never stepped a torch optimiser"),
        ({"train": line_search}, "line search"),
        ({"train": resets}, "'weight' was not the server's"),
        ({"train": functools.partial(exact_steps, lr=1e200)}, "diverged"),
        ({"mods": [scaffold_mod, LocalDpMod(1.0, 1.0, 1.0, 0.1)]}, "clipping, noise or masking"),
    ],
)
def test_it_is_never_silently_fedavg(options, words):
    with pytest.raises(fedbias.PluginError, match=words):
        train(Grid(client_app(DATA, **options), 4), 2)


def test_a_train_function_that_raises_leaves_no_hook():
    def steps(model, rows, site):
        exact_steps(model, rows, site)
        if grid.round == 2:
            kept.append(model)
            raise KeyError

    kept, grid = [], Grid(client_app(DATA, steps), 4)
    with pytest.raises(KeyError):
        train(grid, 2)
    (model,), before = kept, kept[0].bias.item()
    model.bias.grad = torch.zeros_like(model.bias)
    SGD([model.bias], lr=1.0).step()
    assert model.bias.item() == before


def test_without_flower_the_error_says_what_to_install():
    code = "import sys; sys.modules['flwr'] = None; import fedbias.flower; fedbias.flower.Scaffold"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "needs Flower. Install it with: pip install 'fedbias[flower]'" in done.stderr
