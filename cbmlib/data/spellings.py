"""The ways in which people spell one state of a concept, in a table or in an array."""

import math
import re
import unicodedata
from collections import Counter

# As spreadsheets, pandas, R and SQL write an empty cell.
BLANKS = ("", "na", "nan", "n/a", "#n/a", "#nv", "<na>", "null", "?")
YES_NO = {"1": 1.0, "yes": 1.0, "true": 1.0, "0": 0.0, "no": 0.0, "false": 0.0}
MAX_STATES = 100  # of one category


def spelling_of(cell: str) -> str:
    """Return the cell without stray spaces or a full stop."""
    text = " ".join(unicodedata.normalize("NFKC", cell).split())
    return re.sub(r"(?<=[^\W\d])\.$", "", text).replace("\N{MINUS SIGN}", "-")


def common_spellings(counts: Counter[str]) -> list[str]:
    """Return the spellings of one word that are too frequent to be slips."""
    spellings: Counter[str] = Counter()
    for cell, count in counts.items():
        spellings[spelling_of(cell)] += count
    most_slips = max(2, min(math.sqrt(counts.total()), counts.total() / 5))
    return [spelling for spelling, count in spellings.items() if count > most_slips]
