"""A notebook widget in which the reader intervenes on concepts and watches the prediction move."""

from dataclasses import replace
from functools import cached_property
from html import escape

import ipywidgets
import numpy as np

from cbmlib.data import ConceptData, Split
from cbmlib.errors import require_known
from cbmlib.interventions.curves import Expert, require_fit
from cbmlib.interventions.what_ifs import UnjoinedAnchor, answers, chosen_anchor
from cbmlib.models import ConceptModel, predict
from cbmlib.models.anchor import Anchor
from cbmlib.models.inference import intervention_table
from cbmlib.models.settings import share

CLASSES_SHOWN = 6
CORRECT, WHAT_IF, OWN_ANSWER = "correct a concept", "what if", "what if, the model's own answer"


class Corrector(ipywidgets.VBox):
    """A widget to intervene on one example's concepts, and see each class's probability move.

    Parameters
    ----------
    model : ConceptModel
    data : ConceptData
        The model's own data, for its examples and their true concepts.
    split : str
        The split to take the examples from.
    anchor, keep
        As for `interventions.what_if`. A model that lacks an anchor gets one, fitted on `data`.

    Attributes
    ----------
    row, question, controls
        The box that picks an example; whether a value is a correction or a what-if; and a dropdown
        for each concept or category, by name.
    probabilities : array of shape (classes,)
        The prediction under the chosen interventions.

    Examples
    --------
    >>> from cbmlib import data, models, training
    >>> xor = data.load("xor").subsample(32)
    >>> widget = Corrector(training.train("joint-cbm", xor, models.Settings(epochs=1)), xor)
    >>> widget.controls["x1 > 0.5"].value = "yes"
    >>> widget.probabilities.shape
    (2,)
    """

    def __init__(
        self,
        model: ConceptModel,
        data: ConceptData,
        split: str = "test",
        anchor: UnjoinedAnchor | None = None,
        keep: float = 1.0,
    ) -> None:
        self._keep = share("keep", keep)
        require_known("split", split, data.splits)
        require_fit(model, data, Expert())
        self.model, self.examples, self.groups = model, data[split], data.variables
        self.row = ipywidgets.BoundedIntText(0, max=len(self.examples) - 1, description="Row")
        self._data, self._unjoined_anchor = data, anchor
        questions = [CORRECT, WHAT_IF, OWN_ANSWER]
        self.question = ipywidgets.Dropdown(options=questions, description="Question")
        self.controls = {
            name: ipywidgets.Dropdown(options=["as predicted", *self._states(name)])
            for name in self.groups
        }
        self._remarks = {name: ipywidgets.HTML() for name in self.groups}
        self._bars = ipywidgets.HTML()
        self.truth = ipywidgets.Button(description="Intervene on all")
        self.reset = ipywidgets.Button(description="Undo all")

        cells = [
            cell
            for name in self.groups
            for cell in (ipywidgets.HTML(escape(name)), self.controls[name], self._remarks[name])
        ]
        layout = {"grid_template_columns": "max-content max-content auto", "grid_gap": "0 1em"}
        grid = ipywidgets.GridBox(
            cells, layout={**layout, "max_height": "24em", "overflow": "auto"}
        )
        top = ipywidgets.HBox([self.row, self.question, self.truth, self.reset])
        super().__init__([top, grid, self._bars])
        for control in (*self.controls.values(), self.question):
            control.observe(lambda _: self._update(), "index")
        self.row.observe(lambda _: self._set_all(truth=False), "value")
        self.truth.on_click(lambda _: self._set_all(truth=True))
        self.reset.on_click(lambda _: self._set_all(truth=False))
        self._update()

    @cached_property
    def _anchor(self) -> Anchor | None:
        return chosen_anchor(self.model, "anchored", self._unjoined_anchor, self._data)

    def _states(self, name: str) -> list[str]:
        names = [self.model.spec.concept_names[column] for column in self.groups[name]]
        return [n.removeprefix(f"{name}=") for n in names] if len(names) > 1 else ["no", "yes"]

    def _chances(self, name: str, concepts: np.ndarray) -> np.ndarray:
        """Return the probability of each of the variable's `_states`."""
        values = concepts[self.groups[name]]
        return values if len(values) > 1 else np.array([1 - values[0], values[0]])

    def _set_all(self, truth: bool) -> None:
        for name, control in self.controls.items():
            known = self._chances(name, self.examples.c[self.row.value])
            control.index = 1 + int(known.argmax()) if truth and not np.isnan(known).any() else 0
        self._update()

    def _update(self) -> None:
        example, names = self.examples[np.array([self.row.value])], self.model.spec.concept_names
        chosen: dict[str, float] = {}
        for name, columns in self.groups.items():
            if index := self.controls[name].index:
                # A single concept has the states no and yes, and yes is the last.
                on = np.eye(len(self._states(name)))[index - 1, -len(columns) :]
                chosen.update(zip((names[column] for column in columns), on, strict=True))
        before = predict(self.model, example.x)
        title, self.probabilities = self._answer(example, chosen)
        for name, remark in self._remarks.items():
            states, known = self._states(name), self._chances(name, example.c[0])
            predicted = self._chances(name, before.concept_probabilities[0])
            true = "blank" if np.isnan(known).any() else states[known.argmax()]
            remark.value = escape(
                f"predicted {states[predicted.argmax()]} ({predicted.max():.0%}); truly {true}"
            )
        self._bars.value = self._table(title, before.probabilities[0], int(example.y[0]))

    def _answer(self, example: Split, chosen: dict[str, float]) -> tuple[str, np.ndarray]:
        """Return a title that says which answer this is, and its class probabilities."""
        if self.question.value == CORRECT:
            return "The prediction", predict(self.model, example.x, chosen).probabilities[0]
        spec, anchor = self.model.spec, self._anchor if self.question.value == WHAT_IF else None
        nothing_known = replace(example, c=intervention_table(spec, 1, {}))
        changes = intervention_table(spec, 1, chosen)[None]
        chances = answers(self.model, nothing_known, spec.classes, changes, anchor, [self._keep])
        title = "What if: the anchored answer" if anchor else "What if: the model's own answer"
        return title, chances[0, 0, 0]

    def _table(self, title: str, before: np.ndarray, label: int) -> str:
        after, lines = self.probabilities, []
        for index in sorted({*np.argsort(-np.maximum(before, after))[:CLASSES_SHOWN], label}):
            name = escape(self.model.spec.class_names[index])
            name += " (true)" if index == label else ""
            style = f"background:#0072b2;height:1em;width:{20 * after[index]:.1f}em"
            bar = f'<div style="{style}"></div>'
            lines.append(
                f'<tr><td style="padding-right:1em">{name}</td><td style="width:21em">{bar}</td>'
                f"<td>{after[index]:.0%}, from {before[index]:.0%}</td></tr>"
            )
        return f"<b>{title}</b><table>{''.join(lines)}</table>"
