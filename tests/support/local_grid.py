"""A Flower federation in one process, and an ordinary torch app to run in it."""

import copy
import pickle

import torch
from flwr.app import ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.supercore.task_identity import TaskIdentity
from torch.nn.functional import binary_cross_entropy_with_logits as log_loss

import fedbias

DECAY = 0.1


class Grid:
    """Delivers copies of messages to an app, whose context lasts only as its pickle does.

    `fate(round, node)` may say that a message "fails", or that its reply is "lost".
    """

    def __init__(self, app, sites, fate=lambda *_: None, config=None):
        TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
        self.app, self.fate, self.config, self.round = app, fate, config or {}, 0
        self.sites, self.states = {10 + site: site for site in range(sites)}, {}

    def get_node_ids(self):
        return list(self.sites)

    def send_and_receive(self, messages, *, timeout=None):
        messages = list(messages)
        self.round += any(message.metadata.message_type == "train" for message in messages)
        return [reply for reply in map(self.deliver, messages) if reply]

    def deliver(self, message):
        node = message.metadata.dst_node_id
        fate = self.fate(self.round, node) if node in self.sites else "fails"
        if fate == "fails":
            return Message(Error(5, "unavailable"), reply_to=message)
        state = pickle.loads(self.states[node]) if node in self.states else RecordDict()
        context = Context(1, node, {"site": self.sites[node]}, state, self.config)
        reply = self.app(copy.copy(message), context)
        self.states[node] = pickle.dumps(context.state)
        return None if fate == "lost" else reply


def sites(dtype=torch.float64):
    """Return four unlike sites' rows, for a logistic regression on two features."""
    generator, found = torch.Generator().manual_seed(0), []
    for rows, shift in [(21, -1.0), (53, 0.5), (34, 1.0), (17, 0.0)]:
        x = torch.randn(rows, 2, generator=generator) * (1 + shift / 2) + shift
        chance = (x @ torch.tensor([[1 + shift], [-1.0]]) - 2 * shift).sigmoid()
        found.append((x.to(dtype), torch.bernoulli(chance, generator=generator).to(dtype)))
    return found


def line(dtype=torch.float64):
    model = torch.nn.Linear(2, 1, dtype=dtype)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    return model


def pooled_fit(model, data, decay=DECAY):
    """Return the state dict that minimises the loss of all rows, by Newton's method."""
    model, (x, y) = copy.deepcopy(model).double(), map(torch.cat, zip(*data, strict=True))
    free = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}

    def named(vector):
        parts = zip(free.items(), vector.split([p.numel() for p in free.values()]), strict=True)
        return {name: part.view_as(p) for (name, p), part in parts}

    def loss(vector):
        outputs = torch.func.functional_call(model, named(vector), x.double())
        return log_loss(outputs, y.double()) + decay / 2 * vector @ vector

    vector = torch.cat([p.flatten() for p in free.values()])
    for _ in range(10):
        hessian = torch.autograd.functional.hessian(loss, vector)
        vector = vector - torch.linalg.solve(hessian, torch.func.grad(loss)(vector))
    return named(vector)


def distance(model, fit):
    model = model.to_torch_state_dict() if isinstance(model, ArrayRecord) else model
    return float(torch.cat([(model[name] - fit[name]).flatten() for name in fit]).norm())


def descend(model, optimiser, batches):
    for x, y in batches:
        optimiser.zero_grad()
        log_loss(model(x), y).backward()
        optimiser.step()


def exact_steps(model, rows, site, **options):
    """Take 2 to 5 steps on all of a site's rows."""
    options = {"lr": 0.4, "weight_decay": DECAY} | options
    descend(model, torch.optim.SGD(model.parameters(), **options), [rows] * (2 + site))


def client_app(data, train=exact_steps, make=line, mods=None):
    app = ClientApp(mods=[fedbias.flower.scaffold_mod] if mods is None else mods)

    @app.train()
    def _(message, context):
        assert list(message.content) == ["arrays", "config"]
        model, site = make(), context.node_config["site"]
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        train(model, data[site], site)
        metrics = MetricRecord({"num-examples": len(data[site][0])})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    @app.query()
    def _(message, context):
        rows = data[context.node_config["site"]]
        return fedbias.flower.answer(message, make(), log_loss, rows, weight_decay=DECAY)

    return app
