"""Errors that the command line shows as one message, without a traceback."""

from collections.abc import Iterable

MAX_LISTED_FAULTS = 50


class UserError(Exception):
    """A fault in the user's input. The message gives the cause and the remedy."""


class TrainingDivergedError(UserError):
    """A loss term stopped being finite."""


def raise_faults(subject: object, faults: Iterable[str]) -> None:
    """Raise one `UserError` that lists the faults found in `subject`, if there are any."""
    distinct = list(dict.fromkeys(faults))
    if len(distinct) == 1:
        raise UserError(f"{subject}: {distinct[0]}")
    if distinct:
        lines = distinct[:MAX_LISTED_FAULTS]
        if len(distinct) > len(lines):
            lines.append(f"and {len(distinct) - len(lines)} more")
        raise UserError("\n  - ".join([f"{subject} has {len(distinct)} faults:", *lines]))
