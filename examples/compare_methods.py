"""Measure the bias of every built-in algorithm, with identical and with different clients.

The figure goes to ./compare_methods.png.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import fedbias

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="short runs at a larger step size")
quick = parser.parse_args().quick
if quick:
    settings = {"step_size": 1 / 6, "local_steps": 2, "chains": 8, "rounds": 30, "compile": False}
else:
    settings = {"step_size": 1 / 16, "local_steps": 4, "rtol": 0.01, "atol": 1e-4}

# Client c has f'(x) = a (x − m) + ½ log cosh(x − m), with its own a and m.
curvatures, minimizers = np.linspace(0.75, 1.5, 8), np.linspace(1, -1, 8)
objectives = {
    "identical clients": "logcosh",
    "different clients": fedbias.objectives.MultiLogCosh(
        curvatures[:, None, None], minimizers[:, None], weight=0.5
    ),
}
# DiLoCo's defaults are made for hundreds of local steps. With so few, its two momenta resonate.
options = {"DiLoCo": {"server_momentum": 0.5, "betas": (0.5, 0.95)}}
algorithms = [
    getattr(fedbias.algorithms, name)(**options.get(name, {}))
    for name in fedbias.algorithms.__all__
]

figure, axes = plt.subplots(2, figsize=(9, 9), layout="constrained")
for ax, (title, objective) in zip(axes, objectives.items(), strict=True):
    frame = fedbias.sweep(
        algorithm=algorithms, objective=objective, noise="rademacher", clients=8, **settings
    )
    frame["drift"] = frame["drift"].round(12) + 0  # hides round-off
    columns = ["algorithm", "bias", "stderr", "predicted", "drift"]
    print(f"\n{title}\n{frame[columns].to_string(index=False, float_format='{:.3e}'.format)}")
    fedbias.plot.bias(frame, ax=ax).set(title=title, xlabel="")
figure.savefig("compare_methods.png", dpi=150)
print("\nThe drift is the bias that would remain without noise. Wrote compare_methods.png")
