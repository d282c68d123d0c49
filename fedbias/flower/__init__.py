"""SCAFFOLD and a live audit for Flower's Message API. It needs the `flower` extra."""

from importlib.util import find_spec
from typing import Any

import lazy_loader

# Lazy, so that listing fedbias's names needs no Flower, and a site imports only its own half.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    if name in __all__ and find_spec("flwr") is None:
        raise ModuleNotFoundError(
            f"fedbias.flower.{name} needs Flower. Install it with: pip install 'fedbias[flower]'",
            name="flwr",
        )
    return _load(name)
