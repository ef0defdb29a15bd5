"""Which columns of a representation belong to which concept, and what a correction overwrites."""

from dataclasses import dataclass, field

import numpy as np

Blocks = dict[str, np.ndarray]  # a concept's name to its columns


@dataclass(frozen=True)
class Parts:
    """What is known about the representation, beyond its values."""

    own: Blocks = field(default_factory=dict)
    aligned: Blocks = field(default_factory=dict)  # what a correction overwrites
    residual: np.ndarray | None = None  # all that is not aligned
    concept_groups: dict[str, list[str]] = field(default_factory=dict)
