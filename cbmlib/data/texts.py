"""Collections of texts."""

import hashlib
from collections.abc import Iterable

import numpy as np

from cbmlib.errors import CbmlibError


class Texts:
    """Texts as the `x` of a `Split`.

    Examples
    --------
    >>> len(Texts(["Sweet and firm.", "Sour."]))
    2
    """

    def __init__(self, items: Iterable[str]) -> None:
        self.items = np.array([items] if isinstance(items, str) else list(items), object)
        if not all(isinstance(item, str) for item in self.items):
            raise CbmlibError("Texts must be one string for each row. Drop or fill the others.")

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, rows: np.ndarray | slice) -> "Texts":
        return Texts(self.items[rows])

    def fingerprints(self) -> list[bytes]:
        """One for each text, whatever its letter case and spacing."""
        return [" ".join(text.casefold().split()).encode(errors="replace") for text in self.items]

    def digest(self) -> str:
        return hashlib.sha256(ascii(list(self.items)).encode()).hexdigest()
