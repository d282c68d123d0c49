"""Find how far from the pooled logistic fit FedAvg and SCAFFOLD settle on a table of sites.

Without a path, the table is scikit-learn's Wisconsin breast cancer data, cut into four sites by
the cells' texture so that the sites differ. The figure goes to ./real_data.png.
"""

import argparse

import matplotlib.pyplot as plt
import pandas as pd

import fedbias

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", nargs="?", help="a table, such as a CSV, Excel or Parquet file")
parser.add_argument("--client", help="the column that names each row's site")
parser.add_argument("--target", help="the column with the two classes")
parser.add_argument("--features", help="columns, separated by commas; by default all the others")
parser.add_argument("--l2", type=float, default=0.1, help="the ridge penalty")
parser.add_argument("--quick", action="store_true", help="short runs of two large local steps")
options = parser.parse_args()
if options.path and not (options.client and options.target):
    parser.error("a path needs --client and --target")
effort = {"chains": 8, "rounds": 30, "compile": False} if options.quick else {"rtol": 0.05}


def bundled_table():
    try:
        from sklearn.datasets import load_breast_cancer
    except ImportError:
        parser.error("give a path, or install scikit-learn for its data set")
    cells = load_breast_cancer(as_frame=True).frame
    measures = ("radius", "texture", "smoothness", "concavity", "symmetry")
    return cells[[f"mean {name}" for name in measures]].assign(
        site=pd.qcut(cells["mean texture"], 4, labels=list("ABCD")).astype(str),
        malignant=1 - cells["target"],
    )


figure, axes = plt.subplots(1, 2, figsize=(12, 4.6), layout="constrained")
try:
    objective = fedbias.objectives.Logistic(
        options.path or bundled_table(),
        client=options.client or "site",
        target=options.target or "malignant",
        features=options.features.split(",") if options.features else None,
        l2=options.l2,
    )
    problem = {"objective": objective, "noise": fedbias.noise.Minibatch(8)}
    problem |= {"local_steps": 2, "step_size": 0.5} if options.quick else {"local_steps": 10}
    for ax, algorithm in zip(axes, ("fedavg", "scaffold"), strict=True):
        result = fedbias.run(algorithm=algorithm, **problem, **effort)
        print(result, end="\n\n")
        fedbias.plot.forest(result, units="standard_errors", ax=ax)
        ax.set_ylabel(algorithm, weight="bold")
    print(fedbias.debias(algorithm="fedavg", orders=(1,), **problem, **effort))
except fedbias.FedbiasError as error:
    raise SystemExit(f"error: {error}") from None
figure.savefig("real_data.png", dpi=150)
print("\nWrote real_data.png")
