"""How often is an input of an unseen class marked as unlike the training data?

Run `python -m tools.held_out_class`, which writes results/held_out_class.csv. It needs WBCAtt in
the data folder.

Each class of blood cell in turn is left out of the training and validation rows. The test rows of
that class should then be marked, and the others should not. The baseline is the confidence of an
Independent CBM, which marks the rows that are less sure than 95% of the validation rows. Marking at
random would catch 5%, with an AUC of 0.5. The novelty reads frozen features, so seeds change only
the baseline. Its design was chosen on validation rows.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import softmax

from cbmlib.data import ConceptData, load
from cbmlib.features import extract
from cbmlib.measures import Sample
from cbmlib.models import ConceptModel, Settings, predict
from cbmlib.novelty import ONE_IN, fit_novelty
from cbmlib.scoring import auc_by_row
from cbmlib.training import train

TABLE = Path(__file__).parent.parent / "results" / "held_out_class.csv"
BACKBONE = "resnet18.tv_in1k"
IMAGE_SIZE = 160
SEEDS = 3
SETTINGS = Settings(epochs=30, batch_size=256, learning_rate=0.005)
ByRow = dict[tuple[str, str], np.ndarray]  # a value for each test row, by method and metric


def without_class(cells: ConceptData, label: int) -> ConceptData:
    """Return the dataset without the class `label`, and with the others numbered anew."""
    kept = {name: rows[rows.y != label] for name, rows in cells.splits.items()}
    splits = {name: replace(rows, y=rows.y - (rows.y > label)) for name, rows in kept.items()}
    names = [name for index, name in enumerate(cells.class_names) if index != label]
    return replace(cells, splits=splits, class_names=names)


def doubt(model: ConceptModel, x: np.ndarray) -> np.ndarray:
    """Return 1 less the likeliest class's probability."""
    return 1 - softmax(predict(model, x).logits.astype(float), axis=1).max(1)


def share_by_row(holds: np.ndarray, is_counted: np.ndarray) -> np.ndarray:
    """Return the share of the counted rows in which `holds` is true, plus each row's influence."""
    share = holds[is_counted].mean()
    return share + (holds - share) * is_counted / is_counted.mean()


def measured(cells: ConceptData, label: int, seed: int) -> ByRow:
    """Train without the class `label`, and score both ways of marking on all test rows."""
    seen = without_class(cells, label)
    model = train("independent-cbm", seen, SETTINGS, seed=seed, device="cpu")
    x = cells["test"].features
    is_held_out = cells["test"].y == label
    most_doubt = np.quantile(doubt(model, seen["val"].features), 1 - 1 / ONE_IN)
    methods = {  # above 1 is marked
        "novelty": fit_novelty(model, seen).scores(model, x),
        "confidence": doubt(model, x) / most_doubt,
    }
    labels = predict(model, x).labels
    is_right = labels + (labels >= label) == cells["test"].y
    by_row = {("model", "ordinary_accuracy"): share_by_row(is_right, ~is_held_out)}
    for method, scores in methods.items():
        by_row[method, "held_out_marked"] = share_by_row(scores > 1, is_held_out)
        by_row[method, "ordinary_marked"] = share_by_row(scores > 1, ~is_held_out)
        by_row[method, "auc"] = auc_by_row(is_held_out[:, None], scores[:, None])
    return by_row


def main() -> None:
    cells = extract(load("wbcatt"), BACKBONE, IMAGE_SIZE, device="cpu")
    labels = range(len(cells.class_names))
    runs = [[measured(cells, label, seed) for seed in range(SEEDS)] for label in labels]
    lines = []
    for key in runs[0][0]:
        values = np.array([[run[key] for run in by_seed] for by_seed in runs])
        by_class = dict(zip(cells.class_names, values, strict=True)) | {"mean": values.mean(0)}
        for name, by_seed_and_row in by_class.items():
            sample = Sample(by_seed_and_row)
            lines.append((name, *key, sample.mean, *np.clip(sample.interval, 0, 1)))
    table = pd.DataFrame(lines, columns=["held_out", "method", "metric", "estimate", "low", "high"])
    table = table.assign(
        seeds=SEEDS,
        test_rows=len(cells["test"]),
        data=f"WBCAtt, {BACKBONE} at {IMAGE_SIZE} px",
        format_version=1,
    )
    table.to_csv(TABLE, index=False, float_format="%.4f")
    print(table.iloc[:, :6].round(3).to_string(index=False))


if __name__ == "__main__":
    main()
