"""Columns that say which row or person an example is, and so hold nothing to learn from.

A model that reads one can score well on the test rows and fail on new ones, and would have to keep
its values. A column is judged by its name and by its cells together.

`name_hints` has patterns for a column's name, which `words_of` first turns into lower-case words:
PatientID becomes "patient id".
"""

import re

import numpy as np
import pandas as pd

from cbmlib.tables import name_hints
from cbmlib.tables.name_hints import words_of

FEW_ROWS = 20  # below this, anything can look like a counter
FEW_CODES = 10  # fewer different ids, such as a site's, are a category
MANY_VALUES = 40  # fewer whole numbers that repeat are grades, and no running number
MOST = 0.8  # the share of a column that must fit a pattern

FRACTION = r"[-+]?\d*[.,]\d*[1-9]\d*([eE][-+]?\d+)?"
WHOLE_NUMBER = r"-?[0-9]+(\.0+)?"
EMAIL = r".*[^\s@]@[^\s@]+\.[^\W\d]{2,}\W*"
TITLE = r"(dr|mr|mrs|ms|miss|prof|herr|frau)\b\.? .*"
CODE = (
    r"(?![-+\d.,]+(e[-+]?\d+|[^\d]{1,5})$|\d{4}-\d\d-\d\d)"  # not 1e5, 5kg or 2024-05-01T12:00
    r"(?=.*\d)(?=.*[a-z])[\w./\\#-]+"  # but P0042, a UUID or a file's name
    r"|0\d{2,}|\d{3}-\d+-\d+|[a-z]{4,}"  # or 0042, 123-45-6789 or a user's handle
)
SAINTS = frozenset(["saint", "san", "santa", "sao", "st"])  # these give their names to places
PARTICLES = frozenset(["al", "bin", "da", "de", "del", "der", "di", "la", "le", "van", "von"])
# Common in many languages, and seldom a word for anything else.
GIVEN_NAMES = frozenset(
    """
    aaron abdul adam ahmed aisha alan alejandro alex alexander ali alice amanda amina amir amy ana
    andrea andreas andrew angela anil ann anna anne anthony antonio arjun barbara ben benjamin betty
    bob brian bruno camille carl carla carlos carmen carol catherine charles chen chloe chris
    christine christopher claire clara claudia daniel dave david deborah diana diego dmitri donald
    donna dorothy edward elena elizabeth ella emily emma eric erik eva eve fatima felix fernando
    francesca francisco frank gabriel gary george giovanni giulia giuseppe greta hana hannah hans
    hassan helen henry hiroshi hugo ian ibrahim igor ines ingrid irene isabel isabella ivan jack
    jacob james jan jane jason javier jean jeffrey jennifer jessica joao joe john jonas jorge jose
    joseph joshua juan julia julie karen karl kate katherine kenji kenneth kevin kim klaus kofi lars
    laura lea lena leo liam linda lisa luca lucas lucia lucy luis lukas manuel marco margaret maria
    marie mario mark marta martin mary matthew maya mehmet mei melissa mia michael michelle miguel
    mike mohamed mohammed monica muhammad nadia nancy natalia nicholas nicole nina noah nora olga
    oliver olivia omar oscar pablo patricia patrick paul paula pedro peter pierre piotr priya rachel
    rahul raj ravi rebecca richard robert ruth ryan sam samuel sandra sara sarah sergei sharon simon
    sofia sophia sophie stefan stephen steven susan sven thomas tim timothy tom victor wei william
    yuki yusuf zoe
    """.split()  # noqa: SIM905, as a list it would take a line for each
)


def identifying(cells: pd.Series, labels: pd.Series | None) -> str | None:
    """Say what a column holds if it identifies rows or people, such as "ids". Else return None."""
    starts_with_fractions = any(re.fullmatch(FRACTION, str(cell)) for cell in cells.array[:5])
    if cells.dtype == object or starts_with_fractions:  # quickly, as a table may have thousands
        return None
    texts = cells.astype("string[pyarrow]").fillna("")
    filled = texts[texts != ""]
    distinct = filled.drop_duplicates()
    if len(distinct) < 3 or distinct.str.fullmatch(FRACTION).any():
        return None
    if holds_names(filled):
        return "people's names"
    if _is_named_as_id(filled, distinct):
        return "ids"
    is_whole = texts.str.fullmatch(WHOLE_NUMBER).to_numpy(bool)
    are_numbers = is_whole.sum() >= max(FEW_ROWS, MOST * len(filled))
    if are_numbers and _counts_rows(texts[is_whole], None if labels is None else labels[is_whole]):
        return "a row counter"
    if len(distinct) > max(len(filled) / 2, FEW_CODES) and _matching_share(distinct, CODE) >= MOST:
        return "ids"
    return None


def _is_named_as_id(texts: pd.Series, distinct: pd.Series) -> bool:
    """Say whether the column's name is an id's. The less sure the name, the more cells must differ.

    `texts` holds the column's filled cells, and `distinct` each of their values once. A name such
    as "patient id" is enough. One such as "id" or "barcode" needs `FEW_CODES` values. One such as
    "code" or "sample" needs nearly every cell to be different.
    """
    header = words_of(texts.name)
    if len(distinct) <= len(texts) / 10 and _matching_share(distinct, r"\D+") >= MOST:
        return False  # a category of words, such as a subject at school
    if name_hints.PERSON_ID.fullmatch(header):
        return True
    if name_hints.ID.fullmatch(header) or names_individuals(distinct):
        return len(distinct) >= FEW_CODES
    return bool(name_hints.POSSIBLE_ID.fullmatch(header)) and len(distinct) >= 0.95 * len(texts)


def names_individuals(cells: pd.Series) -> bool:
    """Say whether the column is named for someone who may give several rows, such as a patient."""
    header = words_of(cells.name)
    if name_hints.INDIVIDUAL_IF_NUMBERED.fullmatch(header):
        return bool(cells.dropna().astype(str).str.contains(r"\d").mean() > 0.5)
    return bool(name_hints.INDIVIDUAL.fullmatch(header))


def _counts_rows(column: pd.Series, labels: pd.Series | None) -> bool:
    """Say whether whole numbers were dealt out to the rows, and not measured.

    `column` holds the numbers as text, indexed by file and line, and `labels` has the same rows'
    classes. A column with a measurement's name, such as "age", never counts.
    """
    if name_hints.MEASUREMENT.fullmatch(words_of(column.name)):
        return False
    values = column.astype("float64[pyarrow]").to_numpy(float)
    files = column.index.codes[0]  # a number for each row's file
    steps = np.diff(values)[files[1:] == files[:-1]]
    if len(steps) and (steps == 1).mean() >= 0.99:  # it may start again where tables were stacked
        return True
    distinct, counts = np.unique(values, return_counts=True)
    span = np.ptp(values) + 1
    has_few_gaps = len(distinct) >= 0.75 * span
    is_sorted = bool((steps >= 0).all() or (steps <= 0).all())

    if len(distinct) < 0.95 * len(values):  # then it may number patients, who have several rows
        are_equally_common = np.bincount(counts).max() >= MOST * len(counts)
        return len(distinct) >= MANY_VALUES and has_few_gaps and (is_sorted or are_equally_common)

    # A measurement may be in order too. But it would have ties if it were this crowded, and it
    # would not vary in its last few digits alone.
    # `expected_ties` is the number of equal pairs among as many random draws from the span.
    expected_ties = len(values) ** 2 / (2 * span)
    lacks_ties = expected_ties >= 10 * (1 + len(values) - len(distinct))
    is_long_number = values.min() > 100 * span
    is_in_order = is_sorted or (labels is not None and _sorts_the_classes(values, labels))
    return has_few_gaps or (is_in_order and (lacks_ties or is_long_number))


def _sorts_the_classes(values: np.ndarray, labels: pd.Series) -> bool:
    """Say whether the classes come in long runs, once the rows are sorted by the `values`.

    They do if the class changes from one row to the next less than a quarter as often as it would
    in a random order. Numbers that were dealt out class by class have that effect.
    """
    classes = pd.factorize(labels)[0][values.argsort()]
    changes_by_chance = 1 - np.square(labels.value_counts(normalize=True)).sum()
    return bool((np.diff(classes) != 0).mean() < changes_by_chance / 4)


def holds_names(cells: pd.Series) -> bool:
    """Say whether a column of text holds people's names or e-mail addresses."""
    distinct = pd.Series(cells[cells != ""].unique()[:1000], dtype=object)
    header = words_of(cells.name)
    are_words = _matching_share(distinct[:20], r".*[^\W\d]{2}.*") >= 0.5
    if len(distinct) < 3 or not are_words:
        return False
    if name_hints.NAME.fullmatch(header) or _matching_share(distinct, f"{EMAIL}|{TITLE}") >= 0.5:
        return True
    if name_hints.THING.fullmatch(header):
        return False
    given_names = distinct.map(_given_name).dropna()
    if given_names.nunique() >= 3 and len(given_names) >= len(distinct) / 4:
        return True

    # What is left to go by is how the values are written, and how many there are.
    last_words = distinct.str.split().str[-1]
    if last_words.value_counts().max() > len(distinct) / 2:  # such as Hospital or Owner
        return False
    are_full_names = distinct.map(_is_full_name).mean() >= MOST
    if not name_hints.PERSON.fullmatch(header):
        # Places and breeds are written alike, but there are fewer of them, with more rows each.
        return are_full_names and len(distinct) >= np.clip(len(cells) / 10, 30, 50)
    if are_full_names:
        return len(distinct) >= FEW_CODES / 2
    may_be_proper = header == "name" or distinct.map(str.islower).mean() <= 1 - MOST
    return may_be_proper and len(distinct) >= FEW_CODES


def _given_name(text: str) -> str | None:
    """Return the first of the text's words that is a common given name, or None.

    A text of over five words is not taken for a person's name, nor is a place such as San Diego.
    """
    words = words_of(text).split()
    if len(words) > 5 or SAINTS.intersection(words):
        return None
    return next((word for word in words if word in GIVEN_NAMES), None)


def _is_full_name(text: str) -> bool:
    """Say whether a text is two to four capitalised words, beside particles such as van.

    DICOM, the format of medical images, parts the words of a name by ^.
    """
    words = [word for word in re.split(r"[\s,.^]+", text) if word and word not in PARTICLES]
    are_capitalised = all(word[0].isupper() for word in words)
    return 2 <= len(words) <= 4 and are_capitalised and not re.search(r"[\d|;&+/]", text)


def _matching_share(texts: pd.Series, pattern: str) -> float:
    """Return the share of the first thousand texts that match the pattern."""
    matches = [bool(re.fullmatch(pattern, text, re.IGNORECASE)) for text in texts.iloc[:1000]]
    return sum(matches) / max(len(matches), 1)
