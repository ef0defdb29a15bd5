"""The second paper's Figure 6 and section 6.2, fine-tuned end to end.

The models and their settings are those of notebooks 07 and 08 at the paper scale.
"""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cbmlib import cache
from cbmlib.data import ConceptData
from cbmlib.device import provenance
from cbmlib.interventions import intervention_curve
from cbmlib.measures import Estimate, Sample, top_overlap
from cbmlib.models import Settings, load, predict, save
from cbmlib.models.recipes import recipe_of
from cbmlib.models.settings import LINT
from cbmlib.scoring import accuracies, auc_by_row, trivial_accuracies, trivial_metric
from cbmlib.training import train
from cbmlib.training.keys import data_key, rows_key, run_key
from tools.notebook_cells import settings_in

SEEDS = (0, 1, 2)
METRICS = (
    *("task_accuracy", "concept_auc", "rounded_concept_auc"),
    *("intervened_accuracy", "intervention_auc"),
)

Scores = dict[str, np.ndarray]  # each metric by test row, and the head's weights


class Experiment:
    """The runs, and all that they share. `caps` change the settings, to shorten a rehearsal."""

    def __init__(
        self, data: ConceptData, weights: Path | None, device: torch.device, caps: dict[str, Any]
    ) -> None:
        self.data = data
        self.data_key = data_key(data, weights)
        self.weights = weights
        self.device = device
        self.caps = caps

        figure_6 = settings_in("07", scale="paper")
        section_6_2 = settings_in("08", scale="paper")
        self.reference: str = section_6_2.REFERENCE
        self.compared_heads: list[str] = section_6_2.MODELS
        self.top: int = section_6_2.TOP
        self.settings: dict[str, Settings] = {
            self.reference: section_6_2.settings_of(data, self.reference).changed(**caps)
        }
        # Section 6.2 comes first, and each of Figure 6's other pairs is finished before the next.
        comparisons = [self.compared_heads]
        for recipe, weight in figure_6.PUBLISHED_LINT_WEIGHTS.items():
            settings = figure_6.settings_of(data, recipe).changed(**caps)
            self.settings[recipe] = settings.changed(lint_weight=0)
            self.settings[recipe + LINT] = settings.changed(lint_weight=weight)
            if recipe not in self.compared_heads:
                comparisons.append([recipe + LINT, recipe])
        self.runs = [(model, seed) for models in comparisons for seed in SEEDS for model in models]

    def scores(self, model: str, seed: int) -> Scores:
        """Return one run's scores from the cache, or else train it, from any checkpoint."""
        data = self.data
        recipe = recipe_of(model)
        settings = self.settings[model]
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
        rounded = predict(network, data["test"].x).concepts
        samples["rounded_concept_auc"] = Sample(auc_by_row(data["test"].c, rounded))
        head: Any = network.head
        scores = {metric: samples[metric].values for metric in METRICS if metric in samples}
        scores["head"] = head.weight.numpy(force=True)
        cache.write(path, scores, provenance(self.device, seed))
        model_file.unlink()
        return scores


def summary(experiment: Experiment, runs: dict[str, dict[int, Scores]]) -> Iterator[dict[str, Any]]:
    """Yield rows on the finished `runs`: each model's means, its gains from L_int, its overlap."""
    data = experiment.data
    majority = trivial_accuracies(data["train"], data["test"])["majority"]
    for model, by_seed in runs.items():
        without_lint = runs.get(recipe_of(model), {}) if model.endswith(LINT) else {}
        measured = next(iter(by_seed.values()))
        for metric in [metric for metric in METRICS if metric in measured]:
            values = {seed: scores[metric] for seed, scores in by_seed.items()}
            trivial = majority[trivial_metric(metric.removeprefix("rounded_"))].mean
            yield _row(model, metric, [*values.values()], trivial)
            paired_seeds = [seed for seed in values if seed in without_lint]
            if paired_seeds:
                gains = [values[seed] - without_lint[seed][metric] for seed in paired_seeds]
                yield _row(f"{model} minus without", metric, gains, 0)

        references = runs.get(experiment.reference, {})
        is_compared = model in experiment.compared_heads
        if is_compared and (overlaps := _overlaps(by_seed, references, experiment.top)):
            chance = experiment.top**2 / len(data.concept_names)  # for random concepts
            yield _row(model, f"top{experiment.top}_overlap", overlaps, chance)


def _overlaps(
    by_seed: dict[int, Scores], references: dict[int, Scores], top: int
) -> list[np.ndarray]:
    """Count the largest weights that each seed's head shares with the reference's next seed."""
    overlaps = []
    for seed, scores in by_seed.items():
        if reference := references.get((seed + 1) % len(SEEDS)):
            overlaps.append(top_overlap(scores["head"], reference["head"], top))
    return overlaps


def _row(case: str, metric: str, by_seed: list[np.ndarray], trivial: float) -> dict[str, Any]:
    """Return a row of gpu.csv, with the mean and the interval of the seeds' values."""
    numbers = asdict(Estimate.of(Sample(np.vstack(by_seed))))
    return {"case": case, "metric": metric, **numbers, "trivial": trivial, "seeds": len(by_seed)}
