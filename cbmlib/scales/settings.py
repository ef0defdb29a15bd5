"""The settings with which each paper trains each built-in dataset.

A dataset's `origin` says which of them it is. `train` and `tune` never read it.
"""

import json
from pathlib import Path
from typing import Any

from cbmlib.data import ConceptData
from cbmlib.data.synthetic import GENERATORS
from cbmlib.models import Settings
from cbmlib.models.recipes import lineage
from cbmlib.models.settings import PAPERS
from cbmlib.scales.scale import AUTHORS_RECIPE, SCALES, Scale

CHOSEN_FILE = Path(__file__).with_name("chosen.json")  # written by `make tune`
CHOSEN_FILE_2 = CHOSEN_FILE.with_name("chosen_paper2.json")  # likewise

_PAPERS = PAPERS.changed(standardise="floored")
# CEM's own set-up for the synthetic sets, on which Table 1 builds.
_SYNTHETIC = _PAPERS.changed(
    hidden=(128, 128),
    standardise=False,
    embedding_size=128,
    learning_rate=0.01,
    weight_decay=0,
    batch_size=256,
)
# Section A.9. Findings are so rare that accuracy cannot tell two X-ray models apart.
_XRAY = _PAPERS.changed(concept_weight=5, monitor="loss")
PUBLISHED = {  # by a dataset's `origin`
    **dict.fromkeys(GENERATORS, _SYNTHETIC),
    "mnist": _PAPERS.changed(head="prototype", concept_weight=1),
    "cub": _PAPERS.changed(concept_weight=5),
    "nih": _XRAY,
    "chexpert": _XRAY,
    # Neither paper uses CEBaB, so these are our own.
    "cebab": _PAPERS.changed(hidden=(128,), dropout=0.1, concept_weight=5),
}

COMPLETE_CONCEPT_WEIGHT = 5  # the second paper's author's; it is 1 on incomplete concepts
# What takes the place of that author's recipe in our tuned settings,
# beside the choices of `make tune`.
TUNED_RECIPE = {
    **{name: getattr(PAPERS, name) for name in (*AUTHORS_RECIPE, "concept_weight")},
    "epochs": 150,
    "patience": 25,
}


def settings_for(scale: Scale, data: ConceptData, recipe: str) -> Settings:
    """Return a model's main settings: the paper's values, then our choices, then the budget.

    For data that no paper uses, every setting is left open.
    """
    if data.origin not in PUBLISHED:
        return Settings()
    if scale.paper == "both":
        budget = scale.budgets.get(data.origin, _budget(scale, data))
        return _both_papers(data, recipe).changed(**budget)
    if scale.paper == 2 and data.origin not in GENERATORS:
        return _second_paper(scale, data, recipe)
    return _first_paper(scale, data, recipe)


def _budget(scale: Scale, data: ConceptData) -> dict[str, Any]:
    """Return the scale's settings for this kind of data, such as its number of epochs."""
    return scale.synthetic_training if data.origin in GENERATORS else scale.image_training


def _first_paper(scale: Scale, data: ConceptData, recipe: str) -> Settings:
    """Return the published settings, with our tuned values for those that the paper leaves open."""
    budget = _budget(scale, data)
    if data.origin in GENERATORS and recipe == "static-cem-bl":
        # The most accurate epoch would be the least compressed, which would undo a large beta.
        budget = {"epochs": scale.beta_sweep_epochs, "monitor": "last"}
    tuned_on = "nih" if data.origin == "chexpert" else data.origin
    tuned = json.loads(CHOSEN_FILE.read_text()).get(tuned_on, {}).get(recipe, {})
    return PUBLISHED[data.origin].changed(**tuned | budget)


def _second_paper(scale: Scale, data: ConceptData, recipe: str) -> Settings:
    """Return the second paper's settings, whose concept loss weighs more on complete concepts."""
    concept_weight = 1 if data.withheld else COMPLETE_CONCEPT_WEIGHT
    settings = published_2(recipe).changed(**scale.image_training, concept_weight=concept_weight)
    if scale.fine_tunes:
        return settings.changed(backbone=scale.backbone, image_size=scale.image_size)
    return settings


def _both_papers(data: ConceptData, recipe: str) -> Settings:
    """Return the settings from which the scorecard's models start on this dataset.

    They are those of the paper that uses the dataset, with a few changes that all models share.
    """
    if data.origin in GENERATORS:
        return _SYNTHETIC.changed(embedding_size=16)
    if data.origin == "cub":  # a species has one pattern of concepts, so one prototype is enough
        return published_2(recipe).changed(dropout=0.2, prototypes=1)
    if data.origin == "cebab":
        return PUBLISHED["cebab"]
    return PUBLISHED[data.origin].changed(dropout=0.2, standardise=False, head="linear")


def published_2(recipe: str) -> Settings:
    """Return the second paper's Appendix B.2, with the concept loss of the code behind it."""
    settings = _PAPERS.changed(weigh_by_rarity=True, standardise=False)
    return settings.changed(use_randint=True, randint=0.5) if recipe == "probcbm" else settings


def tuned_2(recipe: str) -> dict[str, Any]:
    """Return our settings for frozen features, as changes to the author's recipe."""
    chosen = json.loads(CHOSEN_FILE_2.read_text())
    # A model that starts from another takes its rate, and so is built from that very model.
    return TUNED_RECIPE | chosen["all models"] | chosen["models"].get(lineage(recipe)[0], {})


def is_smoke_run(scale: Scale, data: ConceptData, recipe: str) -> bool:
    """Say whether a run has stand-in data, or is cut short of the standard one."""
    if not scale.stand_ins or data.origin not in PUBLISHED:
        return False
    if data.origin not in GENERATORS:
        return True
    return settings_for(scale, data, recipe) != settings_for(SCALES["standard"], data, recipe)


def recipe_name(scale: Scale, origin: str) -> str:
    """Return what claims.csv calls the settings that `settings_for` gives."""
    if scale.paper == "both":
        return "the scorecard's search"
    if origin in GENERATORS:
        return "CEM's synthetic set-up"
    if origin not in PUBLISHED or scale.stand_ins:
        return "not a paper's"
    if scale.paper == 1:
        return "the paper's, tuned where it is silent"
    return "the author's, " + ("fine-tuned" if scale.fine_tunes else "on frozen features")
