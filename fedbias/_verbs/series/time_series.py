"""The statistics of correlated draws, for many coordinates at once.

A `series` has shape (dim, chains, rounds), and each answer has shape (dim,). The means of equal
batches of rounds are a series too, so a run that keeps only those can use the same statistics.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedbias._base.validate import EPS, Array

FEWEST_ROUNDS = 8
# The second opinion on the error cuts all chains together into about this many batches.
_BATCHES = 128
# A series of size 1 that moves by no more than this shows only round-off.
ROUND_OFF = 4 * EPS
_DRAWS = (1, 2)  # the axes of one coordinate
_CLEARLY_LARGER = 0.95  # a quantile of F; below it, the batches' rougher estimate only adds noise
_LONG_BATCH = 0.5  # the share of a long batch that a correlation time takes up at most
_CORRELATED = 6  # over √batches, the excess of Geyer's sum that independent ones seldom reach
# What a chain may miss of its long-run variance: a factor, and more for each correlation time
# over its length.
_ALLOWANCE, _PER_CORRELATION_TIME = 1.25, 20
_TREND_WAVES = 4  # the slowest cosines, in which a trend that the chains have in common shows
# Rounding averages out over this standard deviation in spacings, in a weighted sum of runs too.
_DITHERED = 1.0
_COARSEST = 1 / 8  # float8's relative spacing; values further apart are counts or signs
_FEW_VALUES = 32  # that a rounded series takes at most, even as a weighted sum of three
_HANDFUL = 8
_LUMPS, _LUMPINESS = range(2, 9), 0.25  # periods in steps of the grid, and the excess that counts


class Spread(NamedTuple):
    """The variance of one draw, n times that of a mean of n draws, and its degrees of freedom."""

    variance: Array
    long_run: Array
    freedom: Array

    @property
    def correlation_time(self) -> Array:
        return self.long_run / np.where(self.variance > 0, self.variance, np.inf)

    def unless(self, chosen: NDArray[np.bool_], long_run: Array, freedom: Array | int) -> "Spread":
        """Return this, with another estimate of the error for the `chosen` coordinates."""
        return Spread(
            self.variance,
            np.where(chosen, long_run, self.long_run),
            np.where(chosen, freedom, self.freedom),
        )


def rescale(series: Array) -> tuple[Array, Array]:
    """Divide by powers of two, which is exact, so that squares neither overflow nor vanish."""
    unit = np.ldexp(0.5, np.frexp(np.abs(series).max(_DRAWS))[1])
    return series / unit[:, None, None], unit


def _geyer(series: Array, within_chains: bool) -> Spread:
    """Sum the initial positive autocovariances."""
    from scipy import fft

    dim, chains, rounds = series.shape
    means = chains if within_chains else 1
    centred = series - series.mean(2 if within_chains else _DRAWS, keepdims=True)
    length = fft.next_fast_len(2 * rounds, real=True)
    spectrum = fft.rfft(centred, length)
    power = (spectrum.real**2 + spectrum.imag**2).mean(1)
    autocovariance = fft.irfft(power, length)[:, : rounds + rounds % 2] / rounds
    pairs = autocovariance.reshape(dim, -1, 2).sum(2)
    positive = np.logical_and.accumulate(pairs[:, 1:] > 0, axis=1)
    variance, summed = autocovariance[:, 0], pairs[:, 0] + (positive * pairs[:, 1:]).sum(1)
    # Alternating draws can drive the sum below zero; this floor is the one Stan uses.
    total = np.maximum(2 * summed - variance, variance / math.log10(chains * rounds))

    # The lags kept act like batches of this width. Each mean removed costs one batch, and with all
    # lags kept the result is exactly the variance between the chains.
    last = np.minimum(2 * (1 + positive.sum(1)), rounds) - 1
    batches = chains * rounds / (1 + 2 * last - last * (last + 1) / rounds)
    freedom = np.maximum(batches - means, 1.0)
    return Spread(variance, total * (freedom + means) / freedom, freedom)


def spread_of(series: Array, *, within_chains: bool = False) -> Spread:
    """Estimate the spread about the mean of all chains, or about each chain's own."""
    from scipy.special import fdtr

    dim, chains, rounds = series.shape
    series = series - (series[:, :, :1] if within_chains else series[:, :1, :1])
    fine = _geyer(series, within_chains)

    # A slow, weak component hides in the noise of single lags, but stands out in batch means.
    width = rounds // max(_BATCHES // chains, FEWEST_ROUNDS)
    if width < 2:
        return fine
    batches = series[:, :, rounds % width :].reshape(dim, chains, -1, width).mean(3)
    coarse = _geyer(batches, within_chains)
    ratio = width * coarse.long_run / np.where(fine.long_run > 0, fine.long_run, np.inf)
    larger = fdtr(coarse.freedom, fine.freedom, ratio) > _CLEARLY_LARGER
    return fine.unless(larger, width * coarse.long_run, coarse.freedom)


def spread_of_batches(series: Array, one_draw: Array) -> Spread:
    """Estimate the spread of one chain's batch means, given the variance of one of its draws.

    From a few dozen, Geyer's rule errs well on the large side. Batches that are long against the
    correlation time are all but independent, so their variance serves unless they show otherwise.
    """
    found, count = spread_of(series), series.shape[2]
    plain = found.variance * count / (count - 1)
    time = plain / np.where(one_draw > 0, one_draw, np.nan)  # the correlation time, in batches
    long = (time < _LONG_BATCH) & (found.long_run < plain * (1 + _CORRELATED / math.sqrt(count)))
    # Under an exponential decay, each pair of neighbours has a correlation of a quarter of `time`.
    return found.unless(long, plain * (1 + time / 2), count - 1)._replace(variance=one_draw)


def between_chains(series: Array) -> Array:
    """Return the long-run variance that the chains' means imply."""
    return np.asarray(series.shape[2] * (series - series[:, :1, :1]).mean(2).var(1, ddof=1))


def chains_disagree(series: Array, false_alarm: float) -> NDArray[np.bool_]:
    """Test the variance between the chains against the long-run variance within them."""
    from scipy.special import fdtri

    _, chains, rounds = series.shape
    within = spread_of(series, within_chains=True)
    # A short chain sees too little of its own slow variation. With hundreds of chains that
    # shortfall alone would be significant.
    allowance = _ALLOWANCE + _PER_CORRELATION_TIME * within.correlation_time / rounds
    limit = allowance * within.long_run * fdtri(chains - 1, within.freedom, 1 - false_alarm)
    return np.asarray(between_chains(series) > limit)


def chains_move_together(series: Array, false_alarm: float) -> NDArray[np.bool_]:
    """Test whether the chains share some of their noise, be it fast or slow.

    Of independent chains' power in two neighbouring cosines, the share that lies in their mean
    follows Beta(1, chains − 1), whatever their autocorrelation.
    """
    from scipy import fft, special

    dim, chains, rounds = series.shape
    pairs = (rounds - 1 - min(_TREND_WAVES, rounds // FEWEST_ROUNDS)) // 2
    waves = fft.dct(rescale(series - series[..., :1])[0])[..., -2 * pairs :]
    waves = waves.reshape(dim, chains, pairs, 2)
    common, total = chains * (waves.mean(1) ** 2).sum(2), (waves**2).sum((1, 3))
    unshared = np.maximum(1 - common / np.where(total > 0, total, np.inf), EPS)
    evidence = -(chains - 1) * np.log(unshared).cumsum(1)  # each term is standard exponential
    slowest = pairs // 4 ** np.arange((pairs.bit_length() + 1) // 2)
    chances = special.gammaincc(slowest, evidence[:, slowest - 1])
    return np.asarray(chances.min(1) < false_alarm / len(slowest))


def rounding_error(series: Array) -> Array:
    """Return the error that rounding leaves in the mean; 0 where it averages out.

    The spacing is read from the values, since widening or combining them hides their dtype.
    """
    draws = series.reshape(len(series), -1)
    size, gaps = abs(draws).max(1), np.diff(np.sort(draws))
    distinct = gaps > _FEW_VALUES * ROUND_OFF * size[:, None]
    finest = np.where(distinct, gaps, np.inf).min(1)
    steps = distinct.sum(1)
    few = steps < min(_FEW_VALUES, series.shape[2] / 2)
    rounded = few & (finest <= _COARSEST * size) & np.ptp(series, 2).any(1)
    # Among a handful of values every gap is the grid's; among more, the widest lies in a tail.
    spacing = np.where(steps < _HANDFUL, gaps.max(1), finest)[rounded]
    draws, error = draws[rounded], np.zeros(len(series))
    deviation = draws.std(1)
    # A weighted sum of rounded runs lies on a finer grid than they do, but in lumps, which show
    # as a period that a normal law of the same width lacks.
    for period in np.outer(_LUMPS, finest[rounded]):
        seen = abs(np.exp(2j * np.pi * draws / period[:, None]).mean(1))
        lumpy = seen > np.exp(-2 * (np.pi * deviation / period) ** 2) + _LUMPINESS
        spacing = np.maximum(spacing, lumpy * period)
    error[rounded] = (deviation < _DITHERED * spacing) * spacing / math.sqrt(12)
    return error
