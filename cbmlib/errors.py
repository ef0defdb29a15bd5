"""The one error that cbmlib raises on purpose, and its notes."""

from collections.abc import Collection
from difflib import get_close_matches
from itertools import islice
from numbers import Integral

MAX_LISTED = 40  # choices, in a message


class CbmlibError(ValueError):
    """A problem the user can fix. The message names the cause and the fix."""


class Note(UserWarning):
    """How a table was read, or a sign that a model has not learned. The commands list these."""


def require_known(kind: str, name: object, known: Collection[str]) -> str:
    """Return `name` if it is one of `known`, and else raise an error that suggests the nearest."""
    if isinstance(name, str) and name in known:
        return name
    nearest = get_close_matches(str(name), list(known), n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listed = [item if item.isprintable() else repr(item) for item in islice(known, MAX_LISTED)]
    more = f" and {len(known) - MAX_LISTED:,} more" if len(known) > MAX_LISTED else ""
    raise CbmlibError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(listed)}{more}.")


def require_whole(name: str, value: object, low: int, high: int | None = None) -> None:
    """Raise unless `value` is a whole number from `low` to any `high`."""
    if not isinstance(value, Integral) or int(value) < low or (high and int(value) > high):
        span = f"from {low} to {high}" if high else f"of {low} or more"
        raise CbmlibError(f"{name} must be a whole number {span}, not {value!r}.")
