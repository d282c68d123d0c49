"""What a stage of the compiler answers when it has nothing to hand on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Declined:
    """A back end does not suit the round. Nothing has gone wrong."""

    reason: str


class NoGain(Declined):
    """A kernel could be built, but would be little or no faster than eager rounds."""


@dataclass(frozen=True)
class Failed:
    """Something has gone wrong.

    Attributes:
        reason: A whole sentence for the user.
        of_round: Whether the plugins may be the cause. If not, the machine or the compiler is.
        error: The exception behind it, if there was one.
    """

    reason: str
    of_round: bool = False
    error: Exception | None = None

    @classmethod
    def by(cls, error: Exception, of_round: bool = False) -> "Failed":
        """Return the failure for an exception that a plugin or torch has raised."""
        text = (str(error).strip().splitlines() or [""])[0].rstrip(".:")
        return cls(f"Compiling failed with {type(error).__name__}: {text}.", of_round, error)
