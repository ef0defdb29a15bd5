"""Training and scoring every variant with every seed. Only what the cache lacks is computed."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from cbmlib import cache
from cbmlib.data import ConceptData, Images
from cbmlib.device import choose_device, provenance, small_fits
from cbmlib.errors import CbmlibError
from cbmlib.features import frozen
from cbmlib.measures import Sample
from cbmlib.models import RECIPES, ConceptModel, Recipe, Settings
from cbmlib.models.recipes import lineage
from cbmlib.models.storage import packed, unpacked
from cbmlib.runs.evaluate import Measure, table_name
from cbmlib.runs.results import Variant
from cbmlib.runs.workers import MAX_DEFAULT_JOBS, Task, Workers
from cbmlib.training.building import check_inputs
from cbmlib.training.checkpoints import Checkpoint, data_key, rows_key, run_key
from cbmlib.training.stages import train_from

SCORING_CODE = (
    "measures/*.py",
    "auditing/*.py",
    "interventions/*.py",
    "scoring.py",
    "data/copies.py",
    "data/coincidences.py",
    "runs/evaluate.py",
    "runs/edits.py",
)
MEMORY_FOR_FITS = 4e9  # bytes; a stage with a `fit` holds a copy of the training features
Plan = Callable[[ConceptData, str], Sequence[Measure]]  # what to measure, given the recipe


class Scored(NamedTuple):
    """What one measure made of one model."""

    samples: dict[str, Sample]  # by metric
    provenance: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Run:
    """One model with one seed. It is all that a worker needs, beside the data."""

    recipes: dict[str, Recipe]  # its lineage, which a worker may not have registered
    settings: Settings
    seed: int
    device: torch.device
    dataset: str  # its name
    data_key: str
    weights: Path | None = None

    @property
    def recipe(self) -> str:
        return list(self.recipes)[-1]

    @cached_property
    def key(self) -> str:
        return run_key(self.recipe, self.data_key, self.settings, self.seed, self.device)

    def stored_model(self, device: torch.device) -> ConceptModel | None:
        if entry := cache.read(self._path("models", self.key)):
            weights = {name: torch.tensor(array) for name, array in entry.arrays.items()}
            return unpacked(weights, entry.header).to(choose_device(device))
        return None

    def model(self, data: ConceptData, device: torch.device | None = None) -> ConceptModel:
        """Loaded, or trained and stored. It is returned on `device`, or else on the run's."""
        RECIPES.update(self.recipes)
        if stored := self.stored_model(device or self.device):
            return stored
        settings, start, target = self.settings, None, choose_device(self.device)
        check_inputs(data, settings, self.weights)
        if earlier := dict(list(self.recipes.items())[:-1]):
            start = replace(self, recipes=earlier, settings=settings.plain()).model(data)
        checkpoint = Checkpoint(self.key if settings.backbone else None)
        with self._threads():
            model = train_from(
                start, self.recipe, data, settings, self.seed, target, self.weights, checkpoint
            )
        weights, header = packed(model)
        arrays = {name: tensor.numpy() for name, tensor in weights.items()}
        cache.write(self._path("models", self.key), arrays, model.provenance, **header)
        checkpoint.remove()
        return model.to(device or target)

    def stored_scores(self, key: str) -> Scored | None:
        """`key` is the measure's."""
        if entry := cache.read(self._path("scores", cache.key_of(self.key, key))):
            record, arrays = entry.record, entry.arrays
            samples = {m: Sample(arrays[m], arrays.get(f"{m}/units")) for m in record["metrics"]}
            return Scored(samples, record["provenance"])
        return None

    def score(self, measures: dict[str, Measure], data: ConceptData) -> dict[str, Scored]:
        """Take and store each of `measures`, which go by their keys."""
        model, found = self.model(data), {}
        made = provenance(model.device, self.seed)
        for key, measure in measures.items():
            with self._threads():
                samples = measure(model, data)
            arrays = {metric: sample.values for metric, sample in samples.items()}
            for metric, sample in samples.items():
                if sample.groups is not None:
                    arrays[f"{metric}/units"] = np.unique(sample.groups, return_inverse=True)[1]
            record = {"metrics": list(samples), "provenance": made, "model": self.recipe}
            record["settings"] = model.spec.settings.as_dict()
            cache.write(self._path("scores", cache.key_of(self.key, key)), arrays, record)
            found[key] = Scored(samples, made)
        return found

    def _path(self, kind: str, key: str) -> Path:
        label = re.sub(r"[^\w-]", "_", f"{self.dataset[:40]}-{self.recipe[:40]}", flags=re.ASCII)
        return cache.entry_path(kind, f"{label}-{key}")

    def _threads(self) -> AbstractContextManager[object]:
        """One on features, so that a result does not depend on the process that computes it."""
        return nullcontext() if self.settings.backbone else small_fits()


@dataclass
class Grid:
    device: torch.device  # the workers'
    workers: Workers
    weights: Path | None = None  # a backbone's, if one is fine-tuned
    # Each run's settings, device and package versions, by its dataset, variant and seed.
    records: dict[tuple[str, Variant, int], dict[str, Any]] = field(default_factory=dict)

    def scores(
        self, data: ConceptData, grid: dict[Variant, Settings], seeds: list[int], plan: Plan
    ) -> dict[tuple[str, Variant, str, str], Sample]:
        """Each sample by its dataset, variant, metric and any estimator.

        If any run fails, the others are finished and stored, and then the error names it.
        """
        data = self._ready(data, grid.values())
        runs = self._runs(data, grid, seeds)
        plans = {variant: plan(data, variant.recipe) for variant in grid}
        keys = _measure_keys({measure for own in plans.values() for measure in own}, data)
        found: dict[str, dict[str, Scored]] = {}  # by the run's key, which variants may share
        tasks: dict[Run, Task] = {}
        for (variant, seed), run in runs.items():
            if run.key not in found:
                wanted = {keys[measure]: measure for measure in plans[variant]}
                found[run.key] = {key: own for key in wanted if (own := run.stored_scores(key))}
                if missing := {k: own for k, own in wanted.items() if k not in found[run.key]}:
                    tasks[run] = Task(_name(data, variant, seed), partial(run.score, missing))
        for run, scored in zip(tasks, self._finish(tasks, data), strict=True):
            found[run.key] |= scored

        samples: dict[tuple[str, Variant, str, str], Sample] = {}
        for variant, measures in plans.items():
            for measure in dict.fromkeys(measures):
                by_seed = [found[runs[variant, seed].key][keys[measure]] for seed in seeds]
                for metric, first in by_seed[0].samples.items():
                    estimator = measure.estimator if metric == "leakage" else ""
                    place = table_name(data, measure.split), variant, metric, estimator
                    if place in samples:
                        raise CbmlibError(f"Two measures give the metric {metric}. Rename one.")
                    values = np.vstack([scored.samples[metric].values for scored in by_seed])
                    samples[place] = Sample(values, first.groups)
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
        data = self._ready(data, [settings])
        runs = self._runs(data, {variant: settings}, seeds).values()
        stored = {run: run.stored_model(device) for run in runs}
        missing = [run for run in runs if stored[run] is None]
        self._finish(
            {r: Task(_name(data, variant, r.seed), partial(r.score, {})) for r in missing}, data
        )
        models = [stored[run] or run.model(data, device) for run in runs]
        for run, model in zip(runs, models, strict=True):
            self._record(variant, run, model.provenance)
        for model in models if data.backbone and not settings.backbone else []:
            model.spec = replace(model.spec, backbone=data.backbone)  # the cache keeps no path
        return models

    def _ready(self, data: ConceptData, grid: Collection[Settings]) -> ConceptData:
        """With features in place of a table's images or texts, unless they are fine-tuned on."""
        if any(settings.backbone for settings in grid):
            return data
        local_device, _ = self.workers.devices(self.device)
        return frozen(data, local_device, any(settings.last_block for settings in grid))

    def _runs(
        self, data: ConceptData, grid: dict[Variant, Settings], seeds: list[int]
    ) -> dict[tuple[Variant, int], Run]:
        # On frozen features the backbone's weights have done their work before training.
        weights = self.weights if isinstance(data["train"].x, Images) else None
        rows, runs = data_key(data, weights) if grid else "", {}
        for variant, settings in grid.items():
            recipes = {name: RECIPES[name] for name in lineage(variant.recipe)}
            for seed in seeds:
                run = Run(recipes, settings, seed, self.device, data.name, rows, weights)
                runs[variant, seed] = run
        return runs

    def _finish(self, tasks: dict[Run, Task], data: ConceptData) -> list[Any]:
        jobs, x = MAX_DEFAULT_JOBS, data["train"].x
        if self.device.type != "cpu" or not isinstance(x, np.ndarray):
            jobs = 1
        elif any(callable(stage) for run in tasks for stage in RECIPES[run.recipe].stages):
            jobs = int(MEMORY_FOR_FITS // x.nbytes)
        return self.workers.finish([*tasks.values()], f"runs, {data.name}", data, jobs)

    def _record(self, variant: Variant, run: Run, made: dict[str, Any]) -> None:
        settings = RECIPES[run.recipe].filled(run.settings).as_dict()
        self.records[run.dataset, variant, run.seed] = {
            "model": variant.model,
            "setting": variant.setting,
            "seed": run.seed,
            "device": made["device"],
            **made["versions"],
            "settings": json.dumps(settings, separators=(",", ":")),
        }


def _measure_keys(measures: set[Measure], data: ConceptData) -> dict[Measure, str]:
    """Each covers the measure, the rows that it scores, and the code and packages behind it."""
    rows = {split: rows_key([data[split]]) for split in {measure.split for measure in measures}}
    shared = cache.code_key(*SCORING_CODE, "runs/results.py"), cache.versions()
    return {own: cache.key_of(own, rows[own.split], shared) for own in measures}


def _name(data: ConceptData, variant: Variant, seed: int) -> str:
    setting = f" ({variant.setting})" if variant.changes else ""
    return f"{variant.model}{setting} on {data.name}, seed {seed}"
