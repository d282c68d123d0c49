"""Which axis of an array of iterates is which: as it is named, or as usual if that is plausible."""

import math
from collections.abc import Sequence

import numpy as np

from fedbias._base import validate
from fedbias._base.errors import DataError, SettingError
from fedbias._base.validate import Array

from .labels import CHAINS, DIM, ROUNDS, Axis, role_of
from .time_series import FEWEST_ROUNDS, ROUND_OFF, rescale

_FALSE_REFUSAL = 1e-6  # how often each test may refuse an array whose axes are in order
_UNRELATED = 0.1  # a correlation between neighbours below which an axis is hardly time
_RELATED = 0.5  # and one above which it very likely is
_BY_CHANCE = 3  # standard errors of a correlation that independent rows can show
_LONG, _SHORT = 4096, 16  # how much of the axis under test, and of the others, is looked at


def read_axes(axes: object) -> tuple[str, ...] | None:
    """Validate the `axes` option."""
    if axes is None:
        return None
    names = axes if isinstance(axes, list | tuple) else [axes]
    roles = tuple(
        validate.choice("Each of axes", name, (CHAINS, ROUNDS, DIM))
        if role_of(name) == DIM
        else role_of(name)
        for name in names
    )
    if roles.count(ROUNDS) != 1 or roles.count(CHAINS) > 1:
        raise SettingError(f"axes must name 'rounds' once and 'chains' at most once, not {axes!r}.")
    return roles


def roles_of(axes: Sequence[Axis], values: Array) -> tuple[str, ...]:
    """Return what the leading `axes` of `values` hold: by their names, or else by their order."""
    names = tuple(axis.name for axis in axes)
    roles = tuple(map(role_of, names))
    if roles.count(ROUNDS) > 1 or roles.count(CHAINS) > 1:
        raise DataError(
            f"The axes {names} of iterates are read as {roles}; say which is which with axes=, "
            "in which 'dim' is an axis of coordinates."
        )
    listed = ROUNDS in roles[1:] and CHAINS not in roles and not axes[0].labels
    if listed or roles == (DIM, ROUNDS, DIM):
        return (CHAINS, *roles[1:])  # as it would be without names
    if ROUNDS in roles:
        return roles
    if roles == (DIM,):
        return (ROUNDS,)
    if CHAINS not in roles:
        return _usual_roles(values)
    unnamed = any(axis.numbers_rows for axis in axes[:2])
    if roles == (CHAINS, DIM, DIM) or (CHAINS in roles[:2] and unnamed):
        return (CHAINS, ROUNDS) if roles[0] == CHAINS else (ROUNDS, CHAINS)
    raise DataError(f"No axis of {names} is called 'round'; rename one, or give axes=.")


def _usual_roles(values: Array) -> tuple[str, ...]:
    """Return the roles that unnamed axes have, unless the numbers speak against them."""
    shape = values.shape
    if not 1 <= values.ndim <= 3:
        raise DataError(
            "iterates must have shape (rounds,), (rounds, dim) or (chains, rounds, dim), "
            f"not {shape}; name any other axes, as in axes=('rounds', 'dim', 'dim', 'dim')."
        )
    if values.ndim == 2 and _looks_transposed(values):
        raise DataError(
            f"iterates has shape {shape} and looks like (chains, rounds), but two axes are read as "
            "(rounds, dim). For chains of a scalar, pass axes=('chains', 'rounds') or "
            f"iterates[:, :, None]; for one chain of {shape[0]} rounds, axes=('rounds', 'dim')."
        )
    if values.ndim < 3:
        return (ROUNDS,)
    if _rounds_come_first(values):
        found = "first", "('rounds', 'chains', 'dim'), or ('rounds', 'dim', 'dim') for a matrix"
    elif _rounds_come_last(values):
        found = "last", "('chains', 'dim', 'rounds')"
    else:
        return (CHAINS, ROUNDS)
    raise DataError(
        f"iterates has shape {shape}, which is read as (chains, rounds, dim), but the rounds seem "
        f"to run along its {found[0]} axis. Name the axes: axes={found[1]}; or "
        "axes=('chains', 'rounds', 'dim') if they are in that order."
    )


def _rounds_come_first(values: Array) -> bool:
    """Tell whether the would-be chains follow on from each other, or the rounds do not."""
    from scipy.special import stdtrit

    count, length, _ = values.shape
    late = values[:_LONG, -min(_SHORT, (length + 1) // 2) :, :_SHORT]  # past a transient
    if count < FEWEST_ROUNDS:
        return False
    if _persists(late):
        return True
    if count <= length or late.shape[1] < 2 or abs(_neighbours(late)) >= _UNRELATED:
        return False
    # Rounds that keep nothing from one to the next cannot each have a mean of their own.
    gaps = rescale(np.diff(late, axis=1).T)[0]
    limit = stdtrit(len(late) - 1, 1 - _FALSE_REFUSAL / (2 * gaps[..., 0].size))
    errors = gaps.std(2, ddof=1) / math.sqrt(len(late))
    return bool(((abs(gaps.mean(2)) > limit * errors) & (errors > ROUND_OFF)).any())


def _rounds_come_last(values: Array) -> bool:
    turned = values[:_SHORT, -_SHORT:, :_LONG].T
    longest = values.shape[2] > max(values.shape[1], FEWEST_ROUNDS)
    return longest and _persists(turned) and abs(_neighbours(turned)) < _UNRELATED


def _standardised(values: Array) -> Array:
    """Give each run along the first axis a mean of 0 and a norm of 1."""
    columns = rescale(values.reshape(len(values), 1, -1).T)[0].T
    centred = (columns - columns[0]).reshape(values.shape)
    centred -= centred.mean(0)
    norms = np.linalg.norm(centred, axis=0)
    return np.asarray(centred / np.where(norms > 0, norms, 1))


def _persists(values: Array) -> bool:
    """Test whether neighbours along the first axis are positively correlated."""
    from scipy.special import stdtrit

    scores = _standardised(values)
    products = (scores[1:] * scores[:-1]).reshape(len(scores) - 1, -1).mean(1)
    limit = stdtrit(len(products) - 1, 1 - _FALSE_REFUSAL) / math.sqrt(len(products))
    return bool(products.mean() > limit * products.std(ddof=1))


def _neighbours(values: Array) -> float:
    """Return the correlation between neighbours on the second axis, as the first one shows it."""
    scores = _standardised(values)
    return float((scores[:, 1:] * scores[:, :-1]).sum() / max(scores[0, 1:].size, 1))


def _looks_transposed(values: Array) -> bool:
    """Tell whether time seems to run along the second axis of a table."""
    rows, columns = values.shape
    if columns < FEWEST_ROUNDS:
        return False
    scores = _standardised(values[:, :_LONG])
    down = (scores[1:] * scores[:-1]).sum() / scores.shape[1]
    rows_look_independent = abs(down) < _BY_CHANCE / math.sqrt(rows)
    return bool(
        rows_look_independent and (columns > rows or _neighbours(values[:, :_LONG]) > _RELATED)
    )
