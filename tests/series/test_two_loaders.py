"""The manual's recipe for the jackknife, as a plain torch loop on shuffling loaders."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import fedbias

PROBLEMS = 1000  # scalar Poisson regressions on the same rows, whose mean has little noise


class Rates(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.log_rate = torch.nn.Parameter(torch.zeros(PROBLEMS, dtype=torch.float64))

    def forward(self, counts):
        return (self.log_rate.exp() - counts * self.log_rate).mean(0).sum()


@pytest.mark.slow_beyond(1)
@pytest.mark.parametrize(
    ("rows", "batch_size", "privacy_noise"),
    [(7, 3, 0), (8, 2, 0), (7, 3, 0.3)],
    ids=["an odd last batch", "even batches", "fresh privacy noise"],
)
def test_the_jackknife_removes_the_bias_of_a_shuffling_loader(rows, batch_size, privacy_noise):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        counts = torch.rand(rows, PROBLEMS, dtype=torch.float64)
        data = TensorDataset(counts / counts.mean(0))  # so that each optimum is 0
        loaders = [DataLoader(data, batch_size, shuffle=True) for _ in range(2)]
        models = [Rates() for _ in range(3)]
        optimisers = [torch.optim.SGD(model.parameters(), lr=0.3) for model in models]
        histories = [[], [], []]
        for _ in range(300):
            for first, second in zip(*loaders, strict=True):
                shares = [first, second], [first], [second]
                for model, optimiser, batches in zip(models, optimisers, shares, strict=True):
                    optimiser.zero_grad()
                    for (batch,) in batches:
                        (model(batch) / len(batches)).backward()
                        model.log_rate.grad += privacy_noise * torch.randn(PROBLEMS) / len(batches)
                    optimiser.step()
            for history, model in zip(histories, models, strict=True):
                history.append(model.log_rate.mean().item())

    summaries = [fedbias.summarize(history) for history in histories]
    plain, cured = summaries[0], fedbias.jackknife(*summaries)
    assert plain.mean < -10 * cured.stderr
    assert abs(cured.value) < 4 * cured.stderr
