"""Each algorithm as its paper states it, one client at a time, in NumPy.

A round takes `g(i, y, k)`, client i's noisy gradient at y for its draw k, and `S`, which maps
each client of the round to its share of the server's average. `p` holds the clients' weights in
the objective, `K` their numbers of local steps, and `drawn` the round's own random numbers. State
is replaced and never changed in place, so a shallow copy can try out a round.
"""

import numpy as np
import torch


class Paper:
    def __init__(self, x, p, K, eta, **options):
        self.x, self.p, self.K, self.eta = x, p, K, eta
        vars(self).update(options)
        self.begin(np.zeros_like(x), len(p))

    def begin(self, zero, N):
        pass

    def sgd(self, g, i, y):
        for k in range(self.K[i]):
            y = y - self.eta * g(i, y, k)
        return y


class FedAvg(Paper):
    """McMahan et al., algorithm 1."""

    def round(self, g, S):
        self.x = sum(S[i] * self.sgd(g, i, self.x) for i in S)


class FedAvgM(Paper):
    """Hsu, Qi and Brown: v ← β v + Δw and w ← w − v, with a server step size."""

    def begin(self, zero, N):
        self.v = zero

    def round(self, g, S):
        delta = sum(S[i] * (self.x - self.sgd(g, i, self.x)) for i in S)
        self.v = self.beta * self.v + delta
        self.x = self.x - self.eta_g * self.v


class FedOpt(Paper):
    """Douillard et al., algorithm 1, with torch's SGD as the inner and the outer optimiser."""

    buffer = None

    def round(self, g, S):
        def inner(i):
            theta = torch.tensor(self.x)
            optimiser = torch.optim.SGD([theta], self.eta, **self.inner)
            for k in range(self.K[i]):
                theta.grad = torch.tensor(g(i, theta.numpy(), k))
                optimiser.step()
            return theta.numpy()

        theta = torch.tensor(self.x)
        theta.grad = torch.tensor(sum(S[i] * (self.x - inner(i)) for i in S))
        optimiser = torch.optim.SGD([theta], **self.outer)
        if self.buffer is not None:
            optimiser.state[theta]["momentum_buffer"] = self.buffer.clone()
        optimiser.step()
        self.x, self.buffer = theta.numpy(), optimiser.state[theta].get("momentum_buffer")


class FedAdaptive(Paper):
    """Reddi et al.: Adam or Yogi on the mean update Δ, from moments of zero, not debiased."""

    def begin(self, zero, N):
        self.m = self.v = zero

    def round(self, g, S):
        Delta = sum(S[i] * (self.sgd(g, i, self.x) - self.x) for i in S)
        self.m = self.beta_1 * self.m + (1 - self.beta_1) * Delta
        if self.yogi:
            self.v = self.v - (1 - self.beta_2) * Delta**2 * np.sign(self.v - Delta**2)
        else:
            self.v = self.beta_2 * self.v + (1 - self.beta_2) * Delta**2
        self.x = self.x + self.eta_g * self.m / (np.sqrt(self.v) + self.tau)


class DPFedAvg(Paper):
    """Updates clipped to the norm C, and noise of z times the most that one can move the mean."""

    def round(self, g, S):
        Delta = {i: self.sgd(g, i, self.x) - self.x for i in S}
        clipped = {i: Delta[i] * min(1, self.C / np.linalg.norm(Delta[i])) for i in S}
        noise = self.z * self.C * max(S.values()) * self.drawn if self.z else 0
        self.x = self.x + sum(S[i] * clipped[i] for i in S) + noise


class FedMedian(Paper):
    """NumPy's median of the models that arrive."""

    def round(self, g, S):
        self.x = np.median([self.sgd(g, i, self.x) for i in S], axis=0)


class Sparsified(Paper):
    """Sparsified SGD, with or without a memory m for each client."""

    def begin(self, zero, N):
        self.m = [zero] * N

    def round(self, g, S):
        m, total = list(self.m), np.zeros_like(self.x)
        for i in S:
            m[i] = m[i] + self.x - self.sgd(g, i, self.x)
            chosen = np.argsort(abs(m[i]))[-self.k :] if self.top else np.flatnonzero(self.drawn[i])
            assert len(chosen) == self.k
            total[chosen] += S[i] * m[i][chosen]
            m[i][chosen] = 0
        self.x = self.x - self.scale * total
        if self.memory:
            self.m = m


class Mime(Paper):
    """Karimireddy et al.: the clients apply the server's optimiser, and never update its state."""

    def begin(self, zero, N):
        self.s = zero

    def round(self, g, S):
        x, fresh = self.x, range(max(self.K), max(self.K) + self.draws)
        c = sum(S[i] * g(i, x, k) for i in S for k in fresh) / self.draws

        def base(gradient):
            return gradient + self.beta * self.s

        y = {i: self.sgd(lambda i, y, k: base(g(i, y, k) - g(i, x, k) + c), i, x) for i in S}
        self.x, self.s = x - self.eta_g * sum(S[i] * (x - y[i]) for i in S), base(c)


class FedVARP(Paper):
    """Jhunjhunwala et al., with the mean of the stored updates y kept as a running sum."""

    def begin(self, zero, N):
        self.y_bar, self.y = zero, [zero] * N

    def round(self, g, S):
        Delta = {i: (self.x - self.sgd(g, i, self.x)) / self.eta for i in S}
        v = self.y_bar + sum(S[i] * (Delta[i] - self.y[i]) for i in S)
        self.x = self.x - self.eta_g * self.eta * v
        self.y_bar = self.y_bar + sum(self.p[i] * (Delta[i] - self.y[i]) for i in S)
        self.y = [Delta.get(i, old) for i, old in enumerate(self.y)]


class ProxSkip(Paper):
    """Mishchenko et al.: a step to x̂, then with some chance the prox, which is the average."""

    def begin(self, zero, N):
        self.x_i, self.h = [self.x] * N, [zero] * N

    def round(self, g, S):
        for t, uniform in enumerate(self.drawn):
            x_hat = [self.x_i[i] - self.eta * (g(i, self.x_i[i], t) - self.h[i]) for i in S]
            if uniform < self.chance:
                mean = sum(S[i] * (x_hat[i] - self.eta / self.chance * self.h[i]) for i in S)
                self.x_i = [mean] * len(S)
            else:
                self.x_i = x_hat
            self.h = [self.h[i] + self.chance / self.eta * (self.x_i[i] - x_hat[i]) for i in S]
        self.x = sum(S[i] * self.x_i[i] for i in S)


class MinibatchSGD(Paper):
    """Woodworth et al."""

    def round(self, g, S):
        means = {i: np.mean([g(i, self.x, k) for k in range(self.K[i])], axis=0) for i in S}
        self.x = self.x - self.eta * sum(S[i] * means[i] for i in S)


class FedProx(Paper):
    """Li et al., algorithm 2: SGD on h(w; wᵗ) = F(w) + μ/2 |w − wᵗ|²."""

    def round(self, g, S):
        def grad_h(i, w, k):
            return g(i, w, k) + self.mu * (w - self.x)

        self.x = sum(S[i] * self.sgd(grad_h, i, self.x) for i in S)


class FedNova(Paper):
    """Wang et al.: x ← x − τ_eff η Σ pᵢ dᵢ, where dᵢ is the mean of the local gradients."""

    def round(self, g, S):
        d = {}
        for i in S:
            y, G = self.x, []
            for k in range(self.K[i]):
                G.append(g(i, y, k))
                y = y - self.eta * G[-1]
            d[i] = np.mean(G, axis=0)
        tau_eff = sum(S[i] * self.K[i] for i in S)
        self.x = self.x - tau_eff * self.eta * sum(S[i] * d[i] for i in S)


class Scaffold(Paper):
    """Karimireddy et al., algorithm 1. With equal weights, p Δc is their |S|/N times mean Δc."""

    def begin(self, zero, N):
        self.c, self.c_i = zero, [zero] * N

    def round(self, g, S):
        x, c, c_i = self.x, self.c, list(self.c_i)
        for i in S:
            y = x
            for k in range(self.K[i]):
                y = y - self.eta * (g(i, y, k) - c_i[i] + c)
            if self.option == 1:
                c_plus = g(i, x, max(self.K))
            else:
                c_plus = c_i[i] - c + (x - y) / (self.K[i] * self.eta)
            self.x = self.x + self.eta_g * S[i] * (y - x)
            self.c = self.c + self.p[i] * (c_plus - c_i[i])
            c_i[i] = c_plus
        self.c_i = c_i


class FedDyn(Paper):
    """Acar et al., algorithm 1, with the server's own state h."""

    def begin(self, zero, N):
        self.h, self.grad_L = zero, [zero] * N

    def round(self, g, S):
        last, grad_L = self.x, list(self.grad_L)

        def regularised(i, theta, k):
            return g(i, theta, k) - self.grad_L[i] + self.alpha * (theta - last)

        theta = {i: self.sgd(regularised, i, last) for i in S}
        for i in S:
            grad_L[i] = grad_L[i] - self.alpha * (theta[i] - last)
        self.h = self.h - self.alpha * sum(self.p[i] * (theta[i] - last) for i in S)
        self.x, self.grad_L = sum(S[i] * theta[i] for i in S) - self.h / self.alpha, grad_L


class Network(Paper):
    """Nodes minimise the plain mean of fᵢ, so fᵢ is N pᵢ times the client's loss."""

    def begin(self, zero, N):
        self.nodes, self.x_i, self.c_i = range(N), [self.x] * N, [zero] * N

    def scaled(self, g):
        return lambda i, y, k: len(self.p) * self.p[i] * g(i, y, k)

    def gossip(self, values):
        return [sum(self.W[i][j] * values[j] for j in self.nodes) for i in self.nodes]


class DecentralizedSGD(Network):
    """Koloskova et al., algorithm 1, with the identity as mixing matrix between rounds."""

    def round(self, g, S):
        self.x_i = self.gossip([self.sgd(self.scaled(g), i, self.x_i[i]) for i in self.nodes])
        self.x = np.mean(self.x_i, axis=0)


class KGT(Network):
    """Liu, Lin, Koloskova and Stich, algorithm 1."""

    def round(self, g, S):
        def corrected(i, y, k):
            return self.scaled(g)(i, y, k) + self.c_i[i]

        length = self.K[0] * self.eta
        z = [(self.x_i[i] - self.sgd(corrected, i, self.x_i[i])) / length for i in self.nodes]
        mixed = self.gossip(z)
        self.c_i = [self.c_i[i] - z[i] + mixed[i] for i in self.nodes]
        self.x_i = self.gossip([self.x_i[j] - length * z[j] for j in self.nodes])
        self.x = np.mean(self.x_i, axis=0)


class DSGT(Network):
    """Pu and Nedić: x⁺ = W (x − α y) and y⁺ = W y + g(x⁺) − g(x), from y = g(x)."""

    y = None

    def round(self, g, S):
        now = np.array([self.scaled(g)(i, self.x_i[i], 0) for i in self.nodes])
        self.y = now if self.y is None else self.gossip(self.y) + now - self.before
        self.x_i, self.before = self.gossip(self.x_i - self.eta * self.y), now
        self.x = np.mean(self.x_i, axis=0)


def torus(rows, columns):
    W = np.zeros((rows, columns, rows, columns))
    for r, c in np.ndindex(rows, columns):
        for dr, dc in [(0, 0), (0, 1), (0, -1), (1, 0), (-1, 0)]:
            W[r, c, (r + dr) % rows, (c + dc) % columns] += 1 / 5
    return W.reshape(rows * columns, -1)


def ring(N):
    W = np.zeros((N, N))
    for i in range(N):
        for j in (i - 1, i, i + 1):
            W[i, j % N] += 1 / 3
    return W


def lopsided(N):
    """Return a doubly stochastic matrix that is neither symmetric nor circulant."""
    identity = np.eye(N)
    swap = identity[[2, 1, 0, *range(3, N)]]
    return 0.55 * identity + 0.3 * np.roll(identity, 1, axis=1) + 0.15 * swap
