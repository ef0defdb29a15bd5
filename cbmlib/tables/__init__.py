"""Users' tables, read as they were saved, and written so that a spreadsheet shows them as text."""

from cbmlib.tables.sources import read_sources
from cbmlib.tables.table import Table

__all__ = ["Table", "read_sources"]
