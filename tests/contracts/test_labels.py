"""Plugins that differ in any option differ in their labels and seeds, alike in every process."""

import copy
import dataclasses
import enum
import functools
import logging
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from job_support import SMALL

import fedbias
from fedbias._contracts.registry import label

Rule = enum.Enum("Rule", "MEAN MEDIAN")
Config = dataclasses.make_dataclass("Config", ["rate"], slots=True)


class Tuned(fedbias.algorithms.FedAvg):
    def __init__(self, betas=(0.9, 0.99), **others):
        super().__init__(**others)
        self.betas = betas


def layer(weight):
    module = torch.nn.Linear(9, 1, bias=False)
    torch.nn.init.constant_(module.weight, weight)
    return torch.nn.Sequential(module)


PAIRS = [
    ((0.9, 0.999), (0.9, 0.99900001)),
    ([1, [2, 3]], [1, [2, 4]]),
    ({"rate": 0.1}, {"rate": 0.2}),
    ({"a", "b"}, {"a", "c"}),
    (None, 0.5),
    (np.int64(2), np.int64(3)),
    (np.float32(0.5), np.float32(0.25)),
    (list(range(500)), [*range(499), 0]),
    (torch.nn.LeakyReLU(0.1), torch.nn.LeakyReLU(0.2)),
    (layer(1), layer(2)),
    (fedbias.algorithms.FedProx(0.1), fedbias.algorithms.FedProx(0.2)),
    (Rule.MEAN, Rule.MEDIAN),
    (Config(0.1), Config(0.2)),
    (SimpleNamespace(rate=0.1), SimpleNamespace(rate=0.2)),
    (functools.partial(torch.clamp, max=1), functools.partial(torch.clamp, max=2)),
    (pd.Series(list("abcdefgh")), pd.Series(list("abcdefgi"))),
]


@pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: type(pair[0]).__name__)
def test_every_option_shows(pair):
    labels = [label(Tuned(value)) for value in pair]
    assert len({*labels, label(Tuned())}) == 3
    assert labels == [label(Tuned(copy.deepcopy(value))) for value in pair]
    assert max(map(len, labels)) < 80


def test_a_label_reads_as_a_call():
    text = label(Tuned((0.5, 0.75), server_momentum=0.5))
    assert text == "Tuned(server_momentum=0.5, betas=(0.5, 0.75))"
    assert label(Tuned({"b": None, "a": [1]})) == "Tuned(betas={'a': [1], 'b': None})"


def test_what_an_option_merely_refers_to_does_not_count():
    plugin = Tuned([logging.getLogger("fedbias.test.labels")])
    plugin.betas += [plugin, plugin.betas]
    before = label(plugin)
    logging.getLogger("fedbias.test.other")
    assert label(plugin) == before


def test_a_sweep_tells_them_apart():
    frame = fedbias.sweep(**SMALL | {"noise": "none"}, algorithm=[Tuned(), Tuned((0.5, 0.9))])
    assert frame.algorithm.tolist() == ["Tuned", "Tuned(betas=(0.5, 0.9))"]
    assert frame.run_seed.nunique() == 2


def test_a_checkpoint_tells_them_apart(tmp_path):
    settings = SMALL | {"rounds": 60, "checkpoint": tmp_path / "work"}
    fedbias.run(**settings, algorithm=Tuned())
    with pytest.raises(fedbias.StorageError, match="betas"):
        fedbias.run(**settings, algorithm=Tuned((0.5, 0.9)))
