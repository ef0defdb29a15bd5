"""Single predictions, explained before and after an intervention."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cbmlib.data import ConceptData, Images
from cbmlib.models import ConceptModel, contributions, predict
from cbmlib.report.figures import GREY, colour_of, panels
from cbmlib.study import variant

TOP = 5


def before_and_after(
    model: ConceptModel, data: ConceptData, rows: Sequence[int], photographs: Images | None = None
) -> Figure:
    """For each test row, the concepts that add most to the predicted class's logit.

    Terms are taken relative to the mean class, since a shift of all logits decides nothing.
    """
    test, first = data["test"], int(photographs is not None)
    widths = {"width_ratios": [0.7] * first + [1, 1]}
    figure, axes = panels(2 + first, len(rows), (4.6 - 0.7 * first, 1.9), squeeze=False, **widths)
    for row, row_axes in zip(rows, axes, strict=True):
        if photographs is not None:
            row_axes[0].imshow(photographs.open(row))
            row_axes[0].set_axis_off()
        truth = dict(zip(data.concept_names, test.c[row], strict=True))
        for ax, corrections in zip(row_axes[first:], (None, truth), strict=True):
            _explain(ax, model, data, row, corrections)
        row_axes[-1].sharex(row_axes[-2])
        row_axes[-1].autoscale(axis="x")
    for ax in axes[-1, first:]:
        ax.set_xlabel("added to the predicted class's logit")
    return figure


def _explain(
    ax: Axes, model: ConceptModel, data: ConceptData, row: int, truth: dict[str, float] | None
) -> None:
    test = data["test"]
    x = test.x[np.array([row])]
    seen, terms = predict(model, x, truth), contributions(model, x, truth)[0]
    label, logits = seen.labels[0], seen.logits[0]
    votes = terms[:, label] - terms.mean(1)
    top = np.argsort(-votes)[:TOP]
    values = seen.concept_probabilities[0] if truth is None else test.c[row]
    names = [
        f"{data.concept_names[i].removeprefix('has_')} = {round(float(values[i]), 2):g}"
        for i in top
    ]
    ax.barh(range(len(top)), votes[top], color=colour_of(variant(model.spec.recipe)))
    ax.barh(len(top), logits[label] - logits.mean() - votes.sum(), color=GREY)
    ax.set_yticks(range(len(top) + 1), [*names, "side units and bias"], fontsize=8)
    ax.invert_yaxis()
    verdict = "right" if label == test.y[row] else "wrong"
    title = f"{'Intervened' if truth else 'Before'}: {data.class_names[label]} ({verdict})"
    ax.set_title(title, fontsize=9, loc="right")
