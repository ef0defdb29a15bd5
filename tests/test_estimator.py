"""ConceptClassifier in scikit-learn's own tools, and the defaults for a user's data."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sklearn
import torch
from scipy.sparse import csr_matrix
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from cbmlib import CbmlibError, ConceptClassifier, audit
from cbmlib.data import ConceptData, Split
from cbmlib.measures.arrays import numbers
from cbmlib.models import Settings, predict
from cbmlib.training import train
from cbmlib.tuning import tune

pytestmark = pytest.mark.slow
BRIEF = {"hidden": (), "learning_rate": 0.1, "epochs": 12}


@pytest.mark.filterwarnings("ignore:No concepts were given")
@parametrize_with_checks([ConceptClassifier(**BRIEF)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.fixture(scope="module")
def fruit():
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.normal(size=(300, 2)), rng.permutation(300), ["age", "hue"])
    colour = np.array(["green", "yellow", "red"])[np.digitize(x["hue"], [-0.5, 0.5])]
    c = pd.DataFrame({"ripe": np.where(x["age"] > 0, "yes", "no"), "colour": colour}, x.index)
    y = pd.Series(np.where(x["age"] < 0, "wait", np.where(colour == "red", "eat", "cook")), x.index)
    return x, y, c.mask(np.arange(300)[:, None].repeat(2, 1) % 10 == 0)


def test_frames_text_labels_and_interventions(fruit):
    x, y, c = fruit
    classifier = ConceptClassifier("independent-cbm", **BRIEF | {"epochs": 200}).fit(
        x, y, concepts=c
    )
    assert classifier.score(x, y) > 0.8 and list(classifier.feature_names_in_) == ["age", "hue"]
    chances = pd.DataFrame(classifier.predict_concepts(x), x.index, classifier.concept_names_)
    assert ((chances["ripe"] > 0.5) == (x["age"] > 0)).mean() > 0.9
    assert set(classifier.predict(x, {"ripe": "yes", "colour": "red"})) == {"eat"}
    assert set(classifier.predict(x, {"ripe": [False] * 300})) == {"wait"}
    known, helped = c["ripe"].notna(), classifier.predict(x, c)
    assert (helped == y)[known].all() and (helped == classifier.predict(x))[~known].all()
    assert np.array_equal(classifier.predict_proba(x, c), classifier.predict_proba(x, c.to_numpy()))
    for wrong, message in (({"rip": 1}, "Did you mean 'ripe'"), (c[::-1], "different orders")):
        with pytest.raises(CbmlibError, match=message):
            classifier.predict(x, wrong)


@pytest.mark.filterwarnings("error:No concepts were given")
def test_pipelines_and_searches_pass_the_concepts_on(fruit):
    x, y, c = fruit
    pipeline = make_pipeline(StandardScaler(), ConceptClassifier(**BRIEF))
    params = {"conceptclassifier__concepts": c}
    assert cross_val_score(pipeline, x, y, cv=2, params=params).min() > 0.85
    with sklearn.config_context(enable_metadata_routing=True):
        grid = {"conceptclassifier__learning_rate": [1e-6, 0.1]}
        search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(x, y, concepts=c)
    assert search.best_params_ == {"conceptclassifier__learning_rate": 0.1}
    assert len(search.best_estimator_[-1].concept_names_) == 4


def test_routed_groups_reach_both_the_folds_and_the_fit(fruit, monkeypatch):
    x, y, c = fruit
    trees, datasets = np.arange(300) // 10, []

    def recording(model, data, *arguments, **settings):
        datasets.append(data)
        return tune(model, data, *arguments, **settings)

    monkeypatch.setattr("cbmlib.estimator.tune", recording)
    with sklearn.config_context(enable_metadata_routing=True):
        params = {"concepts": c, "groups": trees}
        classifier = ConceptClassifier(**BRIEF)
        cross_validate(classifier, x, y, cv=GroupKFold(2), params=params, error_score="raise")
    for data in datasets:
        training, validating = set(data["train"].groups), set(data["val"].groups)
        assert training.isdisjoint(validating) and len(training | validating) == 15
    assert len(datasets) == 2


CONTAINERS = {
    "sparse": csr_matrix,
    "with a gradient": lambda array: torch.tensor(array, requires_grad=True),
    "bfloat16": lambda array: torch.tensor(array).bfloat16(),
    "a sparse tensor": lambda array: torch.tensor(array).to_sparse(),
    "arrow": lambda array: pa.table({"ripe": array[:, 0], "soft": array[:, 1]}),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.usefixtures("brief_audits")
def test_other_libraries_arrays_give_numpys_answers(container):
    wrap = CONTAINERS[container]
    x = np.random.default_rng(0).integers(-99, 99, (80, 2)) / 64  # exact in bfloat16
    c, y = (x > 0) * 1.0, (x[:, 0] > 0) * 1
    rows = Split(wrap(x), wrap(c), torch.tensor(y))
    assert np.array_equal(rows.x, x) and np.array_equal(rows.c, c)
    wrapped = ConceptClassifier(**BRIEF).fit(wrap(x), y, concepts=wrap(c))
    expected = ConceptClassifier(**BRIEF).fit(x, y, concepts=c).predict_proba(x, c)
    assert np.allclose(wrapped.predict_proba(wrap(x), wrap(c)), expected, atol=1e-5)
    if container == "arrow":
        assert wrapped.concept_names_ == ["ripe", "soft"]
        assert audit(wrap(c), y, wrap(x), aligned={"ripe": ["ripe"]}).finding != "found"
    else:
        assert np.array_equal(numbers("representation", wrap(x), len(x)), x)


@pytest.mark.parametrize("settings", [None, Settings(embedding_size=4)])
def test_the_default_settings_learn_a_small_task_with_a_rare_class(settings):
    x = np.random.default_rng(0).normal(size=(1000, 8))
    rows = Split(x, x[:, :5] > 0, (x[:, :3] > 0).all(1))
    splits = {"train": rows[:600], "val": rows[600:700], "test": rows[700:]}
    data, test = ConceptData("rare", splits, [*"abcde"], ["no", "yes"]), splits["test"]
    model, truth = (
        train("sequential-cbm", data, settings),
        dict(zip("abcde", test.c.T, strict=True)),
    )
    assert (predict(model, test.x, truth).labels == test.y).mean() > 0.98


def test_given_epochs_are_kept_and_a_model_that_learned_nothing_says_so(easy):
    assert train("cem", easy, Settings(max_steps=1).changed(epochs=100)).spec.settings.epochs == 100
    noise = {n: Split(0 * s.x, s.c, s.y) for n, s in easy.splits.items()}
    with pytest.warns(UserWarning, match="for every validation row"):
        train("cem", ConceptData("flat", noise, [*"abc"], [*"wxyz"]), Settings(epochs=1))
