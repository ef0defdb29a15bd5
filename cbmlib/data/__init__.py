"""Files or a seed in, `ConceptData` out."""

from typing import TYPE_CHECKING, Any

from cbmlib.data.base import ConceptData, Split, Texts, keep_groups
from cbmlib.data.catalog import load
from cbmlib.data.images import Images

if TYPE_CHECKING:
    from cbmlib.tables.dataset import from_table

__all__ = ["ConceptData", "Images", "Split", "Texts", "from_table", "keep_groups", "load"]


def __getattr__(name: str) -> Any:
    """Import `from_table` on its first use. The table reader builds on this package."""
    if name != "from_table":
        raise AttributeError(f"module 'cbmlib.data' has no attribute {name!r}")
    from cbmlib.tables.dataset import from_table

    return from_table
