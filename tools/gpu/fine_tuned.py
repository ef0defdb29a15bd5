"""The second paper's Figure 6 and section 6.2, fine-tuned end to end with its author's recipe."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cbmlib import cache
from cbmlib.data import ConceptData
from cbmlib.device import provenance
from cbmlib.interventions import intervention_curve
from cbmlib.measures import Sample, top_overlap
from cbmlib.models import load, save
from cbmlib.scales import scale_of, settings_for
from cbmlib.scoring import accuracies, trivial_accuracies, trivial_metric
from cbmlib.training import train
from cbmlib.training.keys import rows_key, run_key

REFERENCE, SEEDS = "independent-cbm", (0, 1, 2)
# The most telling first: section 6.2 needs only the first group. The weights are the paper's.
GROUPS = (
    {"hybrid-cbm+lint": 5, REFERENCE: 0, "hybrid-cbm": 0},
    {"cem-no-randint+lint": 5, "cem-no-randint": 0},
    {"logit-cbm+lint": 10, "logit-cbm": 0},
)
RUNS = [(model, weight, s) for group in GROUPS for s in SEEDS for model, weight in group.items()]
METRICS = ("task_accuracy", "concept_auc", "intervened_accuracy", "intervention_auc")
Scores = dict[str, np.ndarray]  # each metric by test row, and the head's weights


@dataclass(frozen=True)
class Experiment:
    data: ConceptData
    data_key: str
    weights: Path | None
    device: torch.device
    caps: dict[str, Any]

    def settings(self, recipe: str) -> Any:
        return settings_for(scale_of("paper", paper=2), self.data, recipe).changed(**self.caps)

    def scores(self, model: str, lint_weight: float, seed: int) -> Scores:
        """From the cache, or else trained, which goes on from any checkpoint."""
        recipe, data = model.removesuffix("+lint"), self.data
        settings = self.settings(recipe).changed(lint_weight=lint_weight)
        key = run_key(recipe, self.data_key, settings, seed, self.device), rows_key([data["test"]])
        path = cache.entry_path("scores", f"fine-tuned-{cache.key_of(key)}")
        if entry := cache.read(path):
            return entry.arrays
        # The checkpoint goes when training ends, so the model is kept until it has its scores.
        if not (file := cache.entry_path("models", path.stem)).exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            options: dict[str, Any] = {"seed": seed, "device": self.device, "weights": self.weights}
            save(train(recipe, data, settings, **options), file)
        network = load(file, self.device)
        samples = accuracies(network, data, "test", with_concepts=True)
        samples["intervention_auc"] = intervention_curve(network, data).area
        head: Any = network.head
        found = {metric: samples[metric].values for metric in METRICS if metric in samples}
        found["head"] = head.weight.numpy(force=True)
        cache.write(path, found, provenance(self.device, seed))
        file.unlink()
        return found


def summary(data: ConceptData, runs: dict[str, dict[int, Scores]]) -> Iterator[dict[str, Any]]:
    """Rows for the runs that have finished: each model's means, and its gains from L_int."""
    majority = trivial_accuracies(data["train"], data["test"])["majority"]

    def row(case: str, metric: str, values: list[np.ndarray], trivial: float) -> dict[str, Any]:
        sample = Sample(np.vstack(values))
        numbers = dict(
            zip(("estimate", "low", "high"), (sample.mean, *sample.interval), strict=True)
        )
        return {"case": case, "metric": metric, **numbers, "trivial": trivial, "seeds": len(values)}

    for model, by_seed in runs.items():
        plain = runs.get(model.removesuffix("+lint"), {}) if model.endswith("+lint") else {}
        for metric in [metric for metric in METRICS if metric in next(iter(by_seed.values()))]:
            values = {seed: scores[metric] for seed, scores in by_seed.items()}
            yield row(model, metric, [*values.values()], majority[trivial_metric(metric)].mean)
            if gains := [values[s] - plain[s][metric] for s in values if s in plain]:
                yield row(f"{model} minus without", metric, gains, 0)
        if model.startswith(("hybrid", REFERENCE)):
            # The Independent CBM is compared with its own next seed.
            partner = {seed: (seed + (model == REFERENCE)) % len(SEEDS) for seed in by_seed}
            others = runs.get(REFERENCE, {})
            heads = [
                (by_seed[s]["head"], others[t]["head"]) for s, t in partner.items() if t in others
            ]
            if heads:
                chance = 25 / len(data.concept_names)  # of five random concepts
                yield row(model, "top5_overlap", [top_overlap(*pair) for pair in heads], chance)
