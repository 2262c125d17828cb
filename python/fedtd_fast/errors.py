"""The error for a user's mistake."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad data or settings. The command line prints the message, with no traceback, and exits with status 2."""


def unknown_name(what: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest spelling if there is one."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"unknown {what} {name!r}.{hint} Choices: {', '.join(choices) or 'none'}.")
