"""Train logistic regression in a real Flower federation of four sites, and jackknife it.

The sites' tables, the saved models and Flower's log go to ./flower_results.
"""

import argparse
import signal
import sys
import tomllib
from pathlib import Path

import federation
import numpy as np
import pandas as pd

import fedbias

# Fewer replicas give a poor error bar.
LEAST = {"rounds": 2, "replicas": 200, "batch-size": 1, "seed": 0}
SITES = [(300, -0.1), (500, 0.1), (400, 0.05), (600, -0.05)]  # rows, and the features' mean
RESULTS = Path("flower_results").resolve()


def read_config():
    """Return the app's settings, of which the command line may change some."""
    project = tomllib.loads(Path(__file__).with_name("pyproject.toml").read_text("utf-8"))
    config = project["tool"]["flwr"]["app"]["config"]
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("rounds", "replicas", "step-size", "local-steps", "batch-size", "seed"):
        kind, default = type(config[name]), config[name]
        parser.add_argument(f"--{name}", dest=name, type=kind, default=default, help=f"({default})")
    config |= vars(parser.parse_args()) | {"models": str(RESULTS / "models.npz")}
    for name, least in LEAST.items():
        if config[name] < least:
            parser.error(f"--{name} must be at least {least}")
    return config


def write_sites():
    """Invent a table for each site, and return the files."""
    generator, tables = np.random.default_rng(0), []
    RESULTS.mkdir(exist_ok=True)
    for number, (rows, mean) in enumerate(SITES):
        table = pd.DataFrame(generator.normal(mean, size=(rows, 2)), columns=["age", "dose"])
        table["ill"] = (generator.logistic(size=rows) < table @ [1.5, -1] - 1).astype(int)
        tables.append(RESULTS / f"site{number}.csv")
        table.to_csv(tables[-1], index=False)
    return tables


def main():
    config, tables = read_config(), write_sites()
    objective = fedbias.objectives.Logistic(
        tables, target="ill", l2=config["l2"], standardize=False
    )
    problem = {
        "algorithm": "fedavg",
        "objective": objective,
        "step_size": config["step-size"],
        "local_steps": config["local-steps"],
    }
    predicted = fedbias.predict(**problem, noise="none")
    minibatch = fedbias.noise.Minibatch(2 * config["batch-size"])
    measured = fedbias.run(**problem, noise=minibatch, chains=256, rounds=40, compile=False)

    print(f"Training {config['replicas']} replicas for {config['rounds']} rounds in Flower ...")
    federation.train(tables, config, RESULTS / "flower.log")
    with np.load(config["models"]) as saved:  # each is (rounds, replicas, coefficients)
        kept = {name: models[len(models) // 2 :] for name, models in saved.items()}
    # The rounds are too few to make a series, so each replica's mean is one independent draw.
    whole, first, second = (kept[name].mean(0) for name in ("whole", "first", "second"))
    plain = fedbias.summarize(whole, burn_in=0)
    cured = fedbias.summarize(fedbias.jackknife(whole, first, second), burn_in=0)

    def show(name, bias, stderr=None):
        errors = [""] * len(bias) if stderr is None else [f" ± {each:.4f}" for each in stderr]
        cells = (f"{value:+.4f}{error:<9}" for value, error in zip(bias, errors, strict=True))
        print(f"{name:<27}{'   '.join(cells)}".rstrip())

    print(f"\n{'Mean minus the pooled fit':<27}{'intercept':<19}{'age':<19}dose")
    show("fedbias, minibatches", measured.bias, measured.stderr)
    show("Flower, minibatches", plain.mean - predicted.optimum, plain.stderr)
    show("Flower, jackknifed", cured.mean - predicted.optimum, cured.stderr)
    show("Flower, exact gradients", kept["exact"][-1] - predicted.optimum)
    gaps = abs(kept["exact"] - predicted.mean)
    print(f"\nWith exact gradients Flower ends {gaps[-1].max():.0e} from where fedbias predicts.")
    if (gaps.mean(0) > plain.stderr).any():
        print("What is left of the start exceeds the errors above; give more --rounds.")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # so that Flower is stopped too
    try:
        main()
    except fedbias.FedbiasError as error:
        sys.exit(str(error))
