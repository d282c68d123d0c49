"""How a round's request for half a batch reaches the noise model, past whatever lies between."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from fedbias._base.errors import SettingError

_half: ContextVar[int | None] = ContextVar("half", default=None)


@contextlib.contextmanager
def asking(half: int | None) -> Iterator[None]:
    """Have the gradient that is taken within the block use `half` of its batch, or all of it."""
    if half is not None and (isinstance(half, bool) or half not in (0, 1)):
        raise SettingError(f"half must be 0, 1 or None, not {half!r}.")
    token = _half.set(None if half is None else int(half))
    try:
        yield
    finally:
        _half.reset(token)


def asked_half() -> int | None:
    """Return the half that the present gradient is to use."""
    return _half.get()
