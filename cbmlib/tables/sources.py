"""One table from all that holds the rows: files for each split, a second table, or folders.

A split is "train", "val" or "test". `SPLITS` maps the words for each, such as "dev", to those
three. `Table.cells` is indexed by file and line, and names its columns by their positions. Its
hidden column `SPLIT_OF_FILE` holds the split that a row's file or folder is named for.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from cbmlib.errors import CbmlibError, require_known
from cbmlib.tables.column_names import Header, plain
from cbmlib.tables.files import require_within
from cbmlib.tables.formats import from_frame, read_table
from cbmlib.tables.joins import joined
from cbmlib.tables.name_hints import SPLITS, splits_named_in
from cbmlib.tables.paths import IMAGE_SUFFIX, image_files
from cbmlib.tables.table import SPLIT_OF_FILE, TEXT, Table, as_text

TABLE_FILE = re.compile(r"[^.~].*\.(csv|tsv|txt|jsonl?|xlsx|parquet)(\.gz)?", re.IGNORECASE)
Source: TypeAlias = str | Path | pd.DataFrame
Sources: TypeAlias = Source | Sequence[Source] | Mapping[str, Source]  # the last is by split


def read_sources(
    sources: Sources,
    wanted: Sequence[str],
    *,
    join: Source | None = None,
    on: str | None = None,
    images: str | None = None,
    decimal: str | None = None,
    letter_case: str | None = None,
    **file_options: Any,
) -> Table:
    """Return the rows of all `sources`, with the columns of `join` beside them.

    A folder stands for its tables; or, if `images` names a column for them, for its images.
    `wanted` and the `file_options` are those of `read_table`.
    """

    def read(source: Source) -> Table:
        if not isinstance(source, str | Path):
            return from_frame(source)
        path = Path(source).expanduser()
        if images and (path.is_dir() or IMAGE_SUFFIX.search(path.name)):
            return _image_listing(path, images)
        return read_table(path, wanted, **file_options)

    if decimal is not None:
        require_known("decimal mark", decimal, (".", ","))
    if letter_case is not None:
        require_known("--letter-case", letter_case, ("keep", "ignore"))
    if join is None and on is not None:
        raise CbmlibError("--on needs a second table. Give it as --join.")

    if isinstance(sources, Mapping):
        splits = [SPLITS[require_known("split", name, SPLITS)] for name in sources]
        tables = [read(source) for source in sources.values()]
    else:
        listed = sources if isinstance(sources, list | tuple) else [sources]
        if not images:
            listed = [file for source in listed for file in _tables_in(source)]
        tables = [read(source) for source in listed]
        splits = _splits_of_files([table.path for table in tables])
    table = replace(_stacked(tables, splits), decimal=decimal, letter_case=letter_case)
    return table if join is None else joined(table, read(join), on)


def _tables_in(source: Source) -> Sequence[Source]:
    """Return a folder's tables for the splits, or its only table. Any other source is itself."""
    if not isinstance(source, str | Path) or not (folder := Path(source).expanduser()).is_dir():
        return [source]
    tables = sorted(path for path in folder.iterdir() if TABLE_FILE.fullmatch(path.name))
    by_split = [path for path in tables if _split_of(path.name)]
    if not by_split and len(tables) != 1:
        raise CbmlibError(
            f"The folder {source} has {len(tables)} tables, and none is named for a split. Name "
            "the table itself. A folder for each class needs --class-concepts."
        )
    return by_split or tables


def _split_of(name: str) -> str:
    """Return the split that a file's or a folder's name stands for, or "" if there is none.

    A name such as train_val.csv stands for train. Any other that mentions several stands for none.
    """
    splits = splits_named_in(name)
    if splits == {"train", "val"}:
        return "train"
    return splits.pop() if len(splits) == 1 else ""


def _splits_of_files(paths: list[Path]) -> list[str]:
    """Return the split that each file's name stands for, or else each file's folder's name.

    A name without a split gives "". Names that all give the same answer divide nothing, and if that
    holds for both the files and the folders, the list is empty.
    """
    by_file = [_split_of(path.name) for path in paths]
    by_folder = [_split_of(path.parent.name) for path in paths]
    return next((splits for splits in (by_file, by_folder) if len(set(splits)) > 1), [])


def _stacked(tables: list[Table], splits: list[str]) -> Table:
    """Stack the tables by their columns' names. Only the columns that all have are kept.

    `splits` has the split of each table, or is empty. A column whose type differs between the
    tables becomes text. The result has all their notes for the user, and one on any dropped
    columns.
    """
    if not tables:
        raise CbmlibError("There is no table. Give one or more.")
    first, *others = tables
    if not others:
        return first
    shared = [
        name for name in first.header.spellings if all(table.header.named(name) for table in tables)
    ]
    places = first.cells.index.append([table.cells.index for table in others])
    require_within(first.path, len(places), len(shared))
    cells = {}
    for position, name in enumerate(shared):
        parts = [table[name] for table in tables]
        if len({str(part.dtype) for part in parts}) > 1:
            parts = [as_text(part) for part in parts]
        cells[position] = pd.concat(parts, ignore_index=True).array
    if splits:
        cells[SPLIT_OF_FILE] = pd.array(np.repeat(splits, [*map(len, tables)]), TEXT)
    header = Header([first.header.names[first.header.named(name)[0]] for name in shared])

    notes = list(dict.fromkeys(note for table in tables for note in table.notes))
    every_name = dict.fromkeys(name for table in tables for name in table.header.names if name)
    if left_out := [name for name in every_name if not header.named(name)]:
        notes.append(f"Not every file has the columns {left_out[:10]}, so they were left out.")
    points_are_usual = all(table.points_are_usual for table in tables)
    stacked = pd.DataFrame(cells, index=places)
    return Table(first.path, header, stacked, points_are_usual=points_are_usual, notes=notes)


def _image_listing(folder: Path, column: str) -> Table:
    """Return a table with a row for each image below `folder`, which may also be a single image.

    `column` holds the image's relative path, and the column "label" the name of the folder that the
    image lies in, which is taken for its class.
    """
    files = image_files(folder) if folder.is_dir() else [Path(folder.name)]
    if not files:
        raise CbmlibError(f"There is no image below {folder}. Name a table, or another folder.")
    rows = [(file.as_posix(), file.parent.name) for file in files]
    cells = pd.DataFrame(rows, index=range(1, len(files) + 1))
    splits = [_split_folder(file) for file in files]
    if len(set(splits)) > 1:
        cells[SPLIT_OF_FILE] = splits
    return Table.of(folder, [column, "label"], cells.astype(TEXT))


def _split_folder(file: Path) -> str:
    """Return the split whose folder a file lies in, or "" if there is none."""
    return next((SPLITS[name] for name in map(plain, file.parts) if name in SPLITS), "")
