"""The measures that several notebooks take of a trained model."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from cbmlib.models import Settings, predict
from cbmlib.report.measurements import ROUNDED_CONCEPT_AUC
from cbmlib.training import train


def test_the_auc_of_rounded_concepts_is_their_balanced_accuracy_without_the_blanks(easy):
    model = train("joint-cbm", easy, Settings(epochs=2))
    test = easy["test"]
    concepts = test.c.astype(float)
    concepts[:30, 0] = np.nan
    data = replace(easy, splits=easy.splits | {"test": replace(test, c=concepts)})
    accuracies = [
        balanced_accuracy_score(true[~np.isnan(true)], predicted[~np.isnan(true)])
        for true, predicted in zip(concepts.T, predict(model, test.x).concepts.T, strict=True)
    ]
    measured = ROUNDED_CONCEPT_AUC(model, data)["rounded_concept_auc"]
    assert measured.mean == pytest.approx(np.mean(accuracies))
    unrounded = roc_auc_score(test.c, predict(model, test.x).concept_probabilities)
    assert abs(measured.mean - unrounded) > 0.01  # so this model tells the two apart
