"""Input to `Code` to class logits, for every model."""

from cbmlib.models.inference import Prediction, contributions, effects, predict
from cbmlib.models.model import Bottleneck, Code, ConceptModel
from cbmlib.models.recipes import RECIPES, Recipe
from cbmlib.models.residual import Decomposition, decompose, without_residual
from cbmlib.models.settings import Settings
from cbmlib.models.stages import Stage
from cbmlib.models.storage import load, save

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
