"""The command `fedbias audit`."""

from typing import Annotated, Any

import typer

from fedbias._base.errors import SettingError

from . import options as o
from .messages import reporting

OPTIONS = o.AUDIT + o.FIGURE + o.JSON + o.OUTPUT
_Files = Annotated[
    list[str], typer.Argument(help="The sites' summaries at the model.", metavar="SUMMARY...")
]


@o.with_options(OPTIONS)
def audit(summaries: _Files, **given: Any) -> None:
    """Hold a trained model against the pooled fit, from the sites' summaries, and correct it."""
    with reporting(OPTIONS):
        from fedbias._verbs.audit.audit import audit
        from fedbias.data._coefficients import write_model

        from . import output, parsing

        values = parsing.read_options(OPTIONS, given, [])
        if (model := values.get("model")) is None:
            raise SettingError("Give the model that the sites answered, as in --model model.json.")
        output.check_destinations(values | {"file": model})
        output.check_units(values, table=True)
        result = audit(model, summaries, values.get("l2", 0), standardize=values.get("standardize"))
        if "corrected" in values:
            write_model(result.coefficients, values["corrected"], like=model)
        output.deliver(result, values)
