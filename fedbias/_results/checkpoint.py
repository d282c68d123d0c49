"""What `load` returns for a checkpoint."""

from dataclasses import dataclass
from typing import Any

from .base import Report


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Checkpoint(Report):
    """The saved work of a job. To go on with it, repeat the call that wrote it.

    Attributes:
        verb: "run", "debias" or "sweep".
        content: All that the file holds; docs/storage.md lists the entries.
    """

    verb: str
    content: dict[str, Any]

    def _title(self) -> str:
        if self.verb == "sweep":
            finished = sum("rows" in entry for entry in self.content["entries"].values())
            done = f"{finished} of {len(self.content['settings'])} settings are finished"
        else:
            done = f"it resumes from round {self.content['chains']['position']:,}, burn-in included"
        return f"Checkpoint of a {self.verb}: {done}. Repeat the call to get its result."
