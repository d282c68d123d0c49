"""The prediction beside a result, which a run that does not need it leaves until it is read."""

import copy
import dataclasses
import pickle

import pytest
import torch
from fedbias.objectives import FromGradient

import fedbias
from fedbias._verbs.measure import level

PROBLEM = {"algorithm": "fedavg", "objective": "logcosh", "step_size": 0.1, "local_steps": 2}
PROBLEM |= {"clients": 3}
SHORT = {"estimator": "balance", "rounds": 100, "chains": 8, "compile": False}


@pytest.fixture
def drafts(monkeypatch):
    made, draft = [], level.draft
    monkeypatch.setattr(level, "draft", lambda *given: made.append(given) or draft(*given))
    return made


@pytest.fixture(scope="module")
def predicted():
    return fedbias.predict(**PROBLEM).bias


def test_it_is_made_once_and_only_when_it_is_read(drafts, predicted):
    result = fedbias.run(**PROBLEM, **SHORT)
    assert "bias" in str(result)
    assert not drafts
    assert result.prediction is result.prediction
    assert len(drafts) == 1
    assert result.prediction.bias == pytest.approx(predicted, rel=1e-12)


def stored(result, folder):
    result.save(folder / "result.npz")
    return fedbias.load(folder / "result.npz").prediction.bias


COPIES = {
    "file": stored,
    "dict": lambda result, _: result.to_dict()["prediction"]["bias"],
    "pickle": lambda result, _: pickle.loads(pickle.dumps(result)).prediction.bias,
    "deepcopy": lambda result, _: copy.deepcopy(result).prediction.bias,
    "replace": lambda result, _: dataclasses.replace(result, seed=1).prediction.bias,
}


@pytest.mark.slow_beyond(2)
@pytest.mark.parametrize("way", COPIES)
def test_every_copy_of_a_result_has_it(way, predicted, tmp_path):
    found = COPIES[way](fedbias.run(**PROBLEM, **SHORT), tmp_path)
    assert found == pytest.approx(predicted, rel=1e-12)


def test_it_is_never_that_of_a_problem_which_changed_after_the_run():
    bend = torch.tensor(0.5, dtype=torch.float64)
    objective = FromGradient(lambda x: x + bend * x.cosh().log(), dim=1)
    result = fedbias.run(**PROBLEM | {"objective": objective}, **SHORT)
    bend /= 2
    with pytest.warns(fedbias.FallbackWarning, match="changed after the run"):
        assert result.prediction is None


def test_a_misspelt_attribute_is_still_an_error():
    with pytest.raises(AttributeError, match="predicton"):
        _ = fedbias.run(**PROBLEM, **SHORT).predicton
