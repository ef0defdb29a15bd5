"""Show that the paper scale's fine-tuning trains, on a few real species at a reduced size.

It is a check of the path from images to a trained model, and no result about either paper.
"""

from dataclasses import replace

import numpy as np

from cbmlib.backbones import pretrained
from cbmlib.data import ConceptData, load
from cbmlib.interventions import intervention_curve
from cbmlib.measures import Sample
from cbmlib.runs.scales import SCALES_2, settings_for
from cbmlib.scoring import trivial_accuracies
from cbmlib.training import train

SPECIES, IMAGE_SIZE, EPOCHS, SEEDS = 8, 64, 20, (0, 1, 2)
MODEL, LINT_WEIGHT = "hybrid-cbm", 5


def few_species(data: ConceptData) -> ConceptData:
    kept = np.linspace(0, len(data.class_names) - 1, SPECIES).astype(int)
    chosen = {name: split[np.isin(split.y, kept)] for name, split in data.splits.items()}
    splits = {name: replace(s, y=np.searchsorted(kept, s.y)) for name, s in chosen.items()}
    return replace(data, splits=splits, class_names=[data.class_names[index] for index in kept])


def main() -> None:
    scale, data = SCALES_2["paper"], few_species(load("cub-incomplete"))
    settings = settings_for(scale, data.origin, MODEL).changed(
        image_size=IMAGE_SIZE, epochs=EPOCHS, lint_weight=LINT_WEIGHT
    )
    start = next(pretrained(scale.backbone, None).parameters())
    before, after, moved = [], [], []
    for seed in SEEDS:
        model = train(MODEL, data, settings, seed=seed)
        points = intervention_curve(model, data).points
        before.append(points[0].values)
        after.append(points[-1].values)
        moved.append((next(model.backbone.parameters()).cpu() - start).norm() / start.norm())
    majority = trivial_accuracies(data["train"], data["test"])["majority"]["task_accuracy"]
    print(f"{SPECIES} species of {data.title}; {IMAGE_SIZE} px, {EPOCHS} epochs, seeds {SEEDS}")
    print(f"{len(data['train'])} training and {len(data['test'])} test images")
    print("majority answer:   ", majority)
    print("task accuracy:     ", Sample(np.vstack(before)))
    print("after intervening: ", Sample(np.vstack(after)))
    print("the first convolution moved by", ", ".join(f"{share:.1%}" for share in moved))


if __name__ == "__main__":
    main()
