"""A blank concept counts in no loss and no score, and nobody intervenes on it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from batches import batch_of, loss_on
from sklearn.metrics import roc_auc_score
from torch.nn import functional

from cbmlib.interventions import intervention_curve
from cbmlib.models import RECIPES, Settings, Stage, predict
from cbmlib.models.pcbm import linear_svms
from cbmlib.scoring import accuracies
from cbmlib.training import train


@pytest.fixture(scope="module")
def patchy(easy):
    """Most of the concepts that are on are blank, so reading a blank as 0 would turn them off."""
    rng, splits = np.random.default_rng(1), {}
    for name, split in easy.splits.items():
        blank = rng.random(split.c.shape) < np.where(split.c, 0.7, 0.1)
        splits[name] = replace(split, c=np.where(blank, np.nan, split.c))
    return replace(easy, splits=splits)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [name for name in RECIPES if RECIPES[name].learns_concepts])
@pytest.mark.usefixtures("no_anchors")
def test_every_model_learns_its_concepts_around_the_blanks(recipe, patchy, easy):
    settings = Settings(
        epochs=15,
        learning_rate=0.03,
        concept_weight=5,
        weigh_by_rarity=True,
        samples=2,
        lint_weight=float(recipe != "beyond-cbm"),  # its edits are slow
    )
    seen = predict(train(recipe, patchy, settings), easy["test"].x)
    assert seen.concepts[easy["test"].c == 1].mean() > 0.75


def test_losses_and_scores_are_those_of_the_filled_cells(patchy):
    model, test = train("joint-cbm", patchy, Settings(epochs=1)), patchy["test"]
    rows, known = batch_of(test, model.device), ~np.isnan(test.c)
    logits = model.encode(rows.x).logits
    expected = functional.binary_cross_entropy_with_logits(logits[known], rows.c[known])
    assert loss_on(model, Stage(task_loss=False), test).item() == pytest.approx(expected.item())

    seen, scores = predict(model, test.x), accuracies(model, patchy, "test", True)
    aucs = [
        roc_auc_score(test.c[rows, i], seen.concept_probabilities[rows, i])
        for i, rows in enumerate(known.T)
    ]
    assert scores["concept_auc"].mean == pytest.approx(np.mean(aucs))
    assert scores["concept_accuracy"].mean == pytest.approx((seen.concepts == test.c)[known].mean())
    assert intervention_curve(model, patchy).points[-1].mean == scores["intervened_accuracy"].mean


def test_an_svm_ignores_the_rows_where_its_concept_is_blank(patchy):
    x, c = torch.tensor(patchy["train"].x), torch.tensor(patchy["train"].c[:, :1])
    known = ~c[:, 0].isnan()
    for ours, filled in zip(linear_svms(x, c), linear_svms(x[known], c[known]), strict=True):
        assert torch.allclose(ours, filled, atol=0.01)
