"""The base of everything that can be stored, printed as JSON, and loaded again."""

import dataclasses
import hashlib
import json
import math
import os
from typing import Any

import numpy as np

from . import archive


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Record:
    """A frozen dataclass of arrays, numbers, text, and containers or records of those.

    A private field is stored, under its name without the underscore, and is left out of JSON.
    """

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this to `path`, atomically; `fedbias.load` reads it back."""
        archive.write(path, "result", self)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as strict JSON values: NaN becomes None, and infinity "inf"."""
        names = (item.name for item in dataclasses.fields(self))
        return {name: plain(getattr(self, name)) for name in names if not name.startswith("_")}


def plain(value: object) -> Any:
    """Convert `value` to what `json.dumps` accepts with `allow_nan=False`."""
    if isinstance(value, Record):
        return value.to_dict()
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def digest_of(value: object) -> str:
    """Hash plain values, alike in every process."""
    return hashlib.sha256(json.dumps(plain(value), sort_keys=True).encode()).hexdigest()
