"""`fedbias.expand`."""

import dataclasses

from fedbias._base.settings import ExpandSettings, takes
from fedbias._base.threads import engine_access
from fedbias._model.resolve import resolve
from fedbias._results.base import versions
from fedbias._results.expansion import Expansion

from .exchangeable import ENOUGH_CLIENTS, client_axes
from .powers import CONFIRMING, FITTED, require_exact, terms_in_steps
from .series import find_series, first_problem
from .validity import check_steps


@takes(ExpandSettings)
def expand(settings: ExpandSettings) -> Expansion:
    """Find the bias law: the coefficients of γʲ / Nᵏ up to j = 3.

    The bias is predicted at twelve small step sizes, scaled to the problem's curvature, and a
    polynomial is passed through them. If `clients` is given, is fixed by a plugin, or the clients
    are not exchangeable, the series is in γ alone. With `local_steps="H"`, each coefficient is
    found as a short sum of powers of H.

    >>> law = expand(algorithm="scaffold", objective="logcosh", local_steps=4)
    >>> law.coefficient(2, 0).round(6), round(law.crossover(1 / 64), 1)
    (array([-0.59375]), 13.5)

    Raises:
        PredictionError: Where `predict` does, if the state is too large for its covariance to be a
            matrix, or if the bias has no power series in γ or no such formula in H.
    """
    in_steps = isinstance(settings.local_steps, str) and settings.local_steps == "H"
    counts = FITTED + CONFIRMING if in_steps else (settings.local_steps,)
    with engine_access():
        each = [dataclasses.replace(settings, local_steps=count) for count in counts]
        federations = [resolve(one, allow_infinite=True) for one in each]
        check_steps(federations[0])
        optimum = federations[0].optimum
        problems = [first_problem(federation, optimum) for federation in federations]
        in_clients = settings.clients is None and all(
            client_axes(problem.with_clients(ENOUGH_CLIENTS)) is not None for problem in problems
        )
        found = [find_series(federations[0], optimum, in_clients)]
        if in_steps:
            require_exact(found[0].terms)
        found += [find_series(federation, optimum, in_clients) for federation in federations[1:]]
    described = {k: v for k, v in problems[0].describe().items() if k != "step_size"}
    free = ({"clients": None} if in_clients else {}) | ({"local_steps": "H"} if in_steps else {})
    return Expansion(
        terms=terms_in_steps([series.terms for series in found]) if in_steps else found[0].terms,
        in_clients=in_clients,
        in_steps=in_steps,
        step_sizes=found[0].step_sizes,
        coordinates=federations[0].coordinates(),
        fit=optimum.fit,
        settings=described | free,
        versions=versions(),
    )
