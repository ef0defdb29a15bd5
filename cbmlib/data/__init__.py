"""Files or a seed in, `ConceptData` out."""

from cbmlib.data.base import ConceptData, Split
from cbmlib.data.catalog import load
from cbmlib.data.images import Images
from cbmlib.data.incomplete import keep_groups

__all__ = ["ConceptData", "Images", "Split", "keep_groups", "load"]
