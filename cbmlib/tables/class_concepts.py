"""Concepts that are given for each class, as a matrix, and not for each row.

Two public datasets of images give their concepts so, and their files are read as they come: CUB
(Caltech-UCSD Birds) and AwA (Animals with Attributes).
"""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from cbmlib.errors import CbmlibError
from cbmlib.tables.column_names import Header, plain
from cbmlib.tables.files import parsing, read_text
from cbmlib.tables.formats import from_frame, read_table
from cbmlib.tables.joins import partners_of, side_by_side
from cbmlib.tables.sources import Source
from cbmlib.tables.table import TEXT, Table, as_text, require_cells

NAME_FILES = {"class": ["classes"], "concept": ["concepts", "predicates", "attributes"]}


def with_class_concepts(
    table: Table, label: str, source: Source, encoding: str | None
) -> tuple[Table, list[str]]:
    """Return the table with each row's class's row of the matrix, and those concepts' names."""
    if isinstance(source, str | Path):
        matrix = _read_matrix(Path(source).expanduser(), encoding)
    else:
        matrix = from_frame(source)
    classes = as_text(matrix.column_at(0))
    class_keys = classes.map(_class_key)
    require_cells(~class_keys.duplicated(), classes, "a class that no other line has")
    labels = table.text(label)
    partners = partners_of(labels.map(_class_key), class_keys)
    fix = "The matrix needs a row for each class."
    require_cells(partners is not None and partners >= 0, labels, f"a class of {matrix.path}", fix)
    concepts = matrix.header.names[1:]
    matrix = replace(matrix, header=Header(["", *concepts]))  # the classes are no concept
    return side_by_side(table, matrix.rows(np.asarray(partners))), [*filter(None, concepts)]


def _class_key(name: str) -> str:
    """Return a class's name in a form by which a label and the matrix can be matched.

    CUB's leading number (001.Albatross) goes, and AwA's + (grizzly+bear) becomes a space. `plain`
    then evens out letter case, spacing and underscores.
    """
    return plain(re.sub(r"^\d+\.(?=\D)|\+", " ", name))


def _read_matrix(path: Path, encoding: str | None) -> Table:
    """Return a table with a row for each class: its name, and then a column for each concept.

    The file is such a table already, or else bare numbers, whose names are in text files beside it.
    """
    is_text = path.suffix.lower() not in (".xlsx", ".parquet")
    text = read_text(path, encoding)[0] if is_text else ""
    if not re.fullmatch(r"[\d\s,.eE+-]+", text):
        # The wildcard lets the header have any names.
        return read_table(path, ["*"], encoding=encoding)
    with parsing(path, "a matrix"):
        values = np.loadtxt(text.replace(",", " ").splitlines(), ndmin=2)
    if 1 < values.max() <= 100 and (values % 1).any():  # percentages, as CUB and AwA give them
        values = values.clip(min=0) / 100
    classes = _names_beside(path, "class", values.shape[0], encoding)
    concepts = _names_beside(path, "concept", values.shape[1], encoding)
    columns = dict(enumerate([pd.array(classes, TEXT), *values.T]))
    return Table.of(path, ["", *concepts], pd.DataFrame(columns, range(1, len(values) + 1)))


def _names_beside(matrix: Path, kind: str, count: int, encoding: str | None) -> list[str]:
    """Read `count` names from a file beside the matrix: one a line, after any running number.

    `kind` is "class" or "concept", and says which of the `NAME_FILES` are tried. The first file
    with exactly that many names is taken.
    """
    folders = matrix.resolve().parents[:2]  # CUB keeps its matrix one folder down
    files = [folder / f"{name}.txt" for folder in folders for name in NAME_FILES[kind]]
    for file in filter(Path.is_file, files):
        lines = filter(str.strip, read_text(file, encoding)[0].splitlines())
        names = [re.sub(r"^\s*\d+\s+(?=\S)", "", line).strip() for line in lines]
        if len(names) == count:
            return names
    raise CbmlibError(
        f"{matrix} has no names. List its {count} {kind} names in {files[0]}, one on each line."
    )
