"""A sweep's DataFrame: its LaTeX, and its columns in a table's own units."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
from job_support import SMALL, logistic

import fedbias


@pytest.fixture(scope="module")
def frame():
    return fedbias.sweep(**SMALL | {"step_size": [0.2, 0.1, 5]}, rounds=60)


def body(latex):
    rows = latex.partition("\\midrule\n")[2].partition("\\bottomrule")[0].splitlines()
    return [row.removesuffix(r" \\").split(" & ") for row in rows]


@pytest.mark.slow
def test_latex_shows_what_varies_and_rounds_to_the_error(frame):
    known = frame.assign(bias=[0.123456, -4.56789e-5, np.nan], stderr=[0.00214, 3.21e-7, np.nan])
    assert [(row[0], row[1], row[-1]) for row in body(known.to_latex())] == [
        ("$0.2$", r"$0.1235 \pm 0.0021$", "completed"),
        ("$0.1$", r"$(-4.568 \pm 0.032) \times 10^{-5}$", "completed"),
        ("$5$", "", "diverged"),
    ]
    names = [r"\input{x}", "1e5", "a&b\n"]
    written = [r"\textbackslash{}input\{x\}", "1e5", r"a\&b\textbackslash{}n"]
    assert [row[0] for row in body(frame.assign(algorithm=names).to_latex())] == written


def test_it_stays_a_sweep_while_it_has_a_sweeps_columns(frame, tmp_path):
    fedbias.save(frame, tmp_path / "sweep")
    from_csv = fedbias.SweepTable(pd.read_csv(io.StringIO(frame.to_csv(index=False))))
    copies = fedbias.load(tmp_path / "sweep"), pickle.loads(pickle.dumps(frame)), from_csv
    assert {copy.to_latex() for copy in copies} == {frame.to_latex()}
    assert len(body(frame[frame.step_size < 1].sort_values("bias").to_latex())) == 2
    assert type(frame[["bias", "stderr"]]) is type(frame.describe()) is pd.DataFrame


def test_with_arguments_to_latex_is_that_of_pandas(frame):
    pytest.importorskip("jinja2")
    options = {"columns": ["bias"], "index": False}
    assert frame.to_latex(**options) == pd.DataFrame(frame).to_latex(**options)


@pytest.mark.slow
@pytest.mark.study_beyond(1)
@pytest.mark.parametrize("debias", [{}, {"orders": (1,)}])
def test_a_tables_sweep_is_in_its_own_units(debias):
    problem = SMALL | {"objective": logistic(), "noise": None, "rounds": 200} | debias
    frame = fedbias.sweep(**problem | {"step_size": [0.3, 90]})
    done, verb = frame[frame.step_size < 1], fedbias.debias if debias else fedbias.run
    own = verb(**problem | {"step_size": 0.3}, seed=int(done.run_seed[0])).in_units("original")
    names = ("debiased", "debiased_stderr") if debias else ("bias", "stderr")
    for name, wanted in zip(
        (*names, "fit_stderr"), (own.bias, own.stderr, own.fit.stderr), strict=True
    ):
        np.testing.assert_allclose(done[[name, f"original_{name}"]].T, [wanted] * 2, rtol=1e-9)
    np.testing.assert_allclose(done.per_chain.map(np.mean), done.bias)
    assert ("original_debiased" in frame) == bool(debias)
    rows = body(frame.to_latex())
    assert [row[1] for row in rows] == ["intercept", "age", "dose", ""]
    shares = [float(row[-3].strip("$")) for row in rows[:3]]
    np.testing.assert_allclose(shares, own.bias / own.fit.stderr, atol=5e-4)


def test_working_units_are_given_when_asked_for_and_only_to_rows_about_a_table(tmp_path):
    problem = {"algorithm": "fedavg", "noise": "none", "step_size": 0.2, "local_steps": 3}
    exact = fedbias.run(objective=logistic(), **problem)
    working = fedbias.sweep(objective=logistic(), **problem, units="working")
    np.testing.assert_allclose(working.bias, exact.bias)
    assert "optimiser's units" in working.to_latex()
    for units, wanted in ((None, exact), ("original", exact.in_units("original"))):
        fedbias.write_csv(working, tmp_path / "sweep.csv", units=units)
        np.testing.assert_allclose(pd.read_csv(tmp_path / "sweep.csv").bias, wanted.bias)
    mixed = fedbias.sweep(objective=[logistic(), "quadratic"], **problem)
    assert mixed.units.tolist() == ["original"] * 3 + ["working"]
    np.testing.assert_allclose(mixed.bias, [*wanted.bias, 0], atol=1e-12)
    assert "for a federation of 36 rows" in mixed.to_latex()
