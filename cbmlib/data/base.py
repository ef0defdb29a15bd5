"""The one shape that every dataset takes, and the ways to draw part of one."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cbmlib.data.arrays import unwrapped
from cbmlib.data.backbone import Backbone
from cbmlib.data.copies import linked, repeats_of
from cbmlib.data.images import Images
from cbmlib.data.texts import Texts
from cbmlib.errors import CbmlibError, require_whole

GROUPS_SEED = 42  # of the second paper's draw of concept groups
MAX_CLASSES = 2500
MANY_CONCEPTS = 128  # above this, work that would grow with their square takes another form

Raw = Images | Texts


@dataclass(frozen=True)
class Split:
    """The rows of one split. A mask, indices or a slice picks some of them.

    Parameters
    ----------
    x : array of shape (rows, features), Images or Texts
        For a model of your own, the array may have more axes.
    c : array of shape (rows, k)
        The true concepts: 0, 1, a soft score between them, or NaN for a blank.
    y : array of shape (rows,)
        Class indices from 0.
    groups : array of shape (rows,), optional
        Rows that share a value, such as a patient's id, stay in one split and one resample.

    Examples
    --------
    >>> rows = Split(np.zeros((10, 4)), np.ones((10, 2)), np.arange(10) % 2)
    >>> [len(part) for part in rows.hold_out(0.2)]
    [8, 2]
    """

    x: np.ndarray | Raw
    c: np.ndarray
    y: np.ndarray
    groups: np.ndarray | None = None

    def __post_init__(self) -> None:
        x = self.x if isinstance(self.x, Raw) else _as_features(self.x)
        c = np.asarray(unwrapped(self.c))
        y = np.asarray(unwrapped(self.y))
        if y.ndim == 2 and y.shape[1] > 1:
            raise CbmlibError("Multi-label targets are out of scope. Give y as one class a row.")
        if y.dtype.kind == "f" and (y % 1 > 0).any():
            raise CbmlibError("y holds fractions, and regression is out of scope. Give classes.")
        if c.ndim != 2 or y.ndim != 1 or (isinstance(x, np.ndarray) and x.ndim < 2):
            raise CbmlibError(
                "x must be (rows, features) or Images, c (rows, concepts), y (rows,)."
            )
        lengths = {"x": len(x), "c": len(c), "y": len(y)}
        if self.groups is not None:
            object.__setattr__(self, "groups", np.asarray(unwrapped(self.groups)))
            lengths["groups"] = len(self.groups)
        if len(set(lengths.values())) > 1:
            raise CbmlibError(f"The arrays must have one row per example, but have {lengths} rows.")
        if isinstance(x, np.ndarray) and not all_finite(x):
            raise CbmlibError("x holds NaN or infinite values. Drop or fill those rows.")
        if c.dtype.kind in "SU" or ((c < 0) | (c > 1)).any():
            raise CbmlibError("Concepts must be from 0 to 1, or NaN if blank. Recode c.")
        if y.dtype.kind not in "iub" or (y < 0).any():
            raise CbmlibError("y must hold class indices from 0. numpy.unique can recode labels.")
        object.__setattr__(self, "x", x)
        object.__setattr__(self, "c", np.ascontiguousarray(c, np.float32))  # as PyTorch needs
        object.__setattr__(self, "y", np.ascontiguousarray(y, np.int64))

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: np.ndarray | slice) -> "Split":
        groups = None if self.groups is None else self.groups[rows]
        return Split(self.x[rows], self.c[rows], self.y[rows], groups)

    @property
    def features(self) -> np.ndarray:
        """`x` as (rows, features). Raises if it still holds images or texts."""
        if isinstance(self.x, Raw):
            kind = type(self.x).__name__.lower()
            raise CbmlibError(f"This data holds {kind}. Call cbmlib.features.extract on it first.")
        if self.x.ndim != 2:
            raise CbmlibError(f"x must be (rows, features) or Images, not {self.x.shape}.")
        return self.x

    @property
    def states(self) -> np.ndarray:
        """`c`, with a blank as a state of its own between off and on."""
        return np.nan_to_num(self.c, nan=0.5)

    def hold_out(self, fraction: float, seed: int = 0) -> tuple["Split", "Split"]:
        """Draw `fraction` of the rows, and return the rest and the drawn rows.

        A group's rows stay together, and so do repeats of one input.
        """
        is_drawn = random_share(linked(self.units, repeats_of(self.x)), fraction, seed)
        return self[~is_drawn], self[is_drawn]

    @property
    def units(self) -> np.ndarray:
        """Each row's group, or else its number."""
        return np.arange(len(self)) if self.groups is None else self.groups


@dataclass(frozen=True)
class ConceptData:
    """A dataset with concepts. `data["train"]` gives one of its splits.

    Parameters
    ----------
    name : str
        What result tables call it.
    splits : dict of Split
        "train", "val" and "test", and optionally "shift" for another domain.
    concept_names, class_names : list of str
        One for each column of `c`, and one for each class index.
    concept_groups : dict, optional
        A name to the columns of `c` that are intervened on together. By default each is alone.
        In your own data, a group whose columns always add up to 1 is a category.
    description, shift_name : str, optional
        What is shown beside every result, and what result tables call the "shift" split.
    counts : dict, optional
        How many labels or rows a loader recoded or dropped, by cause.
    backbone : Backbone, optional
        What reads its images or texts. `from_table` and `features.extract` set it.
    states_compete : bool
        If False, models and experts treat a category's states as free concepts, as the papers do
        with CUB's.
    incomplete_groups : int, optional
        How many concept groups the dataset's published incomplete version keeps.

    Examples
    --------
    >>> rows = Split(np.eye(4), np.eye(4, 2), [0, 1, 0, 1])
    >>> splits = {"train": rows[:2], "val": rows[2:3], "test": rows[3:]}
    >>> ConceptData("fruit", splits, ["ripe", "red"], ["wait", "eat"]).concept_groups
    {'ripe': [0], 'red': [1]}
    """

    name: str
    splits: dict[str, Split] = field(repr=False)
    concept_names: list[str]
    class_names: list[str]
    concept_groups: dict[str, list[int]] = field(default_factory=dict)
    description: str = ""
    shift_name: str = ""
    counts: dict[str, int] = field(default_factory=dict)
    backbone: Backbone | None = None
    states_compete: bool = True
    incomplete_groups: int | None = None

    def __post_init__(self) -> None:
        for name in dict.fromkeys(["train", "val", "test", *self.splits]):
            split = self.splits.get(name)
            if split is None or not len(split):
                raise CbmlibError(f"{self.name} has no rows for its {name} split. Give more data.")
            if split.c.shape[1] != len(self.concept_names):
                raise CbmlibError(
                    f"The {name} split has {split.c.shape[1]} concepts, but there are "
                    f"{len(self.concept_names)} concept names. Give one name per column of c."
                )
            if split.y.max() >= len(self.class_names):
                raise CbmlibError(
                    f"The {name} split has class {split.y.max()}, but there are only "
                    f"{len(self.class_names)} class names. Give one name per index from 0."
                )
        if len(set(self.concept_names)) < len(self.concept_names):
            raise CbmlibError("Two concepts share a name, which interventions go by. Rename one.")
        if self.concept_names and np.isnan(self["train"].c).all():
            raise CbmlibError(f"The training concepts of {self.name} are all blank. Fill some in.")
        if not self.concept_groups:
            singles = {name: [index] for index, name in enumerate(self.concept_names)}
            object.__setattr__(self, "concept_groups", singles)

    def __getitem__(self, split: str) -> Split:
        return self.splits[split]

    @property
    def title(self) -> str:
        """The description, or else the name."""
        return self.description or self.name

    @property
    def image_size(self) -> int | None:
        """The size of images, in pixels, that its table was read with, if any."""
        return self.backbone.size if self.backbone else None

    @property
    def holds_activations(self) -> bool:
        """Whether `x` is what enters a backbone's last block, and not that backbone's output."""
        return self.backbone is not None and self.backbone.is_cut

    @property
    def all_concept_groups(self) -> dict[str, list[int]]:
        """`concept_groups`, and a group of its own for each concept that none of them lists."""
        columns = range(len(self.concept_names))
        known = set(columns)
        for name, group in self.concept_groups.items():
            if np.ndim(group) != 1 or not len(group) or not set(group) <= known:
                raise CbmlibError(
                    f"The group {name!r} must list columns of c, from 0 to {columns[-1]}, "
                    f"not {group!r}."
                )
        listed = {column for group in self.concept_groups.values() for column in group}
        alone = {f"{self.concept_names[i]} (alone)": [i] for i in columns if i not in listed}
        return {**self.concept_groups, **alone}

    @property
    def categories(self) -> dict[str, list[int]]:
        """The groups in which exactly one concept is on, wherever they are not blank."""
        categories: dict[str, list[int]] = {}
        for name, group in self.all_concept_groups.items():
            taken = (column for states in categories.values() for column in states)
            if len(group) == 1 or not set(group).isdisjoint(taken):
                continue
            sums = np.concatenate([split.c[:, group].sum(1) for split in self.splits.values()])
            known_sums = sums[~np.isnan(sums)]
            if known_sums.size and np.allclose(known_sums, 1, atol=1e-3):
                categories[name] = [int(column) for column in group]
        return categories

    @property
    def competing(self) -> dict[str, list[int]]:
        """The categories that models and experts treat as such."""
        return self.categories if self.states_compete else {}

    @property
    def variables(self) -> dict[str, list[int]]:
        """Each category, and each other concept by itself, in the order of their columns."""
        return variables_of(self.concept_names, self.categories)

    def subsample(self, rows: int) -> "ConceptData":
        """Return the dataset with at most `rows` random rows of each split, the same each time."""
        rng = np.random.default_rng(0)
        splits = {
            name: split[np.sort(rng.permutation(len(split))[:rows])]
            for name, split in self.splits.items()
        }
        return replace(self, splits=splits)


def require_few_classes(count: int) -> None:
    """Stop if there are more than `MAX_CLASSES`, since several fits hold tables of their square."""
    if count > MAX_CLASSES:
        raise CbmlibError(
            f"{count:,} classes are too many. Give {MAX_CLASSES:,} at most: merge or drop the rare "
            "ones, and check that the label is not an id or a measurement."
        )


def variables_of(names: list[str], categories: dict[str, list[int]]) -> dict[str, list[int]]:
    """Return the columns of each category, and of each other of the concepts `names`, in order."""
    states = {column for columns in categories.values() for column in columns}
    singles = {name: [column] for column, name in enumerate(names) if column not in states}
    return dict(sorted((categories | singles).items(), key=lambda item: item[1]))


def keep_groups(data: ConceptData, count: int, seed: int = GROUPS_SEED) -> ConceptData:
    """Keep only some concept groups, so that the concepts no longer fix the label.

    Parameters
    ----------
    data : ConceptData
    count : int
        How many groups to draw at random.
    seed : int
        With one seed, fewer groups are a subset of more.

    Returns
    -------
    ConceptData
        The same rows with fewer columns of `c`, under a name that tells the draw.

    Examples
    --------
    >>> from cbmlib.data import load
    >>> fewer = keep_groups(load("trig"), 2)
    >>> fewer.name, fewer["train"].c.shape
    ('trig-2-groups', (2100, 2))
    """
    groups = data.all_concept_groups
    total = len(groups)
    require_whole(f"The number of {data.name}'s groups to keep", count, 1, total)
    require_whole("seed", seed, 0, 2**32 - 1)
    if count == total:
        return data
    drawn = np.random.RandomState(seed).permutation(total)[:count]  # frozen across NumPy versions
    kept = {name: group for i, (name, group) in enumerate(groups.items()) if i in drawn}
    columns = sorted({column for group in kept.values() for column in group})

    new_name = f"{data.name}-{count}-groups"
    description = f"{data.title}, {count} of {total} concept groups"
    if seed != GROUPS_SEED:
        new_name += f"-seed-{seed}"
        description += f" from seed {seed}"
    elif count == data.incomplete_groups:
        new_name = f"{data.name}-incomplete"
    return replace(
        data,
        name=new_name,
        splits={name: replace(rows, c=rows.c[:, columns]) for name, rows in data.splits.items()},
        concept_names=[data.concept_names[column] for column in columns],
        concept_groups={
            name: [columns.index(column) for column in group] for name, group in kept.items()
        },
        description=description,
        shift_name="",  # so that its rows do not replace those of the complete data's shift
        incomplete_groups=None,
    )


def _as_features(x: Any) -> np.ndarray:
    """Return any array, tensor, sparse matrix or data frame of numbers as a float32 array."""
    # This makes a tensor or a sparse matrix an array, and another library's frame one of pandas.
    x = unwrapped(x)
    try:
        return np.asarray(x, dtype=np.float32)
    except (TypeError, ValueError, RuntimeError) as error:
        raise CbmlibError(
            f"x must be one array of numbers, Images or Texts ({error}). Stack its rows, or read "
            "a table with from_table."
        ) from error


def blocks(x: np.ndarray) -> list[np.ndarray]:
    """Return views of a few rows each, for arrays that are too large to copy."""
    return np.array_split(x, 1 + x.size // 2**21)


def all_finite(x: np.ndarray) -> bool:
    """Say whether `x` is free of NaN and infinity, without making a mask of its whole size."""
    return all(np.isfinite(block).all() for block in blocks(x))


def random_share(units: np.ndarray, fraction: float, seed: int = 0) -> np.ndarray:
    """Return a mask over rows that picks `fraction` of the distinct units, and at least one."""
    distinct = np.random.default_rng(seed).permutation(np.unique(units))
    return np.isin(units, distinct[: max(1, round(fraction * len(distinct)))])


def places_in_class(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Give each row a random place, spread evenly from 0 to 1 in its class. One in each has 0."""
    places = np.zeros(len(labels))
    for label in np.unique(labels):
        members = rng.permutation(np.flatnonzero(labels == label))
        places[members[1:]] = (np.arange(1, len(members)) + rng.random()) / len(members)
    return places
