"""Building a record from stored fields, which must have the types that its class declares."""

import functools
import typing
from typing import Any

_annotations = functools.cache(typing.get_type_hints)


def build(cls: type, fields: dict[str, Any]) -> Any:
    """Return `cls(**fields)`, or raise a TypeError that names the field at fault."""
    from typeguard import CollectionCheckStrategy, TypeCheckError, check_type  # slow to import

    fields = {f"_{k}" if f"_{k}" in _annotations(cls) else k: v for k, v in fields.items()}
    record, every_item = cls(**fields), CollectionCheckStrategy.ALL_ITEMS
    for name, value in fields.items():
        try:
            check_type(value, _annotations(cls)[name], collection_check_strategy=every_item)
        except TypeCheckError as error:
            reason = str(error).splitlines()[0].rstrip(":")
            raise TypeError(f"in {cls.__name__}.{name}, {reason}") from error
    return record
