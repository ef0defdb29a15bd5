"""Keys: hashes of the values, the code and the package versions behind a cache entry.

A digest is a text that stands for one value. A user's function counts by its bytecode. One of
cbmlib counts by its name, and `cbmlib.cache.source` can add the source that it leads to. There, a
`Place` is a module and a top-level name in it, and a `Reach` is all the code that some places lead
to.
"""

import dis
import functools
import hashlib
import platform
import sys
import uuid
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from importlib import import_module, metadata
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from cbmlib import __version__
from cbmlib.cache import source
from cbmlib.cache.entries import FORMAT_VERSION

PACKAGES = ("torch", "torchvision", "timm", "numpy", "scipy", "scikit-learn", "xgboost")
# A key names their functions and classes, and reads the bytecode of all others.
LIBRARIES = {*sys.stdlib_module_names, *PACKAGES, "cbmlib", "sklearn", "pandas", "IPython"}
GLOBAL_READS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}  # bytecode instructions
_THIS_PROCESS = uuid.uuid4().hex
Seen = MutableMapping[int, tuple[Any, str]]  # each hashed object and its digest, by its id


def key_of(*values: object) -> str:
    """Return a hash of any values.

    A user's function or class counts by its code and by what that uses. One of a library, such as
    cbmlib itself, counts only by its name.
    """
    return _digest((FORMAT_VERSION, values), {})[:24]


def key_with_code(*values: object) -> str:
    """Return a hash of any values, and of all the code of cbmlib that they can reach.

    That code's comments, docstrings and messages do not count.
    """
    seen: Seen = {}
    digest = _digest(values, seen)
    return key_of(digest, _reach_of(seen).digest)


def attributes_read(owner: str, *values: object) -> set[str]:
    """Return each name that follows `owner.` in the code that the values can reach.

    A user's code has no source here, so every name in it is returned too.
    """
    seen: Seen = {}
    _digest(values, seen)
    in_cbmlib = {name for before_dot, name in _reach_of(seen).attributes if before_dot == owner}
    return in_cbmlib | _names_in_bytecode(seen)


@functools.cache
def software_key() -> str:
    """Return a hash of the whole package as this process imported it, and of `versions`."""
    files = [b"\n".join(text.splitlines()) for text in source.SOURCES.values()]
    return key_of(files, versions())


@functools.cache
def versions() -> dict[str, str]:
    """Return the versions of cbmlib, Python and the packages that can change a result."""
    by_name = {"cbmlib": __version__, "python": platform.python_version()}
    for name in PACKAGES:
        builds = [*metadata.distributions(name=name), *metadata.distributions(name=f"{name}-cpu")]
        by_name[name] = builds[0].version if builds else "unknown"
    return by_name


def _digest(value: Any, seen: Seen) -> str:
    """Return a text that stands for the value. Every object within it is added to `seen`.

    A plain value stands for itself, and any other is the SHA-256 of its parts' digests. While those
    are computed, its entry in `seen` is a placeholder, so an object that contains itself ends the
    recursion. `seen` keeps each object alive, so that no other can take its id.
    """
    if value is None or isinstance(value, str | bytes | int | float | complex):
        return repr(value)
    if id(value) not in seen:
        seen[id(value)] = value, "a cycle"
        try:
            digests = [_digest(part, seen) for part in _parts(value, seen)]
        except Exception:  # such as an open file: it counts as itself, in this process alone
            digests = [_THIS_PROCESS, str(id(value))]
        seen[id(value)] = value, hashlib.sha256(repr(digests).encode()).hexdigest()
    return seen[id(value)][1]


def _parts(value: Any, seen: Seen) -> Iterable[Any]:
    """Return what makes a value what it is. File names, line numbers and comments do not."""
    match value:
        case tuple() | list():
            return value
        case dict():
            return value.items()
        case set() | frozenset():
            # A member may lead back to the set, so it needs `seen`. It must not add to it, since
            # the members come in an order that differs between processes.
            return sorted(value, key=lambda member: _digest(member, ChainMap({}, seen)))
        case ModuleType():
            return [value.__name__]
        case type() | FunctionType() if _is_from_a_library(value):
            return value.__module__, value.__qualname__
        case type():
            return value.__bases__, _written_members(value)
        case FunctionType():
            return _function_parts(value)
        case CodeType():
            return value.co_code, value.co_names, value.co_varnames, value.co_consts
        case property():
            return [value.fget]
        case functools.cached_property():
            return [value.func]
        case np.ndarray() if not value.dtype.hasobject:
            content = hashlib.sha256(np.ascontiguousarray(value).view(np.uint8).data)
            return value.shape, value.dtype.str, content.hexdigest()
        case object(__wrapped__=wrapped):  # a static method, or a cached function
            return [wrapped]
        case object(numpy=as_array, requires_grad=_):  # a tensor
            return [as_array(force=True)]
    reduced = value.__reduce_ex__(4)  # as pickle would take it apart
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _is_from_a_library(value: Any) -> bool:
    """Return whether a function or class can be imported by its name from one of `LIBRARIES`.

    A lambda or an inner function cannot, so its name does not identify it, and it counts by its
    code.
    """
    module = str(value.__module__)
    importable: Any = sys.modules.get(module)
    for name in value.__qualname__.split("."):
        importable = getattr(importable, name, None)
    return importable is value and _is_library(module)


def _is_library(module: str) -> bool:
    """Say whether the module is part of one of `LIBRARIES`, and not a user's own."""
    return module.partition(".")[0] in LIBRARIES


def _written_members(cls: type) -> list[tuple[str, Any]]:
    """Return a class's methods and constants by name, without what Python itself notes in it."""
    return sorted(
        (name, member)
        for name, member in vars(cls).items()
        if callable(member) or not name.startswith(("__", "_abc_"))
    )


def _function_parts(function: FunctionType) -> tuple[Any, ...]:
    """Return a function's code without the docstring, its defaults, and the values that it uses.

    Python keeps a docstring as the code's first constant. The values are those of the closure, and
    of the globals that the code reads.
    """
    code = function.__code__
    if function.__doc__ and code.co_consts[:1] == (function.__doc__,):
        code = code.replace(co_consts=("a docstring", *code.co_consts[1:]))
    enclosed = [cell.cell_contents for cell in function.__closure__ or ()]
    used_globals = _globals_used(function)
    return code, function.__defaults__, function.__kwdefaults__, enclosed, used_globals


def _globals_used(function: FunctionType) -> list[Any]:
    """Return the globals that a function reads, and what it may read of a user's modules.

    `rows.x` does not bring in a notebook's own `x`. A user's module counts wherever its name
    stands, since `self.helpers` can lead to `helpers`. So does one that the function imports.
    """
    names = sorted(_names_in(function.__code__))
    instructions = instructions_of(function.__code__)
    names_read = {step.argval for step in instructions if step.opname in GLOBAL_READS}
    named = {name: function.__globals__[name] for name in names if name in function.__globals__}
    used = {
        name: value
        for name, value in named.items()
        if name in names_read or _is_users_module(value)
    }
    return _values_named(names, used | _users_modules_imported(function))


def _users_modules_imported(function: FunctionType) -> dict[str, ModuleType]:
    """Import the user's modules that a function imports for itself, and return them by name."""
    if _is_library(str(function.__module__)):
        return {}
    modules = {}
    steps = list(instructions_of(function.__code__))
    # `from ..helpers import scale` takes three steps: load 2, load ("scale",), import "helpers".
    for load_level, step in zip(steps, steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            dots = "." * load_level.argval
            if dots or not _is_library(step.argval):
                package = function.__globals__.get("__package__")
                modules[step.argval] = import_module(dots + step.argval, package)
    return modules


def instructions_of(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the bytecode instructions of the code, and of the functions and classes within it."""
    for instruction in dis.get_instructions(code):
        if instruction.opname != "EXTENDED_ARG":  # which only lengthens the next one's argument
            yield instruction
        if isinstance(instruction.argval, CodeType):
            yield from instructions_of(instruction.argval)


def _is_users_module(value: Any) -> bool:
    """Say whether the value is a module that is no part of `LIBRARIES`."""
    return isinstance(value, ModuleType) and not _is_library(value.__name__)


def _names_in(code: CodeType) -> set[str]:
    """Return the globals, attributes and imports that the code or its inner functions name."""
    inner_names = (_names_in(part) for part in code.co_consts if isinstance(part, CodeType))
    return set(code.co_names).union(*inner_names)


def _values_named(
    names: list[str], namespace: Mapping[str, Any], *visited: ModuleType
) -> list[Any]:
    """Return what `names` stand for in the namespace, and in any user's module among those.

    Bytecode lists `helpers.scale` as the two separate names "helpers" and "scale", so every name is
    looked up in each such module too. `visited` holds the modules on the way here, since two may
    import each other.
    """
    values = [namespace[name] for name in names if name in namespace]
    for module in [value for value in values if _is_users_module(value)]:
        if module not in visited:
            values += _values_named(names, vars(module), module, *visited)
    return values


def _names_in_bytecode(seen: Seen) -> set[str]:
    """Return the globals, attributes and imports that any code among the objects names."""
    codes = [value for value, _ in seen.values() if isinstance(value, CodeType)]
    return {name for code in codes for name in code.co_names}


def _reach_of(seen: Seen) -> source.Reach:
    """Return the code of cbmlib that the functions, classes and modules among the objects use.

    The search starts from `roots`. `places_in` gives the places of some names in a module, and
    `places_behind` those that code could use if it holds the module itself. Both give nothing for a
    module outside cbmlib. A method counts as its whole class.
    """
    names = _names_in_bytecode(seen)
    modules = set(names)  # an import within a function leaves its module among the names
    roots: set[source.Place] = set()
    for value, _ in seen.values():
        if isinstance(value, ModuleType):
            modules.add(value.__name__)
        elif isinstance(value, type | FunctionType):
            outermost_name = value.__qualname__.partition(".")[0]
            roots.update(source.places_in(value.__module__, [outermost_name]))
    for module in modules:
        roots.update(source.places_behind(module, names))
    return source.reach(frozenset(roots))
