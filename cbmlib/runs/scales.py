"""What each scale sets: its data, and the settings of each built-in dataset.

No other code asks which scale it is.
"""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from cbmlib.backbones import TORCHVISION_RESNET18, TORCHVISION_RESNET50
from cbmlib.data import ConceptData, keep_groups, load
from cbmlib.data.base import CUB_INCOMPLETE, Raw
from cbmlib.data.catalog import SOURCES
from cbmlib.data.synthetic import GENERATORS, STAND_INS
from cbmlib.environment import data_folder
from cbmlib.errors import require_known
from cbmlib.features import extract, frozen
from cbmlib.models import Settings
from cbmlib.models.recipes import lineage

CHOSEN_FILE = Path(__file__).with_name("chosen.json")  # written by `make tune`
CHOSEN_FILE_2 = CHOSEN_FILE.with_name("chosen_paper2.json")  # likewise
XRAY_SOURCES = {"nih": "nih", "chexpert": "chexpert+mimic"}


@dataclass(frozen=True, kw_only=True)
class Scale:
    paper: int | str = 1
    seeds: int
    stand_ins: bool = False  # generated data in place of real images
    backbone: str = TORCHVISION_RESNET50
    image_size: int = 224
    fine_tunes: bool = False  # train the backbone on the images, with the paper's own settings
    mnist_size: int
    xray_source: str  # what notebook 04 reads unless told otherwise
    synthetic_training: dict[str, Any]
    image_training: dict[str, Any]
    beta_sweep_epochs: int = 100
    betas: tuple[float, ...] = (0, 0.25, 1, 8, 64)
    concept_weights: tuple[float, ...] = (0.1, 1, 5, 25)
    embedding_sizes: tuple[int, ...] = (2, 8, 16, 64)
    group_counts: tuple[int, ...] = (1, 2, 4, 7, 14, 28)
    lint_weights: tuple[float, ...] = (0, 1, 5, 10)
    # The scorecard's.
    budgets: dict[str, dict[str, Any]] = field(default_factory=dict)  # in place of image_training
    tried_rates: tuple[float, ...] = (0.001, 0.003, 0.01)
    tried_weights: tuple[float, ...] = (1, 10)
    information_seeds: int = 3  # the first few; an estimate costs more than a training


_STOP_EARLY = {"epochs": 500, "patience": 30}

SCALES = {
    "quick": Scale(
        seeds=3,
        stand_ins=True,
        backbone="pixels",
        image_size=16,
        mnist_size=16,
        xray_source="nih",
        synthetic_training=_STOP_EARLY,  # as at the standard scale, so Table 1 gets its verdicts
        image_training={"epochs": 6, "learning_rate": 0.01, "samples": 5, "batch_size": 128},
        beta_sweep_epochs=5,
        betas=(0, 0.25, 64),
        concept_weights=(0.1, 5),
        embedding_sizes=(2, 16),
    ),
    "standard": Scale(
        seeds=5,
        mnist_size=112,
        xray_source="nih",
        synthetic_training=_STOP_EARLY,
        image_training={"epochs": 60, "patience": 10},
    ),
    "paper": Scale(
        seeds=5,
        mnist_size=224,
        xray_source="chexpert",
        synthetic_training={"epochs": 500, "patience": 500},
        image_training={"epochs": 300, "patience": 30},
        beta_sweep_epochs=500,
    ),
}


# The second paper's recipe, from its author's public configurations.
AUTHORS_RECIPE = {
    "optimiser": "sgd",
    "learning_rate": 0.01,
    "weight_decay": 4e-6,
    "batch_size": 64,
    "epochs": 100,
    "patience": 15,
    "monitor": "loss",  # with L_int
}
COMPLETE_CONCEPT_WEIGHT = 5  # likewise; it is 1 on incomplete concepts
# What takes its place in our tuned settings, beside the choices of `make tune`.
TUNED_RECIPE = {
    **{name: getattr(Settings(), name) for name in (*AUTHORS_RECIPE, "concept_weight")},
    "epochs": 150,
    "patience": 25,
}
# Fine-tuning the last block alone, at a size and with the seeds that two cores can bear.
BLOCK_IMAGE_SIZE, BLOCK_SEEDS = 128, 3

_SECOND: dict[str, Any] = {"paper": 2, "backbone": TORCHVISION_RESNET18}
SCALES_2 = {
    "quick": replace(
        SCALES["quick"],
        paper=2,
        seeds=1,  # no run here can earn a verdict
        image_training={"epochs": 12, "learning_rate": 0.02, "samples": 2, "dropout": 0.2},
        synthetic_training={"epochs": 5},
        group_counts=(1, 7, 28),
    ),
    "standard": replace(
        SCALES["standard"], **_SECOND, image_training=AUTHORS_RECIPE | {"samples": 5}
    ),
    "paper": replace(
        SCALES["paper"], **_SECOND, image_size=299, fine_tunes=True, image_training=AUTHORS_RECIPE
    ),
}

# The scorecard of both papers' models. Its thousands of runs are all on frozen features.
_BOTH: dict[str, Any] = {"paper": "both", "backbone": TORCHVISION_RESNET18}
_BRIEF = {"epochs": 60, "patience": 10, "samples": 5}
SCALES_BOTH = {
    "quick": replace(
        SCALES["quick"],
        paper="both",
        seeds=1,
        image_training={"epochs": 3, "samples": 2},
        synthetic_training={"epochs": 3, "samples": 2},
        tried_rates=(0.03,),
        tried_weights=(1,),
    ),
    "standard": replace(
        SCALES["standard"],
        **_BOTH,
        synthetic_training=_BRIEF,
        image_training=_BRIEF,
        budgets={  # these have the most rows
            "mnist": _BRIEF | {"epochs": 20, "patience": 4},
            "cebab": _BRIEF | {"epochs": 30, "patience": 5},
        },
    ),
    "paper": replace(
        SCALES["paper"],
        **_BOTH,
        synthetic_training=_STOP_EARLY,
        tried_rates=(0.0003, 0.001, 0.003, 0.01),
        tried_weights=(1, 5, 10),
        information_seeds=5,
    ),
}
BY_PAPER: dict[int | str, dict[str, Scale]] = {1: SCALES, 2: SCALES_2, "both": SCALES_BOTH}

# CEM's own set-up for the synthetic sets, on which Table 1 builds.
_SYNTHETIC = Settings(
    hidden=(128, 128),
    standardise=False,
    embedding_size=128,
    learning_rate=0.01,
    weight_decay=0,
    batch_size=256,
)
# Section A.9. Findings are so rare that accuracy cannot tell two X-ray models apart.
_XRAY = Settings(concept_weight=5, monitor="loss")
PUBLISHED = {  # by a dataset's `origin`
    **dict.fromkeys(GENERATORS, _SYNTHETIC),
    "mnist": Settings(head="prototype", concept_weight=1),
    "cub": Settings(concept_weight=5),
    "nih": _XRAY,
    "chexpert": _XRAY,
    "cebab": Settings(hidden=(128,), dropout=0.1, concept_weight=5),  # ours: neither paper uses it
}


def published_2(model: str) -> Settings:
    """Appendix B.2 of the second paper, and the concept loss of the code that it builds on."""
    own = {"use_randint": True, "randint": 0.5} if model == "probcbm" else {}
    return Settings(weigh_by_rarity=True, standardise=False).changed(**own)


def is_smoke_run(scale: Scale, origin: str, model: str) -> bool:
    """Whether this run has stand-in data, or is cut short of the standard one."""
    if not scale.stand_ins or origin not in PUBLISHED:
        return False
    standard = settings_for(SCALES["standard"], origin, model)
    return origin not in GENERATORS or settings_for(scale, origin, model) != standard


def settings_for(scale: Scale, origin: str, model: str, is_complete: bool = False) -> Settings:
    """A model's main configuration: the paper's values, our choices, then the scale's budget.

    `origin` is the dataset's. One that no paper uses gets the settings that were tuned on CUB,
    unless it is fine-tuned on, and never a smoke run's budget.
    """
    if origin not in PUBLISHED and not scale.fine_tunes:
        return published_2(model).changed(**tuned_2(model), samples=5)
    budget = scale.synthetic_training if origin in GENERATORS else scale.image_training
    if scale.paper == "both":
        return _for_both(origin, model).changed(**scale.budgets.get(origin, budget))
    if origin in GENERATORS and model == "static-cem-bl":
        # The most accurate epoch would be the least compressed, which would undo a large beta.
        budget = {"epochs": scale.beta_sweep_epochs, "monitor": "last"}
    if scale.paper == 2 and origin not in GENERATORS:
        network = {"backbone": scale.backbone, "image_size": scale.image_size}
        weight = COMPLETE_CONCEPT_WEIGHT if is_complete else 1
        own = budget | network if scale.fine_tunes else budget
        return published_2(model).changed(**own, concept_weight=weight)
    tuned_on = "nih" if origin == "chexpert" else origin
    chosen = json.loads(CHOSEN_FILE.read_text()).get(tuned_on, {}).get(model, {})
    return PUBLISHED[origin].changed(**{**chosen, **budget})


def _for_both(origin: str, model: str) -> Settings:
    """One set of settings for all models: that of the paper which uses the dataset."""
    if origin in GENERATORS:
        return _SYNTHETIC.changed(embedding_size=16)
    if origin == "cub":  # a species has one pattern of concepts, so more prototypes only repeat it
        return published_2(model).changed(dropout=0.2, prototypes=1)
    if origin == "cebab":
        return PUBLISHED[origin]
    return PUBLISHED[origin].changed(dropout=0.2, standardise=False, head="linear")


def tuned_2(model: str) -> dict[str, Any]:
    """Our settings for frozen features, as changes to the author's recipe."""
    chosen = json.loads(CHOSEN_FILE_2.read_text())
    # A model that starts from another takes its rate, and so is built from that very model.
    return TUNED_RECIPE | chosen["all models"] | chosen["models"].get(lineage(model)[0], {})


def recipe_name(scale: Scale, origin: str) -> str:
    """What claims.csv calls the settings that `settings_for` gives."""
    if scale.paper == "both":
        return "the scorecard's search"
    if origin in GENERATORS:
        return "CEM's synthetic set-up"
    if origin not in PUBLISHED or scale.stand_ins:
        return "not a paper's"
    if scale.paper == 1:
        return "the paper's, tuned where it is silent"
    return "the author's, " + ("fine-tuned" if scale.fine_tunes else "on frozen features")


def xray_dataset(source: str | None, scale: Scale) -> str:
    return XRAY_SOURCES[require_known("source", source or scale.xray_source, XRAY_SOURCES)]


def _is_replaced(name: str, scale: Scale) -> bool:
    return scale.stand_ins and name in STAND_INS


def absent(name: str, scale: Scale) -> list[str]:
    """The real datasets that `read` would look for and not find."""
    if _is_replaced(name, scale):
        return []
    return [part for part in name.split("+") if not SOURCES[part].find(data_folder())]


def read(name: str, scale: Scale, max_rows: int | None = None) -> ConceptData:
    if name == "cub-incomplete":
        complete, groups, seed = CUB_INCOMPLETE
        return keep_groups(read(complete, scale, max_rows), groups, seed)
    data = STAND_INS[name]() if _is_replaced(name, scale) else load(name)
    if max_rows is None:
        return data
    description = f"{data.description}, at most {max_rows} rows a split"
    return replace(data.subsample(max_rows), description=description)


def as_features(
    data: ConceptData,
    scale: Scale,
    weights: str | Path | None,
    device: torch.device,
    last_block: bool = False,
) -> ConceptData:
    if scale.fine_tunes or not any(isinstance(split.x, Raw) for split in data.splits.values()):
        return data
    if data.backbone:  # a user's table has named its own
        return frozen(data, device, last_block)
    size = scale.mnist_size if data.origin == "mnist" else scale.image_size
    if scale.paper != 1 and not scale.stand_ins:  # a departure from both papers
        part = "ResNet-18's last block fine-tuned" if last_block else "frozen ResNet-18"
        data = replace(data, description=f"{data.title}, {part}")
    return extract(
        data, scale.backbone, size, weights=weights, device=device, last_block=last_block
    )
