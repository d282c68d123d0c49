"""Every loss of `torch.nn`, under the nested `vmap`s of every estimator and of `predict`."""

import numpy as np
import pytest
import torch
from fedbias.objectives import FromModule
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")
SIZES, OUTPUTS, DECAY = (5, 7), 3, 0.5


def real(rows):
    return torch.randn(rows, OUTPUTS)


def chances(rows):
    return real(rows).softmax(1)


def signs(rows):
    return real(rows).sign()


def sign(rows):
    return signs(rows)[:, 0]


def label(rows):
    return torch.randint(OUTPUTS, (rows,))


def labels(rows):
    return torch.stack([label(rows), *[torch.full((rows,), -1)] * 2], 1)


def spelled(outputs, targets):
    steps = torch.stack([outputs, outputs.flip(1)]).log_softmax(2)
    return steps, targets[:, None] % 2 + 1, [2] * len(targets), [1] * len(targets)


# For each loss, its targets, and its arguments if they are not (outputs, targets).
LOSSES = {
    "MSELoss": (real, None),
    "HuberLoss": (real, None),
    "SmoothL1Loss": (real, None),
    "L1Loss": (real, None),
    "CrossEntropyLoss": (label, None),
    "NLLLoss": (label, lambda y, t: (y.log_softmax(1), t)),
    "KLDivLoss": (chances, lambda y, t: (y.log_softmax(1), t)),
    "BCELoss": (chances, lambda y, t: (y.sigmoid(), t)),
    "BCEWithLogitsLoss": (chances, None),
    "PoissonNLLLoss": (chances, None),
    "GaussianNLLLoss": (real, lambda y, t: (y, t, 1 + y.sigmoid())),
    "SoftMarginLoss": (signs, None),
    "MultiLabelSoftMarginLoss": (chances, None),
    "MultiMarginLoss": (label, None),
    "MultiLabelMarginLoss": (labels, None),
    "HingeEmbeddingLoss": (signs, None),
    "MarginRankingLoss": (sign, lambda y, t: (y[:, 0], y[:, 1], t)),
    "CosineEmbeddingLoss": (real, lambda y, t: (y + 5, t, torch.ones(len(t)))),
    "TripletMarginLoss": (real, lambda y, t: (y, t, -t)),
    "TripletMarginWithDistanceLoss": (real, lambda y, t: (y, t, -t)),
    "CTCLoss": (label, spelled),
}
# These hold parameters, and so are modules; the last is an old name of NLLLoss.
NOT_LOSSES = {"AdaptiveLogSoftmaxWithLoss", "LinearCrossEntropyLoss", "NLLLoss2d"}


def problem(name):
    targets, arguments = LOSSES[name]
    criterion = getattr(nn, name)(reduction="batchmean" if name == "KLDivLoss" else "mean")
    loss = criterion if arguments is None else lambda y, t: criterion(*arguments(y, t))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        data = [(torch.randn(rows, 1).double(), targets(rows)) for rows in SIZES]
        data = [(x, t.double() if t.is_floating_point() else t) for x, t in data]
        return nn.Linear(1, OUTPUTS, bias=False).double(), loss, data


def test_the_list_has_every_loss():
    assert {name for name in dir(nn) if "Loss" in name} - NOT_LOSSES == set(LOSSES)


@pytest.mark.parametrize("name", LOSSES)
def test_chains_that_share_their_rows_have_their_own_gradients(name):
    module, loss, data = problem(name)
    objective = FromModule(module, loss, data)
    theta = torch.linspace(-1, 1, 4 * 2 * OUTPUTS).double().reshape(4, 2, OUTPUTS)
    expected = torch.zeros_like(theta)
    for chain, client in np.ndindex(4, 2):
        x, (inputs, targets) = theta[chain, client].clone().requires_grad_(), data[client]
        expected[chain, client] = torch.autograd.grad(loss(inputs * x, targets), x)[0]
    looped = name in ("GaussianNLLLoss", "CTCLoss")  # which vmap cannot follow
    found = torch.stack([*map(objective, theta)]) if looped else torch.vmap(objective)(theta)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)
