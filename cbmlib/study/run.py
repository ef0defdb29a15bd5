"""One model with one seed: training it, measuring it, and keeping both in the cache.

A recipe says how a kind of model is built and trained. A measure gives a `Sample` for each of its
metrics: `values` by row, and any `groups` that mark rows which belong together, such as one
patient's. A key is a hash of all that decides a model or a measure, under which the cache keeps it.
"""

import re
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from cbmlib import cache
from cbmlib.data import ConceptData
from cbmlib.device import choose_device, provenance, small_fits
from cbmlib.measures import Sample
from cbmlib.models import RECIPES, ConceptModel, Recipe, Settings
from cbmlib.models.storage import packed, unpacked
from cbmlib.study.measuring import Measure, Metrics
from cbmlib.training.building import check_inputs, check_size
from cbmlib.training.checkpoints import Checkpoint
from cbmlib.training.keys import run_key
from cbmlib.training.stages import train_from


class Scored(NamedTuple):
    """What one measure made of one model."""

    samples: Metrics
    provenance: dict[str, Any]  # with the `seconds` of its training and of this measure


@dataclass(frozen=True, eq=False)
class Run:
    """One model with one seed. It is all that a worker needs, beside the data."""

    # The model's recipe, after any that it starts from. A worker may not have registered them.
    recipes: dict[str, Recipe]
    settings: Settings
    seed: int
    device: torch.device
    dataset: str  # its name
    data_key: str
    weights: Path | None = None  # of a backbone that is fine-tuned

    @property
    def recipe(self) -> str:
        return list(self.recipes)[-1]

    @cached_property
    def key(self) -> str:
        return run_key(self.recipe, self.data_key, self.settings, self.seed, self.device)

    def stored_model(self, device: torch.device) -> ConceptModel | None:
        """Return the model from the cache, or None if it has not been trained."""
        entry = cache.read(self._path("models", self.key))
        if entry is None:
            return None
        weights = {name: torch.tensor(array) for name, array in entry.arrays.items()}
        return unpacked(weights, entry.header).to(choose_device(device))

    def model(self, data: ConceptData) -> ConceptModel:
        """Return the model from the cache, or else train it and store it there."""
        RECIPES.update(self.recipes)
        if stored := self.stored_model(self.device):
            return stored
        check_size(self.recipe, data)
        check_inputs(data, self.settings, self.weights)
        start = None
        if earlier := dict(list(self.recipes.items())[:-1]):
            start = replace(self, recipes=earlier, settings=self.settings.plain()).model(data)
        checkpoint = Checkpoint(self.key if self.settings.backbone else None)
        began = time.process_time()
        with self._threads():
            model = train_from(
                start,
                self.recipe,
                data,
                self.settings,
                seed=self.seed,
                device=choose_device(self.device),
                weights=self.weights,
                checkpoint=checkpoint,
            )
        seconds = {self.key: time.process_time() - began}
        model.provenance["seconds"] = start.provenance["seconds"] | seconds if start else seconds
        weights, header = packed(model)
        arrays = {name: tensor.numpy() for name, tensor in weights.items()}
        cache.write(self._path("models", self.key), arrays, model.provenance, **header)
        checkpoint.remove()
        return model

    def stored_scores(self, measure_key: str) -> Scored | None:
        """Return a measure's scores from the cache, or None if it has not been taken."""
        entry = cache.read(self._path("scores", cache.key_of(self.key, measure_key)))
        if entry is None:
            return None
        samples = {
            metric: Sample(entry.arrays[metric], entry.arrays.get(f"{metric}/groups"))
            for metric in entry.record["metrics"]
        }
        return Scored(samples, entry.record["provenance"])

    def score(self, measures: dict[str, Measure], data: ConceptData) -> dict[str, Scored]:
        """Take each measure, store its scores under its key, and return them by that key."""
        model = self.model(data)
        scores = {}
        for measure_key, measure in measures.items():
            began = time.process_time()
            with self._threads():
                samples = measure(model, data)
            seconds = {cache.key_of(self.key, measure_key): time.process_time() - began}
            made = provenance(model.device, self.seed)
            made["seconds"] = model.provenance["seconds"] | seconds
            scores[measure_key] = Scored(samples, made)
            self._store_scores(measure_key, scores[measure_key])
        return scores

    def _store_scores(self, measure_key: str, scored: Scored) -> None:
        """Write a measure's scores to the cache, with numbers in place of the groups' own ids.

        Ids may be texts, which an entry's arrays cannot hold. `stored_scores` reads the metrics and
        the provenance back, and the model and settings only say how the entry was made.
        """
        arrays = {}
        for metric, sample in scored.samples.items():
            arrays[metric] = sample.values
            if sample.groups is not None:
                arrays[f"{metric}/groups"] = np.unique(sample.groups, return_inverse=True)[1]
        record = {
            "metrics": list(scored.samples),
            "provenance": scored.provenance,
            "model": self.recipe,
            "settings": RECIPES[self.recipe].filled(self.settings).as_dict(),
        }
        cache.write(self._path("scores", cache.key_of(self.key, measure_key)), arrays, record)

    def _path(self, kind: str, key: str) -> Path:
        """Return the file of a cache entry, whose name also tells the dataset and the model.

        `kind` is the cache's folder, "models" or "scores".
        """
        label = re.sub(r"[^\w-]", "_", f"{self.dataset[:40]}-{self.recipe[:40]}", flags=re.ASCII)
        return cache.entry_path(kind, f"{label}-{key}")

    def _threads(self) -> AbstractContextManager[object]:
        """Return a context with one thread, so that no result depends on the number of jobs.

        `small_fits` is that context. A whole pretrained network that is fine-tuned, which
        `settings.backbone` names, keeps every thread.
        """
        return nullcontext() if self.settings.backbone else small_fits()
