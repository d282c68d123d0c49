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

from fedbias._contracts.algorithm import Algorithm
from fedbias._contracts.calls import blaming
from fedbias._contracts.plugin import options_of, shown_options

from .exact import Ledger, Option, fraction
from .operations import following


class Recipe:
    """An algorithm's constructor and arguments, so that what it computes from them is exact too.

    Attributes:
        numbers: The options that can be symbols, with their values. They are the constructor's,
            or the public attributes if it takes no number.
    """

    def __init__(self, algorithm: Algorithm) -> None:
        self._class, (args, named) = type(algorithm), algorithm._arguments
        self._bound = inspect.signature(self._class.__init__).bind(None, *args, **named)
        self._bound.apply_defaults()
        built, options = dict(shown_options(self._class(*args, **named))), options_of(algorithm)
        # The attributes that were set after the algorithm was built.
        self._later = {
            k: options[k] for k, text in shown_options(algorithm) if built.get(k) != text
        }
        self._taken = _numeric(self._bound.arguments | self._bound.kwargs)
        self.numbers = (self._taken or _numeric(options)) | _numeric(self._later)

    def build(self, ledger: Ledger, replaced: Mapping[str, Any]) -> Algorithm:
        """Return the algorithm with some options replaced, and all floats known to `ledger`."""

        def exact(value: float) -> float:
            if isinstance(value, Option) or not math.isfinite(value):
                return value
            number = fraction(float(value)) or Fraction(str(value))
            return ledger.option(ledger.field(number.numerator) / number.denominator, float(value))

        given = (*copy.deepcopy((dict(self._bound.arguments), self._later)), dict(replaced))
        arguments, later, replaced = tree_map_only((float, np.floating), exact, given)
        bound = inspect.BoundArguments(self._bound.signature, arguments)
        extra: dict[str, Any] = {}  # for a constructor that takes any keyword
        attributes: dict[str, Any] = {}
        for name, value in replaced.items():
            taken = arguments if name in arguments else extra
            (later if name in later else taken if name in self._taken else attributes)[name] = value

        class Followed(self._class):  # type: ignore[name-defined,misc]
            def __setattr__(self, name: str, value: Any) -> None:
                # float() leaves a key as it is, but forgets its ledger.
                value = tree_map_only(float, lambda key: Option(key, ledger), value)
                super().__setattr__(name, attributes.get(name, value))

        Followed.__name__ = self._class.__name__
        with following(ledger), blaming(Followed.__new__(Followed), "__init__", "symbols"):
            algorithm: Algorithm = Followed(*bound.args[1:], **bound.kwargs | extra)
        for name, value in later.items():
            setattr(algorithm, name, value)
        return algorithm


def _numeric(options: Mapping[str, Any]) -> dict[str, Any]:
    no_flags = {name: value for name, value in options.items() if not isinstance(value, bool)}
    return {name: value for name, value in no_flags.items() if isinstance(value, numbers.Real)}
