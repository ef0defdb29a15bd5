"""Tidy tables and the shared plots, on measurements whose values are known."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from matplotlib.colors import rgb_to_hsv, to_hex, to_rgb
from matplotlib.text import Text

from cbmlib.measures import Sample
from cbmlib.models import RECIPES
from cbmlib.plotting import name_lines, panels
from cbmlib.report import curves, figures, tidy
from cbmlib.study import Results, variant

pytestmark = pytest.mark.filterwarnings("error")  # a warning would end up in a notebook's output


def by_seed(*values):
    """A sample whose rows all agree. With two seeds, its interval runs from one to the other."""
    return Sample(np.ones((len(values), 10)) * np.c_[list(values)])


@pytest.fixture
def results():
    results = Results([7, 8])
    results["d", "majority", "task_accuracy"] = by_seed(0.25)
    results["d", "majority", "concept_auc"] = by_seed(0.5)
    results["d", "cem", "leakage"] = by_seed(0.1, 0.3)
    for model, start in {"cem": 0.6, "pcbm+lint": 0.4}.items():
        for metric in ("task_accuracy", "rounded_concept_auc", "after_0_groups_accuracy"):
            results["d", model, metric] = by_seed(start, start + 0.2)
        for metric in ("intervened_accuracy", "after_1_groups_accuracy"):
            results["d", model, metric] = by_seed(0.9, 1)
    return results


def test_a_tidy_table_has_what_was_measured_in_its_shown_unit(results):
    wanted = results, ["d"], ["cem", "pcbm+lint"], ["task_accuracy", "leakage"]
    assert tidy.estimates(*wanted).round(6).to_numpy().tolist() == [
        ["d", "CEM", "task_accuracy", 70, 60, 80],
        ["d", "CEM", "leakage", 0.2, 0.1, 0.3],
        ["d", "PCBM + L_int", "task_accuracy", 50, 40, 60],
    ]
    seeds = tidy.seeds(*wanted).round(6)
    assert seeds[["seed", "value"]].to_numpy()[:3].tolist() == [[7, 60], [8, 80], [7, 0.1]]
    curve = tidy.curves(results, "d", ["cem"]).round(6)
    assert curve[["groups", "estimate", "low"]].to_numpy().tolist() == [[0, 70, 60], [1, 95, 90]]


@pytest.mark.parametrize(
    ("metric", "trivial"), [("task_accuracy", 25), ("rounded_concept_auc", 50)]
)
def test_a_comparison_draws_seeds_intervals_and_the_baseline_in_each_models_row(
    metric, trivial, results
):
    _, ax = panels(1)
    figures.compare(ax, results, "d", ["pcbm+lint", "hard-cbm", "cem"], metric)
    intervals, seeds, means = ax.collections
    assert np.allclose(intervals.get_segments(), [[[40, 0], [60, 0]], [[60, 2], [80, 2]]])
    assert np.allclose(seeds.get_offsets()[:, 0], [40, 60, 60, 80])
    assert np.allclose(means.get_offsets(), [[50, 0], [70, 2]])
    colours = [to_hex(RECIPES[recipe].colour) for recipe in ("pcbm", "cem")]
    assert list(map(to_hex, means.get_facecolors())) == colours
    assert [line.get_xdata()[0] for line in ax.lines] == [trivial]
    assert ax.get_xlabel().endswith("(%)") and not ax.get_ylabel()


def test_a_curve_is_named_beside_its_line_and_not_in_a_legend(results, tmp_path):
    figure, ax = panels(1)
    curves.interventions(ax, results, "d", {"plain": "cem"})
    figures.save(figure, tmp_path / "curves", "A footer.")
    assert np.allclose(ax.lines[0].get_xydata(), [[0, 70], [1, 95]])
    assert [text.get_text() for text in ax.texts] == ["plain", "majority answer"]
    assert not figure.legends and not ax.get_legend()


def test_crowded_names_keep_their_order_and_stay_apart_and_a_lone_one_stays_level():
    figure, ax = panels(1)
    for label, end in {"alone": 10, "a": 97, "two\nlines": 98, "b": 99, "c": 99}.items():
        ax.plot([0, 1], [50, end], label=label)
        name_lines(ax)
    ax.set_ylim(0, 100)  # after the names were written
    figure.draw_without_rendering()
    boxes = [Text.get_window_extent(name) for name in ax.texts]  # without their leaders
    assert all(lower.y1 <= upper.y0 for lower, upper in pairwise(boxes))
    assert boxes[-1].y1 <= ax.bbox.y1
    assert all(ax.bbox.x1 < box.x0 and box.x1 <= figure.bbox.x1 for box in boxes)
    assert boxes[0].intervaly.mean() == pytest.approx(ax.transData.transform((1, 10))[1], abs=1)


def test_a_figure_drawn_twice_has_the_same_bytes(results, tmp_path):
    for name in ("first", "second"):
        figure, (left, right) = panels(2)
        figures.before_and_after(left, results, "d", ["cem", "pcbm+lint"])
        curves.interventions(right, results, "d", ["cem", "pcbm+lint"])
        figures.save(figure, tmp_path / name, "A footer.")
    for kind in ("png", "pdf"):
        first, second = sorted(tmp_path.glob(f"*.{kind}"))
        assert first.read_bytes() == second.read_bytes()


def test_a_model_needs_no_colour(monkeypatch):
    for name, colour in (("mine", None), ("yours", None), ("red", "#ff0000")):
        monkeypatch.setitem(RECIPES, name, replace(RECIPES["cem"], colour=colour, marker="x"))
    mine, yours, red = (figures.colour_of(variant(name)) for name in ("mine", "yours", "red"))
    assert mine == figures.colour_of(variant("mine+lint")) != yours
    assert rgb_to_hsv(to_rgb(mine))[1] > 0.5  # far from the baselines' grey
    assert (red, figures.marker_of(variant("red"))) == ("#ff0000", "x")
