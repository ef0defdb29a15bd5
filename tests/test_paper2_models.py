"""L_int, the unbounded bottlenecks and the comparison of weights, against independent answers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from batches import loss_on
from scipy.special import expit, log_softmax
from sklearn.svm import SVC

from cbmlib import CbmlibError
from cbmlib.data import ConceptData, Split
from cbmlib.measures import top_overlap
from cbmlib.models import RECIPES, Settings, Stage, predict
from cbmlib.models.pcbm import linear_svms
from cbmlib.training import train
from cbmlib.training.batches import rows_of
from cbmlib.training.descent import validate
from cbmlib.training.losses import rarity_weights, task_logits

pytestmark = pytest.mark.usefixtures("no_anchors")
BRIEF = Settings(epochs=3, learning_rate=0.02)


@pytest.mark.parametrize("name", ["hybrid-cbm", "logit-cbm", "cem-no-randint", "static-cem-bl"])
def test_the_loss_is_the_sum_of_its_three_terms(name, easy):
    model = train(name, easy, BRIEF.changed(lint_weight=5, concept_weight=2), device="cpu")
    test, weights = easy["test"], np.array([1, 2, 3], np.float32)
    seen = predict(model, test.x)
    with_truth = predict(model, test.x, dict(zip("abc", test.c.T, strict=True)))
    task, intervened = (
        -log_softmax(p.logits, 1)[np.arange(len(test)), test.y].mean() for p in (seen, with_truth)
    )
    p = seen.concept_probabilities
    concept = -(weights * np.log(np.where(test.c, p, 1 - p))).mean()
    loss = loss_on(model, Stage(), test, torch.tensor(weights))
    assert loss.item() == pytest.approx(task + 2 * concept + 5 * intervened, rel=1e-3)
    errors = (seen.labels != test.y).mean() + (seen.concepts != test.c).mean()
    error, _ = validate(model, Stage(), rows_of(test, None, model.device))
    assert error == pytest.approx(errors, abs=1e-6)


@pytest.mark.parametrize(("name", "by_row"), [("hybrid-cbm", True), ("cem", False)])
def test_randint_draws_by_row_in_a_hybrid_and_by_batch_in_cem(name, by_row, easy, monkeypatch):
    settings = BRIEF.changed(max_steps=1, use_randint=by_row, randint=0.5)
    model, masks = train(name, easy, settings, device="cpu").train(), []
    code = model.encode(torch.tensor(easy["train"].x))
    monkeypatch.setattr(model, "decode", lambda code, concepts, mask: masks.append(mask))
    task_logits(model, RECIPES[name].stages[0], code, torch.tensor(easy["train"].c))
    assert len(masks[0].expand(400, 3).unique(dim=0)) == (8 if by_row else 1)


def test_rarity_is_negatives_over_positives():
    c = torch.tensor([[1, 1, 0, 1], [0, 1, 0, 1], [0, 0, 0, 1], [0, 0, 0, 1]]).float()
    assert rarity_weights(c).tolist() == [3, 1, 1, 1]


@pytest.mark.slow
def test_l_int_teaches_a_black_box_to_use_a_concept_that_it_cannot_see():
    rng = np.random.default_rng(0)

    def draw(rows):
        x, hidden = rng.normal(size=(rows, 2)), rng.random((rows, 1)) < 0.5
        return Split(x, hidden, 2 * hidden[:, 0] + (x[:, 0] > 0))

    data = ConceptData(
        "d", {"train": draw(600), "val": draw(99), "test": draw(400)}, ["h"], list("wxyz")
    )
    settings, test = Settings(learning_rate=0.02, epochs=60, monitor="last"), data["test"]
    without, with_it = (
        (predict(train("black-box", data, s), test.x, {"h": test.c[:, 0]}).labels == test.y).mean()
        for s in (settings, settings.changed(lint_weight=5))
    )
    assert without < 0.65
    assert with_it > 0.9


@pytest.mark.parametrize("name", [n for n in RECIPES if "logit" in n or n.endswith("pcbm")])
@pytest.mark.usefixtures("brief_solvers")
def test_unbounded_scores_are_set_to_percentiles_or_to_five(name, easy):
    def written(settings):
        model, x = train(name, easy, settings, device="cpu"), easy["train"].x
        both = [predict(model, x[:1], dict.fromkeys("abc", state)) for state in (0, 1)]
        return [p.representation[0, :3] for p in both], predict(model, x).representation[:, :3]

    states, scores = written(BRIEF)
    assert np.allclose(states, np.percentile(scores, [5, 95], axis=0), atol=1e-4)
    for option in ({"fixed_logits": True}, {"lint_weight": 1}, {"use_randint": True}):
        assert np.array_equal(written(BRIEF.changed(**option))[0], [[-5] * 3, [5] * 3])


def test_an_independent_head_never_sees_the_inputs(easy):
    noise = {key: replace(split, x=split.x[::-1]) for key, split in easy.splits.items()}
    settings = BRIEF.changed(monitor="last")
    for name, same in (("independent-cbm", True), ("sequential-cbm", False)):
        one, other = (train(name, d, settings) for d in (easy, replace(easy, splits=noise)))
        assert torch.equal(one.head.weight, other.head.weight) == same


@pytest.mark.parametrize("name", ["pcbm", "residual-pcbm"])
@pytest.mark.usefixtures("brief_solvers")
def test_a_pcbm_reads_the_plain_black_box_of_its_seed(name, easy):
    black_box = train("black-box", easy, BRIEF, seed=3, device="cpu")
    model = train(name, easy, BRIEF.changed(lint_weight=5), seed=3, device="cpu")
    hidden, margins = predict(black_box, easy["test"].x).representation, model.bottleneck.margins
    seen = predict(model, easy["test"].x)
    scores = margins(torch.tensor(hidden)).detach().numpy()
    assert np.allclose(seen.concept_probabilities, expit(scores), atol=1e-4)
    assert np.allclose(seen.representation[:, 3:], hidden if "residual" in name else hidden[:, :0])


def test_with_linear_units_the_black_box_has_one_layer_of_leaky_relus(easy):
    black_box = train("pcbm-black-box", easy, BRIEF.changed(linear_units=7, standardise=False))
    weights = {name: tensor.cpu().numpy() for name, tensor in black_box.state_dict().items()}
    x = easy["test"].x

    layer = x @ weights["bottleneck.project.weight"].T + weights["bottleneck.project.bias"]
    activated = np.maximum(layer, 0.01 * layer)
    logits = activated @ weights["head.linear.weight"].T + weights["head.linear.bias"]

    assert layer.shape == (len(x), 7)
    assert np.allclose(predict(black_box, x).logits, logits, atol=1e-4)


@pytest.mark.parametrize("name", ["pcbm", "residual-pcbm"])
def test_the_authors_pcbm_scores_distances_in_the_layer_before_its_activation(name, easy):
    settings = BRIEF.changed(linear_units=7, distance_scores=True, standardise=False)
    black_box = train("pcbm-black-box", easy, settings, device="cpu")
    rows = easy["train"]
    layer = black_box.bottleneck.project(torch.tensor(rows.x)).detach().numpy()

    read_by_head = predict(train(name, easy, settings, device="cpu"), rows.x).representation

    for index, truth in enumerate(rows.c.T):
        svm = SVC(kernel="linear", C=1, tol=1e-6).fit(layer, truth)
        distances = svm.decision_function(layer) / np.linalg.norm(svm.coef_)
        assert np.allclose(read_by_head[:, index], distances, atol=0.02)
    assert np.allclose(read_by_head[:, 3:], layer if name == "residual-pcbm" else layer[:, :0])


def test_a_concept_that_never_varies_gets_a_modest_distance(easy):
    always_on = replace(easy["train"], c=np.ones_like(easy["train"].c))
    data = replace(easy, splits={**easy.splits, "train": always_on})
    settings = BRIEF.changed(linear_units=7, distance_scores=True, max_steps=1)
    scores = predict(train("pcbm", data, settings), easy["test"].x).representation
    assert (scores > 0).all()
    assert (scores < 100).all()


def test_probcbm_measures_its_distances_in_a_space_of_class_size(easy):
    model = train("probcbm", easy, BRIEF.changed(class_size=6, max_steps=1), device="cpu")
    seen = predict(model, easy["test"].x)
    head = model.head.requires_grad_(False)

    projected = head.project(torch.tensor(seen.representation)).numpy()
    differences = projected[:, None] - head.class_vectors.numpy()  # (rows, classes, 6)
    distances = np.sqrt((differences**2).mean(2))

    assert differences.shape[2] == 6
    assert np.allclose(seen.logits, -head.sharpness.item() * distances, atol=1e-3)


@pytest.mark.parametrize(("sparse_head", "strength"), [(True, 1e-3), (False, 0)])
@pytest.mark.usefixtures("brief_solvers")
def test_a_sparse_head_pays_in_training_and_not_in_validation(sparse_head, strength, easy):
    model = train("pcbm", easy, BRIEF.changed(sparse_head=sparse_head), device="cpu")
    (stage,) = RECIPES["pcbm"].gradient_stages
    weight = model.head.linear.weight.detach().numpy()
    elastic_net = 0.99 * np.abs(weight).sum() + 0.01 * np.linalg.norm(weight)
    validation_loss = loss_on(model.eval(), stage, easy["test"]).item()
    training_loss = loss_on(model.train(), stage, easy["test"]).item()
    assert training_loss - validation_loss == pytest.approx(strength * elastic_net / 12, abs=1e-6)


@pytest.mark.usefixtures("brief_solvers")
def test_beyond_cbm_trains_its_black_box_without_l_int_or_randint(easy):
    plain, intervening = (
        train("beyond-cbm", easy, BRIEF.changed(max_steps=2, **changes), device="cpu")
        for changes in ({}, {"lint_weight": 5, "use_randint": True})
    )
    assert torch.equal(plain.bottleneck.project.weight, intervening.bottleneck.project.weight)


def test_the_svms_match_scikit_learns():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 6)) @ rng.normal(size=(6, 6)) + 2
    c = x[:, :3] + rng.normal(size=(300, 3)) > [2, 3, 4]
    weight, bias = linear_svms(torch.tensor(x), torch.tensor(np.column_stack([c, np.ones(300)])))
    ours = x @ weight.numpy().T + bias.numpy()
    for index, truth in enumerate(c.T):
        svm = SVC(kernel="linear", C=1, tol=1e-6).fit(x, truth)
        assert np.allclose(ours[:, index], svm.decision_function(x), atol=0.02)
    assert (ours[:, 3] > 0).all()  # a concept that never varies


def test_the_overlap_counts_shared_largest_weights():
    rng = np.random.default_rng(0)
    narrow, wide = rng.normal(size=(4000, 22)), rng.normal(size=(4000, 44))
    assert top_overlap(narrow, wide[:, :22]).mean() == pytest.approx(25 / 22, abs=0.05)
    assert top_overlap(narrow, wide).mean() == pytest.approx(25 / 44, abs=0.05)
    assert top_overlap([[3, 2, -9, 1]], [[2, 0, -9, 0, 5]], top=2).tolist() == [1]
    learning = torch.tensor(narrow, requires_grad=True)
    assert (top_overlap(learning, narrow) == 5).all()
    mistakes = {"equal classes": (wide[:1], 5), "finite": (wide * np.nan, 5), "1 to 22": (wide, 23)}
    for message, (other, top) in mistakes.items():
        with pytest.raises(CbmlibError, match=message):
            top_overlap(narrow, other, top)
