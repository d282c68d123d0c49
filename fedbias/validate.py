"""Argument checks for the authors of plugins.

Each takes the argument's name and value, and returns the value in a plain type or raises an error
that names the argument.
"""

from fedbias._base.validate import (
    array,
    choice,
    count,
    flag,
    non_negative,
    positive,
    probability,
    real,
)

__all__ = ["array", "choice", "count", "flag", "non_negative", "positive", "probability", "real"]
