"""Matrix products, rows of tables, convolutions and pooling: in lanes, against torch."""

import numpy as np
import pytest
import torch
from cases import sampled
from fedbias.objectives import FromModule, Softmax
from kernel_cases import eagerly, natively, needs_clang, traced
from torch import nn
from torch.nn import functional

import fedbias
from fedbias._engine import fusion
from fedbias._engine.compile import graphs

CHAINS = 6


def whole(*shape):
    """Small whole numbers, whose products and sums are exact in any order."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-4, 5, shape, generator=generator).double()


SHARED, TABLE = whole(3, 7, 70), whole(9, 2, 7)
# The sizes leave part of a tile, of a panel and of a run of terms.
PRODUCTS = [
    lambda a, b, j: a @ b,
    lambda a, b, j: b.mT @ a.mT,
    lambda a, b, j: b @ b.mT[:, :, :67],
    lambda a, b, j: a[1, :1] @ b[2],
    lambda a, b, j: a @ b[:, :, 3:4],
    lambda a, b, j: SHARED @ b,
    lambda a, b, j: a[0] @ SHARED[1, 1:].T,
    lambda a, b, j: a[:1].expand(3, 7, 70).bmm(b.flip(1)),
    lambda a, b, j: a.roll(1, 2) @ b[:, :, ::2],
    lambda a, b, j: TABLE[j].flatten(2) @ b[:, :14],
    lambda a, b, j: TABLE.index_select(0, j[0]) + TABLE[-1 - j],
    lambda a, b, j: (a @ b).relu().amax(2, keepdim=True) * a,
]


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["c++", pytest.param("clang++", marks=needs_clang)])
def test_products_in_every_layout_are_exact(compiler, monkeypatch):
    def together(*values):
        return [product(*values) for product in PRODUCTS]

    monkeypatch.setenv("CXX", compiler)
    inputs = whole(CHAINS, 3, 7, 70), whole(CHAINS, 3, 70, 10), whole(CHAINS, 3, 5).long() + 4
    pairs = zip(natively(together, *inputs), eagerly(together, *inputs), strict=True)
    assert [k for k, pair in enumerate(pairs) if not torch.equal(*pair)] == []


WINDOWS = {
    "convolution": lambda x, w: functional.conv2d(x, w, w[:, 0, 0, 0]),
    "strided": lambda x, w: functional.conv2d(x, w, None, (2, 1), (1, 2), (1, 2)),
    "grouped": lambda x, w: functional.conv2d(x, w[:, :2], groups=2, padding="same", dilation=2),
    "one axis": lambda x, w: functional.conv1d(x[:, :, 0], w[:, :, 0], stride=2, padding=1),
    "three axes": lambda x, w: functional.conv3d(x[:, None], w[:, None, :2], padding=(1, 0, 0)),
    "average": lambda x, w: functional.avg_pool2d(x * w.sum(), 2),
    "padded average": lambda x, w: functional.avg_pool2d(x[0] * w.sum(), (3, 2), 2, 1),
    "largest": lambda x, w: functional.max_pool2d(x * w.sum(), 2),
    "overlapping": lambda x, w: functional.max_pool2d(x * w.sum(), 3, (2, 1), 1, (1, 2)),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_windows_and_their_derivatives_are_rewritten_exactly(name):
    def function(x, w):
        value, pull = torch.func.vjp(WINDOWS[name], x, w)
        return [value, *pull(value % 5 - 2)]

    inputs = [whole(5, 4, 7, 8), whole(6, 4, 3, 2)]
    found = traced(function, [torch.ones_like(value) for value in inputs])
    names = " ".join(map(graphs.name_of, found.graph.graph.nodes))
    assert "conv" not in names
    assert "pool" not in names
    torch.testing.assert_close(found.graph(*inputs, *found.constants), function(*inputs))


MODULES = {
    "softmax": lambda: nn.Linear(36, 5),
    "tanh": lambda: nn.Sequential(nn.Linear(36, 7), nn.Tanh(), nn.Linear(7, 5)),
    "convolutional": lambda: nn.Sequential(
        *(nn.Unflatten(1, (1, 6, 6)), nn.Conv2d(1, 3, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(3, 2, 2), nn.Flatten(), nn.Linear(8, 5)),
    ),
}
MODELS = {
    "table": ("table", {}),
    "softmax": ("softmax", {"participation": 2}),
    "whole table": ("softmax", {"noise": "gaussian"}),
    "tanh": ("tanh", {"local_steps": fedbias.PerClient(2, 5, 3)}),
    "convolutional": ("convolutional", {}),
}


def classifier(name):
    torch.manual_seed(0)
    data = [(torch.randn(rows, 36), torch.randint(5, (rows,))) for rows in (9, 30, 14)]
    if name == "table":
        features, target = (torch.cat(parts).numpy() for parts in zip(*data, strict=True))
        return Softmax(features, target=target, client=np.repeat([0, 1, 2], [9, 30, 14]), l2=0.1)
    return FromModule(MODULES[name]().double(), functional.cross_entropy, data, weight_decay=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", sampled(MODELS, {"softmax"}))
def test_a_module_runs_natively_on_the_eager_path(name, monkeypatch):
    monkeypatch.delattr(fusion, "_general")
    module, options = MODELS[name]
    objective = classifier(module)
    settings = {"objective": objective, "step_size": 0.05, "local_steps": 4, "chains": 11}
    eager, fused = (
        fedbias.trajectory(**settings | options, rounds=6, compile=c) for c in (False, True)
    )
    np.testing.assert_allclose(fused, eager, rtol=1e-11, atol=1e-14)
