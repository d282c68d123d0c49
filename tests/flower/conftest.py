import logging
import random

import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded_and_quiet(caplog):
    random.seed(0)  # Flower samples its nodes with this
    torch.manual_seed(0)
    caplog.set_level(logging.ERROR, "flwr")
