"""The second paper's Figure 6 and section 6.2, fine-tuned end to end with its author's recipe."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cbmlib import cache
from cbmlib.data import ConceptData
from cbmlib.device import provenance
from cbmlib.interventions import intervention_curve
from cbmlib.measures import Estimate, Sample, top_overlap
from cbmlib.models import Settings, load, save
from cbmlib.models.recipes import recipe_of
from cbmlib.models.settings import LINT
from cbmlib.scales import scale_of, settings_for
from cbmlib.scoring import accuracies, trivial_accuracies, trivial_metric
from cbmlib.training import train
from cbmlib.training.keys import rows_key, run_key

REFERENCE = "independent-cbm"
SEEDS = (0, 1, 2)
# Each model with the paper's weight of L_int. Section 6.2 needs only the first comparison.
COMPARISONS = (
    {"hybrid-cbm+lint": 5, REFERENCE: 0, "hybrid-cbm": 0},
    {"cem-no-randint+lint": 5, "cem-no-randint": 0},
    {"logit-cbm+lint": 10, "logit-cbm": 0},
)
RUNS = [
    (model, weight, seed)
    for comparison in COMPARISONS
    for seed in SEEDS
    for model, weight in comparison.items()
]
METRICS = ("task_accuracy", "concept_auc", "intervened_accuracy", "intervention_auc")

Scores = dict[str, np.ndarray]  # each metric by test row, and the head's weights


@dataclass(frozen=True)
class Experiment:
    """What all the runs share. `caps` are changes to the settings that shorten a rehearsal."""

    data: ConceptData
    data_key: str
    weights: Path | None
    device: torch.device
    caps: dict[str, Any]

    def settings(self, recipe: str) -> Settings:
        """Return the author's settings for this recipe, without L_int."""
        return settings_for(scale_of("paper", paper=2), self.data, recipe).changed(**self.caps)

    def scores(self, model: str, lint_weight: float, seed: int) -> Scores:
        """Return one run's scores from the cache, or else train it, from any checkpoint."""
        data = self.data
        recipe = recipe_of(model)
        settings = self.settings(recipe).changed(lint_weight=lint_weight)
        key = run_key(recipe, self.data_key, settings, seed, self.device), rows_key([data["test"]])
        path = cache.entry_path("scores", f"fine-tuned-{cache.key_of(key)}")
        if entry := cache.read(path):
            return entry.arrays

        # The checkpoint goes when training ends, so the model is kept until it has its scores.
        model_file = cache.entry_path("models", path.stem)
        if not model_file.exists():
            trained = train(
                recipe, data, settings, seed=seed, device=self.device, weights=self.weights
            )
            save(trained, model_file)
        network = load(model_file, self.device)
        samples = accuracies(network, data, "test", with_concepts=True)
        samples["intervention_auc"] = intervention_curve(network, data).area
        head: Any = network.head
        scores = {metric: samples[metric].values for metric in METRICS if metric in samples}
        scores["head"] = head.weight.numpy(force=True)
        cache.write(path, scores, provenance(self.device, seed))
        model_file.unlink()
        return scores


def summary(data: ConceptData, runs: dict[str, dict[int, Scores]]) -> Iterator[dict[str, Any]]:
    """Yield rows on the finished `runs`: each model's means, its gains from L_int, its overlap."""
    majority = trivial_accuracies(data["train"], data["test"])["majority"]
    for model, by_seed in runs.items():
        without_lint = runs.get(recipe_of(model), {}) if model.endswith(LINT) else {}
        measured = next(iter(by_seed.values()))
        for metric in [metric for metric in METRICS if metric in measured]:
            values = {seed: scores[metric] for seed, scores in by_seed.items()}
            yield _row(model, metric, [*values.values()], majority[trivial_metric(metric)].mean)
            paired_seeds = [seed for seed in values if seed in without_lint]
            if paired_seeds:
                gains = [values[seed] - without_lint[seed][metric] for seed in paired_seeds]
                yield _row(f"{model} minus without", metric, gains, 0)

        if model.startswith(("hybrid", REFERENCE)) and (overlaps := _overlaps(model, runs)):
            chance = 25 / len(data.concept_names)  # of five random concepts
            yield _row(model, "top5_overlap", overlaps, chance)


def _overlaps(model: str, runs: dict[str, dict[int, Scores]]) -> list[np.ndarray]:
    """Count the largest weights that each seed's head shares with the Independent CBM's.

    The two have the same seed, but the Independent CBM is compared with its own next seed.
    """
    references = runs.get(REFERENCE, {})
    overlaps = []
    for seed, scores in runs[model].items():
        partner = (seed + 1) % len(SEEDS) if model == REFERENCE else seed
        if partner in references:
            overlaps.append(top_overlap(scores["head"], references[partner]["head"]))
    return overlaps


def _row(case: str, metric: str, by_seed: list[np.ndarray], trivial: float) -> dict[str, Any]:
    """Return a row of gpu.csv, with the mean and the interval of the seeds' values."""
    numbers = asdict(Estimate.of(Sample(np.vstack(by_seed))))
    return {"case": case, "metric": metric, **numbers, "trivial": trivial, "seeds": len(by_seed)}
