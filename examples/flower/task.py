"""The model, the sites' data and the local training. Nothing here knows of fedbias."""

import torch
from torch.utils.data import DataLoader, TensorDataset

# Two unlike hospitals: their rows, and the mean and the effects of two features at each.
SITES = [(403, [1.0, 0.0], [0.5, -1.5]), (1201, [-0.5, 0.3], [1.5, 0.5])]
criterion = torch.nn.BCEWithLogitsLoss()


def make_model():
    return torch.nn.Linear(2, 1)


def load_data(site):
    """Invent a site's patients, in place of reading them."""
    rows, mean, effects = SITES[site]
    generator = torch.Generator().manual_seed(site)
    features = torch.randn(rows, 2, generator=generator) + torch.tensor(mean)
    risk = torch.sigmoid(features @ torch.tensor(effects))
    return TensorDataset(features, torch.bernoulli(risk, generator=generator)[:, None])


def train(model, dataset, config):
    """Train for some epochs, and return the last batch's loss."""
    loader = DataLoader(dataset, batch_size=config["batch-size"], shuffle=True)
    optimiser = torch.optim.SGD(
        model.parameters(), lr=config["learning-rate"], weight_decay=config["weight-decay"]
    )
    for _ in range(config["local-epochs"]):
        for features, outcomes in loader:
            optimiser.zero_grad()
            loss = criterion(model(features), outcomes)
            loss.backward()
            optimiser.step()
    return loss.item()
