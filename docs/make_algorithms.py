"""Write algorithms.md from the built-in algorithms and `fedbias.expand`."""

import inspect
from pathlib import Path

import numpy as np

import fedbias
from fedbias import algorithms

PAGE = Path(__file__).with_name("algorithms.md")
LOCAL_STEPS, CLIENTS = 4, 8
BUILT_IN = {name: getattr(algorithms, name) for name in algorithms.__all__}
VARIANTS = {
    "FedAvg": [
        {"server_step_size": 2},
        {"server_momentum": 0.5},
        {"server_momentum": 0.5, "nesterov": True},
        {"client_momentum": 0.5},
    ],
    "Scaffold": [{"server_step_size": 2}, {"option": 1}],
    "DecentralizedSGD": [{"topology": "complete"}],
    "GradientTracking": [{"topology": "complete"}],
}
NOT_SMOOTH = {"DPFedAvg", "DiLoCo", "FedAdam", "FedMedian", "FedYogi"}
RANDOM_ONLY = {"CompressedFedAvg", "FedVARP", "ProxSkip"}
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

## Leading terms of the bias

The tables hold coefficients from `fedbias.expand`, for H = {steps} local steps and Rademacher
noise of variance 1. γ is the step size and N the number of clients. The numbers belong to these two
problems; call `expand` for your own. † marks a coefficient known only to leading order in the
noise.

### Identical clients

Every client has f'(x) = x + ½ log cosh x.

```py
fedbias.expand(algorithm="scaffold", objective="logcosh", local_steps={steps})
```

{identical}

More clients remove the γ/N term but not the γ² term. The last column is the N at which the two are
equal; some methods have no γ² term. On a ring the clients are not interchangeable, so there
is no series in 1/N. At N = {clients}:

{rings}

FedDyn alone has a term with no γ. At a fixed `alpha`, the variance of its iterate stays of order
1/N as γ shrinks, and so does its bias.

### Different clients, at N = {clients}

In the second problem, client c has f'(x) = a_c (x − m_c) + ½ log cosh(x − m_c), with a_c evenly
spaced from 0.75 to 1.5 and m_c from 1 to −1.

{fixed}

"Drift" is the γ coefficient without noise, which is the bias that heterogeneity alone causes. The
other columns include it.

### Sampling, skipping and compression

These are from `fedbias.predict` at γ = {random_step_size}, for the second problem with four clients
and two dimensions. The table shows the first coordinate. Compression sends one of the two, at
random.

{random}

With all clients and one coordinate, `FedVARP` and `CompressedFedAvg` are FedAvg.

### Rounds that are not smooth

`FedAdam`, `FedYogi`, `DiLoCo`, `FedMedian`, top-k compression, and `DPFedAvg` whose clip takes
effect have no law, and `predict` refuses them. `run` measures them: `examples/compare_methods.py`
does so for every built-in method, on both problems.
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


def cell(law, step_order, client_order=0):
    term = law.term(step_order, client_order)
    # The nudge keeps a tie such as 0.59375 from falling either way with the numerical error.
    value = term.value.item() * (1 + 1e-5)
    return f"{value + 0:.4g}".replace("-", "−") + ("" if term.complete else "†")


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
    different = unlike(CLIENTS)
    identical, rings, fixed = [], [], []
    for title, cls in BUILT_IN.items():
        if title in NOT_SMOOTH | RANDOM_ONLY:
            continue
        for options in [{}, *VARIANTS.get(title, [])]:
            label = f"`{title}({', '.join(arguments(options))})`"
            method = {"algorithm": cls(**options), "noise": "rademacher"}
            method["local_steps"] = LOCAL_STEPS
            if getattr(method["algorithm"], "topology", "complete") == "complete":
                law = fedbias.expand(**method)
                product = law.crossover(1)
                meeting = f"{product:.3g}/γ" if product < np.inf else "never"
                if law.coefficient(0, 1).any():
                    meeting = ""  # the γ/N term does not lead
                terms = [cell(law, *orders) for orders in ((0, 1), (1, 1), (2, 0), (2, 1), (3, 0))]
                identical.append([label, *terms, meeting])
            else:
                law = fedbias.expand(**method, clients=CLIENTS)
                rings.append([label, *(cell(law, order) for order in (0, 1, 2))])
            if options:
                continue
            other = fedbias.expand(**method, objective=different)
            quiet = fedbias.expand(**method | {"noise": "none"}, objective=different)
            fixed.append([label, *(cell(other, order) for order in (0, 1, 2)), cell(quiet, 1)])
    columns = ["Algorithm", "γ⁰", "γ", "γ²"]
    return TEMPLATE.format(
        catalogue=catalogue(),
        steps=LOCAL_STEPS,
        clients=CLIENTS,
        random=random_rounds(),
        random_step_size=RANDOM_STEP_SIZE,
        identical=table(["Algorithm", "1/N", "γ/N", "γ²", "γ²/N", "γ³", "Crossover"], identical),
        rings=table(columns, rings),
        fixed=table([*columns, "Drift: γ"], fixed),
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
