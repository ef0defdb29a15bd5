"""Models that were made elsewhere: a plain module, and one of pytorch-concepts."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import cbmlib
from cbmlib import CbmlibError
from cbmlib.data import ConceptData, Images, Split
from cbmlib.interventions import Expert, intervention_curve
from cbmlib.interventions.what_ifs import answers
from cbmlib.measures.information import cs_qmi, gram
from cbmlib.models import Settings
from cbmlib.models.wrapping import as_concept_model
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
    ours, wrapped = (intervention_curve(form, easy, expert) for form in (model, model.forward))
    assert np.array_equal(ours.area.values, wrapped.area.values)


def test_your_own_model_must_say_which_concepts_are_uncertain(easy):
    with pytest.raises(CbmlibError, match="Give concept_probabilities"):
        intervention_curve(Obedient(), easy, Expert(order="uncertain"))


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
        (lambda x, c, mask: x + c[:, :1], "5 logits"),
        (lambda x, c, mask: x[:, :4] * torch.nan, "NaN"),
        (lambda x, c, mask: x[mask], "IndexError.*\n.*wrap it in a function"),
    ],
)
def test_a_model_of_another_form_is_told_the_right_one(model, message, easy):
    with pytest.raises(CbmlibError, match=message):
        intervention_curve(model, easy)


@pytest.fixture(scope="module")
def counting():
    """Two concepts, which are the signs of the inputs, and a label that counts them."""
    x = np.random.default_rng(0).normal(size=(257, 2))  # the last batch has one row
    rows = Split(x, x > 0, (x > 0).sum(1))
    others = replace(rows, x=1.01 * x)
    return ConceptData("count", {"train": others, "val": others, "test": rows}, [*"ab"], [*"012"])


def seen_concepts(x, concepts, mask):
    return torch.where(mask, concepts, (8 * x).sigmoid())


def count_logits(x, concepts, mask):
    return -5 * (seen_concepts(x, concepts, mask).sum(1, keepdim=True) - torch.arange(3)) ** 2


def chances_read(model, rows, classes):
    """The probabilities that cbmlib reads off the model, with every concept flipped."""
    splits = dict.fromkeys(["train", "val", "test"], replace(rows, y=rows.y % classes))
    wrapped = as_concept_model(
        model, ConceptData("rows", splits, [*"ab"], [*"012"][:classes]), rows
    )
    return answers(wrapped, rows.x, rows.c, 1 - rows.c[None])[0, 0]


def flipped(rows):
    return torch.tensor(rows.x), torch.tensor(1 - rows.c), torch.ones(rows.c.shape, dtype=bool)


@pytest.mark.parametrize(
    "ending",
    [
        lambda logits: logits,
        lambda logits: logits.softmax(1),
        lambda logits: logits.log_softmax(1),
        lambda logits: logits.half().softmax(1),
        lambda logits: logits.bfloat16().softmax(1).float(),
        lambda logits: logits.softmax(1).numpy(),
        lambda logits: logits.exp() / logits.exp().sum(1, keepdim=True),
    ],
)
def test_probabilities_are_read_as_their_logits_are(ending, counting):
    rows = counting["test"]
    chances = chances_read(lambda *arguments: ending(count_logits(*arguments)), rows, 3)
    assert chances == pytest.approx(count_logits(*flipped(rows)).softmax(1).numpy(), abs=0.005)


def test_a_sigmoid_for_each_class_is_read_as_shares(counting):
    def model(*arguments):
        return (count_logits(*arguments) + 2).sigmoid()

    scores = model(*flipped(counting["test"])).numpy()
    expected = scores / scores.sum(1, keepdims=True)
    assert chances_read(model, counting["test"], 3) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("rows", [1, 257])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("ends_in_sigmoid", [False, True])
def test_one_output_from_0_to_1_is_a_logit_if_a_linear_layer_gives_it(
    ends_in_sigmoid, frozen, rows, counting
):
    head, split = nn.Linear(2, 1).requires_grad_(not frozen), counting["test"][:rows]
    head.load_state_dict({"weight": torch.tensor([[0.3, 0.5]]), "bias": torch.tensor([0.1])})

    def model(*arguments):
        logit = head(seen_concepts(*arguments)).squeeze(1)
        return logit.sigmoid() if ends_in_sigmoid else logit

    expected = 1 / (1 + np.exp(-((1 - split.c) @ [0.3, 0.5] + 0.1)))
    assert chances_read(model, split, 2)[:, 1] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        seen_concepts,  # two logits from 0 to 1, which do not sum to 1
        lambda x, c, mask: (c[:, 0] - c[:, 1] + 0.5).numpy(),  # until a concept is set, too
    ],
)
def test_small_logits_are_not_taken_for_probabilities(model, counting):
    rows = counting["test"]
    logits = torch.as_tensor(model(*flipped(rows)))
    expected = logits.softmax(1)[:, 1] if logits.dim() == 2 else logits.sigmoid()
    assert chances_read(model, rows, 2)[:, 1] == pytest.approx(expected.numpy(), abs=1e-5)


@pytest.mark.parametrize("outputs", [1, 3])
def test_l_int_and_its_gradient_are_the_same_for_probabilities(outputs, counting):
    torch.manual_seed(0)
    x, c, _ = flipped(counting["test"])
    head, y = nn.Linear(2, outputs), c[:, 0].long()
    head.load_state_dict({"weight": torch.rand(outputs, 2) / 3, "bias": torch.rand(outputs) / 3})
    if outputs == 1:
        ending = torch.sigmoid
        expected = functional.binary_cross_entropy_with_logits(head(c)[:, 0], c[:, 0])
    else:
        ending = nn.Softmax(1)
        expected = functional.cross_entropy(head(c), y)
    (gradient,) = torch.autograd.grad(expected, head.weight)
    for model in (lambda x, c, mask: head(c), lambda x, c, mask: ending(head(c))):
        loss = intervention_loss(model, x, c, y)
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(torch.autograd.grad(loss, head.weight)[0], gradient)

    certain = intervention_loss(lambda x, c, mask: ending(1000 * head(c)), x, c, y)
    assert certain.isfinite() and torch.autograd.grad(certain, head.weight)[0].isfinite().all()


@pytest.mark.slow
def test_a_model_that_ends_in_a_softmax_follows_its_concepts(counting):
    def model(*arguments):
        return count_logits(*arguments).softmax(1)

    report = cbmlib.audit_model(model, counting, representation=torch.sigmoid, by_concept=False)
    assert report.follows_concepts == "yes"


@pytest.mark.parametrize("noise", [0, 0.01])
def test_a_model_that_no_concept_moves_needs_confirming(noise, counting):
    def takes_labels_third(x, c=None, y=None, mask=None):
        mask = torch.zeros_like(c, dtype=bool) if mask is None else mask
        return count_logits(x, c, mask) + noise * torch.randn(len(x), 3)

    with pytest.raises(CbmlibError, match="reads_concepts=False"):
        intervention_curve(takes_labels_third, counting)
    with pytest.raises(CbmlibError, match="reads_concepts=False"):
        cbmlib.audit_model(takes_labels_third, counting, representation=torch.sigmoid)
    curve = intervention_curve(takes_labels_third, counting, reads_concepts=False)
    assert curve.points[0].mean == pytest.approx(curve.points[-1].mean, abs=0.02)


def test_one_concept_that_barely_moves_a_logit_is_enough(counting):
    never_on = replace(counting["test"], c=np.zeros((257, 2)))

    def model(x, concepts, mask):
        return x[:, :1] * torch.arange(3) + 0.001 * concepts[:, 1:]

    intervention_curve(model, replace(counting, splits=counting.splits | {"test": never_on}))


def test_randints_mask_has_its_chance_and_spares_blanks():
    torch.manual_seed(0)
    concepts = torch.tensor([0, 1, torch.nan]).repeat(4000, 1)
    assert randint_mask(concepts, 0.3).float().mean(0) == pytest.approx([0.3, 0.3, 0], abs=0.03)
    assert len(randint_mask(concepts, 0.5, by_row=False).unique(dim=0)) == 1


def test_the_penalty_is_eq_22_with_its_gradient():
    x, z = torch.randn(40, 2, 3).double(), torch.randn(40, 4, 2).double().requires_grad_()
    source = gram(x.flatten(1), 0.5)
    expected = sum(cs_qmi(gram(z[:, i], 0.5), source) for i in range(4)) / 4
    penalty = cs_qmi_penalty(z, x)
    torch.testing.assert_close(penalty, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, z) for value in (penalty, expected)))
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

    with pytest.raises(CbmlibError, match="wrap it in a function"):
        intervention_curve(theirs, easy)

    x, c, y = (torch.tensor(getattr(easy["train"], part)) for part in "xcy")
    assert not isinstance(predicted(x), torch.Tensor)
    optimiser = torch.optim.Adam(theirs.parameters(), 0.1)
    for _ in range(60):  # L_int alone, so that it predicts nothing unaided
        optimiser.zero_grad()
        intervention_loss(model, x, c, y).backward()
        optimiser.step()

    aligned = {name: column for column, name in enumerate(names)}
    report = cbmlib.audit_model(model, easy, representation=predicted, aligned=aligned)
    assert report.curve[0].estimate < 0.8 and report.curve[-1].estimate == 1
    test = easy["test"]
    assert report.leakage == cbmlib.audit(test.c, test.y, predicted(torch.tensor(test.x))).leakage
    assert report.what_if_agreement.low > 0.5 and report.sufficiency
    assert report.warning and report.follows_concepts == "unknown"  # unaided, it only guesses
    with pytest.raises(CbmlibError, match="representation="):
        cbmlib.audit_model(model, easy)
