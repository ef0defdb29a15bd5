"""What a notebook talks to: its checked parameters, its data and its runs."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import pandas as pd

from cbmlib.data import ConceptData
from cbmlib.errors import CbmlibError
from cbmlib.folders import output_folder
from cbmlib.interventions import Expert
from cbmlib.models import ConceptModel, Settings
from cbmlib.options import parse_cap, parse_scale, parse_seeds
from cbmlib.report.claims import Claim, judge
from cbmlib.report.outputs import Outputs
from cbmlib.runs import datasets, evaluate
from cbmlib.runs.grid import Grid, Plan
from cbmlib.runs.lint import WeightSearch, awaits_weight
from cbmlib.runs.results import LINT, Results, Variant, variant
from cbmlib.runs.scales import BY_PAPER, is_smoke_run, settings_for
from cbmlib.runs.workers import Workers
from cbmlib.scoring import trivial_accuracies

__all__ = ["Study", "variant"]

MIN_SEEDS = 3  # for a verdict


class Study(Outputs):
    """One notebook's experiment. The keyword arguments are the notebook's parameters.

    `paper` says whose backbone and settings to use. `jobs` is a number of local processes, and
    `scheduler` the address of a Dask cluster.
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
    ) -> None:
        if paper not in tuple(BY_PAPER):
            raise CbmlibError(f"paper must be 1 or 2, or 'both', not {paper!r}.")
        self.scale_name = parse_scale(scale)
        self.scale = BY_PAPER[paper][self.scale_name]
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
        if weights is not None and not Path(str(weights)).expanduser().is_file():
            raise CbmlibError(
                f"There is no file {weights}. Give the weights as a state dict's path."
            )
        self.results = Results(self.seeds)
        validate = partial(self._score, plan=evaluate.validation_plan)
        self._lint = WeightSearch(self.scale.lint_weights, self.results, validate)
        self._weights = weights
        file = None if weights is None else Path(str(weights)).expanduser().resolve()
        self._grid = Grid(trained_on, workers, file)

    def __repr__(self) -> str:
        return f"{self._scale_label} scale, seeds {self.seeds}, on {self._grid.device.type}"

    def read(self, name: str) -> ConceptData:
        """The dataset at this scale, with its images."""
        return datasets.read(name, self.scale, self._max_rows)

    def read_xrays(self, source: str | None = None) -> ConceptData:
        """NIH with its AP views as the shift, or CheXpert with MIMIC-CXR."""
        return self.read(datasets.xray_dataset(source, self.scale))

    def features(self, data: ConceptData) -> ConceptData:
        """The data with frozen features in place of its images, unless this scale fine-tunes."""
        return datasets.as_features(data, self.scale, self._weights, self.device)

    def overview(self, data: ConceptData) -> pd.DataFrame:
        """Print what the data is and what its loader recoded, and return the splits' sizes."""
        k, groups, classes = len(data.concept_names), len(data.groups), len(data.class_names)
        grouped = f" in {groups} groups" if groups < k else ""
        print(f"{data.title}: {k} concepts{grouped}, {classes} classes")
        for what, count in data.counts.items():
            print(f"  {count:,} {what}")
        sizes = {name: {"rows": len(split)} for name, split in data.splits.items()}
        for name, split in data.splits.items():
            if split.patients is not None:
                sizes[name]["patients"] = len(set(split.patients))
        return pd.DataFrame(sizes)

    def settings(self, data: ConceptData, model: str | Variant) -> Settings:
        chosen = variant(model)
        changes = {"max_steps": self._max_steps, **dict(chosen.changes)}
        if awaits_weight(chosen):
            changes["lint_weight"] = self._lint.weight(data, chosen)
        return settings_for(self.scale, data.name, chosen.recipe).changed(**changes)

    def lint_weights(self, data: ConceptData, models: Sequence[str | Variant]) -> pd.DataFrame:
        """Each model's validation area at each weight of L_int, and the one that "+lint" takes."""
        plain = [variant(model, lint_weight=0) for model in models]
        return self._lint.table(
            data, [replace(model, model=model.recipe + LINT) for model in plain]
        )

    def settings_table(self, data: ConceptData, models: Sequence[str | Variant]) -> pd.DataFrame:
        """Each model's settings, but for those that all of them leave at the default."""
        table = pd.DataFrame(
            {variant(model).title: asdict(self.settings(data, model)) for model in models}
        ).map(str)
        defaults = pd.Series({name: str(value) for name, value in asdict(Settings()).items()})
        return table[table.ne(defaults, axis=0).any(axis=1)].T

    def run(
        self,
        data: ConceptData,
        models: Sequence[str | Variant],
        *,
        leakage: bool = False,
        sufficiency: bool = False,
        experts: Sequence[Expert] = (),
    ) -> Results:
        """Train and score each model with each seed, with an intervention curve for each expert.

        Returns all of this study's results so far.
        """
        if isinstance(models, str | Variant):
            raise CbmlibError(f"Give a list of models, such as [{models!r}].")
        if not isinstance(experts, Sequence) or not all(isinstance(e, Expert) for e in experts):
            raise CbmlibError(f"experts must be a list, such as [Expert()], not {experts!r}.")
        self._add_baselines(data)
        variants = self._tuned(data, models)
        plan = partial(
            evaluate.held_out_plan,
            with_leakage=leakage,
            with_sufficiency=sufficiency,
            experts=experts,
        )
        self._score(data, variants, plan)
        return self.results

    def models(
        self, data: ConceptData, model: str | Variant, seeds: int | Sequence[int] | None = None
    ) -> list[ConceptModel]:
        """The trained model for each of the study's seeds, or for each of `seeds`."""
        settings = self.settings(data, model)
        wanted = self.seeds if seeds is None else parse_seeds(seeds)
        return self._grid.models(data, variant(model), settings, wanted, self.device)

    def conclude(self, claims: Sequence[Claim]) -> pd.DataFrame:
        """Judge the claims, write this notebook's rows of both tables, and return the verdicts."""
        if not self.results.samples:
            raise CbmlibError("There is nothing to conclude yet. Call run first.")
        rows = [judge(claim, self.results, self._withheld(claim)) for claim in claims]
        if self._grid.records:
            self.save_table(pd.DataFrame(self._grid.records.values()), "runs")
        return self._record(self.results.table().assign(device=self._grid.device.type), rows)

    def _tuned(self, data: ConceptData, models: Sequence[str | Variant]) -> list[Variant]:
        variants = [variant(model) for model in models]
        self._lint.choose(data, variants)  # in one grid, and not model by model
        return variants

    def _add_baselines(self, data: ConceptData) -> None:
        for split in evaluate.scored_splits(data):
            name = evaluate.table_name(data, split)
            self.results.descriptions[name] = data.title
            for baseline, scores in trivial_accuracies(data["train"], data[split]).items():
                for metric, sample in scores.items():
                    self.results[name, baseline, metric] = sample

    def _score(self, data: ConceptData, variants: Sequence[Variant], plan: Plan) -> None:
        grid = {model: self.settings(data, model) for model in variants}
        self.results.descriptions[data.name] = data.title
        self.results.samples |= self._grid.scores(data, grid, self.seeds, plan)

    @property
    def is_small(self) -> bool:
        """Whether this run is only meant to show that the code works: quick, or capped."""
        return self.scale.stand_ins or self._capped

    @property
    def _capped(self) -> bool:
        return bool(self._max_steps or self._max_rows or self._image_size)

    def _withheld(self, claim: Claim) -> str:
        if is_smoke_run(self.scale, claim.quantity.dataset, claim.quantity.model.recipe):
            return f"only a smoke run at the {self.scale_name} scale"
        if self._capped:
            return "the run was capped"
        return f"fewer than {MIN_SEEDS} seeds" if len(self.seeds) < MIN_SEEDS else ""
