"""How the papers' experiments are run at each scale: their data, budgets and settings."""

from cbmlib.scales.scale import Scale, scale_of
from cbmlib.scales.settings import settings_for

__all__ = ["Scale", "scale_of", "settings_for"]
