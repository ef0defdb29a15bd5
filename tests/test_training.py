from dataclasses import replace

import numpy as np
import pytest
import torch

from cbmlib import CbmlibError
from cbmlib.data import Split
from cbmlib.models import RECIPES, Settings, Stage, predict
from cbmlib.study import run
from cbmlib.training import descent, stages, train
from cbmlib.training.batches import Rows, rows_of
from cbmlib.training.keys import data_key

pytestmark = pytest.mark.usefixtures("no_anchors")
BRIEF = Settings(epochs=2, embedding_size=4, samples=3)


@pytest.mark.parametrize(
    "name", ["hard-cbm", "probcbm", "independent-cbm", "sequential-cbm", "sequential-logit-cbm"]
)
def test_labels_cannot_reach_a_sequential_models_concepts(name, easy):
    relabelled = {key: replace(split, y=split.y[::-1]) for key, split in easy.splits.items()}
    one, other = (
        predict(train(name, data, BRIEF, device="cpu"), easy["test"].x)
        for data in (easy, replace(easy, splits=relabelled))
    )
    assert np.array_equal(one.concept_probabilities, other.concept_probabilities)
    assert not np.array_equal(one.logits, other.logits)


def test_beyond_cbm_probes_on_rows_its_black_box_never_saw(easy, monkeypatch):
    seen = []
    for_training = Rows.for_training

    def watched(rows, *plan):
        seen.append(rows.x[rows.places].tolist())
        return for_training(rows, *plan)

    monkeypatch.setattr(Rows, "for_training", watched)
    train("beyond-cbm", easy, BRIEF.changed(max_steps=1))
    black_box, probe, fine_tuning = ({tuple(row) for row in rows} for rows in seen)
    assert probe == fine_tuning
    assert (len(black_box), len(probe), len(black_box | probe)) == (320, 80, 400)


def test_the_best_validation_epoch_is_kept(easy, monkeypatch):
    scores, validate = [], descent.validate
    monkeypatch.setattr(descent, "validate", lambda *a: scores.append(validate(*a)) or scores[-1])
    misleading = replace(easy["val"], y=3 - easy["val"].y)  # so that training makes it worse
    data = replace(easy, splits={**easy.splits, "val": misleading})
    model = train("cem", data, Settings(monitor="loss", patience=3, learning_rate=0.01))
    assert len(scores) == scores.index(min(scores)) + 4
    kept = validate(model, RECIPES["cem"].stages[0], rows_of(misleading, None, model.device))
    assert kept == pytest.approx(min(scores))


def test_max_steps_caps_each_stage(easy, monkeypatch):
    steps, step = [], descent.Descent.step
    monkeypatch.setattr(descent.Descent, "step", lambda *a: steps.append(1) or step(*a))
    train("hard-cbm", easy, Settings(max_steps=6))
    assert sum(steps) == 12


def test_sgd_lowers_its_rate_on_a_plateau_and_adamw_does_not(easy, monkeypatch):
    monkeypatch.setattr(descent.Descent, "step", lambda *_: torch.ones(()))
    model, rows = train("joint-cbm", easy, BRIEF, device="cpu"), rows_of(easy["val"], None, "cpu")
    for name, expected in (("sgd", [1e-3] * 11 + [1e-4]), ("adamw", [1e-3] * 12)):
        model.spec = replace(
            model.spec, settings=model.spec.settings.changed(optimiser=name, epochs=100)
        )
        stage = descent.Descent(model, Stage(), rows)
        rates = [stage.epoch(rows) and stage.optimiser.param_groups[0]["lr"] for _ in expected]
        assert rates == pytest.approx(expected)


@pytest.mark.parametrize(("last_batch_plateau", "rate"), [(False, 1e-3), (True, 1e-4)])
def test_the_last_batch_alone_can_make_a_plateau(last_batch_plateau, rate, easy, monkeypatch):
    settings = BRIEF.changed(optimiser="sgd", last_batch_plateau=last_batch_plateau)
    stage, rows = descent_in_two_batches(easy, settings)
    falling_then_flat = iter([loss for first in range(12, 0, -1) for loss in (first, 1)])
    monkeypatch.setattr(stage, "step", lambda batch: torch.tensor(next(falling_then_flat)))
    for _ in range(12):
        stage.epoch(rows)
    assert stage.optimiser.param_groups[0]["lr"] == pytest.approx(rate)


def test_last_batch_plateau_lowers_the_rate_of_adamw_too(easy, monkeypatch):
    stage, rows = descent_in_two_batches(easy, BRIEF.changed(last_batch_plateau=True))
    monkeypatch.setattr(stage, "step", lambda batch: torch.ones(()))
    for _ in range(12):
        stage.epoch(rows)
    assert stage.optimiser.param_groups[0]["lr"] == pytest.approx(1e-4)


def descent_in_two_batches(data, settings):
    """Return a Joint CBM's stage, which may take 100 epochs of two batches, and its rows."""
    model = train("joint-cbm", data, settings, device="cpu")
    rows = rows_of(data["val"], None, "cpu")
    longer = model.spec.settings.changed(epochs=100, batch_size=len(rows.y) - 1)
    model.spec = replace(model.spec, settings=longer)
    return descent.Descent(model, Stage(), rows), rows


@pytest.mark.parametrize(("epochs", "expected"), [(100, [5, 10, 15, 20]), (12, [5, 10, 12])])
def test_patience_counts_epochs_between_sparse_validations(epochs, expected, easy, monkeypatch):
    steps = []
    validated_after = []

    def never_better(*_):
        validated_after.append(len(steps))
        return 1.0, 1.0

    monkeypatch.setattr(descent.Descent, "step", lambda *_: steps.append(1))
    monkeypatch.setattr(descent, "validate", never_better)
    one_step_an_epoch = Settings(epochs=epochs, batch_size=400)
    train("joint-cbm", easy, one_step_an_epoch.changed(validate_every=5, patience=15))
    assert validated_after == expected


@pytest.mark.parametrize(("restore_best", "kept_epoch"), [(True, 1), (False, 4)])
def test_restore_best_chooses_the_weights_that_stay(restore_best, kept_epoch, easy, monkeypatch):
    expected = train("joint-cbm", easy, Settings(epochs=kept_epoch, monitor="last"), device="cpu")
    monkeypatch.setattr(descent, "validate", lambda *_: (1.0, 1.0))  # so the first is the best
    settings = Settings(epochs=100, patience=3, restore_best=restore_best)
    stopped = train("joint-cbm", easy, settings, device="cpu")
    assert torch.equal(stopped.head.weight, expected.head.weight)


@pytest.mark.parametrize(
    ("name", "expected"), [("independent-cbm", 5 + 2), ("sequential-cbm", 5 + 2), ("joint-cbm", 5)]
)
def test_head_epochs_cap_only_a_head_that_learns_alone(name, expected, easy, monkeypatch):
    steps = []
    monkeypatch.setattr(descent.Descent, "step", lambda *_: steps.append(1))
    train(name, easy, Settings(epochs=5, head_epochs=2, batch_size=400))
    assert len(steps) == expected


def test_clip_norm_shortens_only_a_longer_gradient(easy):
    def weights_after_one_step(**changes):
        settings = Settings(epochs=1, max_steps=1, optimiser="sgd", weight_decay=0, **changes)
        model = train("joint-cbm", easy, settings, device="cpu")
        return torch.nn.utils.parameters_to_vector(model.parameters()).detach()

    start = weights_after_one_step(learning_rate=1e-30)
    gradient = start - weights_after_one_step(learning_rate=1)
    length = gradient.norm().item()
    halved = start - weights_after_one_step(learning_rate=1, clip_norm=length / 2)
    untouched = start - weights_after_one_step(learning_rate=1, clip_norm=length * 2)

    assert length > 0.01
    assert torch.allclose(halved, gradient / 2, atol=1e-5)
    assert torch.allclose(untouched, gradient, atol=1e-5)


def test_divergence_is_an_error_and_not_a_result(easy):
    with pytest.raises(CbmlibError, match="diverged"):
        train("static-cem-bl", easy, BRIEF.changed(learning_rate=1e30))


def test_the_cache_trains_once_per_settings_seed_and_data(easy, monkeypatch, tmp_path):
    monkeypatch.setenv("CBMLIB_CACHE", str(tmp_path))
    calls = []
    monkeypatch.setattr(
        run, "train_from", lambda *a, **k: calls.append(1) or stages.train_from(*a, **k)
    )

    def trains(data=easy, settings=BRIEF, seed=0):
        calls.clear()
        run.Run(
            {"cem": RECIPES["cem"]}, settings, seed, torch.device("cpu"), "d", data_key(data)
        ).model(data)
        return bool(calls)

    rows = easy["train"]
    other = replace(easy, splits={**easy.splits, "train": Split(rows.x + 1, rows.c, rows.y)})
    assert [trains(), trains()] == [True, False]
    assert all([trains(seed=1), trains(other), trains(settings=BRIEF.changed(dropout=0.1))])
    for entry in tmp_path.rglob("*.safetensors"):
        entry.write_bytes(entry.read_bytes()[:-8])
    with pytest.warns(UserWarning, match="damaged"):
        assert trains()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"temperature": 0}, "above 0"),
        ({"trust": 2}, "from 0 to 1"),
        ({"beta": 1}, "Unknown setting 'beta'"),
        ({"head": "mlp"}, "linear, prototype"),
        ({"straight_through": "false"}, "True or False"),
        ({"epochs": 0}, "above 0"),
        ({"beta_cib": float("nan")}, "a number"),
        ({"hidden": 128}, "tuple"),
        ({"optimiser": "adam"}, "Did you mean 'adamw'"),
        ({"lint_weight": -1}, "0 or more"),
        ({"backbone": True}, "a timm name"),
        ({"dropout": 1}, "below 1"),
    ],
)
def test_bad_settings_are_refused(changes, message):
    with pytest.raises(CbmlibError, match=message):
        Settings().changed(**changes)


@pytest.mark.parametrize(
    ("columns", "interventions", "message"),
    [
        (4, None, r"\(rows, 5\)"),
        (5, {"d": 1}, "Unknown concept 'd'"),
        (5, {"a": 1.5}, "from 0 to 1"),
        (5, {"a": [0, 1]}, "each of the 3 rows"),
    ],
)
def test_bad_predictions_are_refused(easy, columns, interventions, message):
    with pytest.raises(CbmlibError, match=message):
        predict(train("cem", easy, BRIEF), np.zeros((3, columns)), interventions)
