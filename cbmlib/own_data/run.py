"""What `cbmlib train` has made, and the folder that it is saved as."""

import json
import tempfile
import textwrap
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tabulate import tabulate

from cbmlib import __version__
from cbmlib.auditing import Audit, Estimate
from cbmlib.auditing.page import Section, write_page
from cbmlib.data import ConceptData
from cbmlib.measures import Sample
from cbmlib.models import RECIPES, ConceptModel, save, without_residual
from cbmlib.models.residual import has_residual
from cbmlib.own_data import outputs
from cbmlib.own_data.layout import Layout
from cbmlib.runs.results import LINT
from cbmlib.scoring import (
    METRIC_NAMES,
    accuracies,
    residual_use,
    trivial_accuracies,
    trivial_metric,
)
from cbmlib.tables.writing import as_csv

FORMAT_VERSION = 1
BASELINES = {"majority": "Majority answer", "concepts-only": "From true concepts"}


@dataclass(frozen=True)
class Run:
    model: ConceptModel
    layout: Layout
    data: ConceptData
    splits: pd.DataFrame  # each line of the table, and its split
    audit: Audit | None
    seed: int
    blank_concepts: int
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
            "blank_concepts": self.blank_concepts,
            "seed": self.seed,
            "device": self.model.provenance["device"],
            "versions": self.model.provenance["versions"],
            "settings": asdict(self.model.spec.settings),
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
            save(self.model, scratch / outputs.MODEL)
            self.layout.save(scratch)
            (scratch / outputs.METRICS).write_text(json.dumps(self.to_dict(), indent=1) + "\n")
            (scratch / outputs.SPLITS).write_bytes(as_csv(self.splits).encode())
            title = f"{title} on {self.data.name}"
            write_page(scratch / outputs.PAGE, title, self.audit, self.notes, [self._section()])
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


def _as_share(score: Sample) -> Estimate:
    """With a rare class, a first-order interval can run past the ends of the scale."""
    return Estimate(score.mean, *np.clip(score.interval, 0, 1).tolist())


def _with_intervals(scores: dict[str, Sample]) -> dict[str, Any]:
    shares = {metric: _as_share(sample) for metric, sample in scores.items()}
    intervals = {
        metric: None if pd.isna(s.low) else (s.low, s.high) for metric, s in shares.items()
    }
    return {metric: sample.mean for metric, sample in scores.items()} | {"intervals": intervals}
