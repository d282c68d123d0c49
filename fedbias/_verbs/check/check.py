"""`fedbias.check`."""

import torch

from fedbias._base.errors import FedbiasError, PluginError
from fedbias._base.threads import engine_access
from fedbias._contracts import registry

from . import algorithms, estimators, noises, objectives
from .bench import Bench

_CHECKS = {
    "algorithm": algorithms.CHECKS,
    "objective": objectives.CHECKS,
    "noise": noises.CHECKS,
    "estimator": estimators.CHECKS,
}


def check(plugin: object) -> list[str]:
    """Test a plugin of any kind against its contract, and return the checks that it passed.

    The plugin runs in a small problem beside built-in ones. Its shapes, purity, dtype and device,
    its derivatives, its compiled form, and all that it declares are checked; and a noise model's
    moments, independence and half batches. A round that is not smooth, and so has no prediction,
    passes "derivatives away from kinks" in place of "derivatives".

    Args:
        plugin: An instance, a class that needs no arguments, or a name.

    >>> check("direct")
    ['purity', 'independent chains', 'unbiasedness']

    Raises:
        PluginError: At the first check that fails, with the remedy.
    """
    if isinstance(plugin, str):
        kind = registry.kind_of_name(plugin)
    else:
        kind = registry.kind_of(plugin if isinstance(plugin, type) else type(plugin))
    instance = registry.resolve(kind, plugin)
    passed = []
    # A plugin that wrongly uses the global generator must not disturb the caller's.
    with engine_access(), torch.random.fork_rng(devices=[]):
        bench = Bench(kind, instance)
        for name, test in _CHECKS[kind].items():
            try:
                if (outcome := test(bench)) is not NotImplemented:
                    passed.append(outcome if isinstance(outcome, str) else name)
            except FedbiasError as error:
                raise PluginError(
                    f"{type(instance).__name__} fails the check of {name}. {error}"
                ) from error
    return passed
