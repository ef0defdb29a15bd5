"""A model trained on a table: its scores and its audit, as text, as JSON and as a page."""

import json
import textwrap
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cbmlib import __version__
from cbmlib.auditing import Audit, Estimate, audit_model
from cbmlib.auditing.page import Section, render_page
from cbmlib.cli.model_folder import save_folder
from cbmlib.cli.output import METRICS, PAGE, SPLITS
from cbmlib.data import ConceptData
from cbmlib.errors import CbmlibError
from cbmlib.measures import Sample
from cbmlib.models import RECIPES, ConceptModel, without_residual
from cbmlib.models.residual import has_residual
from cbmlib.scoring import (
    METRIC_NAMES,
    accuracies,
    accuracy_by_concept,
    residual_use,
    trivial_accuracies,
    trivial_metric,
)
from cbmlib.tables.dataset import TableData
from cbmlib.tables.files import as_csv
from cbmlib.tuning import LINT

FORMAT_VERSION = 1
NAMES = METRIC_NAMES | {"intervened_accuracy": "accuracy after interventions"}
BASELINES = {"majority": "Majority answer", "concepts-only": "From true concepts"}


@dataclass
class Run:
    """What `cbmlib train` has made."""

    model: ConceptModel
    data: TableData
    audit: Audit | None
    seed: int
    notes: list[str]
    checksum: str | None = None  # of the folder, once it is saved

    @classmethod
    def of(
        cls, model: ConceptModel, data: TableData, seed: int, *, by_concept: bool, examples: bool
    ) -> "Run":
        """Audit the model on the test rows, if they allow it, and return the run."""
        notes, audit = notes_on(data), None
        if not RECIPES[model.spec.recipe].learns_concepts:
            notes.append("This model learns no concepts. Its first units stand in for them.")
        try:
            audit = audit_model(model, data, by_concept=by_concept, examples=examples, seed=seed)
            audit = audit.placed(data.lines[data.lines["split"] == "test"])
        except CbmlibError as error:  # too few test rows must not cost the model
            notes.append(f"Leakage was not measured on the test rows: {error}")
        return cls(model, data, audit, seed, notes)

    @cached_property
    def by_concept(self) -> dict[str, dict[str, Sample]]:
        return accuracy_by_concept(self.model, self.data, "test")

    @cached_property
    def scores(self) -> dict[str, dict[str, Sample]]:
        """On the test rows: the model's, then each baseline's."""
        trivial = trivial_accuracies(self.data["train"], self.data["test"])
        own = accuracies(self.model, self.data, "test", with_concepts=True)
        if has_residual(self.model):
            own |= residual_use(self.model, self.data, "test")
            alone = accuracies(without_residual(self.model), self.data, "test", with_concepts=False)
            own["residual_off_balanced_accuracy"] = alone["balanced_accuracy"]  # a class may vanish
        return {"model": own} | {name: trivial[name] for name in BASELINES}

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "cbmlib": __version__,
            "model": self.model.spec.recipe + LINT * bool(self.model.spec.settings.lint_weight),
            **_with_intervals(self.scores["model"]),
            "baselines": {name: _with_intervals(self.scores[name]) for name in BASELINES},
            "by_concept": {name: _with_intervals(own) for name, own in self.by_concept.items()},
            "rows": {name: len(split) for name, split in self.data.splits.items()},
            "classes": self.data.class_names,
            "blank_concepts": _blank_concepts(self.data),
            "seed": self.seed,
            "device": self.model.provenance["device"],
            "versions": self.model.provenance["versions"],
            "settings": _settings_used(self.model),
            "notes": self.notes,
            "audit": self.audit.to_dict() if self.audit else None,
            "checksum": self.checksum,
        }

    def to_text(self) -> str:
        sections, found = (
            self._sections(),
            [*self.audit.summary(), *self.audit.notes] if self.audit else [],
        )
        texts = [textwrap.fill(text, 100) for text in (sections[0].reading, *found, *self.notes)]
        return "\n\n".join([texts[0], *map(str, sections), *texts[1:]])

    def save(self, folder: Path) -> None:
        self.checksum = save_folder(folder, self.model, self.data.layout)
        (folder / METRICS).write_text(json.dumps(self.to_dict(), indent=1) + "\n")
        (folder / SPLITS).write_bytes(as_csv(self.data.lines).encode())
        title = f"{RECIPES[self.model.spec.recipe].title} on {self.data.name}"
        (folder / PAGE).write_bytes(render_page(title, self.audit, self.notes, self._sections()))

    def _sections(self) -> list[Section]:
        rows = []
        for metric in self.scores["model"]:
            if metric in NAMES:
                own = self.scores["model"][metric]
                trivial = [self.scores[name].get(trivial_metric(metric)) for name in BASELINES]
                cells = [f"{as_share(s):.1%}" if s else "" for s in (own, *trivial)]
                rows.append([NAMES[metric], *cells])
        reading = (
            f"On the test rows, from one training run with seed {self.seed} ({sizes_of(self.data)} "
            "rows). Brackets are 95% intervals over rows, or over groups if there are any."
        )
        concepts = Section(
            "Accuracy by concept",
            "A category counts as right if its likeliest state is. A soft score counts as yes from "
            "0.5 on.",
            ["Concept", "The model", "Majority answer"],
            [
                [n, *(f"{as_share(s):.1%}" for s in own.values())]
                for n, own in self.by_concept.items()
            ],
        )
        return [Section("Scores", reading, ["", "The model", *BASELINES.values()], rows), concepts]


def _settings_used(model: ConceptModel) -> dict[str, Any]:
    """Return the settings, with the backbone and the image size that really read the inputs.

    In `Settings`, those two describe only a network that is fine-tuned whole.
    """
    settings, backbone = model.spec.settings, model.spec.backbone
    return settings.as_dict() | {
        "backbone": backbone.name if backbone else None,
        "image_size": backbone.size if backbone else None,
        "fine_tuned": bool(settings.backbone),
    }


def sizes_of(data: ConceptData) -> str:
    return ", ".join(f"{len(split):,} {name}" for name, split in data.splits.items())


def notes_on(data: TableData) -> list[str]:
    notes = list(data.notes)
    if blanks := _blank_concepts(data):
        notes.append(f"{blanks:,} concept values are blank, and are left out of losses and scores.")
    seen = set(data["train"].y)
    if unseen := [name for index, name in enumerate(data.class_names) if index not in seen]:
        notes.append(f"No training row has the classes {unseen[:10]}.")
    return notes


def _blank_concepts(data: ConceptData) -> int:
    """Blank cells of the table. A blank category is NaN in each of its parts."""
    firsts = [group[0] for group in data.concept_groups.values()]
    return sum(int(np.isnan(split.c[:, firsts]).sum()) for split in data.splits.values())


def as_share(score: Sample) -> Estimate:
    """With a rare class, a first-order interval can run past the ends of the scale."""
    return Estimate(score.mean, *np.clip(score.interval, 0, 1).tolist())


def _with_intervals(scores: dict[str, Sample]) -> dict[str, Any]:
    shares = {metric: as_share(sample) for metric, sample in scores.items()}
    intervals = {
        metric: None if pd.isna(s.low) else (s.low, s.high) for metric, s in shares.items()
    }
    return {metric: sample.mean for metric, sample in scores.items()} | {"intervals": intervals}
