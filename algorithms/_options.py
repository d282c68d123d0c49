"""The options and the arithmetic of running means, which several algorithms share."""

import torch
from torch import Tensor

from fedbias import SettingError, validate


def decay(name: str, value: object) -> float:
    """Return `value`, the share of a running sum that is kept: at least 0, and below 1."""
    number = validate.non_negative(name, value)
    if number >= 1:
        raise SettingError(f"{name} must be below 1, not {value}.")
    return number


def decays(name: str, value: object) -> tuple[float, float]:
    """Return the pair of such shares that Adam's two moments have."""
    if (pair := validate.array(name, value)).shape != (2,):
        raise SettingError(f"{name} must be two numbers, such as (0.9, 0.99), not {value!r}.")
    return decay(f"{name}[0]", pair[0]), decay(f"{name}[1]", pair[1])


def root(second: Tensor) -> Tensor:
    """Return √v. Its slope is infinite at 0, where autograd would make NaN of m times it."""
    return torch.where(second > 0, second, 1.0).sqrt() * (second > 0)
