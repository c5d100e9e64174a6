"""Faults that the user can mend."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Names the file, the record and the remedy. Commands print it without a traceback."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a mistyped word, or nothing."""
    nearest = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""
