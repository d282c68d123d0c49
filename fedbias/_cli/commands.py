"""The commands."""

import contextlib
import dataclasses
import importlib
import json
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from fedbias._base.errors import Interrupted, SettingError
from fedbias._base.settings import (
    DebiasSettings,
    DeriveSettings,
    ExpandSettings,
    ExplainSettings,
    ForecastSettings,
    PredictSettings,
    RunSettings,
)
from fedbias._version import __version__

from . import options as o
from .audit import audit
from .messages import INTERRUPTED, prepare_process, reporting

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMON = o.PLUGIN + o.UNITS + o.JSON + o.OUTPUT
_SHOW = o.UNITS + o.FIGURE + o.JSON + o.OUTPUT
_DATA = o.ROUNDS + o.BATCHES + o.TABLE
_AXES = ("batch_size", "epochs", "availability")  # besides the settings
_Files = Annotated[
    list[str] | None, typer.Argument(help="Files, as for --data.", metavar="[FILE]...")
]
_ONE_VALUE = ("checkpoint", "checkpoint_seconds")


def main() -> None:
    """Run the command line."""
    prepare_process()
    # Left to itself on Windows, Typer expands even a quoted glob, such as --sheet '*'.
    app(prog_name="fedbias", windows_expand_args=False)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fedbias {__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Measure, predict and remove the stationary bias of federated optimisers.

    Numbers may be fractions, as in --step-size 1/24. A plugin takes options as in
    --algorithm 'fedprox(mu=0.1)'.
    """


def _verb(
    name: str,
    summary: str,
    settings: Any,
    own: list[o.Option],
    more: Callable[[dict[str, Any], dict[str, Any]], dict[str, Any]] | None = None,
) -> None:
    """Add a command that passes `settings` to the verb `name`.

    A verb that takes lists has `more`, which gives its own keywords from the settings and options.
    """
    data = _DATA if hasattr(settings, "objective") else []
    options = o.of_settings(settings) + data + own + _COMMON
    fields = [item.name for item in dataclasses.fields(settings) if item.name not in _ONE_VALUE]

    @app.command(name, help=summary)
    @o.with_options(options)
    def command(files: _Files = None, **given: Any) -> None:
        with reporting(options):
            from . import output, parsing

            if files and not given.get("data"):
                raise SettingError(f"{files[0]!r} belongs to no option; a table follows --data.")
            # A shell expands --data *.csv.
            given["data"] = [*(given.get("data") or ()), *(files or ())]
            values = parsing.read_options(options, given, [*fields, *_AXES] if more else [])
            output.check_destinations(values)
            extra = {x.name: values.pop(x.name) for x in own + _COMMON if x.name in values}
            verb, stopped = getattr(importlib.import_module("fedbias"), name), False
            # Whatever a plugin prints must not get into the JSON.
            with contextlib.redirect_stdout(sys.stderr):
                parsing.load_plugin_files(extra.get("plugin", ()))
                values = parsing.build_plugins(parsing.spell_out(values))
                output.check_units(extra, bool(given["data"]))
                try:
                    result = (
                        _call(verb, values | more(values, extra), extra) if more else verb(**values)
                    )
                except Interrupted as stop:
                    result, stopped = stop.result, True
            output.deliver(result, extra | {"figure": None} if stopped else extra)
        if stopped:
            raise typer.Exit(INTERRUPTED)


def _call(verb: Callable[..., Any], values: dict[str, Any], extra: dict[str, Any]) -> Any:
    """Call a verb that takes lists, on the executor that the options ask for."""
    from .parsing import zip_axes
    from .workers import executor_for

    values = zip_axes(values) if extra.get("zip") else values
    with executor_for(extra.get("workers"), extra.get("scheduler")) as executor:
        return verb(**values, executor=executor)


def _sweep(_: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    return {"debias": extra.get("debias", False)}


def _tune(values: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    from fedbias._base import validate

    goal: dict[str, Any] = {
        name: extra[name] for name in ("target_rmse", "target_se") if name in extra
    }
    if len(goal) > 1 or not (goal or "rounds" in values or "rows" in extra):
        raise SettingError(
            "Give --rounds or --rows as a budget, or one of --target-rmse and --target-se."
        )
    if "target_rmse" in goal:
        goal = {"target": validate.positive("--target-rmse", goal["target_rmse"])}
    return goal | {name: extra.get(name) for name in ("choices", "rows")}


_verb("run", "Measure the bias by simulation.", RunSettings, o.FIGURE)
_verb("predict", "Predict the bias from derivatives.", PredictSettings, o.FIGURE)
_verb("expand", "Find the bias as a series in the step size and 1/N.", ExpandSettings, [])
_verb("derive", "Derive the bias as an exact formula.", DeriveSettings, [])
_verb("debias", "Remove the bias, and measure what remains.", DebiasSettings, o.FIGURE)
_verb(
    "sweep",
    "Measure many settings: --clients 8,16,32 is an axis. Write steps per client as 1:4.",
    DebiasSettings,
    o.SWEEP + o.FIGURE,
    _sweep,
)
_verb("forecast", "Find the error of one run of --rounds.", ForecastSettings, o.FIGURE)
_verb("explain", "Say what costs a run of --rounds most.", ExplainSettings, o.FIGURE)
_verb(
    "tune",
    "Find the best settings for --rounds, or for a target error: --local-steps 1,4 are choices.",
    ForecastSettings,
    o.TUNE + o.FIGURE,
    _tune,
)


@app.command("describe")
@o.with_options(o.DESCRIBE)
def _describe(table: _Files = None, **given: Any) -> None:
    """Summarise a site's table without its rows, to plan or to audit a federation."""
    with reporting(o.DESCRIBE):
        from fedbias._verbs.describe import describe

        from .parsing import read_options

        values = read_options(o.DESCRIBE, given, [])
        if not (paths := [*values.pop("data", ()), *(table or ())]):
            raise SettingError("Give the site's table, as in: fedbias describe patients.csv")
        path = values.pop("output", None)
        summary = describe(paths, **values)
        if path:
            summary.save(path)
            lost = f", without {summary.dropped:,} incomplete ones," * bool(summary.dropped)
            print(f"Wrote a summary of {summary.rows:,} rows{lost} to {path}.")
        else:
            print(summary.to_json(ascii_only=True), end="")


app.command("audit")(audit)


@app.command("list")
@o.with_options(o.PLUGIN + o.JSON)
def _list(**given: Any) -> None:
    """List the algorithms, objectives, noise models and estimators."""
    with reporting(()):
        from fedbias._base.formatting import printable
        from fedbias._contracts.registry import available

        from .parsing import load_plugin_files

        with contextlib.redirect_stdout(sys.stderr):
            load_plugin_files(given["plugin"] or ())
        if given["json"]:
            print(json.dumps(available()))
            return
        for kind, names in available().items():
            print(kind, *map(printable, names), sep="\n  ")


@app.command("check")
@o.with_options(o.PLUGIN)
def _check(name: Annotated[str, typer.Argument(help="The plugin's name.")], **given: Any) -> None:
    """Test a plugin against its contract."""
    with reporting(()):
        from fedbias._contracts import registry
        from fedbias._verbs.check.check import check

        from .parsing import load_plugin_files, plugin_call

        load_plugin_files(given["plugin"] or ())
        name, arguments = plugin_call(name)
        plugin = registry.resolve(registry.kind_of_name(name), name, arguments)
        print(f"Passed: {', '.join(check(plugin))}.")


@app.command("show")
@o.with_options(_SHOW)
def _show(
    file: Annotated[str, typer.Argument(help="A result or a checkpoint.")], **given: Any
) -> None:
    """Print a saved result, or make a report or a figure of it."""
    with reporting(_SHOW):
        from fedbias._results.saving import load

        from . import output, parsing

        values = parsing.read_options(_SHOW, given, [])
        output.check_destinations(values | {"file": file})
        output.check_units(values, table=True)  # the result says if it is not one
        output.deliver(load(file), values)
