"""`Study`: the models of one experiment, trained with several seeds, and their results.

- A `Variant` is a model's name with any `changes` to its settings. Its `recipe` is the kind of
  model, which is the name without any "+lint" for the intervention loss.
- A `Measure` is one thing to measure of a model on one split.
- A `Search` tries some settings for a model, and keeps the best on the validation rows.
- A study's `source` trains and measures, or at the recorded scale answers from a stored run. A
  dataset is then only an `Outline`, with its names and sizes and no rows.
- A shift is a second test split, from another distribution. The results list it as a dataset of its
  own.
"""

import warnings
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cbmlib import cache
from cbmlib.data import ConceptData
from cbmlib.environment import is_checkout, output_folder, parse_cap, parse_seeds
from cbmlib.errors import CbmlibError
from cbmlib.interventions import Expert
from cbmlib.measures import Sample
from cbmlib.models import ConceptModel, Settings
from cbmlib.scales import Scale, scale_of
from cbmlib.study import measuring
from cbmlib.study.grid import Entries, Grid
from cbmlib.study.measuring import Measure, RowMeasure, scored_splits, table_name
from cbmlib.study.outline import Dataset, Outline
from cbmlib.study.records import record_path, write_record
from cbmlib.study.results import Results
from cbmlib.study.search import Choice, Search
from cbmlib.study.signatures import require_signable, signature
from cbmlib.study.sources import Recorded, Training
from cbmlib.study.variants import Models, Variant, variant
from cbmlib.study.workers import Workers
from cbmlib.training.anchoring import anchor_for
from cbmlib.training.building import check_size, prepared
from cbmlib.training.keys import rows_key

SettingsOf = Callable[[Dataset, str], Settings]  # from a dataset and a name in `RECIPES`


class Study:
    """An experiment: it trains models with several seeds, in parallel, and caches every run.

    Parameters
    ----------
    name : str
        Its name in the result tables. What comes before a "_" starts the names of its files.
    settings : Settings or callable, optional
        For every dataset and model, or a function `settings(data, recipe)` that gives each its own.
        What they leave open is filled as `train` fills it.
    search : list of Search
        Settings that the validation rows choose for each model, one search after another.
    scale : {"quick", "standard", "paper", "recorded"} or Scale, optional
        The default is `CBMLIB_SCALE`, or else quick. At the recorded scale nothing is trained, and
        every answer comes from the record that cbmlib ships under this name.
    seeds : int or list of int, optional
        A count, or the seeds themselves. The default is the scale's.
    device : str
    out : path, optional
        Where figures and tables go. The default is outputs/SCALE.
    jobs, scheduler : optional
        The number of local processes, or the address of a Dask cluster.

    Examples
    --------
    >>> from cbmlib.data import load
    >>> study = Study("example", seeds=2, jobs=1, settings=Settings(epochs=1))
    >>> results = study.run(load("xor"), ["joint-cbm"])
    >>> results["xor", "joint-cbm", "task_accuracy"].per_seed.shape
    (2,)
    """

    def __init__(
        self,
        name: str,
        *,
        settings: Settings | SettingsOf | None = None,
        search: Sequence[Search] = (),
        scale: str | Scale | None = None,
        seeds: int | str | Sequence[int] | None = None,
        device: str = "auto",
        out: str | Path | None = None,
        jobs: int | str | None = None,
        scheduler: str | None = None,
    ) -> None:
        if not (isinstance(settings, Settings | None) or callable(settings)):
            raise CbmlibError(f"settings must be like Settings(epochs=50), not {settings!r}.")
        _require_list("search", search, Search, "[Search([{'dropout': 0}, {'dropout': 0.2}])]")
        self.name = name
        self.starting_settings = settings or Settings()
        self.searches = list(search)
        self.scale = scale if isinstance(scale, Scale) else scale_of(scale)
        self.seeds = parse_seeds(self.scale.seeds if seeds is None else seeds)
        self.out = Path(str(out)).expanduser().resolve() if out else output_folder(self.scale.name)
        if is_checkout(self.out):
            raise CbmlibError("That would overwrite the committed results. Choose another `out`.")
        self.grid = Grid(Workers.chosen(jobs, scheduler), device, self.scale.weights)
        self.device = self.grid.local_device
        self.source: Any = Recorded(name) if self.scale.is_recorded else Training(self.grid)
        self.results = Results(self.seeds)
        # Each run's settings, device and package versions, by its dataset, model and seed.
        self.runs: dict[tuple[str, Variant, int], dict[str, Any]] = {}
        self.datasets: dict[str, Dataset] = {}  # by their names in the results
        self.choices: dict[tuple[str, Search, Variant], Choice] = {}  # by the dataset's name first

    def __repr__(self) -> str:
        return f"{self.scale.name} scale, seeds {self.seeds}, on {self.trained_on}"

    @property
    def trained_on(self) -> str:
        """The kind of device that trains the models, or that trained the recorded ones."""
        return self.source.record.about["device"]

    def data(self, make: Callable[..., ConceptData], *arguments: Any) -> Dataset:
        """Return the dataset `make(*arguments)`, or at the recorded scale only its `Outline`.

        A notebook gets each dataset in this way, so that it can be shown without the data.
        """
        require_signable(arguments)
        key = signature("data", make, arguments)
        return self.source.data(key, partial(make, *arguments), _name_of(make))

    def table(self, make: Callable[..., pd.DataFrame], *arguments: Any) -> pd.DataFrame:
        """Return the small table `make(*arguments)`, or at the recorded scale what it was.

        A notebook does in such a function whatever needs a trained model or a dataset's rows.
        """
        require_signable(arguments)
        searches = [(search.candidates, search.score, search.seeds) for search in self.searches]
        key = signature("table", make, arguments, self.seeds, self.starting_settings, searches)
        return self.source.table(key, partial(make, *arguments), _name_of(make))

    def save_record(self) -> None:
        """Write all that this study has measured to results/records/ in its output folder."""
        record = self.source.record
        record.about["seeds"] = self.seeds
        write_record(record, record_path(self.name, self.out))

    def run(
        self,
        data: Dataset,
        models: Models,
        *,
        experts: Sequence[Expert] = (),
        measures: Sequence[RowMeasure | Measure] = (),
        seeds: int | None = None,
    ) -> Results:
        """Train each model with each seed, and score it on the `test` split and on any `shift`.

        Parameters
        ----------
        data : ConceptData
        models : list
            Names in `RECIPES`, or variants.
        experts : list of Expert
            Adds an intervention curve for each.
        measures : list of functions
            Your own. `f(model, rows)` gets a `Split` and returns (rows,) values or a `Sample`,
            whose mean is the metric that takes the function's name. It may return a dict of such
            values instead.
        seeds : int, optional
            Use only that many of the study's seeds, for costly models.

        Returns
        -------
        Results
            All of this study's so far. `results[data.name, model, metric]` is a `Sample`.
        """
        _require_list("experts", experts, Expert, "[Expert()]")
        _require_list("measures", measures, Callable, "[my_function]")
        row_measures = [measure for measure in measures if not isinstance(measure, Measure)]
        has_curve = bool(experts)
        wanted = []
        for split in scored_splits(data):
            wanted.append(Measure(measuring.scores, split, (has_curve,)))
            wanted += [Measure(measuring.curve, split, (expert,)) for expert in experts]
            wanted += [Measure(measuring.by_row, split, (function,)) for function in row_measures]
        wanted += [measure for measure in measures if isinstance(measure, Measure)]
        return self.measure(data, models, wanted, seeds)

    def measure(
        self,
        data: Dataset,
        models: Models,
        measures: Sequence[Measure],
        seeds: int | None = None,
    ) -> Results:
        """Do as `run` does, but take only these measures, each on its own split."""
        _require_list("models", models, str | Variant, "['cem']")
        variants = [variant(model) for model in models]
        if isinstance(data, ConceptData):
            for model in variants:
                check_size(model.recipe, data)
        self._enter(data)
        settings = self._settings(data, variants, self.searches)
        used_seeds = self.seeds[: parse_cap("seeds", seeds)]
        measured = self._scores(data, settings, used_seeds, measures)
        entries = {}
        for (model, measure), entry in measured.items():
            for metric, sample in entry.samples.items():
                key = table_name(data, measure.split), model, metric
                if key in entries:
                    raise CbmlibError(f"Two measures give the metric {metric}. Rename one.")
                estimator = measure.estimator if metric == "leakage" else ""
                entries[key] = sample, estimator
        for key, (sample, estimator) in entries.items():
            self.results.add(key, sample, estimator)
        return self.results

    def models(
        self, data: Dataset, model: str | Variant, seeds: int | Sequence[int] | None = None
    ) -> list[ConceptModel]:
        """Return the trained model, with its anchor, for each seed of the study or of `seeds`."""
        if self.scale.is_recorded:
            self.source.refuse("A trained model")
        assert isinstance(data, ConceptData)
        self._enter(data)
        settings = self.settings(data, model)
        seeds = self.seeds if seeds is None else parse_seeds(seeds)
        networks = self.grid.models(data, variant(model), settings, seeds)
        # Only a what-if needs an anchor, so a grid's runs neither fit nor cache one.
        inputs = prepared(data, settings, self.device)
        for network, seed in zip(networks, seeds, strict=True):
            network.anchor = anchor_for(network, inputs, seed)
        return networks

    def settings(self, data: Dataset, model: str | Variant) -> Settings:
        """Return what a model is trained with on this data, after running any open search."""
        return self._settings(data, [variant(model)], self.searches)[variant(model)]

    def choose(self, search: Search, data: Dataset, models: Models) -> list[Choice]:
        """Return each model's choice in a search, and run the search for those that lack one."""
        self._enter(data)
        variants = [variant(model) for model in models]
        trials = {
            model: [variant(model, **candidate) for candidate in search.candidates]
            for model in variants
            if (data.name, search, model) not in self.choices
        }
        all_trials = [trial for of_model in trials.values() for trial in of_model]
        earlier = list(takewhile(lambda other: other is not search, self.searches))
        settings = self._settings(data, all_trials, earlier)
        measured = self._scores(data, settings, self.seeds[: search.seeds], [search.measure])
        for model, of_model in trials.items():
            scores = [measured[trial, search.measure].samples["score"] for trial in of_model]
            choice = Choice(search.candidates, scores)
            self.choices[data.name, search, model] = choice
            if search.metric:
                for trial, score in zip(of_model, scores, strict=True):
                    self.results[data.name, trial, search.metric] = score
                for name, value in choice.best.items():
                    for_every_seed = np.tile(value, (len(self.seeds), 1))
                    self.results[data.name, model, name] = Sample(for_every_seed)
        return [self.choices[data.name, search, model] for model in variants]

    def _scores(
        self,
        data: Dataset,
        settings: dict[Variant, Settings],
        seeds: list[int],
        measures: Sequence[Measure],
    ) -> Entries:
        """Return what each measure makes of each model, and list their runs in `runs`.

        An entry goes by the model and the measure. Its `facts["runs"]` has the seed, device,
        package versions and settings of each training.
        """
        entries = self.source.scores(data, settings, seeds, measures)
        for (model, _), entry in entries.items():
            for run in entry.facts["runs"]:
                row = {"model": model.model, "setting": model.setting, **run}
                self.runs[data.name, model, run["seed"]] = row
        return entries

    def _settings(
        self, data: Dataset, models: list[Variant], searches: list[Search]
    ) -> dict[Variant, Settings]:
        """Return each model's settings: the study's, then the searches' choices, then its own.

        This runs any search that has not chosen yet. A model's subject is the model whose choice it
        takes, which may be itself, or None if it takes none. `for_model` gives a "+lint" model its
        weight of that loss, and `completed` fills each setting that is still "auto".
        """
        chosen: dict[Variant, dict[str, Any]] = {model: {} for model in models}
        for search in searches:
            subjects = {model: search.subject_for(model) for model in models}
            searched = {model: subject for model, subject in subjects.items() if subject}
            if searched:
                choices = self.choose(search, data, list(searched.values()))
                for model, choice in zip(searched, choices, strict=True):
                    chosen[model] |= choice.best
        cap = {"max_steps": self.scale.max_steps} if self.scale.max_steps else {}
        settings = {}
        for model in models:
            start = self.starting_settings
            if not isinstance(start, Settings):
                start = start(data, model.recipe)
            start = self.source.completed(start.for_model(model.model), data)
            settings[model] = start.changed(**cap | chosen[model] | dict(model.changes))
        return settings

    def _enter(self, data: Dataset) -> None:
        """Register the data and any shift by name, and add their baselines to the results.

        The baselines need no training, such as always answering the commonest class. If the name
        already stands for other rows, their results are first moved to another name.
        """
        for split in scored_splits(data):
            name = table_name(data, split)
            earlier = self.datasets.get(name)
            if earlier is data:
                continue
            baselines = self.source.baselines(data, split)
            if earlier and _contents(earlier) != _contents(data):
                self._make_room(name)
            self.datasets[name] = data
            self.results.descriptions[name] = data.title
            for baseline, samples in baselines.items():
                for metric, sample in samples.items():
                    self.results[name, baseline, metric] = sample

    def _make_room(self, name: str) -> None:
        """Move all that the study holds of the dataset `name` to a free name like "name (1)"."""
        numbered = (f"{name} ({number})" for number in count(1))
        free = next(candidate for candidate in numbered if candidate not in self.datasets)
        self.datasets[free] = self.datasets[name]
        self.results.descriptions[free] = self.results.descriptions[name]
        tables: Any = self.results.samples, self.results.estimators, self.choices, self.runs
        for table in tables:  # each has keys that start with the dataset's name
            for key in [key for key in table if key[0] == name]:
                table[free, *key[1:]] = table.pop(key)
        warnings.warn(
            f"Other data was called {name!r} in this study, and its results are now under "
            f"{free!r}. To compare two datasets, give each a name of its own.",
            stacklevel=5,  # the user's call of `run`, by way of `measure` and `_enter`
        )


def _name_of(function: Callable[..., Any]) -> str:
    """Return what a message calls the function."""
    return f"`{getattr(function, '__name__', 'the function')}`"


def _contents(data: Dataset) -> str:
    """Return a hash of the rows and their names, which tells two datasets of one name apart."""
    if isinstance(data, Outline):
        return cache.key_of(data)
    names = list(data.concept_names), list(data.class_names), data.concept_groups
    return cache.key_of(names, {name: rows_key([rows]) for name, rows in data.splits.items()})


def _require_list(name: str, values: Any, kind: Any, example: str) -> None:
    """Refuse an argument that is no list of values of this kind."""
    is_list = isinstance(values, Collection) and not isinstance(values, str)
    if not (is_list and all(isinstance(value, kind) for value in values)):
        raise CbmlibError(f"{name} must be a list, such as {example}, not {values!r}.")
