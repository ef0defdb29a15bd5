"""Models that were made elsewhere: a plain module, and one of pytorch-concepts."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import cbmlib
from cbmlib import CbmlibError
from cbmlib.data import Images
from cbmlib.interventions import Expert, intervention_curve
from cbmlib.models import Settings
from cbmlib.models.information import cs_qmi, gram
from cbmlib.training import train
from cbmlib.training.losses import cs_qmi_penalty, intervention_loss, randint_mask


class Obedient(nn.Module):
    """For `easy`: right if the first two concepts are set, and else wrong in each of them."""

    def __init__(self):
        super().__init__()
        self.dropout, self.scale = nn.Dropout(0.9), nn.Parameter(torch.ones((), dtype=torch.double))

    def forward(self, x, concepts, mask):
        assert x.dtype == concepts.dtype == torch.double and not concepts[~mask].any()
        bits = torch.where(mask, concepts, self.dropout(x[:, :3]) < 0)
        return self.scale * functional.one_hot((2 * bits[:, 0] + bits[:, 1]).long(), 4)


def test_a_modules_curve_is_the_one_worked_out_by_hand(easy):
    model = Obedient().train()
    curve = intervention_curve(model, easy, Expert(repeats=20))
    assert [point.mean for point in curve.points] == pytest.approx([0, 0, 1 / 3, 1], abs=0.03)
    assert model.training and model.dropout.training


def test_our_model_behind_a_function_has_the_same_curve(easy):
    model, expert = train("cem", easy, Settings(max_steps=5)), Expert(error_rate=0.2)
    ours, wrapped = (intervention_curve(own, easy, expert) for own in (model, model.forward))
    assert np.array_equal(ours.area.values, wrapped.area.values)


def test_images_and_tensors_reach_the_model_and_one_logit_serves_two_classes(easy):
    def with_inputs(make):
        splits = {n: replace(s, x=make(len(s)), y=s.y % 2) for n, s in easy.splits.items()}
        return replace(easy, splits=splits, class_names=["no", "yes"])

    def model(x, concepts, mask):
        seen.add((x.dtype, x.shape[1:]))
        return 2 * concepts[:, 1] - 1

    seen = set()
    images = with_inputs(lambda rows: Images(np.zeros((rows, 9, 9), np.uint8)))
    assert intervention_curve(model, images, image_size=12).points[-1].mean == 1
    intervention_curve(model, with_inputs(lambda rows: torch.zeros(rows, 3, 4, 4)))
    assert seen == {(torch.uint8, (12, 12, 3)), (torch.float32, (3, 4, 4))}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Linear(5, 4), r"model\(x, concepts, mask\)"),
        (lambda x, c, mask: (x, c), "one tensor"),
        (lambda x, c, mask: x, "5 logits"),
        (lambda x, c, mask: x[:, :4] * torch.nan, "NaN"),
    ],
)
def test_a_model_of_another_form_is_told_the_right_one(model, message, easy):
    with pytest.raises(CbmlibError, match=message):
        intervention_curve(model, easy)


def test_randints_mask_has_its_chance_and_spares_blanks():
    torch.manual_seed(0)
    concepts = torch.tensor([0, 1, torch.nan]).repeat(4000, 1)
    assert randint_mask(concepts, 0.3).float().mean(0) == pytest.approx([0.3, 0.3, 0], abs=0.03)
    assert len(randint_mask(concepts, 0.5, by_row=False).unique(dim=0)) == 1


def test_the_penalty_is_eq_22_with_its_gradient():
    x, z = torch.randn(40, 2, 3).double(), torch.randn(40, 4, 2).double().requires_grad_()
    source = gram(x.flatten(1), 0.5)
    expected = sum(cs_qmi(gram(z[:, i], 0.5), source) for i in range(4)) / 4
    found = cs_qmi_penalty(z, x)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(own, z) for own in (found, expected)))
    torch.testing.assert_close(cs_qmi_penalty(z[:, 0], x), cs_qmi(gram(z[:, 0], 0.5), source))


@pytest.mark.slow
def test_a_pytorch_concepts_model_trains_with_l_int_and_is_audited(easy):
    from torch_concepts import Annotations
    from torch_concepts.nn import ConceptBottleneckModel

    torch.manual_seed(0)
    names = easy.concept_names
    annotations = Annotations(labels=[*names, "y"], cardinalities=[1, 1, 1, 4])
    theirs = ConceptBottleneckModel(5, annotations, ["y"])

    def predicted(x):
        return theirs(query=names, input=x).logits

    def model(x, concepts, mask):
        values = torch.where(mask, concepts, predicted(x).tensor.sigmoid())
        evidence = dict(zip(names, values.split(1, 1), strict=True))
        return theirs(query=["y"], input=x, evidence=evidence).logits

    x, c, y = (torch.tensor(getattr(easy["train"], part)) for part in "xcy")
    assert not isinstance(predicted(x), torch.Tensor)
    optimiser = torch.optim.Adam(theirs.parameters(), 0.1)
    for _ in range(60):  # L_int alone, so that it predicts nothing unaided
        optimiser.zero_grad()
        intervention_loss(model, x, c, y).backward()
        optimiser.step()

    aligned = {name: column for column, name in enumerate(names)}
    found = cbmlib.audit_model(model, easy, representation=predicted, aligned=aligned)
    assert found.curve[0].estimate < 0.8 and found.curve[-1].estimate == 1
    test = easy["test"]
    assert found.leakage == cbmlib.audit(test.c, test.y, predicted(torch.tensor(test.x))).leakage
    assert found.follows_concepts == "yes" and found.sufficiency
    with pytest.raises(CbmlibError, match="representation="):
        cbmlib.audit_model(model, easy)
