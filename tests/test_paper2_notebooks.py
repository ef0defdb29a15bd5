"""The settings and rules that notebooks 06 to 08 hold on their pages."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from cbmlib.measures import Sample, top_overlap
from cbmlib.report.claims import estimate
from cbmlib.study import Results, variant
from tools.notebook_cells import NOTEBOOKS, settings_in

INCOMPLETE = SimpleNamespace(name="cub-incomplete")


def rules_in(number):
    """Return what the notebook defines as its models, measures and rules, without training."""
    names = vars(settings_in(number, scale="standard"))
    (path,) = NOTEBOOKS.glob(f"{number}_*.ipynb")
    for cell in json.loads(path.read_bytes())["cells"]:
        if {"imports", "models", "measures", "rules"} & set(cell["metadata"].get("tags", [])):
            exec("".join(cell["source"]), names)
    return SimpleNamespace(**names)


def judged(claim, values):
    """Return the verdict and the tested value, when each result is one of these constants."""
    results = Results(seeds=[0])
    for key, value in values.items():
        results[key] = Sample(np.full(10, value))
    rule = claim.deciding_rule(results)
    value, low, high = estimate(rule.quantity, results)
    return rule.verdict(low, high), value


@pytest.mark.parametrize("scale", ["quick", "standard", "paper"])
def test_the_three_notebooks_train_a_model_alike(scale):
    first, second, third = (settings_in(number, scale=scale) for number in ("06", "07", "08"))
    models_of_second = ["independent-cbm", "black-box", *second.FIGURE_8]
    for notebook, models in [(second, models_of_second), (third, third.MODELS)]:
        for model in map(variant, models):
            expected = first.settings_of(INCOMPLETE, model.recipe)
            assert notebook.settings_of(INCOMPLETE, model.recipe) == expected
        assert (notebook.BACKBONE, notebook.IMAGE_SIZE) == (first.BACKBONE, first.IMAGE_SIZE)
    assert set(second.FIGURE_8) == set(first.UNINTERVENABLE)
    assert second.LINT_WEIGHTS == third.LINT_WEIGHTS


@pytest.mark.parametrize(("scale", "fine_tunes"), [("standard", False), ("paper", True)])
def test_only_the_paper_scale_fine_tunes_the_backbone(scale, fine_tunes):
    notebook = settings_in("06", scale=scale)
    for model in ["independent-cbm", *notebook.INTERVENABLE, *notebook.UNINTERVENABLE]:
        settings = notebook.settings_of(INCOMPLETE, model)
        assert settings.backbone == (notebook.BACKBONE if fine_tunes else None)


def test_figure_3_compares_what_each_model_loses():
    notebook = rules_in("06")
    values = {
        ("cub", "independent-cbm", "task_accuracy"): 0.7,
        ("cub-1-groups", "independent-cbm", "task_accuracy"): 0.1,
        ("cub", notebook.joint, "task_accuracy"): 0.8,
        ("cub-1-groups", notebook.joint, "task_accuracy"): 0.3,
    }
    assert judged(notebook.figure_3[0], values) == ("reproduced", 10)


def test_l_int_must_beat_both_conventions_of_intervention():
    notebook = rules_in("07")
    aucs = {"logit-cbm+lint": 0.6, "logit-cbm": 0.4, variant("logit-cbm", fixed_logits=True): 0.65}
    values = {("cub-incomplete", model, "intervention_auc"): auc for model, auc in aucs.items()}
    claim = notebook.figures_6_and_8[notebook.FIGURE_6.index("logit-cbm")]
    assert judged(claim, values) == ("not reproduced", -5)


@pytest.mark.parametrize(
    ("accuracy", "auc", "expected"),
    [
        (0.85, 0.9, ("reproduced", 5)),
        (0.9, 0.87, ("reproduced", 3)),
        (0.89, 0.9, ("not reproduced", 1)),
    ],
)
def test_one_fall_is_enough_for_randint_to_have_a_cost(accuracy, auc, expected):
    notebook = rules_in("07")
    values = {}
    for metric, value in {"task_accuracy": accuracy, "rounded_concept_auc": auc}.items():
        values["cub-incomplete", "hybrid-cbm", metric] = 0.9
        values["cub-incomplete", notebook.hybrid_with_randint, metric] = value
    assert judged(notebook.section_6_1[-1], values) == expected


def test_the_overlap_on_the_page_is_the_librarys():
    notebook = rules_in("08")
    data = SimpleNamespace(name="birds", class_names=range(30), concept_names=range(8))
    rng = np.random.default_rng(0)
    heads = {  # (seeds, classes, inputs)
        "hybrid-cbm": rng.normal(size=(3, 30, 12)),
        "independent-cbm": rng.normal(size=(3, 30, 8)),
    }
    results = Results(seeds=[0, 1, 2])
    for model, by_seed in heads.items():
        marks = []
        for weight in by_seed:
            network = SimpleNamespace(head=SimpleNamespace(weight=torch.tensor(weight)))
            marks.append(notebook.largest_weights(network, data, "test")["in_top5_share"].values)
        results["birds", model, "in_top5_share"] = Sample(np.vstack(marks))

    overlap = notebook.overlap(results, data, "hybrid-cbm", "independent-cbm", "in_top5_share")

    for seed, next_seed in [(0, 1), (1, 2), (2, 0)]:
        expected = top_overlap(heads["hybrid-cbm"][seed], heads["independent-cbm"][next_seed])
        assert overlap.values[seed].tolist() == expected.tolist()
