"""Columns that say which row or person an example is, and so hold nothing to learn from.

A model that reads one can score well on the test rows and fail on new ones, and would have to keep
its values. A column is judged by its name and by its cells together.
"""

import re
import unicodedata

import numpy as np
import pandas as pd

FEW_ROWS = 20  # below this, anything can look like a counter
FEW_CODES = 10  # fewer different ids, such as a site's, are a category
MANY_NAMES = 20, 50  # in a small table, and in a large one
MOST = 0.8

PEOPLE = (
    "annotator|applicant|author|caregiver|client|clinician|contact|customer|doctor|donor|driver|"
    "employee|father|grader|inspector|manager|member|mother|nurse|observer|operator|owner|"
    "participant|passenger|pathologist|patient|person|physician|player|radiologist|rater|reader|"
    "respondent|reviewer|student|surgeon|teacher|technician|user"
)
RECORDS = (
    "account|accession|case|encounter|entry|exam|image|invoice|item|line|obs|order|pat|phone|"
    "record|row|sample|serial|specimen|study|subj|subject|ticket|transaction"
)
# These are matched against a column's name, in lower case and with a space between its words.
ID_HEADER = re.compile(
    rf"(.* )?(id|[epu]id|[gu]uid|identifier|mrn|ssn|seqn|barcode)|id (code|no|number|{PEOPLE})"
    rf"|(.* )?({PEOPLE}|{RECORDS})( ?(id|no|nr|nbr|num|number|code|key|index|#))+"
    r"|index|idx|row|accession|serial|phone|patient|subject|participant|user"
)
PERSON_ID_HEADER = re.compile(rf"({PEOPLE}|subject) ?id")
POSSIBLE_ID_HEADER = re.compile(rf"id( .*|\d+)|.* id .*|{RECORDS}|{PEOPLE}|no|nr|key|code|ref|#")
NAME_HEADER = re.compile(
    rf"(.* )?((first|last|full|given|family|middle|maiden|fore|sur|nick|vor|nach|{PEOPLE}) ?name"
    r"|e ?mail( address)?|prenom|apellidos?|фамилия|姓名|氏名)"
)
PERSON_HEADER = re.compile(rf"names?|nom|nombre|nome|who|.* by|(.* )?({PEOPLE})")
SAINTS = frozenset(["saint", "san", "santa", "sao", "st"])  # these give their names to places

FRACTION, WHOLE_NUMBER = r"[-+]?\d*[.,]\d*[1-9]\d*([eE][-+]?\d+)?", r"-?[0-9]+(\.0+)?"
EMAIL = r".*[^\s@]@[^\s@]+\.[^\W\d]{2,}\W*"
TITLE = r"(dr|mr|mrs|ms|miss|prof|herr|frau)\b\.? .*"
# Such as P0042, a UUID or a file's name, and not 5kg, 1e5 or 2024-05-01T12:00.
CODE = (
    r"(?![-+\d.,]+(e[-+]?\d+|[^\d]{1,5})$|\d{4}-\d\d-\d\d)(?=.*\d)(?=.*[a-z])[\w./\\#-]+"
    r"|0\d{2,}|[a-z]{4,}"
)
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


def identifying(cells: pd.Series) -> str | None:
    """Say what a column holds if it identifies rows or people, such as "ids". Else return None."""
    if cells.dtype == object or _starts_with_fractions(cells):
        return None
    texts = cells.dropna().astype("string[pyarrow]")
    texts = texts[texts != ""]
    distinct = texts.drop_duplicates()
    if len(distinct) < 3 or distinct.str.fullmatch(FRACTION).any():
        return None
    if holds_names(texts):
        return "people's names"
    if _is_named_as_id(texts, distinct):
        return "ids"
    whole_numbers = texts[texts.str.fullmatch(WHOLE_NUMBER)]
    if len(whole_numbers) >= max(FEW_ROWS, MOST * len(texts)) and _counts_rows(whole_numbers):
        return "a row counter"
    if len(distinct) > max(len(texts) / 2, FEW_CODES) and _share(distinct, CODE) >= MOST:
        return "ids"
    return None


def _is_named_as_id(texts: pd.Series, distinct: pd.Series) -> bool:
    """Judge by the column's name. The less sure that is, the more values must differ."""
    header = _words(str(texts.name))
    if len(distinct) <= len(texts) / 10 and _share(distinct, r"\D+") >= MOST:
        return False  # a category of words, such as a subject at school
    if PERSON_ID_HEADER.fullmatch(header):
        return True
    if ID_HEADER.fullmatch(header):
        return len(distinct) >= FEW_CODES
    return bool(POSSIBLE_ID_HEADER.fullmatch(header)) and len(distinct) >= 0.95 * len(texts)


def holds_names(cells: pd.Series) -> bool:
    """Say whether a column of text holds people's names or e-mail addresses."""
    distinct = pd.Series(cells[cells != ""].unique()[:1000], dtype=object)
    header = _words(str(cells.name))
    if _share(distinct[:20], r".*[^\W\d]{2}.*") < 0.5 or len(distinct) < 3:
        return False
    if NAME_HEADER.fullmatch(header) or _share(distinct, f"{EMAIL}|{TITLE}") >= 0.5:
        return True
    given_names = distinct.map(_given_name).dropna()
    if given_names.nunique() >= 3 and len(given_names) >= len(distinct) / 4:
        return True
    are_full_names = distinct.map(_is_full_name).mean() >= 0.95
    if PERSON_HEADER.fullmatch(header):
        if are_full_names:
            return len(distinct) >= FEW_CODES / 2
        are_proper = header == "name" or distinct.map(str.istitle).mean() >= MOST
        return are_proper and len(distinct) >= FEW_CODES
    # Places and breeds are written alike, but there are fewer of them, with more rows each.
    return are_full_names and len(distinct) >= np.clip(len(cells) / 10, *MANY_NAMES)


def _starts_with_fractions(cells: pd.Series) -> bool:
    """Recognise most measurements quickly, since a table may have thousands."""
    return any(re.fullmatch(FRACTION, str(cell)) for cell in cells.array[:5])


def _counts_rows(column: pd.Series) -> bool:
    """Say whether whole numbers were dealt out to the rows, and not measured."""
    values = column.astype("float64[pyarrow]").to_numpy(float)
    files = column.index.codes[0]
    steps = np.diff(values)[files[1:] == files[:-1]]
    if len(steps) and (steps == 1).mean() >= 0.99:  # it may start again where tables were stacked
        return True
    if len(np.unique(values)) < len(values):
        return False
    span = np.ptp(values) + 1
    is_sorted = (steps > 0).all() or (steps < 0).all()
    # A table may be sorted by a measurement. But one that is this crowded would have ties.
    expected_ties = len(values) ** 2 / (2 * span)
    is_long_number = values.min() > 100 * span
    return len(values) >= 0.75 * span or (is_sorted and (expected_ties >= 10 or is_long_number))


def _share(texts: pd.Series, pattern: str) -> float:
    matches = [bool(re.fullmatch(pattern, text, re.IGNORECASE)) for text in texts.iloc[:1000]]
    return sum(matches) / max(len(matches), 1)


def _words(text: str) -> str:
    """Turn PatientID or Prénom into patient id or prenom."""
    unaccented = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text))
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unaccented)
    return " ".join(re.findall(r"[^\W_]+|#", parted.casefold()))


def _given_name(text: str) -> str | None:
    words = _words(text).split()
    if len(words) > 5 or SAINTS.intersection(words):
        return None
    return next((word for word in words if word in GIVEN_NAMES), None)


def _is_full_name(text: str) -> bool:
    words = [word for word in re.split(r"[\s,.]+", text) if word and word not in PARTICLES]
    are_capitalised = all(word[0].isupper() for word in words)
    return 2 <= len(words) <= 4 and are_capitalised and not re.search(r"[\d|;&+/]", text)
