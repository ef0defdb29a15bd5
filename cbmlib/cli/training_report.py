"""A model trained on a table: its scores and its audit, as text, as JSON and as a page.

A score is a `Sample`: a value for each test row, whose mean is the score and whose resampling gives
its 95% interval. The `BASELINES` need no model. One always gives the commonest class, and the other
predicts it from the true concepts. An audit measures leakage, which is what a model's head reads
about the label beyond the true concepts.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cbmlib import __version__
from cbmlib.auditing import Audit, audit_model
from cbmlib.auditing.answers import USES_ELSE, Answer, as_text, is_it_any_good
from cbmlib.auditing.findings import as_json, wrapped
from cbmlib.auditing.page import render_page
from cbmlib.auditing.performance import Performance, Recall, performance_of_model
from cbmlib.auditing.sections import Section, explaining_sections, performance_sections
from cbmlib.cli.model_folder import save_folder
from cbmlib.cli.output import METRICS, PAGE, SPLITS
from cbmlib.data import ConceptData
from cbmlib.errors import CbmlibError
from cbmlib.measures import Estimate, Sample
from cbmlib.models import RECIPES, ConceptModel, without_residual
from cbmlib.models.residual import has_residual
from cbmlib.models.settings import LINT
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

FORMAT_VERSION = 1
BASELINES = {"majority": "Majority answer", "concepts-only": "From true concepts"}
Scores = dict[str, Sample]  # by metric


@dataclass
class TrainingReport:
    """What `cbmlib train` has made. All scores are on the test rows."""

    model: ConceptModel
    data: TableData
    seed: int
    scores: Scores
    baselines: dict[str, Scores]
    by_concept: dict[str, Scores]
    performance: Performance
    audit: Audit | None
    notes: list[str]
    checksum: str | None = None  # of the folder, once it is saved

    @classmethod
    def of(
        cls, model: ConceptModel, data: TableData, seed: int, **audit_options: Any
    ) -> "TrainingReport":
        """Score the model, and audit it if the test rows allow that."""
        notes = notes_on(data)
        if not RECIPES[model.spec.recipe].learns_concepts:
            notes.append("This model learns no concepts. Its first units stand in for them.")
        try:
            audit = audit_model(model, data, seed=seed, **audit_options)
            audit = audit.asked_through("train", table_rows=len(data.lines))
            audit = audit.placed(data.lines[data.lines["split"] == "test"])
        except CbmlibError as error:  # too few test rows must not cost the model
            audit = None
            notes.append(f"Leakage was not measured on the test rows: {error}")
        trivial = trivial_accuracies(data["train"], data["test"])
        return cls(
            model,
            data,
            seed,
            scores=_test_scores(model, data),
            baselines={name: trivial[name] for name in BASELINES},
            by_concept=accuracy_by_concept(model, data, "test"),
            performance=(audit and audit.performance) or performance_of_model(model, data, "test"),
            audit=audit,
            notes=notes,
        )

    @property
    def answers(self) -> list[Answer]:
        """The audit's plain answers. Without an audit, only the first can be given."""
        if self.audit:
            return self.audit.answers
        untested = Answer(USES_ELSE, "unknown", "Not tested.", "The notes say why.")
        return [is_it_any_good(self.performance), untested]

    def to_dict(self) -> dict[str, Any]:
        """Return the content of metrics.json."""
        spec = self.model.spec
        return {
            "format_version": FORMAT_VERSION,
            "cbmlib": __version__,
            "answers": [as_json(answer) for answer in self.answers],
            "model": spec.recipe + LINT if spec.settings.lint_weight else spec.recipe,
            **_as_json(self.scores),
            "performance": as_json(self.performance),
            "baselines": {name: _as_json(scores) for name, scores in self.baselines.items()},
            "by_concept": {name: _as_json(scores) for name, scores in self.by_concept.items()},
            "rows": {name: len(split) for name, split in self.data.splits.items()},
            "classes": self.data.class_names,
            "blank_concepts": _count_blank_concepts(self.data),
            "seed": self.seed,
            "device": self.model.provenance["device"],
            "versions": self.model.provenance["versions"],
            "settings": _settings_used(self.model),
            "notes": self.notes,
            "audit": self.audit.to_dict() if self.audit else None,
            "checksum": self.checksum,
        }

    def to_text(self) -> str:
        """Return the plain answers, the scores, the verdicts and the notes, for a terminal."""
        overall, by_concept = self._sections()
        parts = [
            as_text(self.answers, self.audit.steps if self.audit else ()),
            *map(str, explaining_sections(self.audit) if self.audit else ()),
            *map(str, performance_sections(self.performance)),
            wrapped(overall.reading),
            str(overall),
            str(by_concept),
        ]
        if self.audit:
            parts += [self.audit.details(), *map(wrapped, self.audit.notes)]
        return "\n\n".join([*parts, *map(wrapped, self.notes)])

    def save(self, folder: Path) -> None:
        """Write the model, its layout, its scores, the rows' splits and the page."""
        self.checksum = save_folder(folder, self.model, self.data)
        (folder / METRICS).write_text(json.dumps(self.to_dict(), indent=1) + "\n")
        (folder / SPLITS).write_bytes(as_csv(self.data.lines).encode())
        title = f"{RECIPES[self.model.spec.recipe].title} on {self.data.name}"
        sections = self._sections()
        if not self.audit:  # which brings these itself
            sections = [*performance_sections(self.performance), *sections]
        page = render_page(title, self.audit, self.notes, sections, answers=self.answers)
        (folder / PAGE).write_bytes(page)

    def _sections(self) -> list[Section]:
        """Return two tables: the model's scores beside the baselines', and each concept's.

        A `Section` takes a title, a text on how to read it, the header and the rows. Only the
        metrics that have a title in `METRIC_NAMES` are shown. `trivial_metric` names the baselines'
        metric to compare with: a baseline takes no interventions, so its plain accuracy stands
        beside intervened ones.
        """
        rows = []
        for metric, score in self.scores.items():
            if metric in METRIC_NAMES:
                trivial = [scores.get(trivial_metric(metric)) for scores in self.baselines.values()]
                rows.append([METRIC_NAMES[metric], *map(_percent, [score, *trivial])])
        overall = Section(
            "Scores",
            f"On the test rows, from one training run with seed {self.seed} ({sizes_of(self.data)} "
            "rows). Brackets are 95% intervals over rows, or over groups if there are any.",
            ["", "The model", *BASELINES.values()],
            rows,
        )
        by_concept = Section(
            "Accuracy by concept",
            "A category counts as right if its likeliest state is. A soft score counts as yes from "
            "0.5 on.",
            ["Concept", "The model", "Majority answer"],
            [[name, *map(_percent, scores.values())] for name, scores in self.by_concept.items()],
        )
        return [overall, by_concept]


def _test_scores(model: ConceptModel, data: ConceptData) -> Scores:
    """Return the model's scores on the task and the concepts, and what they owe to any residual.

    A residual is a path to the label beside the concepts, which ChainCBM and BenignCEM can switch
    off. For them, `residual_use` adds its share in the predictions, and the accuracy without it.
    Balanced accuracy is the mean of the classes' recalls.
    """
    scores = accuracies(model, data, "test", with_concepts=True)
    if has_residual(model):
        scores |= residual_use(model, data, "test")
        # Without the residual, a rare class may never be predicted.
        alone = accuracies(without_residual(model), data, "test", with_concepts=False)
        scores["residual_off_balanced_accuracy"] = alone["balanced_accuracy"]
    return scores


def _settings_used(model: ConceptModel) -> dict[str, Any]:
    """Return the settings, with the backbone and the image size that really read the inputs.

    The backbone is the pretrained network that turns images or texts into features. `spec.settings`
    names one only if it is fine-tuned whole, while `spec.backbone` describes a frozen one too.
    """
    settings = model.spec.settings
    backbone = model.spec.backbone
    return settings.as_dict() | {
        "backbone": backbone.name if backbone else None,
        "image_size": backbone.size if backbone else None,
        "fine_tuned": bool(settings.backbone),
    }


def sizes_of(data: ConceptData) -> str:
    """Return the splits' sizes in words, such as "650 train, 150 val, 200 test"."""
    return ", ".join(f"{len(split):,} {name}" for name, split in data.splits.items())


def notes_on(data: TableData) -> list[str]:
    """Return the table's notes, and those on blank concepts and on classes that training lacks."""
    notes = list(data.notes)
    if blanks := _count_blank_concepts(data):
        notes.append(f"{blanks:,} concept values are blank, and are left out of losses and scores.")
    seen = set(data["train"].y)
    if unseen := [name for index, name in enumerate(data.class_names) if index not in seen]:
        notes.append(f"No training row has the classes {unseen[:10]}.")
    return notes


def _count_blank_concepts(data: ConceptData) -> int:
    """Count the blank concept cells. A blank category is NaN in every state, and counts once.

    `concept_groups` has the columns of the concepts `c` for each category, and for each other
    concept by itself.
    """
    first_states = [columns[0] for columns in data.concept_groups.values()]
    return sum(int(np.isnan(split.c[:, first_states]).sum()) for split in data.splits.values())


def as_share(score: Sample) -> Estimate:
    """Return a score with its interval cut to 0 and 1, which it can pass if a class is rare.

    Every resample of a perfect score is perfect too, however few its rows. So it gets Clopper and
    Pearson's lower bound for that many rows, or groups.
    """
    low, high = np.clip(score.interval, 0, 1).tolist()
    if np.isclose(low, 1):
        units = np.arange(score.values.shape[1]) if score.groups is None else score.groups
        low = Recall.of(np.ones(len(units), bool), units).share.low
    return Estimate(score.mean, low, high)


def _percent(score: Sample | None) -> str:
    """Return a score and its interval in percent, or an empty cell if there is none."""
    return f"{as_share(score):.1%}" if score else ""


def _as_json(scores: Scores) -> dict[str, Any]:
    """Return each metric's mean, and under "intervals" its interval, or None if it has none."""
    shares = {metric: as_share(score) for metric, score in scores.items()}
    intervals = {
        metric: None if np.isnan(share.low) else (share.low, share.high)
        for metric, share in shares.items()
    }
    return {metric: share.estimate for metric, share in shares.items()} | {"intervals": intervals}
