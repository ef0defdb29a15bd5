"""With no settings, a user's data is learned about as well as by two logistic regressions."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.metrics import balanced_accuracy_score

from cbmlib import ConceptClassifier
from cbmlib.data import ConceptData, Split, from_table
from cbmlib.data.synthetic import STAND_INS
from cbmlib.features import frozen
from cbmlib.models import RECIPES, Settings, predict
from cbmlib.models.settings import PAPERS
from cbmlib.study import Study
from cbmlib.training import train
from cbmlib.training.defaults import completed
from cbmlib.training.scaling import is_embedding
from cbmlib.tuning import tune
from tools.easy_tasks import generated, like_an_embedding, two_regressions, wide_table

SEED = 7
# A linear head on unbounded scores cannot express "all of these are above 0".
READ_SCORES = {"independent-logit-cbm", "sequential-logit-cbm", "logit-cbm"}
# These learn the label from the inputs or from embeddings, so 50 rare rows teach them less.
LOOSELY_BOUND = {"black-box", "filtered-black-box", "beyond-cbm", "probcbm"}
LOOSELY_BOUND |= {"hybrid-cbm", "small-hybrid-cbm", "pcbm-black-box", "pcbm", "residual-pcbm"}


@cache
def baseline(task):
    data = generated(task, SEED)
    return balanced_accuracy_score(data["test"].y, two_regressions(data))


def shortfall(task, labels):
    return baseline(task) - balanced_accuracy_score(generated(task, SEED)["test"].y, labels)


def trained_labels(recipe, task, settings=None):
    data = generated(task, SEED)
    return predict(train(recipe, data, settings, device="cpu"), data["test"].x).labels


@pytest.mark.parametrize(
    "task", ["60 rows", "AND", "soft", "count", "category", "unscaled", "embedding"]
)
def test_a_sequential_cbm_matches_two_regressions(task):
    assert baseline(task) > 0.85
    assert shortfall(task, trained_labels("sequential-cbm", task)) < 0.04


@pytest.mark.slow
@pytest.mark.parametrize("recipe", sorted(set(RECIPES) - READ_SCORES - {"beyond-cbm"}))
def test_every_model_learns_a_rare_class(recipe):
    allowed = 0.12 if recipe in LOOSELY_BOUND else 0.06
    assert shortfall("AND", trained_labels(recipe, "AND")) < allowed


@pytest.mark.slow
def test_beyond_cbm_finds_some_of_a_rare_class():
    """It falls far short here, since its head is fine-tuned on a fifth of the rows: only 80."""
    labels = trained_labels("beyond-cbm", "AND")
    assert shortfall("AND", labels) < shortfall("AND", np.zeros_like(labels)) - 0.1


def test_a_model_that_memorises_a_wide_table_does_not_keep_its_first_epoch():
    data = generated("wide table", 0)  # on which the validation loss is lowest at the start
    labels = predict(train("probcbm", data, device="cpu"), data["test"].x).labels
    assert balanced_accuracy_score(data["test"].y, labels) > 0.7


def test_the_few_columns_that_matter_are_found_in_a_wide_table():
    assert shortfall("wide table", trained_labels("sequential-cbm", "wide table")) < 0.1


@pytest.mark.parametrize(
    "settings", [Settings(), Settings(hidden=(32,)), Settings(learning_rate=0.003)], ids=range(3)
)
def test_settings_that_leave_the_length_open_learn(settings):
    assert shortfall("unscaled", trained_labels("sequential-cbm", "unscaled", settings)) < 0.06


@pytest.mark.parametrize("task", ["AND", "soft"])
def test_the_classifier_learns(task):
    data = generated(task, SEED)
    rows = data["train"]
    classifier = ConceptClassifier("sequential-cbm").fit(rows.x, rows.y, concepts=rows.c)
    assert shortfall(task, classifier.predict(data["test"].x)) < 0.05


def test_validation_rows_of_one_class_do_not_stop_training_at_its_start():
    assert len(set(generated("60 rows", SEED)["val"].y)) == 1
    assert shortfall("60 rows", trained_labels("probcbm", "60 rows")) < 0.15


def test_a_study_learns(tmp_path):
    data = generated("unscaled", SEED)
    (model,) = Study("mine", seeds=1, jobs=1, out=tmp_path).models(data, "sequential-cbm")
    assert shortfall("unscaled", predict(model, data["test"].x).labels) < 0.04


def test_what_a_user_states_is_kept():
    data = generated("embedding", SEED)
    with_epochs = Settings(epochs=7)
    assert completed(with_epochs, data) == PAPERS.changed(epochs=7)
    stated = {"dropout": 0, "standardise": True, "optimiser": "sgd", "patience": 3, "samples": 2}
    assert completed(Settings(**stated), data).as_dict().items() >= stated.items()


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """A table of smooth images, whose corner is nearly always black."""
    folder, rng = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    coarse = rng.integers(0, 256, (80, 4, 4), np.uint8)
    for number, blocks in enumerate(coarse):
        pixels = np.array(Image.fromarray(blocks).resize((12, 12)))
        pixels[:2, :2] = number % 20 == 0
        Image.fromarray(pixels).save(folder / f"{number}.png")
    is_bright = coarse[:, 2, 2] > 127
    table = {"image": [f"{n}.png" for n in range(80)], "bright": is_bright, "y": is_bright}
    pd.DataFrame(table).to_csv(folder / "rows.csv", index=False)
    return from_table(
        folder / "rows.csv", "y", ["bright"], image="image", backbone="pixels", image_size=12
    )


@pytest.mark.parametrize(
    "fit",
    [
        lambda data: train("cem", data),
        lambda data: train("cem", data, Settings(epochs=2)),
        lambda data: tune("cem", data, epochs=2)[0],
    ],
    ids=["no settings", "stated settings", "a search"],
)
def test_the_same_features_train_alike_from_arrays_and_from_images(pictures, fit):
    arrays = ConceptData(
        "arrays", frozen(pictures).splits, pictures.concept_names, pictures.class_names
    )
    assert is_embedding(arrays["train"].x)
    torch.testing.assert_close(fit(arrays).state_dict(), fit(pictures).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("settings", [Settings(max_steps=2), Settings(epochs=1)], ids=range(2))
@pytest.mark.parametrize("name", ["cub", "nih"])
def test_the_same_arrays_train_alike_as_built_in_data_and_as_ones_own(name, settings):
    def with_faint_column(rows):
        return np.column_stack([rows.x, 1e-3 * rows.x[:, 0]])

    built_in = _with_inputs(STAND_INS[name]().subsample(100), with_faint_column)
    names = built_in.concept_names, built_in.class_names, built_in.concept_groups
    mine = ConceptData("mine", built_in.splits, *names, states_compete=built_in.states_compete)
    first, second = (train("cem", data, settings, device="cpu") for data in (built_in, mine))
    assert first.spec == second.spec
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_settings_that_train_differently_are_unequal():
    data = generated("AND", SEED)
    for name in ("epochs", "learning_rate", "samples"):
        stated = Settings(**{name: getattr(PAPERS, name)})
        assert completed(stated, data) != completed(Settings(), data)
        assert stated != Settings()
    assert Settings(epochs=3).changed(epochs="auto") == Settings()


@pytest.mark.parametrize(("stated", "used"), [(0, 5), (2, 2)])
def test_lint_after_a_name_means_the_same_everywhere(stated, used):
    data = generated("60 rows", SEED)
    rows = data["train"]
    values = {"max_steps": 1, "lint_weight": stated}
    classifier = ConceptClassifier("cem+lint", settings=values).fit(rows.x, rows.y, rows.c)
    trained = train("cem+lint", data, Settings(**values))
    for model in (trained, *tune("cem+lint", data, **values), classifier.model_):
        assert (model.spec.recipe, model.spec.settings.lint_weight) == ("cem", used)
        assert "auto" not in model.spec.settings.as_dict().values()


def test_only_related_columns_on_one_scale_are_an_embedding():
    rng = np.random.default_rng(0)
    embedding = like_an_embedding(rng, 200)[0]
    assert is_embedding(embedding) and is_embedding(1000 * embedding + 5)
    assert not is_embedding(embedding[:, :20])
    assert not is_embedding(embedding * 10 ** rng.uniform(-3, 3, 384))
    assert not is_embedding(wide_table(rng, 200)[0])
    assert not is_embedding(rng.normal(size=(200, 384)))
    assert not is_embedding(rng.random((200, 384)) < 0.05)


def _with_inputs(data, change):
    splits = {name: Split(change(rows), rows.c, rows.y) for name, rows in data.splits.items()}
    return replace(data, splits=splits)


@pytest.mark.parametrize("unit", [1e-3, 1e4])
def test_a_column_in_another_unit_and_the_embedding_beside_it_are_both_read(unit):
    rng = np.random.default_rng(0)

    def with_column(rows):
        return np.column_stack([rows.x, unit * rng.normal(size=len(rows))])

    data = _with_inputs(generated("embedding", SEED), with_column)
    model = train("joint-cbm", data, Settings(max_steps=1), device="cpu")
    spreads = model.embed(torch.tensor(data["train"].x))[1].std(0)
    assert 0.1 < spreads[-1] < 0.5 and 0.1 < spreads.median() < 0.5


@pytest.mark.parametrize("settings", [Settings(max_steps=1), Settings(epochs=1)], ids=range(2))
def test_a_unit_that_hardly_fired_in_training_does_not_explode(settings):
    def with_dormant_unit(rows):
        return np.column_stack([rows.x, 1e-4 * (np.arange(len(rows)) == 0)])

    data = _with_inputs(generated("embedding", SEED), with_dormant_unit)
    model = train("joint-cbm", data, settings, device="cpu")
    assert model.embed(torch.full([1, 385], 0.3))[1].abs().max() < 20
