"""Which columns of a table are a model's label, concepts and inputs, and how each is read."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cbmlib.data.base import Raw, Texts
from cbmlib.data.images import Images
from cbmlib.errors import CbmlibError
from cbmlib.tables import Table, read_sources
from cbmlib.tables.cells import key_of, read_numbers
from cbmlib.tables.columns import Column
from cbmlib.tables.paths import find_images
from cbmlib.tables.sources import Sources
from cbmlib.tables.table import Header, as_pattern, holds_images, require_cells


@dataclass(frozen=True)
class Layout:
    """A table's coding. It is stored with a model, so that new rows are read as its own were."""

    label: str
    concepts: list[Column]
    features: list[Column]
    image: str | None = None
    text: str | None = None
    marks: dict[str, str] = field(default_factory=dict)  # as in `Table`
    encoding: str | None = None  # of files that are not UTF-8, as the user named it
    names_classes: bool = True  # as in `read_table`

    @property
    def concept_names(self) -> list[str]:
        return [part for column in self.concepts for part in column.parts]

    @property
    def groups(self) -> dict[str, list[int]]:
        """A category's states are one group, and each finding of a list is its own."""
        groups: dict[str, list[int]] = {}
        parts = [(column, part) for column in self.concepts for part in column.parts]
        for position, (column, part) in enumerate(parts):
            groups.setdefault(part if column.separator else column.name, []).append(position)
        return groups

    @property
    def numbers(self) -> list[Column]:
        return [column for column in self.features if not column.states]

    def new_rows(self, sources: Sources, **options: Any) -> Table:
        """Read a table of inputs, or a folder of images, with the `options` of `read_sources`."""
        features = [as_pattern([column.name]) for column in self.features]
        wanted = features or [self.image or self.text or ""]
        options["encoding"] = options.get("encoding") or self.encoding
        return read_sources(
            sources, wanted, **options, images=self.image, names_classes=self.names_classes
        )

    def inputs(self, table: Table, image_root: str | Path | None = None) -> np.ndarray | Raw:
        """Return the images, the texts, or else the numbers and then the categories."""
        if self.image is not None:
            if holds_images(cells := table[self.image]):
                require_cells(cells.notna(), cells, "an image")
                return Images(cells.to_numpy())
            root = None if image_root is None else Path(image_root).expanduser()
            return Images(find_images(table.text(self.image), root))
        if self.text is not None:
            if blanks := int((table.text(self.text) == "").sum()):
                table.notes.append(f"{blanks:,} rows have no text under {self.text!r}.")
            return Texts(table.text(self.text))
        return self.filled(self.features_with_blanks(table), table.notes)

    def features_with_blanks(self, table: Table) -> np.ndarray:
        table.marks.update(self.marks)
        numbers = read_numbers(table, [column.name for column in self.numbers], blanks=True)
        numbers -= [column.offset for column in self.numbers]
        if (np.abs(numbers) > np.finfo(np.float32).max).any():
            raise CbmlibError(f"{table.path} has features beyond 3e38. Rescale them.")
        categories = [column.read_feature(table) for column in self.features if column.states]
        return np.hstack([numbers, *categories])

    def fitted(self, x: np.ndarray) -> "Layout":
        """Add the offsets and fills that suit the training rows `x`, which have none yet."""
        columns = {column.name: column for column in self.features}
        for column, values in zip(self.numbers, x.T, strict=False):
            if (known := values[~np.isnan(values)]).size:
                offset = float(known[0]) if abs(known[0]) > 100 * np.ptp(known) else 0.0
                fill = float(np.median(known)) - offset
                columns[column.name] = replace(column, offset=offset, fill=fill)
        return replace(self, features=list(columns.values()))

    def filled(self, x: np.ndarray, notes: list[str]) -> np.ndarray:
        counts = {}
        for column, values in zip(self.numbers, x.T, strict=False):
            if (blank := np.isnan(values)).any():
                values[blank], counts[column.name] = column.fill, int(blank.sum())
        if counts:
            listed = ", ".join(
                f"{count:,} under {name!r}" for name, count in [*counts.items()][:10]
            )
            notes.append(
                f"Blank features were filled with their column's middle value in the training "
                f"rows: {listed}{', ...' if len(counts) > 10 else ''}."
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
        lists = [column for column in self.concepts if column.separator]
        findings = [Column(finding, []) for column in lists for finding in column.parts]
        columns = [*self.concepts, *findings]
        header = Header([column.name for column in columns])
        if not (match := header.assigned(assignment)):
            raise CbmlibError(
                f"Cannot set {assignment!r}. "
                f"Give NAME=VALUE with one of the concepts {header.names}."
            )
        column, values = columns[match[0]], columns[match[0]].encoded(match[1])
        if not key_of(match[1]) or values is None:
            raise CbmlibError(f"Cannot set {assignment!r}. The value must be {column.choices}.")
        return column, values
