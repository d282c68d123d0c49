"""`FromModule` gives the gradient of the user's own `backward()`, or refuses and says why."""

import copy
import itertools
import pickle
import random
import threading

import cloudpickle
import numpy as np
import pytest
import torch
from fedbias.objectives import FromModule
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils import parameters_to_vector, parametrizations, prune
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

import fedbias

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(torch.jit|weight_norm).*deprecated",
    "ignore:There is a performance drop",
    "ignore:None of the inputs",
)
SIZES = (7, 12)


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def rows():
    return [(torch.randn(n, 4), torch.randn(n, 3)) for n in SIZES]


class Net(nn.Module):
    """Two layers, run by `how(self, inputs)`."""

    def __init__(self, how=None, **attributes):
        super().__init__()
        self.first, self.last, self.how = nn.Linear(4, 5), nn.Linear(5, 3), how or Net.plainly
        for name, value in attributes.items():
            setattr(self, name, value)

    def plainly(self, inputs):
        return self.last(self.first(inputs).tanh())

    def forward(self, inputs):
        return self.how(self, inputs)


def then(function):
    return Net(lambda net, x: function(net.plainly(x)))


def changed(change, module=None):
    change(module := module or Net())
    return module


def penalised(penalty, module=None):
    module = module or Net()
    return module, lambda outputs, targets: mse_loss(outputs, targets) + penalty(module)


def anchored():
    module = Net()
    pairs = [(p, p.detach().clone()) for p in module.parameters()]
    return penalised(lambda _: sum(mse_loss(p, anchor) for p, anchor in pairs), module)


def in_float32():
    classes, mixing = torch.tensor([1.0, 2.0, 3.0]), torch.randn(3, 3)

    def loss(outputs, targets):
        return cross_entropy(outputs @ mixing, targets.argmax(1), classes, reduction="none").mean()

    return Net(), loss


def with_state(net, inputs):
    state = torch.zeros(1, len(inputs), 5), torch.zeros(1, len(inputs), 5, dtype=torch.float32)
    return net.last(net.memory(inputs[..., None], state)[0][:, -1])


def filled(net, inputs):
    outputs = torch.FloatTensor(len(inputs), 3)
    outputs[:] = net.plainly(inputs)
    return outputs


def counting(limit):
    def how(net, inputs):
        net.calls += 1
        net.seen.append(len(inputs))
        return net.plainly(inputs) * (1 + (net.calls > limit))

    return Net(how, calls=0, seen=[])


def attending(net, inputs):
    return net.last(net.first(net.attention(torch.stack([inputs, inputs.flip(1)], 1))[:, 0]))


def transformer():
    return nn.TransformerEncoderLayer(4, 2, 6, 0.0, "gelu", batch_first=True)


def keeping(net, inputs):
    hidden = net.first(inputs)
    net.activity = hidden.square().mean()
    return net.last(hidden)


def keeping_detached(net, inputs):
    net.activity = net.first(inputs).detach()
    return net.plainly(inputs)


class Halved(torch.autograd.Function):
    """A backward that is not the derivative, in the style that `torch.func` cannot follow."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0].cos() / 2


class Clipped(Halved):
    @staticmethod
    def backward(context, gradient):
        return gradient.clamp(-100, 100)


class Holding(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.model = module

    def forward(self, outputs, targets):
        return mse_loss(outputs, targets) + self.model.last.weight.square().sum()


def layers():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))


def scripted_loss():
    return torch.jit.script(nn.MSELoss())


class Narrowing(nn.Linear):
    def forward(self, inputs):
        return inputs.float() @ self.weight.T + self.bias


def on_weight(hook):
    return changed(lambda net: net.first.weight.register_hook(hook))


def stepping(parameter):
    parameter.grad.mul_(2)


RUNS = {
    "closure": lambda: penalised(lambda m: 0.5 * m.first.weight.square().sum()),
    "closure over all": lambda: penalised(
        lambda m: sum(p.square().sum() for p in m.parameters() if p.requires_grad),
        changed(lambda m: m.first.bias.requires_grad_(False)),
    ),
    "closure over a list": anchored,
    "closure that acts far away": lambda: penalised(lambda m: (m.last.bias - 1).relu().sum()),
    "closure that calls the module": lambda: penalised(lambda m: m(torch.ones(1, 4)).sum()),
    "loss that holds the module": lambda: (net := Net(), Holding(net)),
    "parameter in a list": lambda: changed(
        lambda m: m.kept.append(m.last.bias), Net(lambda m, x: m.plainly(x) * m.kept[0], kept=[])
    ),
    "parametrised": lambda: penalised(
        lambda m: m.first.weight.sum(), changed(lambda m: parametrizations.weight_norm(m.first))
    ),
    "orthogonal": lambda: changed(lambda m: parametrizations.orthogonal(m.first)),
    "old weight norm": lambda: changed(lambda m: nn.utils.weight_norm(m.first)),
    "spectral norm": lambda: changed(lambda m: parametrizations.spectral_norm(m.first)).eval(),
    "pruned": lambda: changed(lambda m: prune.l1_unstructured(m.first, "weight", 0.4)),
    "forward hook": lambda: changed(
        lambda m: m.first.register_forward_hook(lambda _, x, y: y * m.last.bias.sum())
    ),
    "hook that only looks": lambda: on_weight(lambda gradient: None),
    "backward hook": lambda: changed(
        lambda m: m.last.register_full_backward_hook(lambda _, given, out: (given[0] / 2,))
    ),
    "autograd function": lambda: then(Halved.apply),
    "detached": lambda: then(lambda y: y * y.detach()),
    "mask in forward": lambda: Net(
        lambda m, x: m.last(x @ torch.where(torch.eye(5, 4) > 0, m.first.weight, 0.3).T)
    ),
    "float()": lambda: Net(lambda m, x: m.plainly(x.float()).type(torch.FloatTensor)),
    "dtype=": lambda: Net(lambda m, x: m.plainly(x.to(torch.float32)).softmax(1, torch.float32)),
    "state from zeros": lambda: Net(with_state, memory=nn.LSTM(1, 5, batch_first=True)),
    "float32 closure": in_float32,
    "float32 attribute": lambda: Net(lambda m, x: m.plainly(x @ m.mixing), mixing=torch.rand(4, 4)),
    "float32 filled in": lambda: Net(filled),
    "overwrites its batch": lambda: Net(lambda m, x: m.plainly(x.mul_(2))),
    "keeps a result": lambda: changed(lambda m: m(torch.ones(2, 4)), Net(keeping_detached)),
    "idle count": lambda: counting(float("inf")),
    "undefined far away": lambda: (
        then(lambda y: 0.5 + y / 10),
        lambda y, t: nn.functional.binary_cross_entropy(y.clamp(max=5), t.sigmoid()),
    ),
    "one variance a row": lambda: (
        Net(),
        lambda y, t: nn.functional.gaussian_nll_loss(y, t, y[:, 0].exp(), full=True, eps=0.8),
    ),
    "shared outputs": lambda: (
        Net(lambda m, x: (m.plainly(x), m.last.bias.square().sum(), None)),
        lambda outputs, t: mse_loss(outputs[0], t) + outputs[1],
    ),
    "attention": lambda: Net(attending, attention=transformer()),
    "frozen attention": lambda: Net(
        attending, attention=transformer().requires_grad_(False)
    ).eval(),
    "DataParallel": lambda: nn.DataParallel(Net()),
    "scripted": lambda: torch.jit.script(layers()),
    "scripted loss": lambda: (Net(), scripted_loss()),
    "traced": lambda: torch.jit.trace(layers(), torch.ones(2, 4)),
    "compiled": lambda: torch.compile(layers(), backend="aot_eager"),
    "compiled part": lambda: then(torch.compile(lambda y: y.sin(), backend="aot_eager")),
}
DEAR = ("compiled", "compiled part", "attention", "frozen attention")


def build(case):
    made = case()
    return made if isinstance(made, tuple) else (made, mse_loss)


def backward(module, loss, x, inputs, targets):
    """Return the loss and its gradient, from the very module and in its own precision."""
    free = [p for p in module.parameters() if p.requires_grad]
    for parameter, part in zip(free, x.split([p.numel() for p in free]), strict=True):
        parameter.data.copy_(part.view_as(parameter))
        parameter.grad = torch.zeros_like(parameter)
    value = loss(module(inputs.clone()), targets)
    value.backward()
    return value.detach().double(), parameters_to_vector(p.grad for p in free).double()


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * expected.abs().max())


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in DEAR)) for name in RUNS]
)
def test_the_gradient_is_that_of_backward(name):
    (module, loss), data = build(RUNS[name]), rows()
    objective = FromModule(module, loss, data)
    theta = objective.initial_point + torch.randn(2, objective.dim).double() * 0.4
    theta[:, -1] = 1.5
    picks = torch.tensor([[0, 3, 3], [11, 2, 5]])
    found = objective.loss(theta), objective(theta)
    batch = objective.batch_gradient(theta, picks + objective.first_row[:, None])
    assert copy.deepcopy(objective)(theta).equal(found[1])
    for c, (inputs, targets) in enumerate(data):
        value, gradient = backward(module, loss, theta[c], inputs, targets)
        close(found[0][c], value)
        close(found[1][c], gradient)
        close(batch[c], backward(module, loss, theta[c], inputs[picks[c]], targets[picks[c]])[1])


def aliased(net):
    net.view = net.last.bias.detach()


def averaging(net, inputs):
    net.mean.lerp_(inputs.mean(0), 1e-6)
    return net.plainly(inputs - net.mean)


def sharing(net):
    net.last.bias = nn.Parameter(net.first.bias[:3])


def checkpointed(reentrant):
    return Net(lambda m, x: checkpoint(m.last, m.first(x).tanh(), use_reentrant=reentrant))


def own_generator():
    generator = torch.Generator().manual_seed(0)
    return then(lambda y: y + torch.randn(y.shape, generator=generator))


REFUSED = {
    "masking hook": (lambda: on_weight(lambda g: g * torch.eye(5, 4)), "hook on 'first.weight'"),
    "distant clip": (lambda: on_weight(lambda g: g.clamp(-1e4, 1e4)), "hook on 'first.weight'"),
    "hook after accumulation": (
        lambda: changed(lambda m: m.last.bias.register_post_accumulate_grad_hook(stepping)),
        "hook on 'last.bias'",
    ),
    "clipping function": (lambda: then(Clipped.apply), "clips or rescales"),
    "view that acts far away": (
        lambda: changed(aliased, Net(lambda m, x: m.plainly(x) * (1 + (m.view.abs() - 2).relu()))),
        "made from the original",
    ),
    "term in an attribute": (
        lambda: penalised(lambda m: m.activity, Net(keeping)),
        "among the outputs",
    ),
    "shared memory": (lambda: changed(sharing), "shares its memory"),
    "slow average": (lambda: Net(averaging, mean=nn.Buffer(torch.zeros(4))), "changes module.mean"),
    "slow average in an attribute": (
        lambda: Net(averaging, mean=torch.zeros(4)),
        "changes module.mean",
    ),
    "power iteration": (
        lambda: changed(lambda m: parametrizations.spectral_norm(m.first)),
        r"changes module.first.*module.eval\(\)",
    ),
    "projection in forward": (
        lambda: Net(lambda m, x: (m.last.weight.data.clamp_(-0.1, 0.1), m.plainly(x))[1]),
        "changes module.last.weight",
    ),
    "warm-up": (lambda: counting(1000), "keeps a state"),
    "rare draw": (lambda: then(lambda y: y * (random.random() > 1e-3)), "draws random numbers"),
    "own generator": (own_generator, "generator of its own"),
    "mean only nearby": (
        lambda: (Net(), lambda y, t: mse_loss(y, t) + (mse_loss(y, t) - 50).relu()),
        "plain mean",
    ),
    "flooding": (lambda: (Net(), lambda y, t: (mse_loss(y, t + 9) - 3).abs()), "plain mean"),
    "mixes far away": (lambda: then(lambda y: y + (y.amax(0) - 5).relu()), "mixes the rows"),
    "depends on precision": (
        lambda: then(lambda y: y * (1 + 1e7 * torch.finfo(y.dtype).eps)),
        r"precision.*module.double\(\)",
    ),
    "output without rows": (
        lambda: (Net(lambda m, x: (m.plainly(x), m.last.bias)), lambda y, t: mse_loss(y[0], t)),
        r"output of the module has shape \(3,\)",
    ),
    "checkpoint": (lambda: checkpointed(False), "turn checkpointing off"),
    "reentrant checkpoint": (lambda: checkpointed(True), "turn checkpointing off"),
    "scripted cast": (lambda: torch.jit.script(Narrowing(4, 3)), "not in float64.*unscripted"),
    "needs float64": (
        lambda: then(lambda y: y @ torch.eye(3).double()),
        r"module.double\(\) first",
    ),
    "lock": (lambda: Net(lock=threading.Lock()), "cannot be copied.*lock"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_copy_cannot_follow_is_refused_with_its_cause(name):
    case, words = REFUSED[name]
    with pytest.raises(fedbias.FedbiasError, match=words):  # noqa: PT012
        objective = FromModule(*build(case), rows())
        objective(objective.initial_point.expand(2, -1))  # float64 is checked when it is needed


@pytest.mark.parametrize(
    "name", ["idle count", "pruned", "slow average", "masking hook", "rare draw"]
)
def test_the_module_and_the_generators_are_left_as_they_were(name):
    (module, loss), data = build(RUNS.get(name) or REFUSED[name][0]), rows()
    pending = loss(module(data[0][0]), data[0][1])
    pending.backward(retain_graph=True)

    def state():
        numbers = [t.tolist() for t in module.state_dict().values()]
        numbers += [p.grad.tolist() for p in module.parameters()]
        attributes = [repr(vars(layer)) for layer in module.modules()]
        return numbers, attributes, torch.get_rng_state().tolist(), random.getstate()

    before = state()
    if name in RUNS:
        objective = FromModule(module, loss, data)
        objective(torch.ones(2, objective.dim).double())
    else:
        with pytest.raises(fedbias.FedbiasError):
            FromModule(module, loss, data)
    assert state() == before
    pending.backward()  # which fails if a parameter was seen to change


@pytest.mark.parametrize("name", ["closure over a list", "pruned", "state from zeros"])
def test_an_objective_that_has_run_can_be_sent_to_a_worker(name):
    objective = FromModule(*build(RUNS[name]), rows())
    theta = torch.randn(2, objective.dim).double()
    expected = objective(theta)
    assert pickle.loads(cloudpickle.dumps(objective))(theta).equal(expected)


GLOBAL = nn.Linear(4, 3)


def global_loss(outputs, targets):
    return mse_loss(outputs, targets) + GLOBAL.weight.square().sum()


def test_a_loss_that_loses_its_module_in_pickling_is_refused():
    sent = pickle.loads(pickle.dumps(FromModule(GLOBAL, global_loss, rows())))
    with pytest.raises(fedbias.FedbiasError, match="global variable"):
        sent(torch.ones(2, sent.dim).double())


def test_a_penalty_in_a_closure_moves_the_mean_as_in_closed_form():
    line, data = nn.Linear(4, 1, bias=False), [(x, y[:, :1]) for x, y in rows()]
    objective = FromModule(*penalised(lambda m: 0.5 * m.weight.square().sum(), line), data)
    inputs, targets = (torch.cat(part).double() for part in zip(*data, strict=True))
    ridge = inputs.T @ inputs + sum(SIZES) / 2 * torch.eye(4)
    result = fedbias.run(objective=objective, noise="none", step_size=0.02, compile=False)
    np.testing.assert_allclose(result.mean, ridge.inverse() @ inputs.T @ targets[:, 0], atol=1e-10)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_every_precision_is_measured_in_float64_and_still_checked(dtype):
    module, data = Net(lambda m, x: m.plainly(x.to(dtype)).float()).to(dtype), rows()
    objective = FromModule(module, lambda y, t: mse_loss(y, t.float()), data)
    theta = torch.randn(2, objective.dim).double()
    wide = [part.double() for part in data[0]]
    expected = backward(Net().double(), mse_loss, theta[0], *wide)[1]
    torch.testing.assert_close(objective(theta)[0], expected, rtol=0, atol=1e-12)
    module.last.weight.register_hook(lambda gradient: gradient * 0.7)
    with pytest.raises(fedbias.PluginError, match="hook"):
        FromModule(module, lambda y, t: mse_loss(y, t.float()), data)


def test_a_model_that_already_fits_is_not_refused_for_its_round_off():
    line, labels = nn.Linear(3, 3), torch.arange(9) % 3
    line.weight.data = 19 * torch.eye(3)
    objective = FromModule(line, cross_entropy, [(torch.eye(3)[labels], labels)])
    assert 0 < objective(objective.initial_point[None]).norm() < 1e-7


def test_a_sparse_gradient_is_the_dense_one():
    data, table = [(torch.tensor([0, 2, 2]), torch.ones(3, 2))], nn.Embedding(4, 2, sparse=True)
    gradient = FromModule(table, mse_loss, data)(torch.zeros(1, 8).double())
    torch.testing.assert_close(3 * gradient[0], -torch.tensor([1.0, 1, 0, 0, 2, 2, 0, 0]).double())


def test_a_hook_withdraws_the_claim_of_convexity():
    line = nn.Linear(4, 3)
    assert FromModule(line, mse_loss, rows()).unique_optimum
    line.register_forward_hook(lambda _, x, y: y.sin())
    assert not FromModule(line, mse_loss, rows()).unique_optimum


class Items(Dataset):
    def __init__(self, transform):
        (self.inputs, self.targets), self.transform = rows()[1], transform

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, row):
        return self.transform(self.inputs[row]), self.targets[row]


class Streamed(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items())


GENERATOR = np.random.default_rng(0)
RANDOM = {
    "torch": lambda: Items(lambda x: x + torch.randn(1)),
    "own generator": lambda: Items(lambda x: x + GENERATOR.normal()),
    "rare": lambda: Items(lambda x: -x if random.random() < 1e-4 else x),
    "subset": lambda: Subset(Items(nn.Dropout()), [4, 2, 0]),
    "in place": lambda: Items(lambda x: x.mul_(2)),
    "endless": lambda: Streamed(
        lambda: ((torch.randn(4), torch.ones(3)) for _ in itertools.count())
    ),
    "loader": lambda: Streamed(lambda: DataLoader(Items(torch.rand_like), batch_size=None)),
}


@pytest.mark.parametrize("name", RANDOM)
def test_random_data_is_refused(name):
    data = {"fixed": rows()[0], "odd": RANDOM[name]()}
    with pytest.raises(fedbias.DataError, match=r"client 'odd' is random.*draw many copies"):
        FromModule(Net(), mse_loss, data)


def test_fixed_items_are_read_however_they_come():
    items, module = Items(torch.tanh), Net()
    forms = (items.inputs.tanh(), items.targets), items, Streamed(lambda: DataLoader(items, None))
    objective = FromModule(module, mse_loss, forms)
    gradients = objective(objective.initial_point.expand(3, -1))
    torch.testing.assert_close(gradients, gradients[:1].expand(3, -1))


@pytest.mark.parametrize(
    ("items", "words"), [(list, "no rows"), (lambda: itertools.repeat((1.0, 2.0)), "goes on past")]
)
def test_a_stream_must_begin_and_end(items, words):
    with pytest.raises(fedbias.DataError, match=words):
        FromModule(Net(), mse_loss, [Streamed(items)])
