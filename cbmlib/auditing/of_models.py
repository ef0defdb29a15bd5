"""The audit of a cbmlib model, which knows its own columns and their split."""

from dataclasses import replace

import pandas as pd

from cbmlib.auditing.auditor import Auditor
from cbmlib.auditing.parts import Parts
from cbmlib.auditing.result import Audit, Estimate
from cbmlib.data import ConceptData, Images
from cbmlib.errors import CbmlibError
from cbmlib.interventions import intervention_curve
from cbmlib.models import ConceptModel, predict
from cbmlib.models.inference import columns
from cbmlib.scoring import trivial_accuracies


def audit_model(
    model: ConceptModel,
    data: ConceptData,
    *,
    split: str = "test",
    by_concept: bool = True,
    estimator: str = "nested",
    seed: int = 0,
) -> Audit:
    """All of `audit`, and the intervention curve. `by_concept=False` skips the slow measures."""
    if not isinstance(model, ConceptModel) or not isinstance(data, ConceptData):
        raise CbmlibError("Give a cbmlib model and its ConceptData. For arrays, use cbmlib.audit.")
    curve = intervention_curve(model, data, split=split, seed=seed)  # checks the rest, too
    rows, names = data[split], list(data.concept_names)
    auditor = Auditor(pd.DataFrame(rows.c, columns=names), rows.y, rows.patients, estimator, seed)
    if split in ("train", "val"):
        auditor.notes.append(f"The model was fitted or chosen on the {split} rows. Audit others.")
    own, aligned, residual = columns(model, rows.x)
    features = None if isinstance(rows.x, Images) else rows.x
    parts = Parts(residual=residual)
    if by_concept:
        parts = Parts(
            dict(zip(names, own.transpose(1, 0, 2), strict=True)) if own.size else {},
            dict(zip(names, aligned.transpose(1, 0, 2), strict=True)),
            residual,
            {name: [names[i] for i in group] for name, group in data.all_groups.items()},
        )
    found = auditor.run(predict(model, rows.x).representation, features, parts)
    trivial = trivial_accuracies(data["train"], rows)
    return replace(
        found,
        curve=[Estimate.of(point) for point in curve.points],
        baselines={
            n: Estimate.of(trivial[n]["task_accuracy"]) for n in ("majority", "concepts-only")
        },
    )
