"""One training run, and its model and scores in the cache."""

import re
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from cbmlib import store
from cbmlib.data import ConceptData
from cbmlib.device import choose_device, small_fits
from cbmlib.models import RECIPES, ConceptModel, Settings
from cbmlib.models.storage import packed, unpacked
from cbmlib.runs.evaluate import Measure
from cbmlib.training.keys import rows_key, run_key
from cbmlib.training.progress import remove_checkpoint
from cbmlib.training.start import check_inputs
from cbmlib.training.trainer import train_from

SCORING_CODE = (
    "measures/**/*.py",
    "models/inference.py",
    "models/residual.py",
    "interventions.py",
    "scoring.py",
    "runs/information.py",
    "runs/evaluate.py",
    "runs/results.py",
)


class Scored(NamedTuple):
    """What one measure made of one model."""

    values: dict[str, np.ndarray]  # by metric, each (1, rows)
    by_patient: list[str]  # the metrics whose rows are resampled with their patient's
    provenance: dict[str, Any]


@dataclass(frozen=True)
class Run:
    recipe: str
    settings: Settings
    seed: int
    device: torch.device
    dataset: str  # its name
    data_key: str
    weights: Path | None = None

    @cached_property
    def key(self) -> str:
        return run_key(self.recipe, self.data_key, self.settings, self.seed, self.device)

    @property
    def path(self) -> Path:
        return self._entry("models", self.key)

    def stored_model(self, device: torch.device) -> ConceptModel | None:
        if entry := store.read(self.path):
            weights = {name: torch.tensor(array) for name, array in entry.arrays.items()}
            return unpacked(weights, entry.header).to(choose_device(device))
        return None

    def model(self, data: ConceptData, device: torch.device | None = None) -> ConceptModel:
        """Loaded, or trained and stored. It is returned on `device`, or else on the run's."""
        if stored := self.stored_model(device or self.device):
            return stored
        check_inputs(data, self.settings, self.weights)
        start, target = None, choose_device(self.device)
        if earlier := RECIPES[self.recipe].starts_from:
            start = replace(self, recipe=earlier, settings=self.settings.plain()).model(data)
        with self._threads():
            network = train_from(
                start, self.recipe, data, self.settings, self.seed, target, self.weights, self.key
            )
        weights, header = packed(network)
        arrays = {name: tensor.numpy() for name, tensor in weights.items()}
        store.write(self.path, arrays, network.provenance, **header)
        remove_checkpoint(self.key)
        return network.to(device or target)

    def stored_scores(self, key: str) -> Scored | None:
        """`key` is from `measure_keys`."""
        if entry := store.read(self._scores_path(key)):
            record = entry.record
            values = {metric: entry.arrays[metric] for metric in record["metrics"]}  # in order
            return Scored(values, record["by_patient"], record["provenance"])
        return None

    def score(self, measures: dict[str, Measure], data: ConceptData) -> dict[str, Scored]:
        """Take and store each of `measures`, which go by their `measure_keys`."""
        model, found = self.model(data), {}
        provenance = store.provenance(model.device, self.seed)
        for key, measure in measures.items():
            with self._threads():
                samples = measure(model, data)
            values = {metric: sample.values for metric, sample in samples.items()}
            by_patient = [name for name, sample in samples.items() if sample.patients is not None]
            record = {"metrics": list(values), "by_patient": by_patient, "provenance": provenance}
            record |= {"model": self.recipe, "settings": asdict(self.settings)}
            store.write(self._scores_path(key), values, record)
            found[key] = Scored(values, by_patient, provenance)
        return found

    def _scores_path(self, key: str) -> Path:
        return self._entry("scores", store.key_of(self.key, key))

    def _entry(self, kind: str, key: str) -> Path:
        label = re.sub(r"[^\w-]", "_", f"{self.dataset[:40]}-{self.recipe[:40]}", flags=re.ASCII)
        return store.entry_path(kind, f"{label}-{key}")

    def _threads(self) -> AbstractContextManager[object]:
        """One on features, so that a result does not depend on the process that computes it."""
        return nullcontext() if self.settings.backbone else small_fits()


def measure_keys(measures: set[Measure], data: ConceptData) -> dict[Measure, str]:
    """Each covers the rows that are scored, the measure, and the code and packages behind it."""
    rows = {split: rows_key([data[split]]) for split in {measure.split for measure in measures}}
    shared = store.code_key(*SCORING_CODE), store.versions()
    return {
        measure: store.key_of(
            measure.function.__name__, measure.options, rows[measure.split], shared
        )
        for measure in measures
    }
