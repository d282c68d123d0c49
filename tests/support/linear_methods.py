"""Methods that are linear in their gradients, written as users write them."""

import torch

import fedbias


class ScaffoldM(fedbias.Algorithm):
    """SCAFFOLD whose local steps mix in the server's last direction."""

    def __init__(self, beta=0.5):
        super().__init__()
        self.beta = beta

    def init(self, x, clients):
        return {"x": x, "c": x.new_zeros(clients, len(x)), "direction": torch.zeros_like(x)}

    def forward(self, state, round_):
        x, c = state["x"], state["c"]
        theta, seen = x.expand_as(c), []
        for step in range(round_.local_steps):
            seen.append(round_.gradient(theta, step))
            move = torch.lerp(state["direction"], seen[-1] - c + c.mean(0), self.beta)
            theta = torch.add(theta, move, alpha=-round_.step_size)
        new = theta.mean(0)
        direction = (x - new) / (round_.step_size * round_.local_steps)
        return {"x": new, "c": torch.stack(seen).mean(0), "direction": direction}


class FedACG(fedbias.Algorithm):
    """Clients start at the server's look-ahead point, and are held near it."""

    def __init__(self, momentum=0.5, penalty=0.1):
        super().__init__()
        self.momentum, self.penalty = float(momentum), float(penalty)

    def init(self, x, clients):
        return {"x": x, "m": torch.zeros_like(x)}

    def forward(self, state, round_):
        ahead = state["x"] + self.momentum * state["m"]
        theta = round_.descend(ahead, lambda theta: self.penalty * (theta - ahead))
        m = self.momentum * state["m"] + torch.einsum("nk,nd->d", round_.weights, theta - ahead)
        return {"x": state["x"] + m, "m": m}


class ElasticAveraging(fedbias.Algorithm):
    """Clients keep their models, and are tied to the server's by a spring."""

    def __init__(self, pull=0.4):
        super().__init__()
        self._keep = 1 - pull
        self.register_buffer("pull", torch.tensor(pull, dtype=torch.float64))

    def init(self, x, clients):
        return {"x": x, "models": x.repeat(clients, 1)}

    def forward(self, state, round_):
        theta = round_.descend(state["models"])
        x = state["x"] + self.pull * round_.average(theta - state["x"])
        return {"x": x, "models": self._keep * theta + self.pull * state["x"]}


class Extragradient(fedbias.Algorithm):
    """Looks ahead on one half of each batch, and steps on the other."""

    def __init__(self, reach=1):
        super().__init__()
        self.reach = reach

    def forward(self, state, round_):
        def step(theta, index):
            ahead = theta - self.reach * round_.step_size * round_.gradient(theta, index, half=0)
            return theta - round_.step_size * round_.gradient(ahead, index, half=1)

        return {"x": round_.average(round_.repeat(step, state["x"]))}


class LeaveOneOut(fedbias.Algorithm):
    """Corrects each client by the other clients' gradients, so N enters the round itself."""

    def init(self, x, clients):
        return {"x": x, "last": x.new_zeros(1, clients, len(x))}

    def forward(self, state, round_):
        x, last = state["x"], state["last"][0]
        correction = (last.sum(0) - last) / (len(last) - 1) - last
        theta = round_.descend(x, lambda _: correction / 2)
        return {"x": round_.average(theta), "last": round_.gradient(x, 0)[None]}


class LateWeights(fedbias.Algorithm):
    """Sends a mean of the local iterates that favours the late ones, and writes it in place."""

    def forward(self, state, round_):
        theta, count = state["x"], round_.local_steps
        path = theta.new_zeros(count, len(round_.weights), len(theta))
        for step in range(count):
            theta = theta - round_.step_size * round_.gradient(theta, step)
            path[step] = theta
        shares = torch.arange(1, count + 1, dtype=path.dtype)
        shares /= shares.sum()
        return {"x": round_.average(torch.tensordot(shares, path, 1))}
