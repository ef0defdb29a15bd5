"""A model trained on a table: its scores, its audit, its folder and its explained predictions."""

import hashlib
import json
import tempfile
import textwrap
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tabulate import tabulate

from cbmlib import __version__
from cbmlib.auditing import Audit, Estimate, audit_model
from cbmlib.auditing.page import Section, write_page
from cbmlib.data import ConceptData, Images
from cbmlib.errors import CbmlibError
from cbmlib.features import image_features
from cbmlib.measures import Sample
from cbmlib.models import RECIPES, ConceptModel, decompose, load, predict, save, without_residual
from cbmlib.models.benign_cem import has_residual
from cbmlib.models.inference import reasons
from cbmlib.own_data import METRICS, MODEL, PAGE, SPLITS
from cbmlib.own_data.layout import Layout
from cbmlib.scoring import (
    METRIC_NAMES,
    accuracies,
    residual_use,
    trivial_accuracies,
    trivial_metric,
)
from cbmlib.tables.files import as_csv
from cbmlib.tuning import LINT

FORMAT_VERSION = 1
BASELINES = {"majority": "Majority answer", "concepts-only": "From true concepts"}
TOP = 3  # reasons for a prediction
CHUNK = 1024  # rows; their contributions are (rows, concepts, classes)


@dataclass(frozen=True)
class Run:
    """What `cbmlib train` has made."""

    model: ConceptModel
    layout: Layout
    data: ConceptData
    splits: pd.DataFrame  # each line of the table, and its split
    audit: Audit | None
    seed: int
    notes: list[str]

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
            "rows": {name: len(split) for name, split in self.data.splits.items()},
            "classes": self.data.class_names,
            "blank_concepts": _blank_concepts(self.data),
            "seed": self.seed,
            "device": self.model.provenance["device"],
            "versions": self.model.provenance["versions"],
            "settings": self.model.spec.settings.as_dict(),
            "notes": self.notes,
            "audit": self.audit.to_dict() if self.audit else None,
        }

    def to_text(self) -> str:
        scores = self._section()
        table = tabulate(scores.rows, scores.header, disable_numparse=True)
        found = [self.audit.sentence, *self.audit.notes] if self.audit else []
        texts = [textwrap.fill(text, 100) for text in (scores.reading, *self.notes, *found)]
        return "\n\n".join([texts[0], table, *texts[1:]])

    def save(self, folder: Path) -> None:
        """Everything is written aside first. Other files in `folder` are left alone."""
        above = next(place for place in (folder, *folder.resolve().parents) if place.exists())
        with tempfile.TemporaryDirectory(prefix=".cbmlib-", dir=above) as name:
            scratch, title = Path(name), RECIPES[self.model.spec.recipe].title
            save(self.model, scratch / MODEL)
            self.layout.save(scratch)
            (scratch / METRICS).write_text(json.dumps(self.to_dict(), indent=1) + "\n")
            (scratch / SPLITS).write_bytes(as_csv(self.splits).encode())
            title = f"{title} on {self.data.name}"
            write_page(scratch / PAGE, title, self.audit, self.notes, [self._section()])
            folder.mkdir(parents=True, exist_ok=True)
            for file in scratch.iterdir():
                file.replace(folder / file.name)

    def _section(self) -> Section:
        rows = []
        for metric in self.scores["model"]:
            if metric in METRIC_NAMES:
                own = self.scores["model"][metric]
                trivial = [self.scores[name].get(trivial_metric(metric)) for name in BASELINES]
                cells = [f"{_as_share(s):.1%}" if s else "" for s in (own, *trivial)]
                rows.append([METRIC_NAMES[metric], *cells])
        sizes = ", ".join(f"{len(split):,} {name}" for name, split in self.data.splits.items())
        reading = (
            f"On the test rows, from one training run with seed {self.seed} ({sizes} rows). "
            "Brackets are 95% intervals over rows, or over groups if there are any."
        )
        return Section("accuracy", "Scores", reading, ["", "The model", *BASELINES.values()], rows)


def audited(
    model: ConceptModel, data: ConceptData, by_concept: bool, seed: int
) -> tuple[Audit | None, list[str]]:
    """The audit of the test rows, if they allow one, and notes on the run."""
    notes = []
    if blanks := _blank_concepts(data):
        notes.append(f"{blanks:,} concept values are blank, and are left out of losses and scores.")
    seen = set(data["train"].y)
    if unseen := [name for index, name in enumerate(data.class_names) if index not in seen]:
        notes.append(f"No training row has the classes {unseen[:10]}.")
    if not RECIPES[model.spec.recipe].learns_concepts:
        notes.append("This model learns no concepts. Its first units stand in for them.")
    try:
        return audit_model(model, data, by_concept=by_concept, seed=seed), notes
    except CbmlibError as error:  # too few test rows must not cost the model
        return None, [*notes, f"Leakage was not measured on the test rows: {error}"]


def load_folder(folder: Path, device: str) -> tuple[ConceptModel, Layout]:
    """The model and the layout that `Run.save` wrote."""
    layout, model = Layout.load(folder), load(folder / MODEL, device)
    if layout.concept_names != model.spec.concept_names:
        raise CbmlibError(f"The files in {folder} are from different runs. Train again.")
    return model, layout


def fingerprint(weights: Path | None) -> str | None:
    return hashlib.sha256(weights.expanduser().read_bytes()).hexdigest() if weights else None


def frozen_features(
    layout: Layout, weights: Path | None, device: str, images: Images
) -> np.ndarray:
    """(rows, features), from the same backbone in training and in prediction."""
    if fingerprint(weights) != layout.weights:
        fix = "Give that file as --weights" if layout.weights else "Leave --weights out"
        raise CbmlibError(f"The model was trained on other weights of {layout.backbone}. {fix}.")
    return image_features(images, layout.backbone, layout.image_size, weights, device)


def explained(
    model: ConceptModel, layout: Layout, x: np.ndarray | Images, given: np.ndarray
) -> pd.DataFrame:
    """Predictions and their reasons. `given` is as `Layout.interventions` gives it."""
    chunks = [slice(start, start + CHUNK) for start in range(0, len(given), CHUNK)]
    parts = [_explained(model, layout, x[rows], given[rows]) for rows in chunks]
    return pd.concat(parts, ignore_index=True)


def _explained(
    model: ConceptModel, layout: Layout, x: np.ndarray | Images, given: np.ndarray
) -> pd.DataFrame:
    names, intervened = layout.concept_names, ~np.isnan(given)
    interventions = dict(zip(names, given.T, strict=True)) if intervened.any() else None
    seen = predict(model, x, interventions)
    columns = {
        "prediction": np.array(model.spec.class_names, object)[seen.labels],
        "probability": seen.probabilities.max(1),
    }
    for name, values in zip(model.spec.class_names, seen.probabilities.T, strict=True):
        columns[f"class {name}"] = values
    concepts = np.where(intervened, given, seen.concept_probabilities)
    for name, values in zip(names, concepts.T, strict=True):
        columns[f"concept {name}"] = values

    why = reasons(model, x, interventions)
    by_column = np.column_stack([why.concepts[:, group].sum(1) for group in layout.groups.values()])
    for rank, chosen in enumerate(np.argsort(-np.abs(by_column), 1, "stable")[:, :TOP].T, start=1):
        columns[f"reason {rank}"] = np.array(list(layout.groups), object)[chosen]
        columns[f"{why.kind} {rank}"] = by_column[np.arange(len(chosen)), chosen]
    named = np.zeros(len(given), np.float32)
    if has_residual(model):
        parts = decompose(model, x, interventions)
        named = seen.lead(parts.residual)
        columns |= {"contribution of the residual": named, "residual share": parts.residual_share}
    if why.rest is not None:
        columns["contribution of the rest"] = why.rest - named
    return pd.DataFrame(columns)


def _blank_concepts(data: ConceptData) -> int:
    """Blank cells of the table. A blank category is NaN in each of its parts."""
    firsts = [group[0] for group in data.groups.values()]
    return sum(int(np.isnan(split.c[:, firsts]).sum()) for split in data.splits.values())


def _as_share(score: Sample) -> Estimate:
    """With a rare class, a first-order interval can run past the ends of the scale."""
    return Estimate(score.mean, *np.clip(score.interval, 0, 1).tolist())


def _with_intervals(scores: dict[str, Sample]) -> dict[str, Any]:
    shares = {metric: _as_share(sample) for metric, sample in scores.items()}
    intervals = {
        metric: None if pd.isna(s.low) else (s.low, s.high) for metric, s in shares.items()
    }
    return {metric: sample.mean for metric, sample in scores.items()} | {"intervals": intervals}
