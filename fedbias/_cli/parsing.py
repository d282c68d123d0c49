"""From the text of options to the values that the verbs take.

Reading options imports no torch, which would take longer than all the rest of `describe`.
"""

import ast
import importlib.util
import math
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from fedbias._base.errors import FedbiasError, PluginError, SettingError
from fedbias._base.settings import Availability, Epochs, PerClient
from fedbias._base.storage import files

from .options import BATCHES, TABLE, Option

FULL = "full"  # the batch size that stands for all of a client's rows
_SWITCH = {"auto": "auto", "true": True, "yes": True, "false": False, "no": False}
_WORDS = {"true": True, "false": False, "inf": math.inf}


def read_options(
    options: Sequence[Option], given: Mapping[str, Any], axes: Sequence[str]
) -> dict[str, Any]:
    """Parse the given options. Those named in `axes` become lists if they have several values."""
    values = {}
    for option in options:
        texts = given.get(option.name)
        if texts is None or texts == []:
            continue
        in_table = option in TABLE and option.name != "data" and option.form != "flag"
        if in_table or option.name == "name":
            texts = list(map(_decoded, texts))
        if option.form in ("flag", "on", "many"):
            values[option.name] = texts
            continue
        if option.name in axes and option.form != "numbers":
            texts = [part for text in texts for part in _split(text)]
        if len(texts) > 1 and option.name not in axes:
            raise SettingError(f"{option.flag} is given {len(texts)} times; give it once.")
        if not axes and option.form in ("number", "size") and "," in texts[0]:
            raise SettingError(
                f"{option.flag} takes one number such as 8 or 0.05, not {texts[0]!r}; "
                "fedbias sweep takes a list."
            )
        parsed = [_value(option, text) for text in texts]
        if option.form == "numbers" and len(parsed) > 1:  # a flat list would be read as one vector
            parsed = [value if isinstance(value, list) else [value] for value in parsed]
        values[option.name] = parsed if len(parsed) > 1 else parsed[0]
    return values


def spell_out(values: dict[str, Any]) -> dict[str, Any]:
    """Replace the options that only the command line has by the settings that they stand for."""
    for name, setting in (("epochs", "local_steps"), ("availability", "participation")):
        if name in values and setting in values:
            raise SettingError(f"Give --{name} or --{setting.replace('_', '-')}, not both.")
    if "epochs" in values:
        values["local_steps"] = _each(values.pop("epochs"), Epochs)
    if "availability" in values:
        chances = values.pop("availability")
        axis = isinstance(chances, list) and isinstance(chances[0], list)
        values["participation"] = _each(chances, _availability) if axis else Availability(chances)
    if batches := {o.name: values.pop(o.name) for o in BATCHES if o.name in values}:
        values["noise"] = _batch_noise(batches, values.get("noise", ("minibatch", {})))
    return values


def _availability(chances: list[float]) -> Availability:
    return Availability(chances if len(chances) > 1 else chances[0])


def _batch_noise(batches: Mapping[str, Any], noise: Any) -> Any:
    """Return the (name, arguments) of the noise for each batch size."""
    if noise not in (("minibatch", {}), ("reshuffle", {})):
        flag = next(iter(batches)).replace("_", "-")
        raise SettingError(f"--{flag} selects minibatch noise, so it excludes --noise.")
    name = "reshuffle" if batches.get("reshuffle") else noise[0]
    if name == "reshuffle" and batches.get("replace"):
        raise SettingError("Reshuffling never repeats a row in a pass, so it excludes --replace.")
    if batches.get("batch_size") == FULL and (name == "reshuffle" or "replace" in batches):
        raise SettingError("--batch-size full draws no rows, so leave out how to draw them.")
    how = {"replace": batches["replace"]} if "replace" in batches and name == "minibatch" else {}
    if "batch_size" not in batches:
        return name, how
    return _each(
        batches["batch_size"],
        lambda size: ("none", {}) if size == FULL else (name, {"size": size, **how}),
    )


def build_plugins(values: dict[str, Any]) -> dict[str, Any]:
    """Replace the options of tables, and each (name, arguments) pair, by plugin instances."""
    from fedbias._contracts import registry

    from .guess import guess_objective

    table = {o.name: values.pop(o.name) for o in TABLE if o.name in values}
    if table:
        if "data" not in table:
            raise SettingError(
                f"--{next(iter(table)).replace('_', '-')} needs a table; give --data."
            )
        if "clients" in values and "client" not in table:
            if isinstance(values["clients"], list):
                raise SettingError("--clients cannot be an axis when it splits a table.")
            table["clients"] = values["clients"]
        for option in TABLE:
            if option.name in ("weights", "site_rows") and option.name in table:
                table[option.name] = _by_client(option, table[option.name])
        if "objective" not in values:
            values["objective"] = guess_objective(table)
    for kind in registry.CONTRACTS.keys() & values.keys():
        extra = table if kind == "objective" else {}
        values[kind] = _each(values[kind], lambda given, k=kind, e=extra: _plugin(k, given, e))
    return values


def zip_axes(values: dict[str, Any]) -> dict[str, Any]:
    """Replace a sweep's axes by `settings`, in which their values are paired in order."""
    from fedbias._verbs.sweep.grid import VECTORS

    axes = {
        name: value
        for name, value in values.items()
        if isinstance(value, list) and (name not in VECTORS or isinstance(value[0], list))
    }
    if len({len(axis) for axis in axes.values()}) != 1:
        raise SettingError("--zip needs lists of one length, such as --clients 8,16.")
    settings = [dict(zip(axes, row, strict=True)) for row in zip(*axes.values(), strict=True)]
    return {name: values[name] for name in values if name not in axes} | {"settings": settings}


def load_plugin_files(paths: Sequence[str]) -> None:
    """Run Python files, whose classes register themselves."""
    import cloudpickle

    for index, text in enumerate(paths):
        path, name = files.as_path(text), f"fedbias_plugin_{index}"
        spec = importlib.util.spec_from_file_location(name, path)
        if not path.is_file() or spec is None or spec.loader is None:
            raise PluginError(f"--plugin must be a Python file, which {text} is not.")
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except FedbiasError:
            raise
        except (Exception, SystemExit) as error:
            raise PluginError(f"The plugin file {text} failed with {error!r}.") from error
        cloudpickle.register_pickle_by_value(module)  # workers do not have the file


def plugin_call(text: str) -> tuple[str, dict[str, Any]]:
    """Read "name" or "name(option=value, ...)", whose values are literals, words or fractions."""
    name, bracket, rest = text.strip().partition("(")
    try:
        call = ast.parse(f"call({rest}" if bracket else "call()", mode="eval").body
        if not isinstance(call, ast.Call) or call.args or not isinstance(call.func, ast.Name):
            raise ValueError(text)
        return name.strip(), {str(k.arg): _literal(k.value) for k in call.keywords}
    except (SyntaxError, ValueError, TypeError, ZeroDivisionError):
        raise SettingError(
            f"Cannot read {text!r}; write a plugin as in 'fedprox(mu=0.1)'."
        ) from None


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Name):
        return _WORDS.get(node.id.casefold(), node.id)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
        return _literal(node.left) / _literal(node.right)
    if isinstance(node, ast.List | ast.Tuple):
        return [_literal(item) for item in node.elts]
    return ast.literal_eval(node)


def _each(value: Any, function: Any) -> Any:
    return [function(item) for item in value] if isinstance(value, list) else function(value)


def _plugin(kind: str, given: Any, table: Mapping[str, Any]) -> Any:
    from fedbias._contracts import registry

    if not isinstance(given, tuple):
        return given
    name, arguments = given
    if (kind, name, arguments) == ("estimator", "auto", {}):
        return name
    for twice in sorted(table.keys() & arguments.keys()):
        if table[twice] != arguments[twice]:
            flag = f"--{twice.replace('_', '-')}"
            raise SettingError(f"{flag} is given in --objective too; give it once.")
    return registry.resolve(kind, name, {**table, **arguments})


def _by_client(option: Option, text: str) -> Any:
    """Read "a=1,b=2" as numbers by name, and "1,2" as numbers in the clients' order."""
    if option.name == "weights" and "=" not in text and "," not in text:  # a word, such as "equal"
        return text
    parts = [part.rpartition("=") for part in text.split(",")]
    numbers = [_number(option, number) for _, _, number in parts]
    names = [name for name, _, _ in parts]
    if any(names) and len({*names} - {""}) < len(names):
        raise SettingError(
            f"{option.flag} must name each client once, as in a=1,b=2, not {text!r}."
        )
    return dict(zip(names, numbers, strict=True)) if any(names) else numbers


def _decoded(text: str) -> str:
    """Read as UTF-8 the bytes of an argument that the locale could not decode."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def _split(text: str) -> list[str]:
    """Split at the commas that stand outside brackets."""
    parts, depth = [""], 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if character == "," and not depth:
            parts.append("")
        else:
            parts[-1] += character
    return parts


def _value(option: Option, text: str) -> Any:
    if option.form == "text" or (option.form == "steps" and text == "H"):
        return text
    if option.form == "plugin":
        return plugin_call(text)
    if option.form == "switch":
        return _SWITCH.get(text.casefold(), text)
    if option.form == "size" and text.strip().casefold() == FULL:
        return FULL
    if option.form in ("number", "size"):
        return _number(option, text)
    numbers = [_number(option, part) for part in re.split("[,:]", text)]
    if option.form == "steps" and len(numbers) > 1:
        return PerClient(*numbers)
    return numbers if len(numbers) > 1 or option.name == "orders" else numbers[0]


def _number(option: Option, text: str) -> Any:
    try:
        if re.fullmatch(r"\s*[+-]?\d{1,300}\s*", text):
            return int(text)
        above, slash, below = text.partition("/")
        value = float(above) / float(below) if slash else float(text)
    except (ValueError, ZeroDivisionError):
        value = math.nan
    if math.isnan(value):
        example = "8, or 'full'" if option.form == "size" else "0.05 or 1/24"
        raise SettingError(f"{option.flag} must be a number such as {example}, not {text!r}.")
    return value
