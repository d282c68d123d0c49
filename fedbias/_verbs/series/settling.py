"""Whether a series has forgotten its start. Shapes are as in `time_series`."""

import numpy as np
from numpy.typing import NDArray

from fedbias._base.validate import Array

from .time_series import ROUND_OFF, rescale, spread_of

_LEAST_FREEDOM = 10  # degrees; with fewer, a trend in the second half would excuse any start
_STARTS = 64  # that are tried, each about a tenth later than the last
# A transient too small to detect can still shift the mean, so the burn-in goes on past the first
# start that passes: by this factor, and by so many correlation times.
_BEYOND, _TIMES_BEYOND = 1.5, 2
_DECAYS = np.geomspace(1 / 1024, 1, 21)  # time constants that are tried, as shares of the rounds
_POWERS = (0.5, 1)  # of 1 / t, at which gradient methods approach a flat optimum
_MATTERS = 2  # standard errors of the mean, from which a remaining shift is reported
_CONTRADICTS = 2.5  # standard errors by which the kept rounds must be flatter than a fitted decay


def transient_rounds(series: Array, false_alarm: Array | float) -> NDArray[np.int64]:
    """Return how many rounds to drop for the rest to look like the second half; 0 if none.

    A start passes if the means of its first 1, 2, 4, ... rounds all agree with the second half.
    """
    from scipy.special import stdtrit

    dim, chains, rounds = series.shape
    half = rounds // 2
    series = rescale(series)[0]
    round_off = ROUND_OFF * np.abs(series[..., half:]).max((1, 2))
    series -= series[:, :1, -1:]
    series -= series[..., half:].mean((1, 2), keepdims=True)
    late = spread_of(series[..., half:])
    long_run = np.maximum(late.long_run, late.variance)[:, None]
    widths = 2 ** np.arange(half.bit_length() + 1)
    quantile = stdtrit(np.maximum(late.freedom, _LEAST_FREEDOM), false_alarm / (2 * len(widths)))
    # Summed backwards, so that a huge first iterate cannot swamp the later ones.
    sums = np.zeros((dim, chains, half + 1))
    sums[..., :half] = np.cumsum(series[..., half - 1 :: -1], axis=2)[..., ::-1]

    first, failing = np.full(dim, half), np.arange(dim)
    for start in np.unique(np.geomspace(1, half, _STARTS).astype(int)) - 1:
        ends = np.minimum(start + widths, half)
        picked = sums[np.ix_(failing, np.arange(chains), np.append(start, ends))]
        means = (picked[..., :1] - picked[..., 1:]) / (ends - start)  # (failing, chains, widths)
        variance = np.minimum(late.variance[failing, None], long_run[failing] / (ends - start))
        variance += long_run[failing] / (rounds - half)
        # Chains that start on opposite sides cancel in the mean, but not in the mean square.
        gap = np.maximum(chains * means.mean(1) ** 2, (means**2).mean(1))
        allowed = quantile[failing, None] ** 2 * variance + chains * round_off[failing, None] ** 2
        passes = (gap <= allowed).all(1)
        first[failing[passes]], failing = start, failing[~passes]
        if not len(failing):
            break
    beyond = np.ceil(_BEYOND * first + _TIMES_BEYOND * late.correlation_time)
    return np.where(first > 0, beyond, 0).astype(np.int64)


def remaining_shift(series: Array, burn_in: int, false_alarm: float) -> Array:
    """Return how far a slow approach still shifts the mean after `burn_in`; 0 if none is seen.

    A slow fall hides in the noise of the kept rounds, but not in that of all rounds. So decays
    are fitted from earlier starts too, and the best counts unless the kept rounds are too flat for
    it. The noise is measured about a line, or the fall itself would pass for slow noise.
    """
    from scipy.special import stdtrit

    _, chains, rounds = series.shape
    series = series - series[:, :1, -1:]
    path, line = series.mean(1), np.linspace(-1, 1, rounds - burn_in)
    slope = path[:, burn_in:] @ line / (line @ line)
    rest, unit = rescale(series[..., burn_in:] - slope[:, None, None] * line)
    spread = spread_of(rest)
    noise = unit * np.sqrt(np.maximum(spread.long_run, spread.variance) / chains)
    limit = -stdtrit(spread.freedom, false_alarm / 2) * noise

    def fit(decays: Array, start: int) -> tuple[Array, Array]:
        """Return each decay's amplitude from `start` on, and its error for noise of size 1."""
        centred = decays[:, start - rounds :] - decays[:, start - rounds :].mean(1, keepdims=True)
        squares = np.maximum((centred**2).sum(1), ROUND_OFF**2)
        return path[:, start:] @ centred.T / squares, squares**-0.5

    shift = np.zeros(len(series))
    for start in {0, *(burn_in // 2**halvings for halvings in range(4))}:
        times = np.linspace(0, 1, rounds - start) / _DECAYS[:, None]
        # Only the whole of a clear fall tells a power law from an exponential.
        powers = _POWERS if burn_in and not start else ()
        decays = np.vstack([np.exp(-times), *((1 + times) ** -power for power in powers)])
        (amplitudes, errors), (late, late_errors) = fit(decays, start), fit(decays, burn_in)
        best = (abs(amplitudes) / errors).argmax(1)
        chosen = np.arange(len(best)), best
        size, seen = abs(amplitudes[chosen]), np.sign(amplitudes[chosen]) * late[chosen]
        too_flat = size - seen > _CONTRADICTS * noise * late_errors[best]
        holds = (size > limit * errors[best]) & ~too_flat
        shift = np.maximum(shift, holds * size * decays[best, burn_in - rounds :].mean(1))
    return np.asarray(shift * (shift > _MATTERS * noise / np.sqrt(len(line))))
