"""Following torch's operations exactly, with no list of them.

An operation that is linear in each of its arguments is a sum of products of their entries. Calling
it on zeros and ones shows which products, and calls on random numbers confirm that it is no more.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from fedbias._base.validate import SAME, Array
from fedbias._engine.compile.recorder import Listener

from .exact import Form, Ledger, is_number, varies

_DIVISORS = {"div": 1, "reciprocal": 0, "addcdiv": 2}  # these are linear in one over that argument
_MOST_FACTORS = 3  # in one product, as in addcmul
_SCALES = (1e-12, 1.0, 1.0, 1e12)  # of the random numbers, so that any threshold is crossed

# For some entries, each as (argument, position): the factor of their product in each output entry.
Products = dict[tuple[tuple[int, int], ...], Array]
_known: dict[str, Products | None] = {}


def entries(value: Any) -> list[float]:
    """Return the floats of a tensor, of a float, or of a list of them."""
    with torch._C.DisableTorchFunction():
        flat = [np.ravel(v.tolist() if isinstance(v, Tensor) else v) for v in tree_leaves(value)]
    return [float(entry) for part in flat for entry in part]


@contextlib.contextmanager
def following(ledger: Ledger) -> Iterator[None]:
    """Keep `ledger` up to date with whatever torch computes."""
    usual = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)  # a single float cannot hold a key
    try:
        with _Operations(ledger) as operations, _Calls(operations):
            yield
    finally:
        torch.set_default_dtype(usual)


class _Operations(Listener):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.ledger, self.called = ledger, ""

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__.strip("_"), kwargs or {}
        if func.is_view or "empty" in name:
            return func(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.ledger.flaws.append(self.called)
            return func(*args, **kwargs)
        given = list(filter(_is_real, tree_leaves((args, kwargs))))
        forms = self._power(*args) if name == "pow" else self._linear(name, func, args, kwargs)
        if forms is None and not self.is_plain(given, symbols=name == "local_scalar_dense"):
            self.ledger.flaws.append(self.called)
        result = func(*args, **kwargs)
        if forms is None:
            return result
        keys = itertools.starmap(self.ledger.key, zip(forms, entries(result), strict=True))
        outputs, layout = tree_flatten(result)
        outputs = [output.double() for output in outputs]
        for output in outputs:
            own = output.new_tensor(list(itertools.islice(keys, output.numel())))
            output.copy_(own.view(output.shape))
        return tree_unflatten(outputs, layout)

    def is_plain(self, values: Any, symbols: bool = False) -> bool:
        """Say whether `values` hold only numbers, or with `symbols` anything that does not vary."""
        forms = [form for value in tree_leaves(values) for form in self._forms(value)]
        if any(map(varies, forms)):
            return False
        return symbols or all(is_number(value) for form in forms for value in form.values())

    def _forms(self, value: Any) -> list[Form]:
        single = isinstance(value, Tensor) and value.dtype == torch.float32
        return [self.ledger.form(key, single) for key in entries(value)]

    def _power(self, base: Any, exponent: Any) -> list[Form] | None:
        base, exponent = torch.broadcast_tensors(*map(torch.as_tensor, (base, exponent)))
        pairs = list(zip(self._forms(base), entries(exponent), strict=True))
        if not all(n == 1 or (n.is_integer() and f and not varies(f)) for f, n in pairs):
            return None
        real = base.is_floating_point() or exponent.is_floating_point()
        return [f if n == 1 else {None: f[None] ** int(n)} for f, n in pairs] if real else None

    def _linear(self, name: str, func: Any, args: Any, kwargs: Any) -> list[Form] | None:
        leaves, layout = tree_flatten((args, kwargs))
        slots = [index for index, leaf in enumerate(leaves) if _is_real(leaf)]
        given, divisor = [entries(leaves[slot]) for slot in slots], _DIVISORS.get(name)

        def call(values: list[Array]) -> Array:
            trial = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            for slot, value in zip(slots, values, strict=True):
                new = torch.tensor(value).reciprocal() if slot == divisor else torch.tensor(value)
                is_tensor = isinstance(leaves[slot], Tensor)
                trial[slot] = new.view(leaves[slot].shape) if is_tensor else new.item()
            trial_args, trial_kwargs = tree_unflatten(trial, layout)
            outputs = tree_leaves(func(*trial_args, **trial_kwargs))
            if not all(isinstance(out, Tensor) and out.is_floating_point() for out in outputs):
                raise ValueError("the outputs are not real tensors")
            return torch.cat([out.reshape(-1) for out in outputs]).double().numpy()

        signature = repr((func, layout, [_outline(leaf) for leaf in leaves]))
        if signature not in _known:
            _known[signature] = _products(call, list(map(len, given))) if slots else None
        if (products := _known[signature]) is None:
            return None

        @functools.cache
        def entry(argument: int, position: int) -> Form:
            single = getattr(leaves[slots[argument]], "dtype", None) == torch.float32
            form = self.ledger.form(given[argument][position], single)
            if slots[argument] != divisor:
                return form
            return {None: 1 / form.get(None, 0)}

        if divisor in slots and any(map(varies, self._forms(leaves[divisor]))):
            return None
        sums: list[list[Any]] = [[] for _ in products[()]]
        for places, factors in products.items():
            for index in factors.nonzero()[0]:
                sums[index].append(
                    (self.ledger.constant(factors[index]), [entry(*place) for place in places])
                )
        forms = [self.ledger.total(terms) for terms in sums]
        return None if None in forms else [form or {} for form in forms]


class _Calls(TorchFunctionMode):
    """Notes each operation's name as the plugin wrote it, and numbers that leave torch."""

    def __init__(self, operations: _Operations) -> None:
        self._operations = operations

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        operations = self._operations
        operations.called = name = getattr(func, "__name__", "").strip("_")
        if name in ("numpy", "array", "tolist") and not operations.is_plain(args[0], symbols=True):
            operations.ledger.flaws.append(name)
        return func(*args, **(kwargs or {}))


def _is_real(value: object) -> bool:
    return isinstance(value, float) or (isinstance(value, Tensor) and value.is_floating_point())


def _outline(value: Any) -> object:
    """Return what decides an operation's products: a real argument's shape, and all of another."""
    if _is_real(value):
        return tuple(value.shape) if isinstance(value, Tensor) else float
    return (value.dtype, value.tolist()) if isinstance(value, Tensor) else value


def _products(call: Callable[[list[Array]], Array], sizes: list[int]) -> Products | None:
    """Write `call` as a sum of products of entries of different arguments, if it is one."""
    random, products = np.random.default_rng(0), Products()

    def terms(values: list[Array]) -> Array:
        return np.array([v * math.prod(values[a][p] for a, p in k) for k, v in products.items()])

    def holds(scale: float) -> bool:
        values = [scale * random.normal(size=size) for size in sizes]
        parts, actual = terms(values), call(values)
        return bool((abs(parts.sum(0) - actual) <= SAME * abs(parts).sum(0)).all())

    try:
        products[()] = call([np.zeros(size) for size in sizes])
        for count in range(1, _MOST_FACTORS + 1):
            for arguments in itertools.combinations(range(len(sizes)), count):
                for positions in itertools.product(*(range(sizes[a]) for a in arguments)):
                    places = tuple(zip(arguments, positions, strict=True))
                    values = [np.zeros(size) for size in sizes]
                    for argument, position in places:
                        values[argument][position] = 1
                    fewer = (k for n in range(count) for k in itertools.combinations(places, n))
                    factors = call(values) - sum(products.get(k, 0) for k in fewer)
                    if factors.any():
                        products[places] = factors
            if all(holds(sign * scale) for scale in _SCALES * 4 for sign in (1, -1)):
                return products
    except (RuntimeError, ValueError, IndexError):  # its floats are bounds or sizes, not operands
        return None
    return None
