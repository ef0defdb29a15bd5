"""Single predictions, explained before and after an intervention."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cbmlib.data import ConceptData, Images
from cbmlib.models import ConceptModel, contributions, predict
from cbmlib.plotting import GREY, panels
from cbmlib.report.figures import colour_of
from cbmlib.scoring import true_concepts
from cbmlib.study import variant

TOP = 5


def before_and_after(
    model: ConceptModel, data: ConceptData, rows: Sequence[int], photographs: Images | None = None
) -> Figure:
    """Draw, for each of the test `rows`, the concepts that add most to the predicted class's logit.

    Terms are taken relative to the mean class, since a shift of all logits decides nothing.
    """
    widths = [1.0, 1.0] if photographs is None else [0.7, 1.0, 1.0]
    size = (4.6 if photographs is None else 3.9, 1.9)
    figure, axes = panels(len(widths), len(rows), size, squeeze=False, width_ratios=widths)
    for row, row_axes in zip(rows, axes, strict=True):
        if photographs is not None:
            row_axes[0].imshow(photographs.open(row))
            row_axes[0].set_axis_off()
        before, after = row_axes[-2:]
        _draw_votes(before, model, data, row, intervene=False)
        _draw_votes(after, model, data, row, intervene=True)
        after.sharex(before)
        after.autoscale(axis="x")
    for ax in axes[-1, -2:]:
        ax.set_xlabel("added to the predicted class's logit")
    return figure


def _draw_votes(
    ax: Axes, model: ConceptModel, data: ConceptData, row: int, *, intervene: bool
) -> None:
    """Draw a bar for each of a test row's top concepts, and one for all that is not a concept."""
    example = data["test"][np.array([row])]
    interventions = true_concepts(model, example) if intervene else None
    prediction = predict(model, example.x, interventions)
    label = prediction.labels[0]
    logits = prediction.logits[0]
    terms = contributions(model, example.x, interventions)[0]  # (concepts, classes)
    votes = terms[:, label] - terms.mean(1)
    top = np.argsort(-votes)[:TOP]
    values = example.c[0] if intervene else prediction.concept_probabilities[0]
    names = [
        f"{data.concept_names[i].removeprefix('has_')} = {round(float(values[i]), 2):g}"
        for i in top
    ]
    ax.barh(range(len(top)), votes[top], color=colour_of(variant(model.spec.recipe)))
    ax.barh(len(top), logits[label] - logits.mean() - votes.sum(), color=GREY)
    ax.set_yticks(range(len(top) + 1), [*names, "side units and bias"], fontsize=8)
    ax.invert_yaxis()
    verdict = "right" if label == example.y[0] else "wrong"
    title = f"{'Intervened' if intervene else 'Before'}: {data.class_names[label]} ({verdict})"
    ax.set_title(title, fontsize=9, loc="right")
