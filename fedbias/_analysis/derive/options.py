"""Building an algorithm again, with exact values for its options."""

import copy
import inspect
import math
import numbers
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np
from torch.utils._pytree import tree_map_only

from fedbias._base.errors import SettingError
from fedbias._contracts.algorithm import Algorithm
from fedbias._contracts.calls import blaming
from fedbias._contracts.plugin import options_of, shown_options

from .exact import Ledger, Option, fraction
from .operations import following


class Recipe:
    """An algorithm's constructor and arguments, so that what it computes from them is exact too.

    Attributes:
        numbers: The options that can be symbols, with their given values.
    """

    def __init__(self, algorithm: Algorithm) -> None:
        self._class, (args, self._named) = type(algorithm), algorithm._arguments
        bound = inspect.signature(self._class.__init__).bind(None, *args, **self._named)
        bound.apply_defaults()
        # All that can go by name, so that a symbol can take its place.
        names = [p.name for p in bound.signature.parameters.values() if p.kind <= 1][1:]
        by_name = len(names) == len(bound.args) - 1
        self._args = () if by_name else bound.args[1:]
        self._named = (
            dict(zip(names, bound.args[1:], strict=True) if by_name else ()) | bound.kwargs
        )
        built = dict(shown_options(self._class(*self._args, **self._named)))
        changed = [name for name, text in shown_options(algorithm) if built.get(name) != text]
        self._set = {name: options_of(algorithm)[name] for name in changed}
        self.numbers: dict[str, Any] = {
            name: value
            for name, value in (options_of(algorithm) | self._named | self._set).items()
            if isinstance(value, numbers.Real) and not isinstance(value, bool)
        }

    def build(self, ledger: Ledger, replaced: Mapping[str, Any]) -> Algorithm:
        """Return the algorithm with some options replaced, and all floats known to `ledger`."""

        def exact(value: float) -> float:
            if isinstance(value, Option) or not math.isfinite(value):
                return value
            number = fraction(float(value)) or Fraction(str(value))
            return ledger.option(ledger.field(number.numerator) / number.denominator, float(value))

        given = (*copy.deepcopy((self._args, self._named, self._set)), dict(replaced))
        args, named, later, replaced = tree_map_only((float, np.floating), exact, given)
        named |= {name: value for name, value in replaced.items() if name in named}
        later |= {k: value for k, value in replaced.items() if k in later or k not in named}
        with following(ledger), blaming(self._class.__new__(self._class), "__init__", "symbols"):
            algorithm = self._class(*args, **named)
        for name, value in later.items():
            if name not in (*self._set, *named) and isinstance(getattr(algorithm, name), Option):
                raise SettingError(
                    f"{name} is computed from the constructor's options, so make one of those the "
                    f"symbol: {', '.join(named)}."
                )
            setattr(algorithm, name, value)
        # float() leaves a key as it is, but forgets its ledger.
        for held in map(vars, algorithm.modules()):
            floats = {k: v for k, v in held.items() if isinstance(v, float | tuple | list | dict)}
            held |= tree_map_only(float, lambda key: Option(key, ledger), floats)
        return algorithm
