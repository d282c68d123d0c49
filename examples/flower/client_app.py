"""A site: local gradient steps of logistic regression. It needs NumPy, and not fedbias."""

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()


def gradient(theta, features, target, l2):
    """Return the gradient of the mean log-loss and of a penalty that spares the intercept.

    `theta` is (..., coefficients), `features` (..., rows, coefficients) and `target` (..., rows).
    """
    error = 1 / (1 + np.exp(-np.einsum("...rc,...c->...r", features, theta))) - target
    penalty = l2 * theta * (np.arange(theta.shape[-1]) > 0)
    return np.einsum("...rc,...r->...c", features, error) / target.shape[-1] + penalty


@app.train()
def train(message: Message, context: Context) -> Message:
    config, site = context.run_config, context.node_config
    table = np.loadtxt(site["table"], delimiter=",", skiprows=1)
    features, target = np.insert(table[:, :-1], 0, 1, axis=1), table[:, -1]
    models = {name: array.numpy() for name, array in message.content["arrays"].items()}
    # Each round starts a new process, so the seed must tell the rounds and the sites apart.
    server_round = message.content["config"]["server-round"]
    generator = np.random.default_rng([config["seed"], site["number"], server_round])

    for _ in range(config["local-steps"]):
        # Two independent batches, as two loaders would give. Never split one loader's batch.
        shape = (config["replicas"], 2, config["batch-size"])
        first, second = generator.integers(len(target), size=shape).swapaxes(0, 1)
        both = np.hstack([first, second])
        batches = {"whole": both, "first": first, "second": second, "exact": slice(None)}
        for name, rows in batches.items():
            slope = gradient(models[name], features[rows], target[rows], config["l2"])
            models[name] = models[name] - config["step-size"] * slope

    arrays = ArrayRecord({name: Array(model) for name, model in models.items()})
    metrics = MetricRecord({"num-examples": len(target)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)
