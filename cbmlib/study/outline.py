"""A dataset without its rows, which is all that a record keeps of it."""

from dataclasses import dataclass

from cbmlib.data import ConceptData
from cbmlib.errors import CbmlibError


@dataclass(frozen=True, kw_only=True)
class Outline:
    """A dataset's names and sizes. It stands in for the dataset at the recorded scale.

    The fields are those of a `ConceptData`, but `splits` holds only each split's number of rows.
    """

    name: str
    title: str
    shift_name: str
    concept_names: list[str]
    class_names: list[str]
    concept_groups: dict[str, list[int]]
    counts: dict[str, int]
    splits: dict[str, int]

    @classmethod
    def of(cls, data: "ConceptData | Outline") -> "Outline":
        if isinstance(data, Outline):
            return data
        return cls(
            name=data.name,
            title=data.title,
            shift_name=data.shift_name,
            concept_names=list(data.concept_names),
            class_names=list(data.class_names),
            concept_groups={
                name: [int(column) for column in columns]
                for name, columns in data.concept_groups.items()
            },
            counts={cause: int(count) for cause, count in data.counts.items()},
            splits={name: len(rows) for name, rows in data.splits.items()},
        )

    def __getitem__(self, split: str) -> None:
        raise CbmlibError(
            f"A record does not hold the rows of {self.name}. To read them, choose a scale that "
            "trains: 'standard' for the real data, or 'quick' for a stand-in."
        )


Dataset = ConceptData | Outline  # what a notebook holds, at any scale
