"""What the papers' notebooks measure of a model, beyond its accuracies and its curves."""

from cbmlib.data import ConceptData
from cbmlib.models import ConceptModel, predict
from cbmlib.scoring import auc_by_row, by_group, yes_or_no
from cbmlib.study import Measure
from cbmlib.study.measuring import Metrics


def _rounded_concept_auc(model: ConceptModel, data: ConceptData, split: str) -> Metrics:
    """Measure the ROC AUC of the 0/1 concept predictions, the second paper's "concept AUC".

    It equals the concepts' mean balanced accuracy, so any constant answer scores 50%.
    """
    rows = data[split]
    by_row = auc_by_row(yes_or_no(rows.c), predict(model, rows.x).concepts)
    return by_group({"rounded_concept_auc": by_row}, rows)


ROUNDED_CONCEPT_AUC = Measure(_rounded_concept_auc)
