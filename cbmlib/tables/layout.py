"""Which columns of a table are a model's label, concepts and inputs, and how each is read."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cbmlib.data.base import Raw, Texts
from cbmlib.data.images import Images
from cbmlib.errors import CbmlibError
from cbmlib.tables.cells import key_of, read_numbers
from cbmlib.tables.column_names import Header, as_pattern
from cbmlib.tables.columns import Column
from cbmlib.tables.paths import find_images
from cbmlib.tables.sources import Sources, read_sources
from cbmlib.tables.table import Table, holds_images, require_cells


@dataclass(frozen=True)
class Layout:
    """A table's coding. It is stored with a model, so that new rows are read as its own were."""

    label: str
    concepts: list[Column]
    features: list[Column]
    image: str | None = None
    text: str | None = None
    marks: dict[str, str] = field(default_factory=dict)  # how 1.234 and 1,234 were read
    encoding: str | None = None  # of files that are not UTF-8, as the user named it
    names_classes: bool = True  # whether Parquet's classes are read as names, or as numbers

    @property
    def concept_names(self) -> list[str]:
        """The name of each concept, with one for each state of a category."""
        return [part for column in self.concepts for part in column.parts]

    @property
    def groups(self) -> dict[str, list[int]]:
        """The concept groups. A category's states are one, and each finding is its own."""
        groups: dict[str, list[int]] = {}
        parts = [(column, part) for column in self.concepts for part in column.parts]
        for position, (column, part) in enumerate(parts):
            groups.setdefault(part if column.separator else column.name, []).append(position)
        return groups

    @property
    def numbers(self) -> list[Column]:
        """The features that are numbers. They come first in `x`."""
        return [column for column in self.features if not column.states]

    def new_rows(self, sources: Sources, **options: Any) -> Table:
        """Read a table of inputs, or a folder of images, with the `options` of `read_sources`."""
        names = [column.name for column in self.features] or [self.image or self.text or ""]
        wanted = [as_pattern([name]) for name in names]
        options["encoding"] = options.get("encoding") or self.encoding
        return read_sources(
            sources, wanted, **options, images=self.image, names_classes=self.names_classes
        )

    def inputs(self, table: Table, image_root: str | Path | None = None) -> np.ndarray | Raw:
        """Return the images, the texts, or else the numbers and then the categories."""
        if self.image is not None:
            cells = table[self.image]
            if holds_images(cells):
                require_cells(cells.notna(), cells, "an image")
                return Images(cells.to_numpy())
            root = None if image_root is None else Path(image_root).expanduser()
            return Images(find_images(table.text(self.image), root))
        if self.text is not None:
            texts = table.text(self.text)
            if blanks := (texts == "").sum():
                table.notes.append(f"{blanks:,} rows have no text under {self.text!r}.")
            return Texts(texts)
        return self.filled(self.raw_features(table), table.notes)

    def raw_features(self, table: Table) -> np.ndarray:
        """Return the numbers as they are written, with NaN for a blank, and then the categories."""
        table.marks.update(self.marks)
        numbers = read_numbers(table, [column.name for column in self.numbers], blanks=True)
        if (np.abs(numbers) > np.finfo(np.float32).max).any():
            raise CbmlibError(f"{table.path} has features beyond 3e38. Rescale them.")
        categories = [column.read_feature(table) for column in self.features if column.states]
        return np.hstack([numbers, *categories])

    def fitted(self, x: np.ndarray) -> "Layout":
        """Return the layout with the offsets and fills that suit the raw training features `x`."""
        columns = {column.name: column for column in self.features}
        for column, values in zip(self.numbers, x.T, strict=False):
            known = values[~np.isnan(values)]
            if known.size:
                offset = float(known[0]) if abs(known[0]) > 100 * np.ptp(known) else 0.0
                fill = float(np.median(known)) - offset
                columns[column.name] = replace(column, offset=offset, fill=fill)
        return replace(self, features=list(columns.values()))

    def filled(self, x: np.ndarray, notes: list[str]) -> np.ndarray:
        """Subtract the offsets from the raw features `x` and fill their blanks, in place."""
        blanks = []
        for column, values in zip(self.numbers, x.T, strict=False):
            values -= column.offset
            is_blank = np.isnan(values)
            if is_blank.any():
                values[is_blank] = column.fill
                blanks.append(f"{is_blank.sum():,} under {column.name!r}")
        if blanks:
            notes.append(
                f"Blank features were filled with their column's middle value in the training "
                f"rows: {', '.join(blanks[:10])}{', ...' if len(blanks) > 10 else ''}."
            )
        return x

    def interventions(self, table: Table, assignments: list[str], use_concepts: bool) -> np.ndarray:
        """Return values of shape (rows, k), with NaN where the model's own prediction stands.

        They are the table's cells if `use_concepts`, and each NAME=VALUE holds for every row.
        """
        chosen = pd.DataFrame(np.nan, range(len(table)), self.concept_names)
        if use_concepts:
            present = [column for column in self.concepts if table.header.named(column.name)]
            if not present:
                raise CbmlibError(f"{table.path} has no concept column. Leave --use-concepts out.")
            for column in present:
                chosen[column.parts] = column.read(table)
        for column, values in map(self._assigned, assignments):
            chosen[column.parts] = np.broadcast_to(values, (len(table), len(values)))
        return chosen.to_numpy()

    def _assigned(self, assignment: str) -> tuple[Column, list[float]]:
        """Return the concept column or the finding that NAME=VALUE names, and its parts' values.

        A finding is one item of a column whose cells are lists, such as Edema in Edema|Mass. Such a
        column has a `separator`, and each of its findings can be set alone, to yes or no. A
        column's parts are the concepts that it gives: colour=red sets one for each colour, to 1 or
        0.
        """
        lists = [column for column in self.concepts if column.separator]
        findings = [Column(finding, []) for column in lists for finding in column.parts]
        columns = [*self.concepts, *findings]
        header = Header([column.name for column in columns])
        if not (match := header.assigned(assignment)):
            raise CbmlibError(
                f"Cannot set {assignment!r}. "
                f"Give NAME=VALUE with one of the concepts {header.names}."
            )
        position, cell = match
        column = columns[position]
        values = column.encoded(cell)
        if not key_of(cell) or values is None:
            raise CbmlibError(f"Cannot set {assignment!r}. The value must be {column.choices}.")
        return column, values
