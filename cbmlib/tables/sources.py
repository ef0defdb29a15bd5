"""One table from all that holds the rows: files for each split, a second table, or folders."""

import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from cbmlib.errors import CbmlibError, require_known
from cbmlib.tables.cells import LETTER_CASES, key_of, number_of, spelling_of
from cbmlib.tables.files import parsing, read_text, require_within
from cbmlib.tables.formats import from_frame, from_other_frame, read_table
from cbmlib.tables.paths import SUFFIX, image_files, names_images, stem
from cbmlib.tables.table import (
    SPLIT_OF_FILE,
    TEXT,
    Header,
    Table,
    as_text,
    holds_images,
    plain,
    require_cells,
)

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
TABLE_FILE = re.compile(r"[^.~].*\.(csv|tsv|txt|jsonl?|xlsx|parquet)(\.gz)?", re.IGNORECASE)
NAME_FILES = {"class": ["classes"], "concept": ["concepts", "predicates", "attributes"]}
Source: TypeAlias = str | Path | pd.DataFrame
Sources: TypeAlias = Source | Sequence[Source] | Mapping[str, Source]  # the last is by split


def read_sources(
    sources: Sources,
    wanted: Sequence[str],
    sheet: str | None = None,
    decimal: str | None = None,
    *,
    join: Source | None = None,
    on: str | None = None,
    images: str | None = None,
    encoding: str | None = None,
    letter_case: str | None = None,
    names_classes: bool = True,
) -> Table:
    """Return the rows of all `sources`, with the columns of `join` beside them.

    A folder stands for its tables; or, if `images` names a column for them, for its images.
    """

    def read(source: Source) -> Table:
        if isinstance(source, pd.DataFrame):
            return from_frame(source, decimal)
        if not isinstance(source, str | Path):
            return from_other_frame(source, decimal, names_classes)
        path = Path(source).expanduser()
        if images and (path.is_dir() or SUFFIX.search(path.name)):
            return _listing(path, images)
        return read_table(
            path, wanted, sheet, decimal, encoding=encoding, names_classes=names_classes
        )

    if letter_case is not None:
        require_known("--letter-case", letter_case, LETTER_CASES)
    if isinstance(sources, Mapping):
        splits = [SPLITS[require_known("split", name, SPLITS)] for name in sources]
        table = _stacked([*map(read, sources.values())], splits)
    else:
        listed = sources if isinstance(sources, list | tuple) else [sources]
        tables = [read(file) for source in listed for file in _files(source, bool(images))]
        table = _stacked(tables, _splits_named([part.path for part in tables]))
    if join is None and on is not None:
        raise CbmlibError("--on needs a second table. Give it as --join.")
    table = replace(table, letter_case=letter_case)
    return table if join is None else _joined(table, read(join), on)


def _files(source: Source, images: bool) -> list[Source]:
    if images or not isinstance(source, str | Path) or not Path(source).expanduser().is_dir():
        return [source]
    tables = sorted(p for p in Path(source).expanduser().iterdir() if TABLE_FILE.fullmatch(p.name))
    by_split = [path for path in tables if _split_in(path.name)]
    if not by_split and len(tables) != 1:
        raise CbmlibError(
            f"The folder {source} has {len(tables)} tables, and none is named for a split. Name "
            "the table itself. A folder for each class needs --class-concepts."
        )
    return [*(by_split or tables)]


def _split_in(name: str) -> str:
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    splits = {SPLITS[word] for word in words if word in SPLITS}
    return "train" if splits == {"train", "val"} else splits.pop() if len(splits) == 1 else ""


def _splits_named(paths: list[Path]) -> list[str]:
    """Return the split that each file, or else its folder, names; or nothing if all agree."""
    for names in ([path.name for path in paths], [path.parent.name for path in paths]):
        if len(set(splits := [*map(_split_in, names)])) > 1:
            return splits
    return []


def _stacked(tables: list[Table], splits: list[str]) -> Table:
    """Stack the tables by their columns' names. Only the columns that all have are kept."""
    if not tables:
        raise CbmlibError("There is no table. Give one or more.")
    first = tables[0]
    if len(tables) == 1:
        return first
    every = first.header.spellings()
    names = [name for name in every if all(table.header.named(name) for table in tables)]
    notes = list(dict.fromkeys(note for table in tables for note in table.notes))
    others = {name: None for table in tables for name in table.header.names if name}
    if left_out := [name for name in others if plain(name) not in map(plain, names)]:
        notes.append(f"Not every file has the columns {left_out[:10]}, so they were left out.")
    columns = {}
    for position, name in enumerate(names):
        parts = [table[name] for table in tables]
        same_kind = len({str(part.dtype) for part in parts}) == 1
        columns[position] = pd.concat(
            parts if same_kind else map(as_text, parts), ignore_index=True
        )
    if splits:
        columns[SPLIT_OF_FILE] = pd.Series(np.repeat(splits, [*map(len, tables)]), dtype=TEXT)
    places = first.cells.index.append([table.cells.index for table in tables[1:]])
    require_within(first.path, len(places), len(names))
    header = Header([first.header.names[first.header.named(name)[0]] for name in names])
    usual = all(table.points_are_usual for table in tables)
    cells = pd.DataFrame(columns, range(len(places))).set_axis(places)
    return replace(first, header=header, cells=cells, notes=notes, points_are_usual=usual)


def _listing(folder: Path, column: str) -> Table:
    """List a folder's images, or a single one. The column `label` has their folders' names."""
    if not (files := image_files(folder) if folder.is_dir() else [Path(folder.name)]):
        raise CbmlibError(f"There is no image below {folder}. Name a table, or another folder.")
    columns = {0: [file.as_posix() for file in files], 1: [file.parent.name for file in files]}
    splits = [next((SPLITS[p] for p in map(plain, f.parts) if p in SPLITS), "") for f in files]
    if len(set(splits)) > 1:
        columns[SPLIT_OF_FILE] = splits
    cells = pd.DataFrame(columns, range(1, len(files) + 1), dtype=TEXT)
    return Table.of(folder, Header([column, "label"]), cells)


def _joined(table: Table, other: Table, on: str | None) -> Table:
    """Add the columns of `other`. A row that has no partner there is left out."""
    other = other.rows(np.flatnonzero(~other.cells.duplicated()))
    if on is None:
        left, right = _matching_columns(table, other)
    elif pair := table.header.assigned(on):
        left, right = table.header.spelt(pair[0]), pair[1].strip()
    else:
        left = right = on
    left, right = table.name(left), other.name(right)
    partners = _partners(table.text(left), other.text(right))
    if partners is None:
        _refuse_long_form(other, right)
        repeated = other.text(right).map(key_of).duplicated()
        require_cells(~repeated, other.text(right), "unlike every other line's", "Change --on.")
    assert partners is not None
    if (partners < 0).all():
        require_cells(partners >= 0, table.text(left), f"in {other.path}", "Change --on.")
    lost = int((partners < 0).sum())
    table.notes.extend(other.notes)
    note = f"{other.path} was joined by {left!r} and its {right!r}."
    if lost:
        note += f" {lost:,} of {len(table):,} rows have no partner there, and were left out."
    table.notes.append(note)
    return _beside(table.rows(np.flatnonzero(partners >= 0)), other, partners[partners >= 0], right)


def _refuse_long_form(table: Table, key: str) -> None:
    """Raise if each value of `key` has a row for each of several attributes."""
    keys = table.text(key)
    names = [name for name in table.header.names if name and name != key]
    for name in sorted(names, key=lambda name: table.text(name).nunique()):
        pairs = pd.DataFrame({"key": keys.array, "attribute": table.text(name).array})
        if pairs["attribute"].nunique() <= len(table) / 2 and not pairs.duplicated().any():
            values = next((other for other in names if other != name), None)
            reshape = f"pandas.crosstab(rows[{key!r}], rows[{name!r}])"
            if values is not None:
                reshape = f"rows.pivot(index={key!r}, columns={name!r}, values={values!r})"
            raise CbmlibError(
                f"{table.path} is in long form, with a row for each {key!r} and {name!r}. Pivot it "
                f"to one row for each {key!r}, in Python: rows = pandas.read_csv(path); "
                f"{reshape}.to_csv('wide.csv')"
            )


def _partners(cells: pd.Series, others: pd.Series) -> np.ndarray | None:
    """Return each cell's position among `others`, or -1; or None if `others` has repeats."""
    candidates = []
    for key in (key_of, spelling_of, lambda cell: stem(key_of(cell))):
        index = pd.Index([key(cell) or f"\0{row}" for row, cell in enumerate(others)])
        if index.is_unique:
            candidates.append(index.get_indexer(cells.map(key)))
    return max(candidates, key=lambda partners: (partners >= 0).sum(), default=None)


def _matching_columns(table: Table, other: Table) -> tuple[str, str]:
    """Return the two columns that pair the most rows, unless two others pair them differently.

    Columns of numbers are tried only if they have the same name.
    """

    def keys(side: Table) -> dict[str, bool]:
        names = filter(None, side.header.spellings())
        plain_cells = [name for name in names if not holds_images(side[name])]
        return {name: number_of(side.text(name).iloc[0]) is None for name in plain_cells}

    pairs = {}
    for right, is_text in keys(other).items():
        if other.text(right).nunique() > len(other) / 2:
            for left, is_text_too in keys(table).items():
                same_name = plain(left) == plain(right) and right in other.header.names
                if same_name or (is_text and is_text_too) or names_images(table[left]):
                    pairs[left, right] = _partners(table.text(left), other.text(right))
    pairings = {
        pair: rows for pair, rows in pairs.items() if rows is not None and (rows >= 0).any()
    }
    best = max(pairings, key=lambda pair: (pairings[pair] >= 0).sum(), default=None)
    # A running number would pair every row, and wrongly.
    if best is None or any(
        ((rows >= 0) & (rows != pairings[best])).mean() > 0.05 for rows in pairings.values()
    ):
        for name in filter(table.header.named, other.header.names):
            if other.text(name).duplicated().mean() >= 0.5:
                _refuse_long_form(other, name)
        raise CbmlibError(
            f"Cannot tell which columns match the rows of {table.path} to those of {other.path}. "
            "Name them with --on COLUMN, or --on COLUMN=OTHER."
        )
    return best


def _beside(table: Table, other: Table, partners: np.ndarray, key: str) -> Table:
    """Return the table with the columns of `other`, except those that it already has."""
    other, names, columns, joined = other.rows(partners), [*table.header.names], {}, {}
    for position, name in enumerate(other.header.names):
        cells = other.cells[position]
        repeats = [
            name == key or np.array_equal(as_text(table.cells[at]), as_text(cells))
            for at in table.header.named(name)
        ]
        if name and not any(repeats):
            columns[len(names)], joined[len(names)] = cells.array, cells.index
            names.append(name)
    added = pd.DataFrame(columns, table.cells.index)
    cells = pd.concat([table.cells, added], axis=1)
    return replace(table, header=Header(names), cells=cells, joined=table.joined | joined)


def with_class_concepts(
    table: Table, label: str, source: Source, encoding: str | None
) -> tuple[Table, list[str]]:
    """Give each row its class's row of a class-by-concept matrix, and list those concepts."""
    is_file = isinstance(source, str | Path)
    matrix = _matrix(Path(source), encoding) if is_file else read_sources(source, [])

    def loose(cells: pd.Series) -> pd.Series:
        """CUB numbers its folders, and AwA writes + for a space."""
        return cells.map(lambda cell: plain(re.sub(r"^\d+\.(?=\D)|\+", " ", cell)))

    classes = as_text(matrix.cells[0]).rename(matrix.header.spelt(0))
    require_cells(~loose(classes).duplicated(), classes, "a class that no other line has")
    partners = _partners(loose(table.text(label)), loose(classes))
    rule, fix = f"a class of {matrix.path}", "The matrix needs a row for each class."
    require_cells(partners is not None and partners >= 0, table.text(label), rule, fix)
    matrix = replace(matrix, header=Header(["", *matrix.header.names[1:]]))
    concepts = [name for name in matrix.header.names if name]
    return _beside(table, matrix, np.asarray(partners), ""), concepts


def _matrix(path: Path, encoding: str | None) -> Table:
    """Read a table whose first column names the classes, or bare numbers with names beside."""
    path = path.expanduser()
    is_text = path.suffix.lower() not in (".xlsx", ".parquet")
    text = read_text(path, encoding=encoding)[0] if is_text else ""
    if not re.fullmatch(r"[\d\s,.eE+-]+", text):
        return read_table(path, ["*"], encoding=encoding)
    with parsing(path, "a matrix"):
        values = np.loadtxt(io.StringIO(text.replace(",", " ")), ndmin=2)
    if 1 < values.max() <= 100 and (values % 1).any():  # percentages, as CUB and AwA give them
        values = values.clip(min=0) / 100
    classes = _names_beside(path, "class", values.shape[0], encoding)
    concepts = _names_beside(path, "concept", values.shape[1], encoding)
    cells = pd.DataFrame(values, range(1, len(values) + 1), range(1, len(concepts) + 1))
    cells.insert(0, 0, pd.array(classes, TEXT))
    return Table.of(path, Header(["", *concepts]), cells)


def _names_beside(matrix: Path, kind: str, count: int, encoding: str | None) -> list[str]:
    """Read the names from a file beside the matrix: one on each line, after any running number."""
    folders = matrix.resolve().parents[:2]  # CUB keeps its matrix one folder down
    files = [folder / f"{name}.txt" for folder in folders for name in NAME_FILES[kind]]
    for file in filter(Path.is_file, files):
        lines = filter(str.strip, read_text(file, encoding=encoding)[0].splitlines())
        if len(names := [re.sub(r"^\s*\d+\s+(?=\S)", "", line).strip() for line in lines]) == count:
            return names
    raise CbmlibError(
        f"{matrix} has no names. List its {count} {kind} names in {files[0]}, one on each line."
    )
