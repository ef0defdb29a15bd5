"""Files or a seed in, `ConceptData` out."""

from cbmlib.data.base import ConceptData, Split, Texts, keep_groups
from cbmlib.data.catalog import load
from cbmlib.data.images import Images
from cbmlib.data.own_table import from_table

__all__ = ["ConceptData", "Images", "Split", "Texts", "from_table", "keep_groups", "load"]
