"""The words and dashes that people write where a value is not known."""

import re

from cbmlib.data.spellings import spelling_of

NO_VALUE = re.compile(
    r"-{1,3}|\.{1,3}|\?\?|\N{EN DASH}|\N{EM DASH}|n\.a|n\.d|n/k|k\.a|unk|unknown|missing|undefined"
    r"|unavailable|unsure|refused|don't know|do not know|no (data|answer|value)"
    r"|not (applicable|assessed|available|determined|done|evaluated|examined|given|known|measured"
    r"|recorded|reported|specified|stated|sure|tested)"
)


def says_no_value(cell: str) -> bool:
    """Say whether a cell is words such as "not available", or [Not_Available]."""
    words = spelling_of(cell.replace("_", " ").strip("[]() "))
    return bool(NO_VALUE.fullmatch(words.casefold()))
