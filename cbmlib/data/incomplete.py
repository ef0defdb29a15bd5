"""Withholding concept groups, so that the concepts no longer fix the label."""

from dataclasses import replace

import numpy as np

from cbmlib.data.base import ConceptData
from cbmlib.errors import require_whole

CUB_INCOMPLETE = ("cub", 7, 42)  # the dataset, its groups and the seed of their draw


def keep_groups(data: ConceptData, count: int, seed: int = 42) -> ConceptData:
    """The data with `count` random concept groups. With one seed, fewer groups are a subset."""
    groups = data.all_groups
    total = len(groups)
    require_whole(f"The number of {data.name}'s groups to keep", count, 1, total)
    require_whole("seed", seed, 0, 2**32 - 1)
    if count == total:
        return data
    drawn = np.random.RandomState(seed).permutation(total)[:count]  # frozen across NumPy versions
    kept = {name: group for i, (name, group) in enumerate(groups.items()) if i in drawn}
    columns = sorted({column for group in kept.values() for column in group})
    name, draw = f"{data.name}-{count}-groups", f"{count} of {total} concept groups"
    if data.origin == data.name and (data.name, count, seed) == CUB_INCOMPLETE:
        name = "cub-incomplete"
    elif seed != 42:
        name, draw = f"{name}-seed-{seed}", f"{draw} from seed {seed}"
    return replace(
        data,
        name=name,
        splits={key: replace(split, c=split.c[:, columns]) for key, split in data.splits.items()},
        concept_names=[data.concept_names[column] for column in columns],
        groups={key: [columns.index(column) for column in group] for key, group in kept.items()},
        description=f"{data.title}, {draw}",
        shift_name="",  # so that its rows do not replace those of the complete data's shift
    )
