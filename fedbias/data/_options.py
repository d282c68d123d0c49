"""The options of `read`, checked and in one form."""

import io
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from fedbias._base import validate
from fedbias._base.errors import SettingError, SettingTypeError

from ._words import bare, fold, spell

MISSING = frozenset({"", "?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "\\n"})
CONCENTRATION = 0.5
_FORMATS = ("csv", "tsv", "excel", "parquet", "stata", "spss", "sas", "libsvm")
_OUTCOMES = ("real", "binary", "count", "classes", "auto")
_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}

Name = str | int
PATH_TYPES = (str, os.PathLike)
T = TypeVar("T")


class Options:
    """The arguments of `read`, by their names there. None leaves a choice to the source."""

    one_site = False  # whether the table is one of several, and so may lack a class

    def __init__(self, given: Mapping[str, Any]) -> None:
        def get(name: str, check: Callable[..., T], *more: Any, **named: Any) -> T:
            return check(name, given[name], *more, **named)

        def optional(name: str, check: Callable[..., T], *more: Any) -> T | None:
            return None if given[name] is None else get(name, check, *more)

        # The target, the client and the exposure are each a column's name, or its values.
        roles = {r: given[r] for r in ("target", "client", "exposure") if given[r] is not None}
        self.arrays = {r: v for r, v in roles.items() if not isinstance(v, str | numbers.Integral)}
        self.roles = {role: get(role, _names)[0] for role in roles if role not in self.arrays}
        self.features = optional("features", _names)
        self.exclude = get("exclude", _names)
        self.categorical = get("categorical", _names)
        self.keep_blank = get("keep_blank", _names)
        self.outcome = get("outcome", validate.choice, _OUTCOMES)
        self.positive = get("positive", _texts, commas=False)
        self.standardize = get("standardize", validate.flag)
        self.intercept = get("intercept", validate.flag)
        self.drop_empty_clients = get("drop_empty_clients", validate.flag)

        self.split = optional("split", validate.choice, ("even", "label", "dirichlet"))
        self.clients = optional("clients", validate.count)
        self.concentration = get("concentration", validate.positive)
        self.split_seed = get("split_seed", validate.count, minimum=0)

        self.format = optional("format", validate.choice, _FORMATS)
        self.delimiter = optional("delimiter", _delimiter) or {"tsv": "\t"}.get(self.format or "")
        self.decimal = optional("decimal", validate.choice, (".", ","))
        if thousands := optional("thousands", validate.choice, (",", ".", " ", "'")):
            if thousands == self.decimal:
                raise SettingError(f"decimal and thousands cannot both be {thousands!r}.")
            self.decimal = self.decimal or {",": ".", ".": ","}.get(thousands)
        self.encoding = optional("encoding", _encoding)
        self.header = optional("header", validate.flag)
        self.columns = optional("columns", _texts)
        self.sheet = get("sheet", _texts, commas=False)
        self.skip_lines = get("skip_lines", _line_spans)
        self.missing = get("missing", _markers)
        self.not_missing = get("not_missing", _markers)
        self.match_case = get("match_case", validate.flag)
        self.max_cells = get("max_cells", validate.count)

        if self.outcome == "auto" and ("exposure" in roles or self.positive):
            self.outcome = "count" if "exposure" in roles else "binary"
        self._check_together(roles)

    @property
    def target_name(self) -> str | None:
        """The target's name, folded, which helps to find a file's header."""
        return fold(name) if isinstance(name := self.roles.get("target"), str) else None

    @property
    def asked(self) -> tuple[Name, ...]:
        """Every column that an option gives a part."""
        return (*self.roles.values(), *self.categorical, *self.keep_blank, *(self.features or ()))

    def _check_together(self, roles: Mapping[str, Any]) -> None:
        if self.positive and self.outcome != "binary":
            raise SettingError(f"positive applies to a binary target, not to a {self.outcome} one.")
        if "exposure" in roles and self.outcome != "count":
            raise SettingError(f"exposure applies to a count target, not to a {self.outcome} one.")
        if self.split and "client" in roles:
            raise SettingError("Give client or split, not both: split makes clients of its own.")
        if self.split and self.clients is None:
            raise SettingError(f"split={self.split!r} needs clients=, the number of them to make.")
        if self.concentration != CONCENTRATION and self.split != "dirichlet":
            raise SettingError('concentration has no effect without split="dirichlet".')
        if any(not value for _, value in self.not_missing):
            raise SettingError("To keep empty cells as a class, name their column in keep_blank=.")


def _names(option: str, value: object) -> tuple[Name, ...]:
    """Return one column name, or several, as a tuple."""
    found: list[Name] = []
    for item in _several(value):
        if isinstance(item, bool) or not isinstance(item, str | numbers.Integral):
            raise SettingTypeError(f"{option} must name columns, but it holds {item!r}.")
        found.append(str(item) if isinstance(item, str) else int(item))
    return tuple(found)


def _texts(option: str, value: object, *, commas: bool = True) -> tuple[str, ...]:
    """Return one value, or several, as texts. With `commas`, a lone "a,b" is two."""
    if isinstance(value, Mapping):
        raise SettingTypeError(f"{option} takes a value or a list, not a mapping.")
    items = _several(value)
    if commas and len(items) == 1 and isinstance(items[0], str):
        items = list(items[0].split(","))
    found = []
    for item in items:
        if getattr(item, "ndim", None) == 0:
            item = item.item()  # type: ignore[attr-defined]
        if not isinstance(item, str | int | float):
            raise SettingTypeError(f"{option} must hold texts or numbers, not {item!r}.")
        found.append(spell(item).strip())
    return tuple(found)


def _markers(option: str, value: object) -> list[tuple[str, str]]:
    """Return (column, folded spelling) pairs. The column is "" for a spelling in all of them."""
    if isinstance(value, Mapping):
        pairs = [(str(name), text) for name in value for text in _texts(option, value[name])]
    else:
        scoped = {text: re.fullmatch(r"([^=]+)=(.*)", text) for text in _texts(option, value)}
        pairs = [(match[1], match[2]) if match else ("", text) for text, match in scoped.items()]
    return [(name, fold(bare(text.strip()))) for name, text in pairs]


def _line_spans(option: str, value: object) -> tuple[range, ...]:
    """Return line numbers such as 3 and "5-7" as ranges."""
    spans = []
    for item in _texts(option, value):
        match = re.fullmatch(r"([1-9]\d*)(?:-(\d+))?", item)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not span:
            raise SettingError(
                f'{option} takes line numbers from 1, or ranges such as "1-3", not {item!r}.'
            )
        spans.append(span)
    return tuple(spans)


def _delimiter(option: str, value: object) -> str:
    mark = _DELIMITERS.get(value, value) if isinstance(value, str) else ""
    if len(mark) != 1 or mark in '"\r\n':
        raise SettingError(f'{option} must be one character, "tab" or "space", not {value!r}.')
    return mark


def _encoding(option: str, value: object) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(), encoding=str(value)).encoding
    except LookupError:
        raise SettingError(f'{option} must be a name such as "cp1252", not {value!r}.') from None


def _several(value: object) -> list[object]:
    if value is None:
        return []
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    scalar = isinstance(value, str) or getattr(value, "ndim", None) == 0
    if isinstance(value, Iterable) and not scalar:
        return list(value)
    return [value]
