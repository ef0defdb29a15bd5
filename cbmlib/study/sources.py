"""Where a study's measurements come from: from training, or from the record of an earlier run.

A `Record` keeps each answer as an `Entry`, under a `signature`: a hash of what was asked for. An
entry has `samples`, each with a metric's `values` (seeds, rows), or a `table`, and plain `facts`.
An `Outline` is a dataset's names and sizes without its rows. `what` names a request in an error.
"""

import io
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, NoReturn

import pandas as pd

from cbmlib import cache, git
from cbmlib.data import ConceptData
from cbmlib.data.catalog import SOURCES
from cbmlib.environment import shipped_folder
from cbmlib.errors import CbmlibError
from cbmlib.measures import Sample
from cbmlib.models import RECIPES, Settings
from cbmlib.models.recipes import lineage
from cbmlib.models.settings import AUTO, PAPERS
from cbmlib.scoring import trivial_accuracies
from cbmlib.study.grid import Entries, Grid
from cbmlib.study.measuring import Measure, Metrics
from cbmlib.study.outline import Dataset, Outline
from cbmlib.study.records import Entry, Record, read_record, record_path
from cbmlib.study.signatures import signature
from cbmlib.study.variants import Variant
from cbmlib.study.workers import RunsFailed
from cbmlib.training.defaults import completed

SHIPPED_RECIPES = dict(RECIPES)  # before a notebook adds or replaces any


class NotRecorded(CbmlibError):
    """The recorded scale was asked for something that its record does not hold."""


class Training:
    """Trains and measures through the cache, and notes every answer in its `record`."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        commit = git.head(shipped_folder())
        self.record = Record(about={"device": grid.device.type, "commit": commit})

    def completed(self, settings: Settings, data: ConceptData) -> Settings:
        """Return the settings with nothing left open."""
        return completed(settings, data)

    def data(self, key: str, make: Callable[[], ConceptData], what: str) -> ConceptData:
        """Make a dataset, and note its outline."""
        data, entry = self._timed(key, make)
        if not isinstance(data, ConceptData):
            raise CbmlibError(f"{what} must return a ConceptData, not {type(data).__name__}.")
        entry.facts = {"outline": asdict(Outline.of(data))}
        return data

    def table(self, key: str, make: Callable[[], pd.DataFrame], what: str) -> pd.DataFrame:
        """Make a table, and return it as the record will."""
        table, entry = self._timed(key, make)
        if not isinstance(table, pd.DataFrame):
            raise CbmlibError(f"{what} must return a DataFrame, not {type(table).__name__}.")
        entry.table = pd.read_parquet(io.BytesIO(table.to_parquet()))
        return entry.table.copy()

    def baselines(self, data: ConceptData, split: str) -> dict[str, Metrics]:
        """Score the baselines that need no model."""
        by_baseline = trivial_accuracies(data["train"], data[split])
        samples = {
            f"{baseline}/{metric}": sample
            for baseline, metrics in by_baseline.items()
            for metric, sample in metrics.items()
        }
        self.record.entries[_baselines_key(data, split)] = Entry(samples)
        return by_baseline

    def scores(
        self,
        data: ConceptData,
        settings: dict[Variant, Settings],
        seeds: list[int],
        measures: Sequence[Measure],
    ) -> Entries:
        """Train each model with each seed, and take each measure. A failure is noted too."""
        try:
            entries = self.grid.scores(data, settings, seeds, measures)
        except RunsFailed as error:
            failure = Entry(facts={"message": str(error)})
            self.record.entries[_failure_key(data, settings, seeds)] = failure
            raise
        for (model, measure), entry in entries.items():
            key = _scores_key(data, model, settings[model], measure)
            earlier = self.record.entries.get(key)
            if not earlier or len(earlier.facts["runs"]) < len(seeds):
                self.record.entries[key] = entry
        return entries

    def _timed(self, key: str, make: Callable[[], Any]) -> tuple[Any, Entry]:
        """Call `make`, and add an entry with its time, or with that of the cached work it used.

        The ledger collects how long each cache entry that `make` uses first took, so that the
        recorded time holds with a warm cache too. The caller fills in the rest of the entry.
        """
        began = time.process_time()
        with cache.ledger() as cached_work:
            value = make()
        entry = Entry(seconds=cached_work or {key: time.process_time() - began})
        self.record.entries[key] = entry
        return value, entry


class Recorded:
    """Answers as `Training` did, from the record of the study `name`. It never trains."""

    def __init__(self, name: str) -> None:
        if not record_path(name).is_file():
            raise CbmlibError(
                f"No run of {name} is recorded. Choose a scale that trains: 'quick' needs no data, "
                "and 'standard' needs the real data."
            )
        self.record = read_record(record_path(name))

    def completed(self, settings: Settings, data: Outline) -> Settings:
        """Fill what is open as training does for settings that state their epochs."""
        if settings.epochs == AUTO:  # training would fill them from the data's rows
            self.refuse("A run whose settings leave the epochs open")
        return settings.filled_from(PAPERS)

    def data(self, key: str, make: Callable[[], ConceptData], what: str) -> Outline:
        return Outline(**self._entry(key, f"The dataset from {what}").facts["outline"])

    def table(self, key: str, make: Callable[[], pd.DataFrame], what: str) -> pd.DataFrame:
        return pd.DataFrame(self._entry(key, f"The table from {what}").table, copy=True)

    def baselines(self, data: Outline, split: str) -> dict[str, Metrics]:
        if data not in self._outlines():  # other data may bear a recorded dataset's name
            self.refuse(f"The dataset {data.name}, which `study.data` did not make,")
        entry = self._entry(_baselines_key(data, split), f"The dataset {data.name}")
        by_baseline: dict[str, Metrics] = {}
        for name, sample in entry.samples.items():
            baseline, metric = name.split("/")
            by_baseline.setdefault(baseline, {})[metric] = sample
        return by_baseline

    def scores(
        self,
        data: Outline,
        settings: dict[Variant, Settings],
        seeds: list[int],
        measures: Sequence[Measure],
    ) -> Entries:
        if failure := self.record.entries.get(_failure_key(data, settings, seeds)):
            raise RunsFailed(failure.facts["message"])
        entries = {}
        for model in settings:
            what = f"{model.title} on {data.name}, with these settings, seeds and measures,"
            if not _is_shipped(model.recipe):
                self.refuse(f"{model.title}, as this notebook defines it,")
            for measure in measures:
                entry = self._entry(_scores_key(data, model, settings[model], measure), what)
                entries[model, measure] = self._with_seeds(entry, seeds, what)
        return entries

    def refuse(self, what: str) -> NoReturn:
        """Say that something is not recorded, and how to train it."""
        origins = {outline.name.split("-")[0] for outline in self._outlines()}
        needs = "".join(
            f" It needs the dataset {name}. {source.how_to_get}"
            for name, source in SOURCES.items()
            if name in origins
        )
        raise NotRecorded(
            f"{what} is not recorded, and the recorded scale never trains. Set scale = 'standard' "
            f"to train it.{needs or ' It needs no download.'} For a brief run without any "
            "download, set scale = 'quick'."
        )

    def _outlines(self) -> list[Outline]:
        """List the datasets that the recorded run made."""
        all_facts = [entry.facts for entry in self.record.entries.values()]
        return [Outline(**facts["outline"]) for facts in all_facts if "outline" in facts]

    def _entry(self, key: str, what: str) -> Entry:
        """Return the entry with this signature, or stop and say that `what` is not recorded."""
        return self.record.entries.get(key) or self.refuse(what)

    def _with_seeds(self, entry: Entry, seeds: list[int], what: str) -> Entry:
        """Return the part of a model's scores that these seeds gave.

        `facts["runs"]` describes each recorded seed, in the order of the samples' first axis.
        `refuse` raises if one of `seeds` is not among them.
        """
        runs = entry.facts["runs"]
        recorded_seeds = [run["seed"] for run in runs]
        if not set(seeds) <= set(recorded_seeds):
            self.refuse(what)
        places = [recorded_seeds.index(seed) for seed in seeds]
        samples = {
            metric: Sample(sample.values[places], sample.groups)
            for metric, sample in entry.samples.items()
        }
        return Entry(samples, facts={"runs": [runs[place] for place in places]})


def _is_shipped(recipe: str) -> bool:
    """Say whether the recipe, and any that it starts from, are as cbmlib ships them."""
    return all(RECIPES[name] is SHIPPED_RECIPES.get(name) for name in lineage(recipe))


def _baselines_key(data: Dataset, split: str) -> str:
    """Return the signature of the trivial baselines' scores on one split."""
    return signature("baselines", data, split)


def _scores_key(data: Dataset, model: Variant, settings: Settings, measure: Measure) -> str:
    """Return the signature of a model's scores. Variants that come to equal settings share it."""
    return signature(data, model.recipe, settings, measure)


def _failure_key(data: Dataset, settings: dict[Variant, Settings], seeds: list[int]) -> str:
    """Return the signature under which a record says that one of these runs failed."""
    return signature("failure", data, settings, seeds)
