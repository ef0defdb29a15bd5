"""The names under which a record keeps its entries.

A cache's key changes with the library's code and with the machine. A signature holds only what a
notebook asks for, so it is the same in every clone, and changes when a reader edits the experiment.

A record is the file in which a notebook's standard run stores what it measured. A dataset, or the
`Outline` that stands in for it there, counts by its name. `Settings` count by their `departures`
from the papers' values. `Expert`, `Measure` and `Variant` are dataclasses. A function that a
notebook defines has the module "__main__", and counts by its text.
"""

import dataclasses
import hashlib
import inspect
import textwrap
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from cbmlib.cache.keys import instructions_of
from cbmlib.data import ConceptData
from cbmlib.errors import CbmlibError
from cbmlib.interventions import Expert
from cbmlib.models import Settings
from cbmlib.study.measuring import Measure
from cbmlib.study.outline import Outline
from cbmlib.study.variants import Variant


def signature(*values: object) -> str:
    """Return a hash of settings, datasets' names, plain values and functions."""
    return hashlib.sha256(repr(_plain(values, ())).encode()).hexdigest()[:20]


def require_signable(arguments: tuple[Any, ...]) -> None:
    """Refuse arguments that a signature would pass over, so that no two calls share an entry."""
    for argument in arguments:
        if isinstance(argument, tuple | list):
            require_signable(tuple(argument))
        elif isinstance(argument, dict):
            require_signable(tuple(argument.items()))
        elif argument is not None and _plain(argument, ()) is None:
            raise CbmlibError(
                f"A record cannot tell one {type(argument).__name__} from another. Give the "
                "function datasets, models, settings, numbers, texts, arrays or tables."
            )


def _plain(value: Any, callers: tuple[FunctionType, ...]) -> Any:
    """Return the value as nested lists of texts and numbers, or None if it is of another kind.

    `callers` are the functions through which it was reached. What is passed over includes the
    study and its scale, which differ between a standard run and the reading of its record.
    """
    match value:
        case np.generic():
            return value.item()
        case str() | int() | float():
            return value
        case tuple() | list() | range():
            return [_plain(part, callers) for part in value]
        case set() | frozenset():
            return sorted(repr(_plain(part, callers)) for part in value)
        case np.ndarray() | Tensor():
            return _plain(value.tolist(), callers)
        case pd.DataFrame() | pd.Series():
            return value.to_csv(lineterminator="\n")
        case dict():
            return _plain(list(value.items()), callers)
        case ConceptData() | Outline():
            return value.name
        case Settings():
            return sorted(value.departures().items())
        case Expert() | Measure() | Variant():
            return _plain(_stated_fields(value), callers)
        case partial():
            return _plain([value.func, value.args, value.keywords], callers)
        case MethodType():
            return _plain(value.__func__, callers)
        case FunctionType() if value.__module__ != "__main__" or value in callers:
            return value.__qualname__  # a library's text differs from one installation to the next
        case FunctionType():
            return _plain(_function_parts(value), (*callers, value))
    return None


def _stated_fields(instance: Any) -> dict[str, Any]:
    """Return a dataclass's fields that are not at their defaults.

    So a new field with a default leaves every signature as it was.
    """
    values = {field: getattr(instance, field.name) for field in dataclasses.fields(instance)}
    return {field.name: value for field, value in values.items() if value != field.default}


def _function_parts(function: FunctionType) -> list[Any]:
    """Return a notebook's function as its lines of text, and the values that it reads."""
    try:
        text = textwrap.dedent(inspect.getsource(function))
    except OSError:  # it was typed at a prompt
        text = function.__qualname__
    instructions = instructions_of(function.__code__)
    global_names = sorted({step.argval for step in instructions if step.opname == "LOAD_GLOBAL"})
    return [
        [line.rstrip() for line in text.splitlines() if line.strip()],
        function.__defaults__,
        function.__kwdefaults__,
        [function.__globals__.get(name) for name in global_names],
        inspect.getclosurevars(function).nonlocals,
    ]
