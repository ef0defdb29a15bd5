"""A reason supports its prediction, on models whose weights are set by hand or trained."""

import numpy as np
import pandas as pd
import pytest
import torch
from worlds import world

from cbmlib.cli.predictions import explained
from cbmlib.models import Settings, predict
from cbmlib.models.base import Spec
from cbmlib.models.reasons import reasons
from cbmlib.models.recipes import build
from cbmlib.training import train

NAMES = ["round", "colour=pale", "colour=blue", "colour=purple"]


def by_hand(weights, bias):
    """Its input is the concepts' logits, and `weights` and `bias` give the second class's logit."""
    spec = Spec("joint-cbm", 4, NAMES, ["no", "yes"], Settings(), {"colour": [1, 2, 3]})
    model = build(spec).requires_grad_(False).eval()
    model.bottleneck.project.weight.copy_(torch.eye(4))
    model.bottleneck.project.bias.zero_()
    model.head.linear.weight.copy_(torch.tensor([[0, 0, 0, 0], weights]))
    model.head.linear.bias.copy_(torch.tensor([0, bias]))
    return model


def table_of(model, x):
    x = np.asarray(x, np.float32)
    table = explained(model, x, np.full((len(x), model.spec.concepts), np.nan, np.float32))
    return table.mask(table == "")


def test_reasons_for_and_against_are_listed_apart():
    row = table_of(by_hand([-2, 0, 0, 6], 0), [[20, 0, 0, 20]]).iloc[0]
    assert list(row[["prediction", "reason 1", "state 1"]]) == ["yes", "colour", "purple"]
    assert list(row[["against 1", "against state 1"]]) == ["round", "yes"]
    # Purple is 4 above the mean state, and round is 1 below midway.
    assert list(row[["contribution 1", "against contribution 1"]]) == pytest.approx([4, -1])
    assert row[["reason 2", "against 2", "doubt"]].isna().all()


@pytest.mark.parametrize(("bias", "confirmed"), [(-3, "no"), (1, "yes")])
def test_a_state_that_helps_only_by_its_doubt_is_no_reason(bias, confirmed):
    """Pale is likeliest, and speaks against. The 45% of purple are what makes the prediction."""
    x = [[20, *np.log([0.5, 0.05, 0.45])]]
    row = table_of(by_hand([1, 0, 0, 10], bias), x).iloc[0]
    assert list(row[["prediction", "reason 1"]]) == ["yes", "round"] and pd.isna(row["reason 2"])
    doubt = row[["doubt", "doubt state", "prediction if confirmed"]]
    assert list(doubt) == ["colour", "pale", confirmed]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["chain-cbm", "cem", "benign-cem", "probcbm", "logit-cbm"])
def test_confirming_any_reason_keeps_the_prediction(recipe):
    data = world("classes", rows=1000).data
    model = train(recipe, data, Settings(epochs=8, learning_rate=0.02, samples=2))
    x = 0.3 * data["test"].x  # so that the concepts are in doubt
    table, classes = table_of(model, x), np.array(data.class_names)

    def confirmed(name_column, state_column):
        interventions = {}
        for name in data.concept_groups:
            states = table[state_column].where(table[name_column] == name)
            interventions[name] = states if name == "size" else states.map({"no": 0, "yes": 1})
        return classes[predict(model, x, interventions).labels]

    for rank in (1, 2, 3):
        assert list(confirmed(f"reason {rank}", f"state {rank}")) == list(table["prediction"])
    assert table["reason 1"].notna().mean() > 0.5 and table["doubt"].notna().any()
    expected = table["prediction if confirmed"].fillna(table["prediction"])
    assert list(confirmed("doubt", "doubt state")) == list(expected)
    assert not (table.filter(regex=r"^(contribution|effect) \d") <= 0).any(axis=None)
    assert not (table.filter(regex=r"^against (contribution|effect)") >= 0).any(axis=None)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["small-hybrid-cbm", "probcbm"])
def test_a_part_agrees_with_switching_the_concept(recipe, easy):
    model = train(recipe, easy, Settings(epochs=10, learning_rate=0.02, samples=2))
    x = easy["test"].x[:1]
    on, off = (predict(model, x, {"a": value}) for value in (1, 0))
    best, second = np.argsort(-on.logits[0])[:2]
    moved = on.logits - off.logits if recipe != "probcbm" else on.probabilities - off.probabilities
    expected = moved[0, best] if recipe == "probcbm" else (moved[0, best] - moved[0, second]) / 2
    assert reasons(model, x, {"a": 1}).parts[0, 0] == pytest.approx(expected, abs=1e-4)
