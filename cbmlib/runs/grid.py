"""Training and scoring every variant with every seed. Only what the cache lacks is computed."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cbmlib.data import ConceptData, Images
from cbmlib.measures import Sample
from cbmlib.models import RECIPES, ConceptModel, Settings
from cbmlib.models.recipes import added_token
from cbmlib.runs.cache import Run, Scored, measure_keys
from cbmlib.runs.evaluate import Measure, table_name
from cbmlib.runs.results import Variant
from cbmlib.runs.workers import MAX_DEFAULT_JOBS, Task, Workers
from cbmlib.training.keys import data_key

MEMORY_FOR_FITS = 4e9  # bytes; a stage with a `fit` holds a copy of the training features
Plan = Callable[[ConceptData, str], Sequence[Measure]]  # what to measure, given the recipe


@dataclass
class Grid:
    device: torch.device  # the workers'
    workers: Workers
    weights: Path | None = None  # a backbone's, if one is fine-tuned
    # Of each run so far: its settings, seed, device and package versions.
    records: dict[tuple[str, Variant, int], dict[str, Any]] = field(default_factory=dict)

    def scores(
        self, data: ConceptData, grid: dict[Variant, Settings], seeds: list[int], plan: Plan
    ) -> dict[tuple[str, Variant, str], Sample]:
        """If any run fails, the others are finished and stored, and then the error names it."""
        runs = self._runs(data, grid, seeds)
        measures = {variant: plan(data, variant.recipe) for variant in grid}
        keys = measure_keys({measure for own in measures.values() for measure in own}, data)
        found: dict[Run, dict[str, Scored]] = {}
        tasks: dict[Run, Task] = {}
        for (variant, seed), run in runs.items():
            if run not in found:  # two variants may come to the same settings
                wanted = {keys[measure]: measure for measure in measures[variant]}
                found[run] = {key: own for key in wanted if (own := run.stored_scores(key))}
                if missing := {key: own for key, own in wanted.items() if key not in found[run]}:
                    tasks[run] = Task(_name(data, variant, seed), partial(run.score, missing))
        for run, scored in zip(tasks, self._finish(tasks, data), strict=True):
            found[run] |= scored

        samples = {}
        for variant in grid:
            for measure in measures[variant]:
                by_seed = [found[runs[variant, seed]][keys[measure]] for seed in seeds]
                for metric, sample in _stacked(by_seed, data[measure.split].patients).items():
                    samples[table_name(data, measure.split), variant, metric] = sample
                for seed, scored in zip(seeds, by_seed, strict=True):
                    self._record(variant, runs[variant, seed], scored.provenance)
        return samples

    def models(
        self,
        data: ConceptData,
        variant: Variant,
        settings: Settings,
        seeds: list[int],
        device: torch.device,
    ) -> list[ConceptModel]:
        """Trained by the workers, and loaded here onto `device`."""
        runs = list(self._runs(data, {variant: settings}, seeds).values())
        stored = {run: run.stored_model(device) for run in runs}
        missing = [run for run in runs if stored[run] is None]
        self._finish(
            {r: Task(_name(data, variant, r.seed), partial(r.score, {})) for r in missing}, data
        )
        models = [stored[run] or run.model(data, device) for run in runs]
        for run, model in zip(runs, models, strict=True):
            self._record(variant, run, model.provenance)
        return models

    def _runs(
        self, data: ConceptData, grid: dict[Variant, Settings], seeds: list[int]
    ) -> dict[tuple[Variant, int], Run]:
        # On frozen features the backbone's weights have done their work before training.
        weights = self.weights if isinstance(data["train"].x, Images) else None
        key = data_key(data, weights) if grid else ""
        return {
            (variant, seed): Run(
                variant.recipe, settings, seed, self.device, data.name, key, weights
            )
            for variant, settings in grid.items()
            for seed in seeds
        }

    def _finish(self, tasks: dict[Run, Task], data: ConceptData) -> list[Any]:
        recipes, x = [RECIPES[run.recipe] for run in tasks], data["train"].x
        jobs = MAX_DEFAULT_JOBS
        if self.device.type != "cpu" or isinstance(x, Images):
            jobs = 1
        elif any(stage.fit for recipe in recipes for stage in recipe.stages):
            jobs = int(MEMORY_FOR_FITS // x.nbytes)
        # No other process knows a recipe that was added at run time.
        workers = Workers(jobs=1) if any(added_token(run.recipe) for run in tasks) else self.workers
        return workers.finish([*tasks.values()], f"runs, {data.name}", data, jobs)

    def _record(self, variant: Variant, run: Run, provenance: dict[str, Any]) -> None:
        self.records[run.dataset, variant, run.seed] = {
            "dataset": run.dataset,
            "model": variant.model,
            "setting": variant.setting,
            "seed": run.seed,
            "device": provenance["device"],
            **provenance["versions"],
            "settings": json.dumps(asdict(run.settings), separators=(",", ":")),
        }


def _name(data: ConceptData, variant: Variant, seed: int) -> str:
    setting = f" ({variant.setting})" if variant.changes else ""
    return f"{variant.model}{setting} on {data.name}, seed {seed}"


def _stacked(by_seed: list[Scored], patients: np.ndarray | None) -> dict[str, Sample]:
    return {
        metric: Sample(
            np.vstack([scored.values[metric] for scored in by_seed]),
            patients if metric in by_seed[0].by_patient else None,
        )
        for metric in by_seed[0].values
    }
