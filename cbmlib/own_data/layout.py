"""How a table's columns become a model's inputs and concepts. It is stored with the model."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from cbmlib.data import Images
from cbmlib.errors import CbmlibError
from cbmlib.own_data.outputs import LAYOUT
from cbmlib.tables import Table
from cbmlib.tables.categories import (
    INITIALS,
    YES_NO,
    key_of,
    ordered,
    read_classes,
    read_concept,
    require_few,
)
from cbmlib.tables.numbers import read_numbers
from cbmlib.tables.table import require_cells

FORMAT_VERSION = 1
NUMERIC = (
    r"[^\w<>]*(inf|infinity|[0-9][0-9\W]*(e\W?[0-9]+)?)"  # with 5% and $5, which are then refused
)


@dataclass(frozen=True)
class Column:
    """A number or a yes-or-no concept. With `states`, a category: one 0/1 column for each."""

    name: str
    states: list[str]
    offset: float = 0.0  # subtracted from a number whose changes float32 would round away

    @property
    def parts(self) -> list[str]:
        return [f"{self.name}={state}" for state in self.states] or [self.name]

    @property
    def choices(self) -> str:
        return f"one of {self.states}" if self.states else "yes or no, 1 or 0, true or false"

    @property
    def encodings(self) -> dict[str, list[float]]:
        """The key of each state, and of the blank, to its row of 0, 1 or NaN."""
        if self.states:
            known = dict(
                zip(map(key_of, self.states), np.eye(len(self.states)).tolist(), strict=True)
            )
        else:
            known = {key: [on] for words in (YES_NO, *INITIALS) for key, on in words.items()}
        return {**known, "": [np.nan] * len(self.parts)}

    def read(self, table: Table, allow_blanks: bool = True) -> np.ndarray:
        cells, encodings = table.text(self.name), self.encodings
        positions, distinct = pd.factorize(cells)
        keys = [key_of(cell) for cell in distinct]
        known = np.array([key in encodings and (allow_blanks or key != "") for key in keys])
        require_cells(known[positions], cells, table.path, self.choices)
        return np.array([encodings[key] for key in keys])[positions]


@dataclass(frozen=True, kw_only=True)
class Layout:
    label: str
    concepts: list[Column]
    features: list[Column]
    image: str | None
    backbone: str
    image_size: int
    weights: str | None  # the SHA-256 of the backbone's file, if one replaced the download

    @property
    def concept_names(self) -> list[str]:
        return [part for column in self.concepts for part in column.parts]

    @property
    def groups(self) -> dict[str, list[int]]:
        positions = iter(range(len(self.concept_names)))
        return {column.name: [next(positions) for _ in column.parts] for column in self.concepts}

    def inputs(self, table: Table) -> np.ndarray | Images:
        """The numbers first, then the categories."""
        if self.image is not None:
            return _images(table, self.image)
        plain = [column for column in self.features if not column.states]
        numbers = read_numbers(table, [column.name for column in plain])
        numbers -= [column.offset for column in plain]
        if np.abs(numbers).max(initial=0) > np.finfo(np.float32).max:
            raise CbmlibError(f"{table.path} has features beyond 3e38. Rescale them.")
        categories = [column.read(table, False) for column in self.features if column.states]
        return np.hstack([numbers, *categories])

    def save(self, folder: Path) -> None:
        stored = {"format_version": FORMAT_VERSION, **asdict(self)}
        (folder / LAYOUT).write_text(json.dumps(stored, indent=1) + "\n")

    @classmethod
    def load(cls, folder: Path) -> "Layout":
        if not (path := folder / LAYOUT).is_file():
            raise CbmlibError(f"There is no {path}. Give a folder that `cbmlib train` wrote.")
        try:
            stored = json.loads(path.read_bytes())
            if stored.pop("format_version") <= FORMAT_VERSION:
                lists = {
                    key: [Column(**c) for c in stored[key]] for key in ("concepts", "features")
                }
                return cls(**{**stored, **lists})
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CbmlibError(f"{path} is damaged. Restore it, or train again.") from error
        raise CbmlibError(f"{path} was written by a newer cbmlib. Upgrade cbmlib.")


def concept_column(table: Table, name: str) -> Column:
    values = read_concept(table, name)
    return Column(name, [] if values.dtype.kind == "f" else ordered(values))


def feature_columns(table: Table, names: list[str]) -> list[Column]:
    columns = {name: _feature_column(table, name) for name in names}
    plain = [name for name in names if not columns[name].states]
    for name, values in zip(plain, read_numbers(table, plain).T, strict=True):
        if abs(values[0]) > 100 * np.ptp(values):
            columns[name] = Column(name, [], float(values[0]))
    return list(columns.values())


def _feature_column(table: Table, name: str) -> Column:
    """A category if no cell is a number, so that a slip in a column of numbers is an error."""
    cells = table[name]
    if cells.dtype.kind == "f" or cells.str.fullmatch(NUMERIC, case=False).any():
        return Column(name, [])
    states = ordered(read_classes(table, name, "a number or a category"))
    require_few(table, name, len(states))
    table.notes.append(
        f"The feature {name!r} holds no numbers, and was read as {len(states)} categories."
    )
    return Column(name, states)


def _images(table: Table, name: str) -> Images:
    cells = table.text(name)
    paths = [table.path.parent / cell.replace("\\", "/") for cell in cells]
    rule = f"an image file's path, from the folder {table.path.parent}"
    require_cells(np.array([path.is_file() for path in paths]), cells, table.path, rule)
    return Images(paths)
