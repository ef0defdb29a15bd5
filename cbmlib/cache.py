"""The one cache: its keys, its entries, arrays too large for memory, and listing and clearing."""

import ast
import functools
import hashlib
import json
import platform
import re
import shutil
import sys
import time
import uuid
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import metadata
from itertools import chain
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout
from numpy.lib import format as npy
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from cbmlib import __version__
from cbmlib.environment import TEMPORARY_PREFIX, atomic_path, cache_folder

FORMAT_VERSION = 1
KINDS = {
    "features": "frozen backbones' outputs",
    "models": "trained models",
    "scores": "their scores, curves and leakage",
    "trials": "estimators on generated cases",
    "checkpoints": "unfinished fine-tuning",
    "scratch": "datasets handed to workers",
}
WRITING = 600  # seconds for which an unfinished file may still have a writer
ENTRY_NAME = re.compile(r"([\w-]+-)?[0-9a-f]{24}\.safetensors")
ARRAY_NAME = re.compile(r"[0-9a-f]{24}\.npy")
UNFINISHED_NAME = re.compile(re.escape(TEMPORARY_PREFIX) + r"[0-9a-f]{32}\.\w+")
ARRAY_SIGNATURE = b"a cbmlib cache entry"  # ends an npy file, where NumPy ignores it
IN_MEMORY = 2**28  # bytes of one array, at most
PACKAGES = ("torch", "torchvision", "timm", "numpy", "scipy", "scikit-learn", "xgboost")
# A key names their functions and classes, and reads the code of all others.
LIBRARIES = {*sys.stdlib_module_names, *PACKAGES, "cbmlib", "sklearn", "pandas", "IPython"}
_PACKAGE, _PROCESS = Path(__file__).parent, uuid.uuid4().hex
# Read on import: a file that is edited later is not the code that runs.
_SOURCES = {file: file.read_bytes() for file in sorted(_PACKAGE.rglob("*.py"))}

# Keys


def key_of(*parts: object) -> str:
    """A hash of any values. A user's function or class counts by its code and by what that uses."""
    return _digest((FORMAT_VERSION, parts), {})[:24]


def _digest(value: Any, seen: dict[int, tuple[Any, str]]) -> str:
    if value is None or isinstance(value, str | bytes | int | float | complex):
        return repr(value)
    if id(value) not in seen:
        seen[id(value)] = value, "a cycle"
        try:
            text = repr([_digest(part, seen) for part in _parts(value)])
        except Exception:  # such as an open file: it counts as itself, in this process alone
            text = f"{_PROCESS} {id(value)}"
        seen[id(value)] = value, hashlib.sha256(text.encode()).hexdigest()
    return seen[id(value)][1]


def _parts(value: Any) -> Iterable[Any]:
    """What makes a value what it is. File names, line numbers and comments do not."""
    match value:
        case tuple() | list():
            return value
        case dict():
            return value.items()
        case set() | frozenset():
            return sorted(map(key_of, value))
        case ModuleType():
            return [value.__name__]
        case type() | FunctionType() if _is_from_a_library(value):
            return value.__module__, value.__qualname__
        case type():  # without what Python itself notes in a class
            members = vars(value).items()
            own = [(n, m) for n, m in members if callable(m) or not n.startswith(("__", "_abc_"))]
            return value.__bases__, sorted(own)
        case FunctionType():
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            used = _used(value.__globals__, sorted(_names_in(value.__code__)))
            return value.__code__, value.__defaults__, value.__kwdefaults__, cells, used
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
    module = str(value.__module__)
    found = functools.reduce(
        lambda owner, name: getattr(owner, name, None),
        value.__qualname__.split("."),
        sys.modules.get(module),
    )
    return found is value and module.partition(".")[0] in LIBRARIES


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(part) for part in code.co_consts if isinstance(part, CodeType))
    return set(code.co_names).union(*inner)


def _used(namespace: Mapping[str, Any], names: list[str], *visited: ModuleType) -> list[Any]:
    """What `names` stand for, also within the user's modules that they lead to."""
    found = [namespace[name] for name in names if name in namespace]
    for module in [value for value in found if isinstance(value, ModuleType)]:
        if module.__name__.partition(".")[0] not in LIBRARIES and module not in visited:
            found += _used(vars(module), names, module, *visited)
    return found


@functools.cache
def code_key(*patterns: str) -> str:
    """A hash of cbmlib's files that match. Comments and docstrings do not count."""
    matches = {pattern: set(_PACKAGE.glob(pattern)) for pattern in patterns}
    if idle := [pattern for pattern, files in matches.items() if not files]:
        raise FileNotFoundError(f"No file of cbmlib matches {idle[0]}, so a key would miss it.")
    files = set().union(*matches.values())
    trees = [ast.parse(source) for file, source in _SOURCES.items() if file in files]
    for node in [node for tree in trees for node in ast.walk(tree)]:
        documented = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
        if documented and ast.get_docstring(node):  # type: ignore[arg-type]
            del node.body[0]  # type: ignore[attr-defined]
    return key_of(*map(ast.dump, trees))


@functools.cache
def software_key() -> str:
    """A hash of the whole package as this process imported it, and of the versions beneath it."""
    return key_of([b"\n".join(source.splitlines()) for source in _SOURCES.values()], versions())


@functools.cache
def versions() -> dict[str, str]:
    found = {"cbmlib": __version__, "python": platform.python_version()}
    for name in PACKAGES:
        builds = [*metadata.distributions(name=name), *metadata.distributions(name=f"{name}-cpu")]
        found[name] = builds[0].version if builds else "unknown"
    return found


# Entries: arrays and a header in one checked file


class Entry(NamedTuple):
    arrays: dict[str, np.ndarray]
    header: dict[str, str]

    @property
    def record(self) -> dict[str, Any]:
        return json.loads(self.header["record"])


def entry_path(kind: str, name: str) -> Path:
    return cache_folder() / kind / f"{name}.safetensors"


def write(
    path: Path, arrays: Mapping[str, np.ndarray], record: dict[str, Any], **header: str
) -> None:
    """`record` says how the entry was made, and holds whatever is no array."""
    packed = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    header |= {"entry_version": str(FORMAT_VERSION), "record": json.dumps(record)}
    with atomic_path(path) as scratch:
        scratch.write_bytes(save(packed, header | {"checksum": _checksum(packed, header)}))


def read(path: Path) -> Entry | None:
    """None if there is no such entry. A damaged one is removed, with a warning."""
    try:
        with safe_open(path, "np") as file:
            header = file.metadata() or {}
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header.pop("checksum", None) == _checksum(arrays, header):
            return Entry(arrays, header)
    except FileNotFoundError:
        return None
    except OSError as error:  # it may be intact, on a disk that failed for a moment
        warnings.warn(f"Cannot read the cache entry {path.name} ({error}).", stacklevel=2)
        return None
    except (SafetensorError, TypeError, ValueError):
        pass
    warnings.warn(f"The cache entry {path.name} is damaged, and is computed again.", stacklevel=2)
    path.unlink(missing_ok=True)
    return None


def _checksum(arrays: Mapping[str, np.ndarray], header: dict[str, str]) -> str:
    total = zlib.crc32(json.dumps(header, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), total)
        total = zlib.crc32(array.ravel().data, total)
    return f"{total:08x}"


# Large arrays


def joined(chunks: Callable[[], Iterator[np.ndarray]], rows: int, path: Path) -> np.ndarray:
    """The chunks as one array: in memory if it is small, and else mapped from the file `path`.

    `chunks` may be called again. Changing the result never changes the file.
    """
    rest = chunks()
    first = next(rest)
    parts: Iterator[np.ndarray] = chain([first], rest)
    shape = rows, first.shape[1]
    if rows * first[0].nbytes <= IN_MEMORY:
        return np.concatenate([*parts])
    if path.exists():
        if _holds(path, parts, shape):
            return np.load(path, mmap_mode="c")
        warnings.warn(f"The cache entry {path.name} is damaged, and is joined again.", stacklevel=2)
        parts = chunks()
    for _ in parts:  # the slow pass comes first, so that a kill leaves no huge scratch file
        pass
    # Written, and not mapped: a full disk is then an error, and not a crash.
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        header = {"descr": first.dtype.str, "fortran_order": False, "shape": shape}
        npy.write_array_header_1_0(file, header)
        for part in chunks():
            file.write(part.tobytes())
        file.write(ARRAY_SIGNATURE)
    return np.load(path, mmap_mode="c")


def _holds(path: Path, parts: Iterable[np.ndarray], shape: tuple[int, int]) -> bool:
    if not _is_signed(path):
        return False
    try:
        stored, start = np.load(path, mmap_mode="r"), 0
    except Exception:  # a damaged header is parsed as Python text, which fails in many ways
        return False
    for part in parts:
        if not np.array_equal(stored[start : start + len(part)], part):
            return False
        start += len(part)
    return stored.shape == shape


def _is_signed(array_file: Path) -> bool:
    with array_file.open("rb") as file:
        file.seek(max(0, array_file.stat().st_size - len(ARRAY_SIGNATURE)))
        return file.read() == ARRAY_SIGNATURE


# Scratch folders, listing and clearing. The cache folder may also hold a user's files, whose names
# can be hashes too. So a file is ours only if its content, or "cbmlib" in its name, says so.


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private folder that other processes can read until the block ends."""
    root = cache_folder() / "scratch"
    root.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_scratch()
    folder = root / f"cbmlib-{uuid.uuid4().hex}"
    try:
        with FileLock(folder.with_suffix(".lock")):
            folder.mkdir(mode=0o700)  # it holds a pickle, which nobody else may replace
            yield folder
    finally:
        _remove_scratch(folder)


def sizes(kind: str) -> dict[Path, int]:
    """Return the bytes of each file of this kind that cbmlib wrote."""
    if kind == "scratch":
        files = [file for folder in _scratch_folders() for file in folder.glob("*")]
    else:
        files = [file for file in (cache_folder() / kind).glob("*") if _is_our_file(file)]
    bytes_by_file = {}
    for file in files:
        with suppress(FileNotFoundError):  # another process may be at work
            bytes_by_file[file] = file.stat().st_size
    return bytes_by_file


def clear(kind: str) -> int:
    """Remove a kind's entries, and return the bytes freed."""
    before = sizes(kind)
    if kind == "scratch":
        _remove_abandoned_scratch()
    else:
        for path in before:
            with suppress(FileNotFoundError):
                is_recent = time.time() - path.stat().st_mtime < WRITING
                if not (is_recent and UNFINISHED_NAME.fullmatch(path.name)):
                    path.unlink()
    return sum(size for path, size in before.items() if not path.exists())


def _is_our_file(path: Path) -> bool:
    """Whether cbmlib wrote this file here. A link to an entry, or a renamed copy, is the user's."""
    if path.is_symlink() or not path.is_file():
        return False
    if UNFINISHED_NAME.fullmatch(path.name):
        return True
    try:
        if ENTRY_NAME.fullmatch(path.name):
            with safe_open(path, "np") as entry:
                return {"entry_version", "record", "checksum"} <= set(entry.metadata() or {})
        return bool(ARRAY_NAME.fullmatch(path.name)) and _is_signed(path)
    except (OSError, SafetensorError):
        return False


def _scratch_folders() -> list[Path]:
    folders = (cache_folder() / "scratch").glob("cbmlib-" + "[0-9a-f]" * 32)
    return [folder for folder in folders if not folder.is_symlink()]


def _remove_abandoned_scratch() -> None:
    """A killed process leaves its folder, and frees its lock."""
    for folder in _scratch_folders():
        with suppress(Timeout, OSError), FileLock(folder.with_suffix(".lock"), timeout=0):
            _remove_scratch(folder)


def _remove_scratch(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        folder.with_suffix(".lock").unlink()
