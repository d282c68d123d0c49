"""Which control variates lower SCAFFOLD's floor? Answer by formula, and confirm by simulation."""

import argparse

import sympy

import fedbias


class SlowControls(fedbias.Algorithm):
    """SCAFFOLD whose controls move only the share `rate` of the way to their new values."""

    def __init__(self, rate=1.0):
        super().__init__()
        self.rate = rate

    def init(self, x, clients):
        return {"x": x, "control": x.new_zeros(clients, len(x))}

    def forward(self, state, round_):
        theta = round_.descend(state["x"], lambda _: state["control"])  # (clients, dim)
        x = round_.average(theta)
        change = (theta - x) / (round_.step_size * round_.local_steps)
        return {"x": x, "control": state["control"] + self.rate * change}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="short runs")
quick = parser.parse_args().quick
effort = {"chains": 4, "rounds": 200, "compile": False} if quick else {"rtol": 1e-3}

law = fedbias.derive(SlowControls(), symbols=["rate"], order=3)
floor, fedavg = law.coefficient(2), fedbias.derive("fedavg").coefficient(2)
print("The floor is γ² times", floor)
print("It exceeds FedAvg's by the share", sympy.factor(floor / fedavg - 1))
print("The drift is", law.drift, end="\n\n")
print("That share is positive and rises with the rate, from 0 to 2. So slower controls lower the")
print("floor, down to FedAvg's and no further, and they add no drift.", end="\n\n")

logcosh = {"a": 1, "tau": 0.5, "sigma": 1}
print("The formula leaves out γ⁴ and higher terms, which show in the fourth digit.")
print("rate     formula    measured  ± 1 standard error")
for rate in (1.0, 0.5, 0.1):
    formula = law.evaluate(**logcosh, gamma=1 / 64, N=128, H=4, rate=rate)
    setting = {"step_size": 1 / 64, "clients": 128, "local_steps": 4}
    result = fedbias.run(algorithm=SlowControls(rate), objective="logcosh", **setting, **effort)
    print(f"{rate:4}  {formula:.3e}  {result.bias[0]:.3e}  ± {result.stderr[0]:.0e}")
