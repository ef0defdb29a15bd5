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
        """Return a key for each text, which letter case and spacing do not change."""
        return [" ".join(text.casefold().split()).encode(errors="replace") for text in self.items]

    def word_vectors(self, size: int) -> np.ndarray:
        """Return vectors of shape (rows, size), which are close where texts share rare words."""
        from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer  # slow

        # Chinese and Japanese set no spaces, so each of their characters counts as a word.
        words = HashingVectorizer(
            token_pattern=r"[\u3040-\u9fff]|\w+", n_features=2**16, alternate_sign=False, norm=None
        )
        weighted = TfidfTransformer(sublinear_tf=True).fit_transform(words.transform(self.items))
        return weighted @ np.random.default_rng(0).normal(size=(weighted.shape[1], size))

    def digest(self) -> str:
        """Return a hash of the texts, in their order."""
        return hashlib.sha256(ascii(list(self.items)).encode()).hexdigest()
