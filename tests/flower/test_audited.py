"""`Audited` and `answer` against the pooled fit, which Newton's method finds separately."""

import copy
import functools

import pytest
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAdam, FedAvg
from local_grid import (
    DECAY,
    Grid,
    client_app,
    descend,
    distance,
    line,
    log_loss,
    pooled_fit,
    sites,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedbias import DataError, DiagnosticWarning, SettingTypeError
from fedbias.flower import Audited, Scaffold, answer

DATA, SINGLE = sites(), sites(torch.float32)
FIT = pooled_fit(line(), DATA)


def run(grid, rounds, inner=FedAvg, model=None, evaluate_fn=None, **options):
    strategy = Audited(inner(fraction_evaluate=0.0), **options)
    start = ArrayRecord((model or line()).state_dict())
    return strategy, strategy.start(grid, start, num_rounds=rounds, evaluate_fn=evaluate_fn)


def epoch(model, rows, site, lr=0.3):
    loader = DataLoader(TensorDataset(*rows), batch_size=5, shuffle=True)
    descend(model, torch.optim.SGD(model.parameters(), lr=lr, weight_decay=DECAY), loader)


def test_the_audit_finds_the_pooled_fit_and_what_averaging_would_do():
    history, make = [], functools.partial(line, torch.float32)
    grid = Grid(client_app(SINGLE, epoch, make), 4)
    strategy, result = run(grid, 12, model=make(), evaluate_fn=lambda _, x: history.append(x))
    assert strategy.audit.converged
    assert strategy.audit.norm == pytest.approx(distance(result.arrays, FIT), rel=1e-5)
    assert distance(strategy.audit.corrected, FIT) < 1e-6
    with pytest.warns(DiagnosticWarning):
        kept = history[1 + strategy.monitor.summary().burn_in :]
    mean = {
        name: sum(each.to_torch_state_dict()[name] for each in kept) / len(kept) for name in FIT
    }
    share = 1 - distance(mean, FIT) / distance(result.arrays, FIT)
    assert strategy.removed_by_averaging == pytest.approx(share, abs=1e-4)
    assert "By round 12 the run had not settled" in str(strategy)
    assert not strategy.failures


@pytest.mark.slow
def test_a_settled_run_stops_and_keeps_its_history():
    def evaluate(number, arrays):
        return MetricRecord({"round": number})

    grid = Grid(client_app(DATA), 4)
    strategy, result = run(grid, 10**9, Scaffold, evaluate_fn=evaluate, stop_when_settled=True)
    assert strategy.monitor.settled
    assert strategy.monitor.rounds == grid.round < 200
    assert list(result.train_metrics_clientapp) == list(range(1, grid.round + 1))
    assert result.evaluate_metrics_serverapp[grid.round]["round"] == grid.round
    assert distance(result.arrays, FIT) < 1e-6
    assert strategy.audit.norm < 1e-6


class Tied(nn.Module):
    """A frozen layer, running statistics, dropout, and one parameter under two names."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(0.1))
        self.body.requires_grad_(False)
        self.head = self.again = nn.Linear(2, 1)

    def forward(self, x):
        return self.head(self.body(x) + x)


@pytest.mark.slow
def test_frozen_layers_buffers_and_ties_under_another_strategy():
    def steps(model, rows, site):
        descend(model, torch.optim.SGD(model.parameters(), lr=0.1), [rows])

    grid, model = Grid(client_app(SINGLE, steps, Tied), 4), Tied()
    strategy, result = run(grid, 2, functools.partial(FedAdam, eta=0.01), model)
    model.load_state_dict(result.arrays.to_torch_state_dict())
    fit = pooled_fit(model.eval(), SINGLE)
    assert strategy.audit.norm == pytest.approx(distance(result.arrays, fit), rel=1e-4)
    model.load_state_dict(strategy.audit.corrected)
    assert distance(model.state_dict(), fit) < 1e-4


@pytest.mark.slow
def test_a_site_that_failed_in_training_is_reported_and_audited():
    def fate(number, node):
        return {2: "fails", 3: "lost"}.get(number) if node == 11 else None

    with pytest.warns(DiagnosticWarning, match="node 11 in 2 of 4"):
        strategy, _ = run(Grid(client_app(DATA), 4, fate), 4, queries=4)
    assert strategy.failures == {11: 2}
    assert "node 11 in 2 of 4" in str(strategy)
    assert strategy.audit.queries <= 4


@pytest.mark.parametrize("event", ["fails", "lost", "leaves"])
def test_an_audit_without_a_site_is_refused_and_the_model_is_kept(event):
    def after(number, arrays):
        models.append(arrays)
        if number == 2 and event == "leaves":
            del grid.sites[12]
        elif number == 2:
            grid.fate = lambda _, node: event if node == 12 else None

    grid, models = Grid(client_app(DATA), 4), []
    with pytest.warns(DiagnosticWarning, match="refused. Node 12 did not answer"):
        strategy, result = run(grid, 2, evaluate_fn=after)
    assert strategy.audit is None
    assert strategy.refusal in str(strategy)
    assert result.arrays is models[-1]


@pytest.mark.slow
def test_another_start_goes_on_only_from_where_the_last_ended():
    grid = Grid(client_app(DATA), 4)
    strategy, result = run(grid, 2, queries=4)
    strategy.start(grid, result.arrays, num_rounds=1)
    assert strategy.monitor.rounds == 3
    strategy.start(grid, ArrayRecord(line().state_dict()), num_rounds=1)
    assert strategy.monitor.rounds == 1


def query(arrays):
    Grid(None, 0)  # without which Flower makes no message
    return Message(RecordDict({"arrays": ArrayRecord(arrays)}), 10, "query")


def test_an_answer_is_the_gradient_of_backward_and_leaves_the_module_alone():
    asked, module = Tied().eval(), Tied()
    before, (x, y) = copy.deepcopy(module.state_dict()), SINGLE[0]
    listed = [entry.numpy() for entry in asked.state_dict().values()]
    reply = answer(query(listed), module, log_loss, TensorDataset(x, y)).content
    (loss := log_loss(asked(x), y)).backward()
    assert dict(reply["metrics"]) == pytest.approx({"loss": loss.item(), "num-examples": 21})
    weight, _ = reply["gradient"].to_numpy_ndarrays()
    assert weight == pytest.approx(asked.head.weight.grad.numpy(), rel=1e-5)
    assert module.training
    assert all(before[name].equal(entry) for name, entry in module.state_dict().items())


def test_bad_arguments_are_named():
    with pytest.raises(SettingTypeError, match="strategy must be one of"):
        Audited(FedAvg)
    with pytest.raises(DataError, match=r"'weight' has shape \(1, 3\)"):
        answer(query(nn.Linear(3, 1).state_dict()), line(), log_loss, DATA[0])
    with pytest.raises(DataError, match="only one has 'bias'"):
        answer(query({"weight": torch.ones(1, 2)}), line(), log_loss, DATA[0])
