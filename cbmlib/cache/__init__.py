"""The one cache: its keys, its entries, arrays too large for memory, and listing and clearing."""

from cbmlib.cache.arrays import joined
from cbmlib.cache.clearing import KINDS, clear, sizes
from cbmlib.cache.entries import entry_path, read, write
from cbmlib.cache.keys import (
    attributes_read,
    key_of,
    key_with_code,
    software_key,
    versions,
)
from cbmlib.cache.ledger import ledger, note_cost
from cbmlib.cache.scratch import scratch_folder

__all__ = [
    "KINDS",
    "attributes_read",
    "clear",
    "entry_path",
    "joined",
    "key_of",
    "key_with_code",
    "ledger",
    "note_cost",
    "read",
    "scratch_folder",
    "sizes",
    "software_key",
    "versions",
    "write",
]
