"""A model with other settings, and a change that an experiment makes to many models."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cbmlib.errors import require_known
from cbmlib.models import RECIPES, Settings
from cbmlib.models.settings import LINT
from cbmlib.study.outline import Dataset

# The baselines that need no training stand in the results as models do.
TRIVIAL = {
    "majority": "Majority",
    "no-concept": "No concept",
    "concepts-only": "True concepts",
    "chance": "Five random concepts",
}


@dataclass(frozen=True)
class Variant:
    """A model's name, and the settings in which it differs from the others in its study."""

    model: str
    changes: tuple[tuple[str, Any], ...] = ()

    @property
    def recipe(self) -> str:
        return self.model.removesuffix(LINT)

    @property
    def has_lint(self) -> bool:
        return self.model.endswith(LINT)

    @property
    def setting(self) -> str:
        """The changes as the result tables write them, such as "beta_cib=0,beta_lib=8"."""
        return ",".join(f"{name}={str(value).removesuffix('.0')}" for name, value in self.changes)

    @property
    def title(self) -> str:
        """Its name in tables and figures."""
        title = TRIVIAL.get(self.model) or RECIPES[self.recipe].title
        if self.has_lint:
            title += " + L_int"
        return f"{title}, {self.setting.replace(',', ', ')}" if self.changes else title


Models = Sequence[str | Variant]


def variant(model: str | Variant, **changes: Any) -> Variant:
    """Return a model with other settings, which a study takes wherever it takes a model's name.

    Parameters
    ----------
    model : str or Variant
        A name in `RECIPES`. With "+lint" after it, the model is trained with L_int.
    **changes
        Settings, by keyword. A `lint_weight` adds "+lint" to the name, or takes it away if it is 0.

    Examples
    --------
    >>> variant("static-cem-bl", beta_cib=0).title
    'StaticCEM+BL, beta_cib=0'
    """
    base = model if isinstance(model, Variant) else Variant(str(model))
    require_known("model", base.recipe, RECIPES if base.has_lint else [*RECIPES, *TRIVIAL])
    checked = Settings(**changes)
    all_changes = dict(base.changes) | {name: getattr(checked, name) for name in changes}
    name = base.model
    if all_changes.get("lint_weight") == 0:
        name = base.recipe
        del all_changes["lint_weight"]
    elif "lint_weight" in all_changes:
        name = base.recipe + LINT
    return Variant(name, tuple(sorted(all_changes.items())))


@dataclass(frozen=True, eq=False)
class Factor:
    """One thing that an experiment changes in the models of a claim, or in its data.

    Parameters
    ----------
    name : str
        What claims.csv calls it, as a `cause`.
    settings : dict or callable
        Changes to each model's settings; or a function from a model's variant to another.
    data : callable, optional
        Makes the dataset that takes the place of the claim's. It needs a name of its own.
    only : list of str or Variant, optional
        A claim that compares any other model is passed over.
    seeds : int, optional
        Use only the first few, for a costly experiment that changes every model in it.

    Examples
    --------
    >>> Factor("a heavier concept loss", {"concept_weight": 25}).applied("cem").title
    'CEM, concept_weight=25'
    """

    name: str
    settings: Mapping[str, Any] | Callable[[Variant], Variant] = field(default_factory=dict)
    data: Callable[[], Dataset] | None = None
    only: Collection[str | Variant] | None = None
    seeds: int | None = None

    def applied(self, model: str | Variant) -> Variant:
        """Return the model as this factor changes it."""
        if callable(self.settings):
            return self.settings(variant(model))
        return variant(model, **self.settings)
