"""Files or a seed in, `ConceptData` out."""

from cbmlib.data.base import ConceptData, Split, keep_groups
from cbmlib.data.catalog import load
from cbmlib.data.images import Images

__all__ = ["ConceptData", "Images", "Split", "keep_groups", "load"]
