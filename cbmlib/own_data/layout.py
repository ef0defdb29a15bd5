"""How a table becomes a dataset: the layout of its columns, and the split of its rows."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from cbmlib.data import ConceptData, Images, Split
from cbmlib.data.base import places_in_class
from cbmlib.errors import CbmlibError
from cbmlib.own_data import LAYOUT
from cbmlib.tables import Table
from cbmlib.tables.cells import (
    INITIALS,
    YES_NO,
    key_of,
    ordered,
    read_classes,
    read_concept,
    read_labels,
    read_numbers,
    require_few,
)
from cbmlib.tables.table import Header, require_cells

FORMAT_VERSION = 1
MIN_ROWS = 30
MAX_CONCEPTS = 2000
SHARES = {"train": 0.65, "val": 0.15, "test": 0.2}
FEW_GROUPS = 5
WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# With 5% and $5, which are then refused.
NUMERIC = r"[^\w<>]*(inf|infinity|[0-9][0-9\W]*(e\W?[0-9]+)?)"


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
            rows = np.eye(len(self.states)).tolist()
            known = dict(zip(map(key_of, self.states), rows, strict=True))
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


@dataclass(frozen=True)
class Layout:
    """Which columns are a model's label, concepts and inputs. It is stored with the model."""

    label: str
    concepts: list[Column]
    features: list[Column]
    image: str | None
    backbone: str
    image_size: int
    weights: str | None  # the SHA-256 of the backbone's file, if one replaced the download

    @classmethod
    def of(
        cls,
        table: Table,
        roles: dict[str, list[str]],
        backbone: str,
        size: int,
        weights: str | None,
    ) -> "Layout":
        """Read each column's kind off its cells. `roles` is as `Table.roles` gives it."""
        if len(table) < MIN_ROWS:
            raise CbmlibError(
                f"{len(table)} rows are too few to train on. Give {MIN_ROWS} or more."
            )
        concepts = [_concept_column(table, name) for name in roles["concepts"]]
        if sum(len(column.parts) for column in concepts) > MAX_CONCEPTS:
            raise CbmlibError(
                f"There are over {MAX_CONCEPTS:,} concepts and categories. Choose fewer."
            )
        features = _feature_columns(table, roles["features"])
        image = next(iter(roles["image"]), None)
        return cls(roles["label"][0], concepts, features, image, backbone, size, weights)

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

    def interventions(self, table: Table, assignments: list[str], use_concepts: bool) -> np.ndarray:
        """(rows, k), with NaN where the model's own prediction stands.

        They are the table's cells if `use_concepts`, and each NAME=VALUE holds for every row.
        """
        given, groups = np.full((len(table), len(self.concept_names)), np.nan), self.groups
        if use_concepts:
            present = [column for column in self.concepts if table.header.named(column.name)]
            if not present:
                raise CbmlibError(f"{table.path} has no concept column. Leave --use-concepts out.")
            for column in present:
                given[:, groups[column.name]] = column.read(table)
        for name, values in map(self._assigned, assignments):
            given[:, groups[name]] = values
        return given

    def _assigned(self, assignment: str) -> tuple[str, list[float]]:
        header = Header([column.name for column in self.concepts])
        if not (found := header.assigned(assignment)):
            raise CbmlibError(
                f"Cannot set {assignment!r}. "
                f"Give NAME=VALUE with one of the concepts {header.names}."
            )
        column, key = self.concepts[found[0]], key_of(found[1])
        if not key or key not in column.encodings:
            raise CbmlibError(f"Cannot set {assignment!r}. The value must be {column.choices}.")
        return column.name, column.encodings[key]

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


def dataset(
    table: Table,
    layout: Layout,
    split: str | None = None,
    group: str | None = None,
    seed: int = 0,
    encode: Callable[[Images], np.ndarray] | None = None,
) -> tuple[ConceptData, pd.DataFrame]:
    """The table as a dataset, and each of its lines with its split.

    `split` and `group` name columns. `encode` turns images into features, after every check.
    """
    y, classes = _labels(table, layout.label)
    groups = None if group is None else pd.factorize(read_classes(table, group, "a group"))[0]
    names = split_names(table, split, y, groups, seed)
    c, x = np.hstack([column.read(table) for column in layout.concepts]), layout.inputs(table)
    rows = Split(encode(x) if encode and isinstance(x, Images) else x, c, y, groups)
    splits = {name: rows[names == name] for name in SHARES}
    data = ConceptData(table.path.name, splits, layout.concept_names, classes, layout.groups)
    return data, pd.DataFrame({"line": table.cells.index, "split": names})


def split_names(
    table: Table, column: str | None, y: np.ndarray, groups: np.ndarray | None, seed: int
) -> np.ndarray:
    """Each row's split: as `column` says, or at random. A group is never parted."""
    units = np.arange(len(y)) if groups is None else groups
    if column is None:
        names = _dealt(y, units, SHARES, seed)
    else:
        cells = table.text(column)
        names = np.array([WORDS.get(key_of(cell), "") for cell in cells], object)
        require_cells(names != "", cells, table.path, "train, val or test")
        _, first, unit = np.unique(units, return_index=True, return_inverse=True)
        rule = "the split of the first row of its group"
        require_cells(names == names[first][unit], cells, table.path, rule)
        if "val" not in names and (train := names == "train").any():
            names[train] = _dealt(y[train], units[train], {"train": 0.8, "val": 0.2}, seed)
            table.notes.append("No row is marked val, so a fifth of the training rows served.")
    for name in SHARES:
        if (count := int((names == name).sum())) < 2:
            fix = f"Mark more under {column!r}." if column else "Give more rows, in more groups."
            raise CbmlibError(f"{count} rows are too few for the {name} split. {fix}")
    if len(set(y[names == "train"])) < 2:
        raise CbmlibError("The training rows hold a single class. Give two or more.")
    return names


def _dealt(y: np.ndarray, units: np.ndarray, shares: dict[str, float], seed: int) -> np.ndarray:
    """Each class's units in the given shares. A class's first unit goes to the first split."""
    _, first, unit = np.unique(units, return_index=True, return_inverse=True)
    strata = y[first]
    if len(first) < len(y):  # a class that leads only a few groups cannot be shared out alone
        strata = np.where(np.bincount(strata)[strata] < FEW_GROUPS, -1, strata)
    position = places_in_class(strata, np.random.default_rng(seed))
    part = np.digitize(position, np.cumsum(list(shares.values()))[:-1])
    return np.array(list(shares), object)[part[unit]]


def _labels(table: Table, name: str) -> tuple[np.ndarray, list[str]]:
    labels = read_labels(table, name)
    classes = ordered(labels)
    if len(classes) < 2:
        raise CbmlibError(f"The label {name!r} holds a single class. Give two or more.")
    if len(labels) < 3 * len(classes):
        raise CbmlibError(
            f"{len(labels):,} rows are too few for the {len(classes):,} classes of {name!r}. "
            "Give 3 or more rows a class, and check that the label is not a measurement."
        )
    return pd.Index(classes).get_indexer(labels), classes


def _concept_column(table: Table, name: str) -> Column:
    values = read_concept(table, name)
    return Column(name, [] if values.dtype.kind == "f" else ordered(values))


def _feature_columns(table: Table, names: list[str]) -> list[Column]:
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
