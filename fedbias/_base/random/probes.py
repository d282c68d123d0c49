"""The named streams that checks draw from. None depends on a seed, or is used by a simulation."""

import enum

import torch

from .stream import Stream


@enum.unique
class Probe(enum.IntEnum):
    """What a stream is drawn for. The numbers are keys: changing one changes a seed's digits."""

    TRIAL = 0
    INNOVATIONS = 1
    SIGNS_BESIDE_INNOVATIONS = 2
    UNITS = 3
    KICKS = 4
    SCENARIOS = 5
    SIGNS = 6
    SYMMETRY = 7
    OWN_DRAWS = 8
    SLOPES = 10
    KINK_WEIGHTS = 11
    SCALES = 12
    TYPICAL_EVENTS = 13
    ROUND_OFF = 14
    EXACT_GRADIENTS = 15
    FINITE_SLOPES = 16
    POLYNOMIAL = 17
    FAR_SLOPES = 18
    BEND = 19
    POPULATION = 20
    SCATTER = 21
    OTHER_SCATTER = 22
    CONSERVED = 31
    MOVES = 32
    CONSERVATION = 34
    SPREAD = 35
    LATER_SPREAD = 36
    DIRECTIONS = 40
    CONSERVED_SPAN = 41
    REPLICATES = 42
    RECURSION = 43
    DRIFT = 44
    TAILS = 45
    JUMPS = 46
    CORRELATIONS = 47
    MULTIPLICATIVE = 48
    CONTROL = 49
    TYPICAL = 50
    FAR_KINKS = 51
    COHORT = 52
    PILOT = 53
    FIT = 55
    EXTREMES = 56
    MISFIT = 57
    FAR_GROWTH = 58
    LINEAR_NOISE = 59
    SHUFFLE = 60
    EXCHANGED_STATE = 61
    EXCHANGED_NOISE = 62
    ADDITIVITY = 70
    AFFINE = 75
    SELECTION = 76
    MIXING = 77
    FINGERPRINT = 80  # stored checkpoints depend on it
    CHECK_DERIVATIVES = 90
    CHECK_SUPPORT = 91
    CHECK_ROWS = 92
    CHECK_CURVATURE = 93
    CHECK_MOMENTS = 94
    CHECK_HALVES = 95
    CHECK_COMPILED = 96
    GROWTH = 100  # and onwards, one for each round; so it stays the last

    def stream(self, device: torch.device | str = "cpu") -> Stream:
        """Return this probe's stream, from its start."""
        return Stream(0, self, device=device)
