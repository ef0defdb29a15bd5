"""Cells that list several findings, such as Edema|Mass, told from the names of categories."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from cbmlib.data.spellings import YES_NO
from cbmlib.tables.cells import key_of, number_of

NO_FINDING = ("none", "no finding", "no findings", "nothing")
# As programs print a list.
LISTED = re.compile(r"""\[(.*)\]|c\((.*)\)|\(((?:["'].*)?)\)|\{([^:]*)\}""")
# Label Studio's keys for an answer. Those beside them hold ids, places and quoted text.
ANSWER = re.compile(r"value|choices|taxonomy|\w*labels")
QUOTED = re.compile(r"""([\[{]|c?\()[\[{\s]*["'].*[\]})]""", re.DOTALL)  # a list of words, or JSON
PUNCTUATION = ("|", ";", ",")
CONJUNCTIONS = ("\n", "&", "+", " and ", "\N{IDEOGRAPHIC COMMA}")


def separator_of(cells: Sequence[str]) -> str:
    """Return what parts the findings in a concept's different `cells`, or "" for a category."""
    if any(map(QUOTED.fullmatch, cells)):
        return "|"
    signs = sorted(set(re.findall(r"[\W_]", "".join(cells))), reverse=True)  # a space comes last
    marks = dict.fromkeys([*PUNCTUATION, *CONJUNCTIONS, *signs])
    return next((mark for mark in marks if parts_findings(mark, cells)), "")


def parts_findings(mark: str, cells: Sequence[str]) -> bool:
    """Say whether `mark` parts findings in the different `cells`, or lies within their names.

    Findings recur in different combinations and occur alone, as the parts of names do not.
    """
    lists = [tuple(dict.fromkeys(map(key_of, findings_in(cell, mark)))) for cell in cells]
    combinations = {findings for findings in lists if len(findings) > 1}
    if not combinations:
        return False
    if mark == "|" or any(map(LISTED.fullmatch, cells)):
        return True
    in_combinations = set().union(*combinations)
    alone = {findings[0] for findings in lists if len(findings) == 1}
    if mark not in PUNCTUATION and any(number_of(key) is not None for key in in_combinations):
        return False  # a range or a score, such as 1-2 or 3+4
    most_occur_alone = len(in_combinations & alone) > len(in_combinations) / 2
    if mark not in (*PUNCTUATION, *CONJUNCTIONS):
        # Such a mark is more often within one name. A scale of low, low-medium, medium and so on
        # has fewer combinations than words.
        has_three = max(map(len, combinations)) > 2 and in_combinations <= alone
        return most_occur_alone and (has_three or len(combinations) >= len(in_combinations))
    return most_occur_alone or len(in_combinations | alone) < 0.75 * len(cells)


def findings_in(cell: str, separator: str) -> list[str]:
    """Return the findings that one cell lists."""
    items = cell.split(separator)
    if separator == "|" and (record := _parsed_record(cell)) is not None:
        items = list(_answers_in(record))
    elif listed := LISTED.fullmatch(cell):
        inner = "".join(listed.groups(""))
        quoted = re.findall(r"""'([^']*)'|"([^"]*)\"""", inner)
        items = [single or double for single, double in quoted] or inner.split(",")
    stripped = [item.strip(" '\"\r") for item in items]
    return [item for item in stripped if key_of(item) not in ("", *NO_FINDING)]


def _parsed_record(cell: str) -> Any:
    """Parse a cell such as {"choices": ["Dented"]}, as JSON or Python. Return None for others."""
    if re.match(r"[\[\s]*\{", cell):
        for parse in (json.loads, ast.literal_eval):  # neither runs code
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell)
    return None


def _answers_in(record: Any) -> Iterator[str]:
    """Yield the words in a record, and the keys that it marks with a yes."""
    if isinstance(record, str):
        yield record
    elif isinstance(record, dict):
        answer_keys = [key for key in record if ANSWER.fullmatch(str(key))]
        for key in answer_keys or record:
            flag = YES_NO.get(key_of(str(record[key])))
            if flag is None:
                yield from _answers_in(record[key])
            elif flag:
                yield from _answers_in(key)
    elif isinstance(record, list | set):
        for item in record:
            yield from _answers_in(item)
