"""A recipe and data in, a trained model out."""

from cbmlib.training.trainer import train

__all__ = ["train"]
