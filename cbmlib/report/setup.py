"""Tables of what an experiment starts from: its data and its searches."""

import pandas as pd

from cbmlib.study import Dataset, Models, Outline, Search, Study, variant
from cbmlib.study.results import as_text
from cbmlib.study.search import VALIDATION_AUC


def overview(data: Dataset) -> pd.DataFrame:
    """Print what the data is and what its loader recoded, and return the splits' sizes."""
    data = Outline.of(data)
    concepts = f"{len(data.concept_names)} concepts"
    if len(data.concept_groups) < len(data.concept_names):
        concepts += f" in {len(data.concept_groups)} groups"
    print(f"{data.title}: {concepts}, {len(data.class_names)} classes")
    for what, count in data.counts.items():
        print(f"  {count:,} {what}")
    return pd.DataFrame(data.splits, index=["rows"])


def lint_weights(study: Study, search: Search, data: Dataset, models: Models) -> pd.DataFrame:
    """Return each model's validation AUC at each weight of L_int, and the weight that won."""
    choices = study.choose(search, data, [f"{model}+lint" for model in models])
    rows = {}
    for model, choice in zip(models, choices, strict=True):
        row = {
            f"weight {candidate['lint_weight']:g}": as_text(score, VALIDATION_AUC)
            for candidate, score in zip(choice.candidates, choice.scores, strict=True)
        }
        rows[variant(model).title] = row | {"chosen": f"{choice.best['lint_weight']:g}"}
    return pd.DataFrame(rows).T.rename_axis(columns=f"{data.title}: validation intervention AUC")


def tried_settings(study: Study) -> pd.DataFrame:
    """Return every setting that the study's searches tried, and whether it was chosen."""
    rows = []
    for (dataset, search, model), choice in study.choices.items():
        if search in study.searches:
            for candidate, score in zip(choice.candidates, choice.scores, strict=True):
                setting = ",".join(f"{name}={value:g}" for name, value in candidate.items())
                rows.append((dataset, model.model, setting, score.mean, candidate is choice.best))
    return pd.DataFrame(rows, columns=["dataset", "model", "setting", "validation", "chosen"])
