"""Should DINOv2 replace ResNet-18 as the default for a user's images?

Run `python -m tools.default_backbone`, which writes results/tuning_backbones.csv. It needs
CUB, the NIH X-rays and WBCAtt in the data folder, and scores no test row.

The rule was fixed before the first run. DINOv2 becomes the default only if, on each dataset,

1. a CEM's validation accuracy is higher on its features: the 95% interval of the paired
   difference lies above 0, with the search that a user gets, and
2. its features take at most three times the CPU time.

Both networks come from timm, so a plain install has them. DINOv2 reads 140 pixels, the most at
which the network alone took under three times as long as ResNet-18 at its own 224.
"""

import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from cbmlib.data import ConceptData, load
from cbmlib.data.backbone import Backbone
from cbmlib.data.wbcatt import GRANULES, attributes_of
from cbmlib.features import frozen
from cbmlib.measures import Sample
from cbmlib.models import predict
from cbmlib.scoring import trivial_accuracies
from cbmlib.tuning import tune

TABLE = Path(__file__).parent.parent / "results" / "tuning_backbones.csv"
RESNET = Backbone("resnet18.a1_in1k", size=224)
DINOV2 = Backbone("vit_small_patch14_dinov2.lvd142m", size=140)
SEEDS = 3
MAX_ROWS = 1500
MAX_TIME_RATIO = 3


def blood_cells() -> ConceptData:
    """Return WBCAtt without its granules, whose attributes would all but fix the class.

    The recorded table has a concept for each state, also where an attribute has only two.
    """
    cells = load("wbcatt")
    splits = {}
    for name, rows in cells.splits.items():
        concepts = pd.get_dummies(attributes_of(rows).drop(columns=GRANULES), prefix_sep="=")
        splits[name] = replace(rows, c=concepts.to_numpy())
    groups: dict[str, list[int]] = {}
    for column, concept in enumerate(concepts):
        groups.setdefault(concept.partition("=")[0], []).append(column)
    return ConceptData(
        "wbcatt-incomplete", splits, list(concepts), cells.class_names, groups, cells.description
    )


def without_test_rows(data: ConceptData) -> ConceptData:
    """Cap the rows, and drop the test split."""
    data = data.subsample(MAX_ROWS)
    splits = {"train": data["train"], "val": data["val"], "test": data["val"][:1]}
    return replace(data, splits=splits)


def accuracy_and_seconds(data: ConceptData, backbone: Backbone) -> tuple[Sample, float]:
    """Return a CEM's validation accuracy on the backbone's features, and their CPU time."""
    frozen(replace(data.subsample(1), backbone=backbone), "cpu")  # downloads and imports
    start = time.process_time()
    features = frozen(replace(data, backbone=backbone), "cpu")
    seconds = time.process_time() - start
    val = features["val"]
    models = tune("cem", features, seeds=SEEDS, device="cpu")
    is_right = [predict(model, val.x).labels == val.y for model in models]
    return Sample(np.array(is_right), val.groups), seconds


def compare(data: ConceptData) -> pd.DataFrame:
    """Score both backbones on one dataset, and say whether DINOv2 meets the rule there."""
    resnet, resnet_seconds = accuracy_and_seconds(data, RESNET)
    dinov2, dinov2_seconds = accuracy_and_seconds(data, DINOV2)
    difference = dinov2 - resnet
    majority = trivial_accuracies(data["train"], data["val"])["majority"]["task_accuracy"]
    meets_rule = difference.interval[0] > 0 and dinov2_seconds <= MAX_TIME_RATIO * resnet_seconds
    cases = [
        (f"{RESNET.name} at {RESNET.size} px", resnet, resnet_seconds, None),
        (f"{DINOV2.name} at {DINOV2.size} px", dinov2, dinov2_seconds, None),
        ("difference", difference, None, meets_rule),
        ("majority", majority, None, None),
    ]
    table = pd.DataFrame(
        [
            (data.name, case, accuracy.mean, *accuracy.interval, seconds, verdict)
            for case, accuracy, seconds, verdict in cases
        ],
        columns=[
            "dataset", "case", "validation_accuracy", "low", "high", "cpu_seconds", "meets_rule",
        ],
    )  # fmt: skip
    rows = {"training_rows": len(data["train"]), "validation_rows": len(data["val"])}
    return table.assign(seeds=SEEDS, **rows, data=data.title)


def main() -> None:
    birds = load("cub-incomplete")
    tables = []
    with tempfile.TemporaryDirectory() as empty_cache:  # cached features would take no time
        os.environ["CBMLIB_CACHE"] = empty_cache
        for data in (load("nih"), birds, blood_cells()):
            tables.append(compare(without_test_rows(data)))
            print(tables[-1].to_string(index=False), flush=True)
    pd.concat(tables).assign(format_version=1).to_csv(TABLE, index=False, float_format="%.4f")


if __name__ == "__main__":
    main()
