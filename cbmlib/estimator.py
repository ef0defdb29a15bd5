"""Any concept model behind scikit-learn's interface.

The concepts are read as those of a user's file are:

- A `Table` holds the cells, and collects `notes` on how they were read. `table.header.names` are
  its columns' names, of which an empty one is the frame's index.
- A `Column` says how one column's cells become numbers. Its `parts` name the concepts that it
  gives: itself, or one for each state of a category. `column.read(table)` is (rows, parts), with
  NaN where a value is unknown. Its `meanings` say what special cells, such as a blank, stand for.
- A `Layout` keeps the columns, so that later interventions are read in the same way.

`unwrapped` turns a tensor or a sparse matrix into an array, and any data frame into pandas'.
`require_one_order` raises if two data frames hold the same rows in different orders.
"""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_is_fitted, validate_data

from cbmlib.data import ConceptData, Split
from cbmlib.data.arrays import unwrapped
from cbmlib.data.copies import linked, repeats_of
from cbmlib.errors import CbmlibError, require_known
from cbmlib.measures.arrays import as_array, require_one_order
from cbmlib.models import Prediction, predict
from cbmlib.tables import Table
from cbmlib.tables.columns import Column, concept_columns, meanings_of
from cbmlib.tables.dataset import warn_of
from cbmlib.tables.formats import from_frame
from cbmlib.tables.layout import Layout
from cbmlib.tables.splitting import dealt
from cbmlib.tuning import tune

SETTINGS = ("hidden", "learning_rate", "epochs", "concept_weight", "lint_weight", "embedding_size")
SHARES = {"train": 0.8, "val": 0.2}


class ConceptClassifier(ClassifierMixin, BaseEstimator):
    """A concept model as a scikit-learn classifier. It is trained as `cbmlib train` trains one.

    Parameters
    ----------
    model : str
        A name in `RECIPES`. With "+lint" after it, L_int is added with the weight 5, unless
        `lint_weight` is above 0.
    hidden, learning_rate, epochs, concept_weight, lint_weight, embedding_size : optional
        As in `Settings`. Unless `hidden` is given, `fit` tries a linear and a two-layer encoder,
        and a fifth of the rows choose.
    settings : dict, optional
        Any other settings, by name.
    blank, uncertain : {"no", "yes", "unknown"}, optional
        What a blank and a -1 mean among the concepts.
    letter_case : {"keep", "ignore"}, optional
        Whether AA and aa are two states or one, where a concept has both often.
    random_state : int, optional
    device : str

    Attributes
    ----------
    model_ : ConceptModel
    classes_ : array (classes,)
    concept_names_ : list of str
        A category has one for each state, such as "colour=red".

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> C = pd.DataFrame({"ripe": X[:, 0] > 0})
    >>> y = np.where(C["ripe"], "eat", "wait")
    >>> classifier = ConceptClassifier("independent-cbm", epochs=40).fit(X, y, concepts=C)
    >>> classifier.predict([[-2, 0]]).tolist(), classifier.predict([[-2, 0]], {"ripe": 1}).tolist()
    (['wait'], ['eat'])
    """

    __metadata_request__fit = {"concepts": True, "groups": True}  # noqa: RUF012

    def __init__(
        self,
        model: str = "cem",
        *,
        hidden: tuple[int, ...] | None = None,
        learning_rate: float | None = None,
        epochs: int | None = None,
        concept_weight: float | None = None,
        lint_weight: float | None = None,
        embedding_size: int | None = None,
        settings: Mapping[str, Any] | None = None,
        blank: str | None = None,
        uncertain: str | None = None,
        letter_case: str | None = None,
        random_state: int | None = 0,
        device: str = "auto",
    ) -> None:
        self.model = model
        self.hidden = hidden
        self.learning_rate = learning_rate
        self.epochs = epochs
        self.concept_weight = concept_weight
        self.lint_weight = lint_weight
        self.embedding_size = embedding_size
        self.settings = settings
        self.blank = blank
        self.uncertain = uncertain
        self.letter_case = letter_case
        self.random_state = random_state
        self.device = device

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def fit(self, X: Any, y: Any, concepts: Any = None, groups: Any = None) -> "ConceptClassifier":
        """Train on `X` (rows, features), `y` (rows,) and the true `concepts` (rows, k).

        The concepts are an array or a data frame, and are read as a table's are: yes and no, soft
        scores, categories or blanks. Rows that share a value in `groups` (rows,) stay together.
        """
        require_one_order(X, y, concepts, groups)
        X, y, concepts, groups = map(unwrapped, (X, y, concepts, groups))
        if y is not None and np.asarray(y).shape[1:] > (1,):
            raise CbmlibError("Multi-label targets are out of scope. Give y as one class a row.")
        x, y = validate_data(self, X, y, dtype=np.float32, ensure_min_samples=3)
        if type_of_target(y, "y", raise_unknown=True) == "continuous":
            raise CbmlibError("Unknown label type: continuous. Regression is out of scope.")
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise CbmlibError("y holds 1 class. Give two or more.")
        if concepts is None:  # scikit-learn's own tools may fit without them
            warnings.warn(
                "No concepts were given, so the classes stand in for them. Call fit(X, y, "
                "concepts=C), or give cross_val_score params={'concepts': C}.",
                stacklevel=2,
            )
            concepts = pd.get_dummies(labels, prefix="class")
        check_consistent_length(x, concepts, groups)
        c = self._read_concepts(concepts)
        seed = int(check_random_state(self.random_state).randint(2**31))
        data = self._dataset(Split(x, c, labels, groups), seed)
        settings = dict(self.settings or {})
        settings |= {name: value for name in SETTINGS if (value := getattr(self, name)) is not None}
        (self.model_,) = tune(self.model, data, [seed], self.device, **settings)
        return self

    def _read_concepts(self, concepts: Any) -> np.ndarray:
        """Work out how each column of concepts is coded, and return the coded values (rows, k).

        It sets `_layout` and `concept_names_`. The table's notes become one warning, but for those
        that only say that a column was read as categories.
        """
        table = replace(_as_table(concepts), letter_case=self.letter_case)
        names = [name for name in table.header.names if name]
        columns = concept_columns(table, names, meanings_of(self.blank, self.uncertain))
        self._layout = Layout("y", columns, [])
        self.concept_names_ = self._layout.concept_names
        warn_of([note for note in table.notes if "categories" not in note])
        return np.hstack([column.read(table) for column in columns])

    def _dataset(self, rows: Split, seed: int) -> ConceptData:
        """Return the rows as a dataset in which a fifth validate, or all if they are too few.

        A unit is a set of rows that must stay in one split, since they share a group or are copies
        of one input. `dealt` assigns each class's units to the splits at random. A dataset needs a
        test split, which `fit` never reads, so the validation rows stand in for it.
        """
        units = linked(rows.units, repeats_of(rows.x))
        validates = dealt(rows.y, units, SHARES, seed) == "val"
        val = rows[validates] if validates.any() else rows
        return ConceptData(
            "X",
            {"train": rows[~validates], "val": val, "test": val},
            self.concept_names_,
            class_names=[str(label) for label in self.classes_],
            concept_groups=self._layout.groups,
        )

    def predict(self, X: Any, interventions: Any = None) -> np.ndarray:
        """Return the classes (rows,).

        `interventions` is a dict from a concept to one value or to (rows,) values; or a data frame
        with some of the concepts' columns, or an array with all. A blank leaves a concept alone.
        """
        labels = self._predicted(X, interventions).labels
        return self.classes_[labels]

    def predict_proba(self, X: Any, interventions: Any = None) -> np.ndarray:
        """Return the probabilities (rows, classes), in the order of `classes_`."""
        return softmax(self._predicted(X, interventions).logits.astype(float), axis=1)

    def predict_concepts(self, X: Any) -> np.ndarray:
        """Return the concepts' probabilities (rows, k), in the order of `concept_names_`."""
        return self._predicted(X, None).concept_probabilities

    def _predicted(self, X: Any, interventions: Any) -> Prediction:
        """Check the rows `X`, and return the model's prediction after any interventions."""
        check_is_fitted(self, "model_")
        require_one_order(X, interventions)
        x = validate_data(self, unwrapped(X), dtype=np.float32, reset=False)
        interventions = unwrapped(interventions)
        if interventions is None or (isinstance(interventions, Mapping) and not interventions):
            return predict(self.model_, x)
        if isinstance(interventions, Mapping):
            values = {
                name: np.asarray(unwrapped(value), object)[()]  # a single value stays a scalar
                for name, value in interventions.items()
            }
            interventions = pd.DataFrame(values, range(len(x)))
        check_consistent_length(x, interventions)
        return predict(self.model_, x, self._read_interventions(interventions))

    def _read_interventions(self, interventions: Any) -> dict[str, np.ndarray]:
        """Code a frame or array as the concepts were in `fit`, and return (rows,) by concept.

        A value is NaN where the cell is blank. `require_known` raises for a name that is no
        concept's, and a `Column` without states reads one number from 0 to 1.
        """
        columns = {column.name: column for column in self._layout.concepts}
        table = _as_table(interventions, list(columns))
        # One state of a category, such as "colour=red", may be set by itself too.
        columns = {name: Column(name, []) for name in self.concept_names_} | columns
        by_concept: dict[str, np.ndarray] = {}
        for name in filter(None, table.header.names):
            column = columns[require_known("concept", name, columns)]
            column = replace(column, meanings=column.meanings | {"": None})  # a blank sets nothing
            by_concept |= dict(zip(column.parts, column.read(table).T, strict=True))
        return by_concept


def _as_table(values: Any, names: list[str] | None = None) -> Table:
    """Return concepts' values as a table. An array's columns get `names`, or c0, c1 and so on."""
    if isinstance(values, pd.Series) and values.name is not None:
        values = values.to_frame()
    if not isinstance(values, pd.DataFrame):
        array = as_array("concepts", values)
        array = array.reshape(len(array), -1)
        if names and len(names) != array.shape[1]:
            raise CbmlibError(f"An array of interventions needs a column for each of {names}.")
        values = pd.DataFrame(array, columns=names or [f"c{i}" for i in range(array.shape[1])])
    # A table drops rows that are wholly blank. An index of texts becomes a column, and keeps them.
    return from_frame(values.set_axis([f"row {number}" for number in range(len(values))]))
