"""The scales: which data each one reads, and how long it trains on it."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from cbmlib.backbones import TORCHVISION_RESNET18, TORCHVISION_RESNET50
from cbmlib.data import ConceptData, keep_groups, load
from cbmlib.data.base import Raw
from cbmlib.data.catalog import SOURCES
from cbmlib.data.cub import INCOMPLETE_GROUPS
from cbmlib.data.synthetic import STAND_INS
from cbmlib.environment import data_folder, parse_cap, parse_scale
from cbmlib.errors import CbmlibError, require_known
from cbmlib.features import extract, frozen

XRAY_SOURCES = {"nih": "nih", "chexpert": "chexpert+mimic"}


@dataclass(frozen=True, kw_only=True)
class Scale:
    """One scale of one paper's experiments. `scale_of` picks it from the tables below."""

    name: str
    paper: int | str = 1
    seeds: int
    # Its data.
    stand_ins: bool = False  # generated data in place of real images
    backbone: str = TORCHVISION_RESNET50
    image_size: int = 224
    mnist_size: int
    fine_tunes: bool = False  # train the backbone on the images, with the paper's own settings
    xray_source: str  # what notebook 04 reads unless told otherwise
    # Its budgets, as changes to a paper's settings.
    synthetic_training: dict[str, Any]
    image_training: dict[str, Any]
    budgets: dict[str, dict[str, Any]] = field(default_factory=dict)  # of particular datasets
    # Its sweeps.
    beta_sweep_epochs: int = 100
    betas: tuple[float, ...] = (0, 0.25, 1, 8, 64)
    concept_weights: tuple[float, ...] = (0.1, 1, 5, 25)
    embedding_sizes: tuple[int, ...] = (2, 8, 16, 64)
    group_counts: tuple[int, ...] = (1, 2, 4, 7, 14, 28)
    lint_weights: tuple[float, ...] = (0, 1, 5, 10)
    # The scorecard's search and measurements.
    tried_rates: tuple[float, ...] = (0.001, 0.003, 0.01)
    tried_weights: tuple[float, ...] = (1, 10)
    information_seeds: int = 3  # the first few; an estimate costs more than a training
    # What a notebook's parameters change.
    max_steps: int | None = None
    max_rows: int | None = None
    is_capped: bool = False
    weights: Path | None = None

    @property
    def label(self) -> str:
        """What figures and tables call it."""
        return f"capped {self.name}" if self.is_capped else self.name

    @property
    def is_small(self) -> bool:
        """Whether a run is only meant to show that the code works."""
        return self.stand_ins or self.is_capped

    def read(self, name: str) -> ConceptData:
        """Return a built-in dataset, or its stand-in, with its images."""
        if name == "cub-incomplete":
            return keep_groups(self.read("cub"), INCOMPLETE_GROUPS)
        data = STAND_INS[name]() if self._stands_in_for(name) else load(name)
        if self.max_rows is None:
            return data
        description = f"{data.description}, at most {self.max_rows} rows a split"
        return replace(data.subsample(self.max_rows), description=description)

    def features(
        self, data: ConceptData, device: torch.device, last_block: bool = False
    ) -> ConceptData:
        """Return the data with frozen features in place of images, unless this scale fine-tunes.

        With `last_block`, the features are the activations before the backbone's last block.
        """
        if self.fine_tunes or not any(isinstance(split.x, Raw) for split in data.splits.values()):
            return data
        if data.backbone:  # a user's table has named its own
            return frozen(data, device, last_block)
        size = self.mnist_size if data.origin == "mnist" else self.image_size
        if self.paper != 1 and not self.stand_ins:  # a departure from both papers
            part = "ResNet-18's last block fine-tuned" if last_block else "frozen ResNet-18"
            data = replace(data, description=f"{data.title}, {part}")
        return extract(
            data, self.backbone, size, weights=self.weights, device=device, last_block=last_block
        )

    def xrays(self, source: str | None = None) -> str:
        """Name the dataset of X-rays: NIH with its AP views as a shift, or CheXpert with MIMIC."""
        return XRAY_SOURCES[require_known("source", source or self.xray_source, XRAY_SOURCES)]

    def absent(self, name: str) -> list[str]:
        """List the real datasets that `read` would look for and not find."""
        if self._stands_in_for(name):
            return []
        return [part for part in name.split("+") if not SOURCES[part].find(data_folder())]

    def _stands_in_for(self, name: str) -> bool:
        """Say whether generated data takes the place of the dataset `name`."""
        return self.stand_ins and name in STAND_INS


_STOP_EARLY = {"epochs": 500, "patience": 30}

SCALES = {
    "quick": Scale(
        name="quick",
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
        name="standard",
        seeds=5,
        mnist_size=112,
        xray_source="nih",
        synthetic_training=_STOP_EARLY,
        image_training={"epochs": 60, "patience": 10},
    ),
    "paper": Scale(
        name="paper",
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

_SECOND_PAPER: dict[str, Any] = {"paper": 2, "backbone": TORCHVISION_RESNET18}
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
        SCALES["standard"], **_SECOND_PAPER, image_training=AUTHORS_RECIPE | {"samples": 5}
    ),
    "paper": replace(
        SCALES["paper"],
        **_SECOND_PAPER,
        image_size=299,
        fine_tunes=True,
        image_training=AUTHORS_RECIPE,
    ),
}

# The scorecard of both papers' models. Its thousands of runs are all on frozen features.
_BOTH_PAPERS: dict[str, Any] = {"paper": "both", "backbone": TORCHVISION_RESNET18}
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
        **_BOTH_PAPERS,
        synthetic_training=_BRIEF,
        image_training=_BRIEF,
        budgets={  # these have the most rows
            "mnist": _BRIEF | {"epochs": 20, "patience": 4},
            "cebab": _BRIEF | {"epochs": 30, "patience": 5},
        },
    ),
    "paper": replace(
        SCALES["paper"],
        **_BOTH_PAPERS,
        synthetic_training=_STOP_EARLY,
        tried_rates=(0.0003, 0.001, 0.003, 0.01),
        tried_weights=(1, 5, 10),
        information_seeds=5,
    ),
}
BY_PAPER: dict[int | str, dict[str, Scale]] = {1: SCALES, 2: SCALES_2, "both": SCALES_BOTH}


def scale_of(
    name: str | None = None,
    paper: int | str = 1,
    *,
    max_steps: int | str | None = None,
    max_rows: int | str | None = None,
    image_size: int | str | None = None,
    weights: str | Path | None = None,
) -> Scale:
    """Return the scale that a notebook's parameters ask for.

    Parameters
    ----------
    name : {"quick", "standard", "paper"}, optional
        The default is `CBMLIB_SCALE`, or else quick.
    paper : {1, 2, "both"}
        Whose backbone and settings to use.
    max_steps, max_rows, image_size : int, optional
        Caps on each stage, split and image. A capped run gives no verdict.
    weights : path, optional
        A state dict of the backbone, in place of the download.

    Examples
    --------
    >>> scale_of("standard", paper=2, max_steps=5).label
    'capped standard'
    """
    if paper not in tuple(BY_PAPER):
        raise CbmlibError(f"paper must be 1 or 2, or 'both', not {paper!r}.")
    file = None if weights is None else Path(str(weights)).expanduser().resolve()
    if file and not file.is_file():
        raise CbmlibError(f"There is no file {weights}. Give the weights as a state dict's path.")
    scale = BY_PAPER[paper][parse_scale(name)]
    return replace(
        scale,
        max_steps=parse_cap("max_steps", max_steps),
        max_rows=parse_cap("max_rows", max_rows),
        image_size=parse_cap("image_size", image_size) or scale.image_size,
        is_capped=bool(max_steps or max_rows or image_size),
        weights=file,
    )
