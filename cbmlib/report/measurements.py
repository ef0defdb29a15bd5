"""What the papers' notebooks measure of a model, beyond its accuracies and its curves."""

import numpy as np

from cbmlib.data import ConceptData
from cbmlib.measures import Sample, leakage
from cbmlib.measures.estimators import surprise_by_row
from cbmlib.models import RECIPES, ConceptModel, predict
from cbmlib.scoring import auc_by_row, by_group
from cbmlib.study import Measure
from cbmlib.study.measuring import Metrics


def _published_leakage(model: ConceptModel, data: ConceptData, split: str) -> Metrics:
    """Measure a concept model's leakage in each of the first paper's ways.

    Every seed's model is measured on the same rows, so that the estimates can be paired.
    """
    if not RECIPES[model.spec.recipe].learns_concepts:
        return {}
    rows = data[split]
    prediction = predict(model, rows.x)
    c = np.nan_to_num(rows.c, nan=2)  # a blank is a state of its own

    def leakage_by(estimator: str, representation: np.ndarray) -> Sample:
        return leakage(c, rows.y, representation, estimator=estimator, groups=rows.groups)

    predictor = leakage_by("predictor", prediction.representation)
    matrix = leakage_by("matrix", prediction.representation)
    with_predicted_concepts = surprise_by_row(rows.y, np.hstack([c, prediction.concepts]))
    return {
        "leakage": predictor,
        "leakage_matrix": matrix,
        "leakage_matrix_permuted": leakage_by("matrix-permuted", prediction.representation),
        # Eq. 8, as in measures.clm, without fitting the expensive side a second time.
        "clm_predictor": predictor - leakage_by("predictor", prediction.concepts),
        "clm_matrix": matrix - leakage_by("matrix", prediction.concepts),
        "error_leakage": Sample(surprise_by_row(rows.y, c) - with_predicted_concepts, rows.groups),
    }


def _rounded_concept_auc(model: ConceptModel, data: ConceptData, split: str) -> Metrics:
    """Measure the ROC AUC of the 0/1 concept predictions, the second paper's "concept AUC".

    It equals the concepts' mean balanced accuracy, so any constant answer scores 50%.
    """
    rows = data[split]
    truth = np.floor(rows.c + 0.5)  # a soft score counts as its nearer state, and a blank stays NaN
    by_row = auc_by_row(truth, predict(model, rows.x).concepts)
    return by_group({"rounded_concept_auc": by_row}, rows)


PUBLISHED_LEAKAGE = Measure(_published_leakage, estimator="predictor")
ROUNDED_CONCEPT_AUC = Measure(_rounded_concept_auc)
