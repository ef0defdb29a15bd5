"""Images or texts as a frozen backbone's features, computed once and cached."""

from cbmlib.features.extraction import extract, features_of, frozen

__all__ = ["extract", "features_of", "frozen"]
