"""Write algorithms.md from the built-in algorithms, `fedbias.derive` and `fedbias.predict`."""

import inspect
from pathlib import Path

import numpy as np
import sympy

import fedbias
from fedbias import algorithms
from fedbias._results.formula import text

PAGE = Path(__file__).with_name("algorithms.md")
LOCAL_STEPS = 4
BUILT_IN = {name: getattr(algorithms, name) for name in algorithms.__all__}
LETTERS = {"server_step_size": "η", "server_momentum": "β", "momentum": "β"}
LETTERS |= {"client_momentum": "ρ", "mu": "μ", "alpha": "α", "extra_draws": "K"}
EXACT = [  # a class, its symbols, and its other options
    ("FedAvg", [], {}),
    ("FedAvg", ["server_step_size", "server_momentum"], {}),
    ("FedAvg", ["server_momentum"], {"nesterov": True}),
    ("FedNova", [], {}),
    ("FedProx", ["mu"], {}),
    ("DecentralizedSGD", [], {"topology": "complete"}),
    ("Scaffold", ["server_step_size"], {}),
    ("Scaffold", [], {"option": 1}),
    ("GradientTracking", [], {"topology": "complete"}),
    ("JackknifeScaffold", [], {}),
    ("Mime", ["extra_draws"], {}),
    ("Mime", ["momentum"], {}),
    ("MinibatchSGD", [], {}),
]
RANDOM_STEP_SIZE = 0.02
RANDOM = [  # a class, its options, and the clients drawn of four
    *((title, {}, 2) for title in ("FedAvg", "FedVARP", "Mime", "Scaffold", "JackknifeScaffold")),
    ("FedAvg", {}, None),
    ("ProxSkip", {}, None),
    ("CompressedFedAvg", {}, None),
    ("CompressedFedAvg", {"error_feedback": True}, None),
]
TEMPLATE = """\
# Algorithms and their bias laws

<!-- Written by `make docs`; edit docs/make_algorithms.py. -->

Give an algorithm by name, or as an instance such as `fedbias.algorithms.FedProx(mu=0.1)`.
[The reference](reference/built-ins.md#algorithms) has each one's equations and its paper.

{catalogue}

An algorithm refuses [unequal steps or absent clients](federation.md) if it does not support them.

## Exact laws

These come from [`fedbias.derive`](theory.md#derive-an-exact-law), for N identical scalar clients
with f′(x) = a x + τ x²/2, noise of variance σ², step size γ and H local steps. Each column holds a
term's coefficient over τσ². The drift is the leading bias without noise for unlike quadratic
clients, where cov is the covariance of their curvatures and their gradients at the optimum.

{exact}

More clients remove the γ/N term, but not the floor of order γ². `JackknifeScaffold`, `Mime` and
`MinibatchSGD` have a floor of exactly 0. Higher powers of the noise add nothing to these terms.

With client momentum, the law is not rational in H, so it is derived at one H. At H = 2:

{momentum}

FedDyn's iterate keeps a variance of order 1/N as γ shrinks, so it alone has a term with no γ, and
higher powers of the noise could add to each of its terms:

{feddyn}

On a ring the clients are not interchangeable, so there is no law in 1/N. There, and for any other
objective, [`expand`](prediction.md#the-bias-law-expand) gives the coefficients as numbers.

## Sampling, skipping and compression

These are from `fedbias.predict` at γ = {random_step_size} and H = {steps}, with Rademacher noise of
variance 1. In each of two dimensions, client c of four has the gradient
a_c (x − m_c) + ½ log cosh(x − m_c), with a_c evenly spaced from 0.75 to 1.5 and m_c from 1 to −1.
The table shows the first coordinate. Compression sends one of the two, at random.

{random}

With all clients and one coordinate, `FedVARP` and `CompressedFedAvg` are FedAvg.

## Rounds that are not smooth

`FedAdam`, `FedYogi`, `DiLoCo`, `FedMedian`, top-k compression, and `DPFedAvg` whose clip takes
effect have no law, and `predict` refuses them. `run` measures them: `examples/compare_methods.py`
does so for every built-in method, with identical and with different clients.
"""


def table(header, rows):
    lines = ["| " + " | ".join(cells) + " |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def arguments(options):
    return [f"{name}={value!r}".replace("'", '"') for name, value in options.items()]


def catalogue():
    names = {name.replace("_", ""): name for name in fedbias.available()["algorithm"]}
    rows = []
    for title, cls in BUILT_IN.items():
        defaults = {name: p.default for name, p in inspect.signature(cls).parameters.items()}
        options = {k: v for k, v in defaults.items() if v is not inspect.Parameter.empty}
        supports = (cls.supports_unequal_steps, cls.supports_partial_participation)
        rows.append(
            [
                f"`{names[title.casefold()]}`",
                f"`{title}`",
                inspect.getdoc(cls).splitlines()[0].replace("|", r"\|"),
                ", ".join(f"`{text}`" for text in arguments(options)),
                *("yes" if flag else "no" for flag in supports),
            ]
        )
    header = ["Name", "Class", "Method", "Options", "Unequal steps", "Partial participation"]
    return table(header, rows)


def laws(methods, orders, **settings):
    tau, sigma = sympy.symbols("tau sigma")
    letters = {sympy.Symbol(name): sympy.Symbol(letter) for name, letter in LETTERS.items()}
    rows = []
    for title, symbols, options in methods:
        momentum = {"server_momentum": 0.5} if options.get("nesterov") else {}
        law = fedbias.derive(BUILT_IN[title](**options, **momentum), symbols=symbols, **settings)
        cells = [
            *(law.coefficient(*each) / (tau * sigma**2) for each in orders.values()),
            law.drift,
        ]
        shown = [*(f"{name}={LETTERS[name]}" for name in symbols), *arguments(options)]
        formulas = (text(sympy.factor(cell.xreplace(letters))) for cell in cells)
        rows.append([f"`{title}({', '.join(shown)})`", *formulas])
    return table(["Algorithm", *orders, "Drift"], rows)


def unlike(clients, dim=1):
    return fedbias.objectives.MultiLogCosh(
        np.linspace(0.75, 1.5, clients)[:, None, None] * np.eye(dim),
        np.linspace(1, -1, clients)[:, None] * np.ones(dim),
        weight=0.5,
    )


def random_rounds():
    problem = {"objective": unlike(4, dim=2), "noise": "rademacher", "local_steps": LOCAL_STEPS}
    rows = []
    for title, options, drawn in RANDOM:
        algorithm = BUILT_IN[title](**options)
        found = fedbias.predict(
            algorithm=algorithm, participation=drawn, step_size=RANDOM_STEP_SIZE, **problem
        )
        parts = (round(part[0], 12) + 0 for part in (found.drift, found.noise_shift))
        cells = (f"{part:.4g}".replace("-", "−") for part in parts)
        rows.append([f"`{title}({', '.join(arguments(options))})`", str(drawn or 4), *cells])
    return table(["Algorithm", "Clients a round", "Drift", "Noise shift"], rows)


def page():
    """Return the page's text."""
    orders = {"γ/N": (1, 1), "γ²": (2, 0), "γ²/N": (2, 1)}
    leading = {"γ/N": (1, 1), "γ²": (2, 0)}
    return TEMPLATE.format(
        catalogue=catalogue(),
        exact=laws(EXACT, orders),
        momentum=laws([("FedAvg", ["client_momentum"], {})], leading, local_steps=2),
        feddyn=laws([("FedDyn", ["alpha"], {})], {"1/N": (0, 1)} | leading),
        steps=LOCAL_STEPS,
        random=random_rounds(),
        random_step_size=RANDOM_STEP_SIZE,
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
