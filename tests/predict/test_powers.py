"""Laws as formulas in H, their LaTeX, and where they are measured from."""

import dataclasses

import numpy as np
import pytest
import torch
from fedbias.objectives import FromGradient, LogCosh

import fedbias
from fedbias._analysis.predict.powers import CONFIRMING, FITTED, terms_in_steps
from fedbias._results.expansion import Expansion, Term


def law_of(coefficient, error=1e-9):
    def terms(steps):
        return [Term(2, 0, np.array([coefficient(steps)]), np.array([error]), True)]

    return Expansion(
        terms=terms_in_steps([terms(steps) for steps in FITTED + CONFIRMING]),
        in_clients=False,
        in_steps=True,
        step_sizes=np.ones(1),
        coordinates=("x",),
        settings={},
        versions={},
    )


def test_a_short_sum_of_powers_is_found_and_written():
    law = law_of(lambda h: -(h - 1) * (5 * h - 1) / (24 * h))
    assert law.formula() == "−(5H/24 − 1/4 + 1/(24H)) γ² + …"
    assert r"-\left(\frac{5 H}{24} - \frac{1}{4} + \frac{1}{24 H}\right) \gamma" in law.to_latex()
    assert law.at(40).coefficient(2)[0] == pytest.approx(-39 * 199 / 960)
    assert law.powers(2).keys() == {-1, 0, 1}
    assert law_of(lambda h: (1 - h) / 8).formula() == "−(H/8 − 1/8) γ² + …"
    assert law_of(lambda h: np.pi * h**2).formula() == "(3.14159 H²) γ² + …"
    with pytest.raises(fedbias.SettingError, match=r"law\.at\(4\)"):
        law.coefficient(2)


@pytest.mark.parametrize(
    ("coefficient", "reason"),
    [(lambda h: 1 - 0.5**h, "none fits"), (lambda h: min(h, 12), "wrong at H = 16")],
)
def test_any_other_coefficient_is_refused(coefficient, reason):
    with pytest.raises(fedbias.PredictionError, match=f"γ².*{reason}.*give local_steps a number"):
        law_of(coefficient)


@pytest.mark.study
def test_scaffold_on_logcosh_gives_the_papers_theorem(tmp_path):
    fedbias.expand(local_steps="H").save(tmp_path / "law")
    law = fedbias.load(tmp_path / "law")
    assert "bias = −(1/8) γ/N − (5H/24 − 1/4 + 1/(24H)) γ² + " in repr(law)
    found = [law.at(4).coefficient(*orders)[0] for orders in ((2, 1), (3, 0))]
    assert found == pytest.approx([17 / 32, 61 / 64], abs=1e-5)


def test_latex_is_rounded_to_the_errors_and_keeps_names_as_text():
    term = Term(1, 1, np.array([-1.23456e-7, 0]), np.array([1e-10, 1e-10]), False)
    law = dataclasses.replace(
        law_of(float), terms=(term,), in_steps=False, coordinates=("a_$", "b")
    )
    assert law.to_latex().splitlines()[1:3] == [
        r"\operatorname{bias}_{\text{a\_\$}} &= -1.23 \cdot 10^{-7}{}^{\dagger} "
        r"\frac{\gamma}{N} + \cdots \\",
        r"\operatorname{bias}_{\text{b}} &= 0 + \cdots",
    ]


@pytest.mark.slow
def test_a_law_does_not_depend_on_the_origin():
    law = fedbias.expand(objective=FromGradient(lambda x: LogCosh()(x - 1e6), 1), local_steps=1)
    assert law.coefficient(1, 1)[0] == pytest.approx(-0.125, rel=1e-4)


@pytest.mark.slow
def test_the_start_picks_the_optimum_and_a_given_one_moves_the_drift():
    wells = {"objective": FromGradient(lambda x: x**3 - x, 1), "noise": fedbias.noise.Gaussian(0.1)}
    left, right = (fedbias.predict(**wells, clients=5000, start=x) for x in (-2, 2))
    assert (left.optimum[0], left.bias[0]) == pytest.approx((-1, -right.bias[0]))
    law = fedbias.expand(**wells, local_steps=1, start=-2)
    assert law.coefficient(1, 1)[0] == pytest.approx(6 * 0.01 / 16)
    assert law.settings["start"] == [-2]
    with pytest.warns(fedbias.DiagnosticWarning):
        moved = fedbias.predict(clients=5000, optimum=torch.tensor([0.25]))
    assert moved.drift[0] == pytest.approx(-0.25)
