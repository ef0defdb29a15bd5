"""Images or texts as a frozen backbone's features, computed once and cached."""

from cbmlib.features.extraction import extract, features_of, frozen, frozen_as_for

__all__ = ["extract", "features_of", "frozen", "frozen_as_for"]
