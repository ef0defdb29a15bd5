"""A recipe and data in, a trained model out."""

from cbmlib.training.objective import outcome, validate
from cbmlib.training.rows import Rows
from cbmlib.training.trainer import train

__all__ = ["Rows", "outcome", "train", "validate"]
