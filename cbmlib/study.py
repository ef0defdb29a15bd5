"""What a notebook talks to: its checked parameters, its data and its runs."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cbmlib import cache
from cbmlib.data import ConceptData
from cbmlib.environment import output_folder, parse_cap, parse_scale, parse_seeds
from cbmlib.errors import CbmlibError
from cbmlib.features import frozen
from cbmlib.interventions import Expert
from cbmlib.measures import Sample
from cbmlib.models import ConceptModel, Settings
from cbmlib.report import causes
from cbmlib.report.causes import Factor
from cbmlib.report.claims import Claim, Quantity, Rule, judge
from cbmlib.report.outputs import Outputs, WholeTable
from cbmlib.runs import evaluate, scales
from cbmlib.runs.grid import Grid, Plan
from cbmlib.runs.results import VALIDATION_AREA, Results, Variant, as_text, variant
from cbmlib.runs.workers import RunsFailed, Workers
from cbmlib.scoring import trivial_accuracies
from cbmlib.training.anchoring import anchor_for
from cbmlib.training.checkpoints import rows_key
from cbmlib.training.defaults import completed
from cbmlib.tuning import LINT, Choice, search

__all__ = ["Factor", "Study", "variant"]

MIN_SEEDS = 3  # for a verdict
Models = Sequence[str | Variant]
Runner = Callable[..., object]  # like `Study.run`: it takes the data, the models and `seeds`


class Study(Outputs):
    """An experiment: it trains models with several seeds, in parallel, and caches every run.

    Parameters
    ----------
    notebook : str
        Its name in the result tables. What comes before a "_" starts the names of its files.
    scale : {"quick", "standard", "paper"}, optional
        Which data and budget the built-in datasets get. The default is `CBMLIB_SCALE`, or quick.
    seeds : int or list of int, optional
        A count, or the seeds themselves. The default is the scale's.
    device : str
    out : path, optional
        Where figures and tables go. The default is outputs/SCALE.
    max_steps, max_rows, image_size : int, optional
        Caps on each stage, split and image. A capped run gives no verdict.
    weights : path, optional
        A state dict of the backbone, in place of the download.
    paper : {1, 2}
        Whose backbone and settings to use.
    jobs, scheduler : optional
        The number of local processes, or the address of a Dask cluster.
    settings : Settings, optional
        For every dataset and model, in place of the paper's and of our own choices.

    Examples
    --------
    >>> study = Study("example", seeds=2, jobs=1, settings=Settings(epochs=1))
    >>> results = study.run(study.read("xor"), ["joint-cbm"])
    >>> results["xor", "joint-cbm", "task_accuracy"].per_seed.shape
    (2,)
    """

    def __init__(
        self,
        notebook: str,
        *,
        scale: str | None = None,
        seeds: int | str | Sequence[int] | None = None,
        device: str = "auto",
        out: str | Path | None = None,
        max_steps: int | str | None = None,
        max_rows: int | str | None = None,
        weights: str | Path | None = None,
        image_size: int | str | None = None,
        paper: int | str = 1,
        jobs: int | str | None = None,
        scheduler: str | None = None,
        settings: Settings | None = None,
    ) -> None:
        if paper not in tuple(scales.BY_PAPER):
            raise CbmlibError(f"paper must be 1 or 2, or 'both', not {paper!r}.")
        if not isinstance(settings, Settings | None):
            raise CbmlibError(f"settings must be like Settings(epochs=50), not {settings!r}.")
        self.scale_name = parse_scale(scale)
        self.scale = scales.BY_PAPER[paper][self.scale_name]
        self._image_size = parse_cap("image_size", image_size)
        if self._image_size:
            self.scale = replace(self.scale, image_size=self._image_size)
        self._max_steps = parse_cap("max_steps", max_steps)
        self._max_rows = parse_cap("max_rows", max_rows)
        super().__init__(
            notebook,
            Path(str(out)).expanduser().resolve() if out else output_folder(self.scale_name),
            parse_seeds(self.scale.seeds if seeds is None else seeds),
            f"capped {self.scale_name}" if self._capped else self.scale_name,
        )
        workers = Workers.chosen(jobs, scheduler)
        self.device, trained_on = workers.devices(device)
        file = None if weights is None else Path(str(weights)).expanduser().resolve()
        if file and not file.is_file():
            raise CbmlibError(
                f"There is no file {weights}. Give the weights as a state dict's path."
            )
        self.results, self._grid = Results(self.seeds), Grid(trained_on, workers, file)
        self._shared = settings
        self._choices: dict[tuple[str, Variant], Choice] = {}  # what validation chose
        self._datasets: dict[str, ConceptData] = {}  # by their names in the results
        self._trials = causes.Trials()

    def __repr__(self) -> str:
        return f"{self._scale_label} scale, seeds {self.seeds}, on {self._grid.device.type}"

    def read(self, name: str) -> ConceptData:
        """The built-in dataset at this scale, with its images."""
        return scales.read(name, self.scale, self._max_rows)

    def read_xrays(self, source: str | None = None) -> ConceptData:
        """NIH with its AP views as the shift, or CheXpert with MIMIC-CXR."""
        return self.read(scales.xray_dataset(source, self.scale))

    def features(self, data: ConceptData) -> ConceptData:
        """The data with frozen features in place of its images, unless this scale fine-tunes."""
        return scales.as_features(data, self.scale, self._grid.weights, self.device)

    def overview(self, data: ConceptData) -> pd.DataFrame:
        """Print what the data is and what its loader recoded, and return the splits' sizes."""
        k, groups, classes = (
            len(data.concept_names),
            len(data.concept_groups),
            len(data.class_names),
        )
        grouped = f" in {groups} groups" if groups < k else ""
        print(f"{data.title}: {k} concepts{grouped}, {classes} classes")
        for what, times in data.counts.items():
            print(f"  {times:,} {what}")
        sizes = {name: {"rows": len(split)} for name, split in data.splits.items()}
        for name, split in data.splits.items():
            if split.groups is not None:
                sizes[name]["patients"] = len(set(split.groups))
        return pd.DataFrame(sizes)

    def settings(self, data: ConceptData, model: str | Variant) -> Settings:
        """What a model is trained with on this data, after any tuning and its variant's changes."""
        own = variant(model)
        if own.awaits_weight:
            self._tuned(data, [own])
        is_papers_fine_tuning = self.scale.paper == 2 and self.scale.fine_tunes
        if self._shared or not (data.origin or is_papers_fine_tuning):
            shared = completed(self._shared, data)
        else:
            is_complete = not data.withheld
            shared = scales.settings_for(self.scale, data.origin, own.recipe, is_complete)
        cap = {"max_steps": self._max_steps} if self._max_steps else {}
        return shared.changed(**cap | self._chosen(data, own) | dict(own.changes))

    def settings_table(self, data: ConceptData, models: Models) -> pd.DataFrame:
        """Each model's settings, but for those that all of them leave at the default."""
        settings = {variant(model).title: self.settings(data, model) for model in models}
        table = pd.DataFrame({title: own.as_dict() for title, own in settings.items()}).map(str)
        shown = [name for own in settings.values() for name in own.departures()]
        return table[table.index.isin(shown)].T

    def lint_weights(self, data: ConceptData, models: Models) -> pd.DataFrame:
        """Each model's validation AUC at each weight of L_int, and the one that "+lint" takes."""
        plain = [variant(model, lint_weight=0) for model in models]
        with_lint = self._tuned(data, [replace(own, model=own.recipe + LINT) for own in plain])
        rows = {}
        for model, searched in zip(plain, with_lint, strict=True):
            best, scores = self._weight_choice(data, searched)
            cells = {f"weight {w:g}": as_text(area, VALIDATION_AREA) for w, area in scores.items()}
            rows[model.title] = cells | {"chosen": f"{best:g}"}
        return pd.DataFrame(rows).T.rename_axis(columns=f"{data.title}: validation area")

    def run(
        self,
        data: ConceptData,
        models: Models,
        *,
        leakage: bool = False,
        sufficiency: bool = False,
        experts: Sequence[Expert] = (),
        measures: Sequence[evaluate.OwnMeasure] = (),
        seeds: int | None = None,
    ) -> Results:
        """Train each model with each seed, and score it on the `test` split and on any `shift`.

        Parameters
        ----------
        data : ConceptData
        models : list
            Names in `RECIPES`, or variants.
        leakage, sufficiency : bool
            Add the first paper's leakage measures, or the terms of the second's Theorem A.1.
        experts : list of Expert
            Adds an intervention curve for each.
        measures : list of functions
            Your own. `f(model, rows)` gets a `Split` and returns (rows,) values, whose mean is the
            metric that takes the function's name. It may return a dict of such values instead.
        seeds : int, optional
            Use only that many of the study's seeds, for costly models.

        Returns
        -------
        Results
            All of this study's so far. `results[data.name, model, metric]` is a `Sample`.
        """
        if isinstance(models, str | Variant):
            raise CbmlibError(f"Give a list of models, such as [{models!r}].")
        if not isinstance(experts, Sequence) or not all(isinstance(e, Expert) for e in experts):
            raise CbmlibError(f"experts must be a list, such as [Expert()], not {experts!r}.")
        if not isinstance(measures, Sequence) or not all(map(callable, measures)):
            raise CbmlibError(f"measures must be a list of functions, not {measures!r}.")
        self._add_baselines(data)
        plan = partial(
            evaluate.held_out_plan,
            with_leakage=leakage,
            with_sufficiency=sufficiency,
            experts=experts,
            own=measures,
        )
        self._score(data, self._tuned(data, models), plan, parse_cap("seeds", seeds))
        return self.results

    def models(
        self, data: ConceptData, model: str | Variant, seeds: int | Sequence[int] | None = None
    ) -> list[ConceptModel]:
        """Return the trained model, with its anchor, for each seed of the study or of `seeds`."""
        self._enter(data)
        settings = self.settings(data, model)
        wanted = self.seeds if seeds is None else parse_seeds(seeds)
        networks = self._grid.models(data, variant(model), settings, wanted, self.device)
        # Only a what-if needs an anchor, so a grid's runs neither fit nor cache one.
        inputs = data if settings.backbone else frozen(data, self.device, settings.last_block)
        for network, seed in zip(networks, wanted, strict=True):
            network.anchor = anchor_for(network, inputs, seed)
        return networks

    def explain(
        self, claims: Sequence[Claim], factors: Sequence[Factor], run: Runner | None = None
    ) -> pd.DataFrame:
        """Measure each claim that was not reproduced again, with one factor changed at a time.

        `conclude` then names the cause. A model keeps the weight of L_int that it had. An
        experiment whose training fails, as by diverging, gets a warning and the verdict "not run".

        Parameters
        ----------
        claims : list of Claim
        factors : list of Factor
        run : callable, optional
            In place of `run`, where the claims need more than accuracies.
        """
        failed = [claim for claim in claims if self._verdict(claim) == "not reproduced"]
        rules = {claim: claim.deciding_rule(self.results) for claim in failed}
        judged = set(causes.models_in(rules.values()))
        for factor in factors:
            covered = {claim: rule for claim, rule in rules.items() if factor.covers(rule)}
            model, dataset = partial(self._under, factor), None
            if covered and factor.data:
                self._add_baselines(data := factor.data())
                dataset = data.name
            after = {c: causes.changed(rule, model, dataset) for c, rule in covered.items()}
            after = {claim: rule for claim, rule in after.items() if rule != rules[claim]}
            # A model that the factor leaves alone must keep the seeds behind its verdict.
            is_shared = not judged.isdisjoint(causes.models_in(after.values()))
            for claim, rule in after.items():
                try:
                    self._measure([rule], run, None if is_shared else factor.seeds)
                except RunsFailed as error:
                    warnings.warn(f"With {factor.name}: {error}", stacklevel=2)
                    self._trials.add_failure(claim, factor.name, self.results)
                else:
                    self._trials.add(claim, factor.name, rule, self.results)
        return WholeTable(self._trials.readable(failed, [factor.name for factor in factors]))

    def backbone_factors(self, images: ConceptData, only: Models) -> list[Factor]:
        """Smaller images as a control, and then the backbone's last block fine-tuned on them.

        There are none in a quick or capped run, or where the scale fine-tunes already.
        """

        def smaller(kind: str, last_block: bool) -> ConceptData:
            scale = replace(self.scale, image_size=scales.BLOCK_IMAGE_SIZE)
            title = f"{images.title}, {scale.image_size} px"
            data = replace(images, name=f"{images.name}-{kind}", description=title)
            return scales.as_features(data, scale, self._grid.weights, self.device, last_block)

        if self.is_small or self.scale.fine_tunes:
            return []
        factor = partial(Factor, only=only, seeds=scales.BLOCK_SEEDS)
        return [
            factor("smaller images", {}, partial(smaller, "small", False)),
            factor(
                "a fine-tuned last block",
                {"last_block": True},
                partial(smaller, "last-block", True),
            ),
        ]

    def recheck(self, claims: Sequence[Claim], run: Runner | None = None) -> pd.DataFrame:
        """Judge the second paper's claims again, with our tuned settings in place of its recipe.

        `run` is as for `explain`, and here too a model keeps its weight of L_int.
        """
        factor = Factor(causes.TUNED, lambda model: variant(model, **scales.tuned_2(model.recipe)))
        tuned = partial(self._under, factor)
        judged = [] if self.scale.fine_tunes else [c for c in claims if not self._withheld(c)]
        again = {
            claim: replace(claim, rules=tuple(causes.changed(rule, tuned) for rule in claim.rules))
            for claim in judged
        }
        self._measure([rule for claim in again.values() for rule in claim.rules], run)
        for claim, other in again.items():
            self._trials.add(claim, causes.TUNED, other.deciding_rule(self.results), self.results)
        return WholeTable(self._trials.readable(judged, [causes.TUNED]))

    def conclude(self, claims: Sequence[Claim]) -> pd.DataFrame:
        """Judge the claims, write this notebook's rows of both tables, and return the verdicts."""
        if not self.results.samples:
            raise CbmlibError("There is nothing to conclude yet. Call run first.")
        rows = [judge(claim, self.results, self._withheld(claim)) for claim in claims]
        for claim, row in zip(claims, rows, strict=True):
            row |= self._trials.columns(claim, row["verdict"])
            if data := self._datasets.get(claim.quantity.dataset):
                own = "" if self._shared else data.origin
                row["recipe"] = scales.recipe_name(self.scale, own)
        if len(trials := self._trials.table(claims)):
            self.save_table(trials, "factors")
        if runs := [{"dataset": key[0]} | run for key, run in self._grid.records.items()]:
            self.save_table(pd.DataFrame(runs), "runs")
        return self._record(self.results.table().assign(device=self._grid.device.type), rows)

    @property
    def is_small(self) -> bool:
        """Whether this run is only meant to show that the code works: quick, or capped."""
        return self.scale.stand_ins or self._capped

    @property
    def _capped(self) -> bool:
        return bool(self._max_steps or self._max_rows or self._image_size)

    def _withheld(self, claim: Claim) -> str:
        """Why the claim gets no verdict from this run, if it gets none."""
        data = self._datasets.get(claim.quantity.dataset)
        if data and scales.is_smoke_run(self.scale, data.origin, claim.quantity.model.recipe):
            return f"only a smoke run at the {self.scale_name} scale"
        if self._capped:
            return "the run was capped"
        return f"fewer than {MIN_SEEDS} seeds" if len(self.seeds) < MIN_SEEDS else ""

    def _verdict(self, claim: Claim) -> str:
        return judge(claim, self.results, self._withheld(claim))["verdict"]

    def _under(self, factor: Factor, term: Quantity) -> Variant:
        model = term.model
        if model.awaits_weight:
            weight = self.settings(self._datasets[term.dataset], model).lint_weight
            model = variant(model, lint_weight=weight)
        changed = factor.applied(model)
        return changed if changed != model or factor.data else term.model

    def _measure(self, rules: Iterable[Rule], run: Runner | None, seeds: int | None = None) -> None:
        compared = causes.models_in(rules)
        for name in dict.fromkeys(dataset for dataset, _ in compared):
            models = [model for dataset, model in compared if dataset == name]
            (run or self.run)(self._datasets[name], models, seeds=seeds)

    def _add_baselines(self, data: ConceptData) -> None:
        self._enter(data)
        for split in evaluate.scored_splits(data):
            name = evaluate.table_name(data, split)
            for baseline, scores in trivial_accuracies(data["train"], data[split]).items():
                for metric, sample in scores.items():
                    self.results[name, baseline, metric] = sample

    def _score(
        self, data: ConceptData, models: Iterable[Variant], plan: Plan, seeds: int | None = None
    ) -> None:
        grid = {model: self.settings(data, model) for model in models}
        self.results.update(self._grid.scores(data, grid, self.seeds[:seeds], plan))

    def _tuned(self, data: ConceptData, models: Models) -> list[Variant]:
        """The models as variants, once validation has chosen each open weight of L_int."""
        variants = [variant(model) for model in models]
        waiting = [model for model in variants if model.awaits_weight]
        self._search(data, waiting, "lint_weight", self.scale.lint_weights)
        for model in waiting:  # so that the choice reaches metrics.csv, as its trials do
            best = self._weight_choice(data, model).best
            self.results[data.name, model, "lint_weight"] = Sample(np.array(best))
        return variants

    def _search(
        self, data: ConceptData, models: Iterable[Variant], name: str, values: Sequence[float]
    ) -> None:
        """Choose the setting `name` for each model that has not had its turn on this data."""

        def validate(trials: list[tuple[Variant, float]]) -> list[Sample]:
            return self._validate(data, [variant(own, **{name: value}) for own, value in trials])

        self._enter(data)
        waiting = {model: values for model in models if (data.name, model) not in self._choices}
        for model, choice in search(waiting, validate, key=lambda area: area.mean).items():
            self._choices[data.name, model] = choice

    def _validate(self, data: ConceptData, trials: list[Variant]) -> list[Sample]:
        self._score(data, trials, evaluate.validation_plan)
        return [self.results[data.name, trial, VALIDATION_AREA] for trial in trials]

    def _weight_choice(self, data: ConceptData, model: Variant) -> Choice:
        return self._choices[data.name, model]

    def _chosen(self, data: ConceptData, model: Variant) -> dict[str, Any]:
        return {"lint_weight": self._weight_choice(data, model).best} if model.awaits_weight else {}

    def _enter(self, data: ConceptData) -> None:
        """Give the data its names in the results. Other data that had one keeps its own rows."""
        for split in evaluate.scored_splits(data):
            name = evaluate.table_name(data, split)
            earlier = self._datasets.get(name, data)
            if earlier is not data and _contents(earlier) != _contents(data):
                free = next(new for n in count(1) if (new := f"{name} ({n})") not in self._datasets)
                self._rename(name, free)
                warnings.warn(
                    f"Other data was called {name!r} in this study, and its results are now under "
                    f"{free!r}. To compare two datasets, give each a name of its own.",
                    stacklevel=4,
                )
            self._datasets[name], self.results.descriptions[name] = data, data.title

    def _rename(self, old: str, new: str) -> None:
        results = self.results
        self._datasets[new] = self._datasets[old]
        results.descriptions[new] = results.descriptions[old]
        tables: Any = results.samples, results.by_estimator, self._choices, self._grid.records
        for table in tables:
            for key in [key for key in table if key[0] == old]:
                table[new, *key[1:]] = table.pop(key)


def _contents(data: ConceptData) -> str:
    names = list(data.concept_names), list(data.class_names), data.concept_groups, data.origin
    return cache.key_of(names, {name: rows_key([rows]) for name, rows in data.splits.items()})
