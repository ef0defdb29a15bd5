"""The nested, cross-fitted estimate of I(y; extra | given). docs/audit.md gives the method."""

from cbmlib.measures.nested.condition import Condition
from cbmlib.measures.nested.folds import Folds
from cbmlib.measures.nested.gain import Gain, gain

__all__ = ["Condition", "Folds", "Gain", "gain"]
