"""A notebook widget in which the reader intervenes on concepts and watches the prediction move.

Each control belongs to a variable: a yes/no concept, or a category, which has one of the k concepts
for each of its states. `_variables` maps its name to those columns, and `_states` to its states'
names. The reader can ask three questions:

- An intervention tells the model what the row's concept truly is.
- A what-if asks what the label would be, had the concept been another. An anchor answers it: a
  regression of the label on the concepts, joined to what the model knows beyond them.
- The model's own answer is to that what-if without the anchor. For every model but ChainCBM it is
  the same as an intervention, since they cannot tell the two questions apart.
"""

from functools import cached_property
from html import escape

import ipywidgets
import numpy as np

from cbmlib.data import ConceptData
from cbmlib.errors import CbmlibError, require_known
from cbmlib.interventions import next_concept
from cbmlib.interventions.what_ifs import UnjoinedAnchor, answers, chosen_anchor
from cbmlib.models import ConceptModel, predict
from cbmlib.models.anchor import Anchor
from cbmlib.models.inputs import Inputs, by_name, states_of
from cbmlib.models.settings import share
from cbmlib.models.wrapping import require_trained_on

CLASSES_SHOWN = 6
INTERVENTION = "intervention"
WHAT_IF = "what if"
OWN_ANSWER = "what if, the model's own answer"
GRID = {
    "grid_template_columns": "max-content max-content auto",
    "grid_gap": "0 1em",
    "max_height": "24em",
    "overflow": "auto",
}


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
        The box that picks an example; whether a value is an intervention or a what-if; and a
        dropdown for each concept or category, by name.
    probabilities : array of shape (classes,)
        The prediction under the chosen interventions.
    check_next : str
        The concept group that `next_concept` advises after those interventions, or "" for none.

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
        if not isinstance(model, ConceptModel):
            raise CbmlibError("Give a cbmlib model. Of a ConceptClassifier, that is its `model_`.")
        require_trained_on(model, data)
        self.model = model
        self._data = data
        self._examples = data[require_known("split", split, data.splits)]
        self._variables = data.variables
        self._states = {
            name: states_of(model.spec, name, columns) for name, columns in self._variables.items()
        }
        self._unjoined_anchor = anchor
        self._keep = share("keep", keep)

        self.row = ipywidgets.BoundedIntText(0, max=len(self._examples) - 1, description="Row")
        questions = [INTERVENTION, WHAT_IF, OWN_ANSWER]
        self.question = ipywidgets.Dropdown(options=questions, description="Question")
        self.truth = ipywidgets.Button(description="Intervene on all")
        self.reset = ipywidgets.Button(description="Undo all")
        self.controls = {}
        self._remarks = {}
        cells = []
        for name in self._variables:
            self.controls[name] = ipywidgets.Dropdown(options=["as predicted", *self._states[name]])
            self._remarks[name] = ipywidgets.HTML()
            cells += [ipywidgets.HTML(escape(name)), self.controls[name], self._remarks[name]]
        self._bars = ipywidgets.HTML()
        self._advice = ipywidgets.HTML()
        top = ipywidgets.HBox([self.row, self.question, self.truth, self.reset])
        super().__init__([top, self._advice, ipywidgets.GridBox(cells, layout=GRID), self._bars])

        for control in (*self.controls.values(), self.question):
            control.observe(lambda _: self._update(), "index")
        self.row.observe(lambda _: self._set_all(to_truth=False), "value")
        self.truth.on_click(lambda _: self._set_all(to_truth=True))
        self.reset.on_click(lambda _: self._set_all(to_truth=False))
        self._update()

    @cached_property
    def _anchor(self) -> Anchor | None:
        """The anchor for what-ifs, which is fitted only once the reader asks for one.

        It is the one that the user gave, or else the model's own, or else one fitted on the data.
        It is None for a model that reads only its concepts, and does not leak through their scores.
        """
        return chosen_anchor(self.model, "anchored", self._unjoined_anchor, self._data)

    def _likeliest(self, name: str, concepts: np.ndarray) -> tuple[str, float]:
        """Return the likeliest state of `name` by `concepts` (k,), and its probability or NaN.

        `concepts` holds predicted probabilities or true values, where NaN is a blank. A yes/no
        concept has one column, which is the probability of yes.
        """
        chances = concepts[self._variables[name]]
        if len(chances) == 1:
            chances = np.append(1 - chances, chances)
        return self._states[name][chances.argmax()], chances.max()

    def _set_all(self, to_truth: bool) -> None:
        """Set each control to its true state, where that is known, or else to "as predicted"."""
        for name, control in self.controls.items():
            state, chance = self._likeliest(name, self._examples.c[self.row.value])
            control.value = state if to_truth and not np.isnan(chance) else "as predicted"
        self._update()

    def _update(self) -> None:
        """Show the remarks on the concepts, the answer to the controls' question, and the advice.

        It sets `probabilities` and `check_next`. `predict` works on batches, so [0] picks the one
        row that is shown.
        """
        example = self._examples[np.array([self.row.value])]
        unaided = predict(self.model, example.x)
        for name, remark in self._remarks.items():
            predicted, chance = self._likeliest(name, unaided.concept_probabilities[0])
            true, true_chance = self._likeliest(name, example.c[0])
            true = "blank" if np.isnan(true_chance) else true
            remark.value = escape(f"predicted {predicted} ({chance:.0%}); truly {true}")
        title, self.probabilities = self._answer(example.x)
        self._bars.value = self._table(title, unaided.probabilities[0], int(example.y[0]))
        self.check_next, self._advice.value = self._next_check(example.x)

    def _chosen(self) -> np.ndarray:
        """Return the controls' values (1, k), with NaN for "as predicted", which is index 0."""
        chosen = np.full((1, self.model.spec.concepts), np.nan, np.float32)
        for name, columns in self._variables.items():
            if self.controls[name].index:
                is_on = np.array(self._states[name]) == self.controls[name].value
                chosen[0, columns] = is_on[-len(columns) :]  # a single concept's column is its yes
        return chosen

    def _next_check(self, x: Inputs) -> tuple[str, str]:
        """Return the concept group to check next in the one row `x`, and HTML that says so."""
        if self.question.value != INTERVENTION:
            return "", ""
        known = by_name(self.model.spec, self._chosen())
        try:
            advice = next_concept(self.model, x, known, data=self._data)
        except CbmlibError:  # the model predicts no concepts, or has too many to try
            return "", ""
        name = advice.names[0]
        if not name:
            return "", "Every concept is checked."
        return name, (
            f"Check next: <b>{escape(name)}</b>, which is expected to lower the label's entropy by "
            f"{advice.gain[0]:.3f} nats."
        )

    def _answer(self, x: Inputs) -> tuple[str, np.ndarray]:
        """Return a title that says which answer the controls ask for, and its probabilities.

        `x` is the one row's input. `answers` takes the concepts that are known, here none, and
        several sets of changes. It returns (keeps, sets, rows, classes), with one entry on each of
        the first three axes. `_keep` is the share of what the model knows beyond the concepts that
        outlasts the change. It applies once, however many concepts flip, and only to an anchor or a
        ChainCBM.
        """
        chosen = self._chosen()
        blank = np.full_like(chosen, np.nan)
        if self.question.value == INTERVENTION:
            prediction = predict(self.model, x, by_name(self.model.spec, chosen))
            return "The prediction", prediction.probabilities[0]
        anchor = self._anchor if self.question.value == WHAT_IF else None
        chances = answers(self.model, x, blank, chosen[None], anchor=anchor, keeps=[self._keep])
        title = "What if: the anchored answer" if anchor else "What if: the model's own answer"
        return title, chances[0, 0, 0]

    def _table(self, title: str, before: np.ndarray, label: int) -> str:
        """Return HTML with a bar for the true class `label`, and for the likeliest classes.

        A bar shows the class's current probability. `before` (classes,) holds the unaided ones,
        which are written beside it.
        """
        after = self.probabilities
        likeliest = np.argsort(-np.maximum(before, after))[:CLASSES_SHOWN]
        lines = []
        for index in sorted({*likeliest, label}):
            name = escape(self.model.spec.class_names[index])
            if index == label:  # which need not be the true answer to a what-if
                name += " (this row's label)"
            style = f"background:#0072b2;height:1em;width:{20 * after[index]:.1f}em"
            bar = f'<div style="{style}"></div>'
            lines.append(
                f'<tr><td style="padding-right:1em">{name}</td><td style="width:21em">{bar}</td>'
                f"<td>{after[index]:.0%}, from {before[index]:.0%}</td></tr>"
            )
        return f"<b>{title}</b><table>{''.join(lines)}</table>"
