"""Training and scoring every model with every seed. Only what the cache lacks is computed.

- A `Variant` is a model's name with any changed settings. Its `recipe` names the entry of `RECIPES`
  that says how it is built and trained.
- A `Run` is one model with one seed. Its `key` is a hash of all that decides the trained model.
- A `Measure` is one thing to measure of a model on one split. It gives a `Sample` for each of its
  metrics, whose `values` are (seeds, rows) and whose `groups` mark rows that belong together.
- `Scored` is a pair: one run's samples for one measure, and their provenance (the seed, device,
  package versions and seconds). An `Entry` joins those of all seeds.
- A `Task` is a call that `Workers` make in another process, with a name for its errors.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cbmlib import cache
from cbmlib.data import ConceptData, Images
from cbmlib.measures import Sample
from cbmlib.models import RECIPES, ConceptModel, Settings
from cbmlib.models.modes import mode_of
from cbmlib.models.recipes import lineage
from cbmlib.study.measuring import Measure
from cbmlib.study.records import Entry
from cbmlib.study.run import Run, Scored
from cbmlib.study.variants import Variant
from cbmlib.study.workers import MAX_DEFAULT_JOBS, Task, Workers
from cbmlib.training.building import prepared
from cbmlib.training.keys import data_key, rows_key

MEMORY_FOR_FITS = 4e9  # bytes; a stage without gradient steps holds a copy of the training features
Runs = dict[tuple[Variant, int], Run]  # by the model and the seed
Entries = dict[tuple[Variant, Measure], Entry]  # what each measure made of each model


class Grid:
    """Hands runs to the workers, and collects what they measured.

    `weights` is a file that a fine-tuned backbone starts from, in place of its download.
    """

    def __init__(
        self, workers: Workers, device: str | torch.device = "auto", weights: Path | None = None
    ) -> None:
        self.workers = workers
        self.local_device, self.device = workers.devices(device)
        self.weights = weights

    def scores(
        self,
        data: ConceptData,
        settings: dict[Variant, Settings],
        seeds: list[int],
        measures: Sequence[Measure],
    ) -> Entries:
        """Return what each measure makes of each model, with a row of values for each seed.

        Models that use a backbone in different ways read different inputs, so they run in turn.
        """
        modes = {model: mode_of(settings[model]) for model in settings}
        entries: Entries = {}
        for mode in dict.fromkeys(modes.values()):
            in_mode = {model: settings[model] for model in modes if modes[model] is mode}
            inputs = mode.prepared(data, self.local_device)
            entries |= self._scores_on_prepared(inputs, in_mode, seeds, measures)
        return entries

    def _scores_on_prepared(
        self,
        data: ConceptData,
        settings: dict[Variant, Settings],
        seeds: list[int],
        measures: Sequence[Measure],
    ) -> Entries:
        """Do as `scores` does, on data that holds the inputs which all these models read.

        If any run fails, the others are finished and stored, and then the error names it.
        """
        runs = self._runs(data, settings, seeds)
        keys = _measure_keys(measures, data)
        by_key = {key: measure for measure, key in keys.items()}
        scored = self._stored_or_new_scores(runs, by_key, data)
        entries = {}
        for model in settings:
            for measure, key in keys.items():
                by_seed = [scored[runs[model, seed].key][key] for seed in seeds]
                entries[model, measure] = _entry(by_seed, runs[model, seeds[0]])
        return entries

    def models(
        self, data: ConceptData, model: Variant, settings: Settings, seeds: list[int]
    ) -> list[ConceptModel]:
        """Return each seed's network on this process's device. The workers train any new ones."""
        data = prepared(data, settings, self.local_device)
        runs = self._runs(data, {model: settings}, seeds).values()
        stored = {run: run.stored_model(self.local_device) for run in runs}
        untrained = [run for run in runs if stored[run] is None]
        self._finish({run: _task(model, run, measures={}) for run in untrained}, data)
        networks = []
        for run in runs:
            network = stored[run] or run.stored_model(self.local_device) or run.model(data)
            if data.backbone and not settings.backbone:  # the cache keeps no path of its weights
                network.spec = replace(network.spec, backbone=data.backbone)
            networks.append(network)
        return networks

    def _runs(self, data: ConceptData, settings: dict[Variant, Settings], seeds: list[int]) -> Runs:
        """Return a run for each model and seed.

        `lineage` lists the recipes whose trained models this one starts from, and then itself.
        `data_key` is a hash of the training and validation rows, and of any file of weights.
        """
        weights = None  # on frozen features, a backbone's weights have done their work already
        if isinstance(data["train"].x, Images):
            weights = self.weights or (data.backbone.file if data.backbone else None)
        key_of_data = data_key(data, weights)
        return {
            (model, seed): Run(
                recipes={name: RECIPES[name] for name in lineage(model.recipe)},
                settings=settings[model],
                seed=seed,
                device=self.device,
                dataset=data.name,
                data_key=key_of_data,
                weights=weights,
            )
            for model in settings
            for seed in seeds
        }

    def _stored_or_new_scores(
        self, runs: Runs, measures: dict[str, Measure], data: ConceptData
    ) -> dict[str, dict[str, Scored]]:
        """Return the scores by the run's key and the measure's, from the cache or the workers.

        `measures` goes by each measure's key. A run gets one task for all the measures that it
        lacks.
        """
        scored: dict[str, dict[str, Scored]] = {}
        tasks = {}
        for (model, _), run in runs.items():
            if run.key in scored:  # two variants can come to the same settings
                continue
            stored = {key: run.stored_scores(key) for key in measures}
            scored[run.key] = {key: scores for key, scores in stored.items() if scores}
            if missing := {key: measures[key] for key in measures if stored[key] is None}:
                tasks[run] = _task(model, run, missing)
        for run, new_scores in zip(tasks, self._finish(tasks, data), strict=True):
            scored[run.key] |= new_scores
        return scored

    def _finish(self, tasks: dict[Run, Task], data: ConceptData) -> list[Any]:
        """Have the workers do the tasks, and return each one's value.

        Unless the user set `jobs`, a GPU or images get one process, and a recipe with a stage
        without gradient steps gets as many as `MEMORY_FOR_FITS` allows.

        Such a stage is a plain function, which `callable` tells from the others.
        """
        x = data["train"].x
        jobs = MAX_DEFAULT_JOBS
        if self.device.type != "cpu" or not isinstance(x, np.ndarray):
            jobs = 1
        elif any(callable(stage) for run in tasks for stage in RECIPES[run.recipe].stages):
            jobs = int(MEMORY_FOR_FITS // x.nbytes)
        return self.workers.finish(list(tasks.values()), f"runs, {data.name}", data, jobs)


def _measure_keys(measures: Sequence[Measure], data: ConceptData) -> dict[Measure, str]:
    """Return a hash for each measure of its code, the rows that it scores and the packages."""
    rows = {split: rows_key([data[split]]) for split in {measure.split for measure in measures}}
    return {
        measure: cache.key_with_code(measure, rows[measure.split], cache.versions())
        for measure in measures
    }


def _task(model: Variant, run: Run, measures: dict[str, Measure]) -> Task:
    """Return the task of training a run and taking these measures, under a name for its errors.

    A worker calls it with the dataset. `run.score` trains only if the cache lacks the model.
    """
    setting = f" ({model.setting})" if model.changes else ""
    name = f"{model.model}{setting} on {run.dataset}, seed {run.seed}"
    return Task(name, partial(run.score, measures))


def _entry(by_seed: list[Scored], run: Run) -> Entry:
    """Join what a measure made of each seed's model. `run` is any one of their runs.

    `facts["runs"]` gets a row for each seed, with its device, versions and settings. `filled` adds
    the recipe's own defaults to those. `seconds` goes by the piece of work, so work that several
    entries share is counted once.
    """
    entry = Entry()
    for metric, first in by_seed[0].samples.items():
        values = np.vstack([scored.samples[metric].values for scored in by_seed])
        entry.samples[metric] = Sample(values, first.groups)
    settings = RECIPES[run.recipe].filled(run.settings).as_dict()
    entry.facts["runs"] = []
    for _, provenance in by_seed:
        about_run = {"seed": provenance["seed"], "device": provenance["device"]}
        about_run |= provenance["versions"]
        about_run["settings"] = json.dumps(settings, separators=(",", ":"))
        entry.facts["runs"].append(about_run)
        entry.seconds |= provenance["seconds"]
    return entry
