"""Concept models. Each family is one file, which ends by adding itself to `RECIPES`."""

from cbmlib.models.base import Bottleneck, Code, ConceptModel
from cbmlib.models.inference import Prediction, contributions, effects, predict
from cbmlib.models.recipes import RECIPES, Recipe, Stage
from cbmlib.models.residual import Decomposition, decompose, without_residual
from cbmlib.models.settings import Settings
from cbmlib.models.storage import load, save

# isort: off
# Importing a family registers it. Tables list the models in this order.
from cbmlib.models import cbm, pcbm, cem, probcbm, beyond_cbm  # noqa: F401
from cbmlib.models import static_cem, mixcem, filtered, benign_cem, chain_cbm  # noqa: F401

__all__ = [
    "RECIPES",
    "Bottleneck",
    "Code",
    "ConceptModel",
    "Decomposition",
    "Prediction",
    "Recipe",
    "Settings",
    "Stage",
    "contributions",
    "decompose",
    "effects",
    "load",
    "predict",
    "save",
    "without_residual",
]
