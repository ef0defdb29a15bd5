"""Reading a pickle of lists, dicts, strings and numbers, without running any code in it."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np

from cbmlib.errors import CbmlibError


class _NumberType:
    """Stands in for numpy.dtype, for booleans, integers and floats only."""

    def __init__(self, code: str, *flags: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code  # the byte order


def _number(kind: _NumberType, raw: bytes) -> bool | int | float:
    """Return the number that a pickled NumPy scalar stores as its type and its bytes.

    It stands in for NumPy's own function of that purpose, which a pickle calls by name. A type's
    code, such as <f8, is the byte order, the kind (boolean, integer, unsigned or float) and the
    size in bytes.
    """
    if not re.fullmatch(r"[<>|][biuf][1248]", kind.code):
        raise CbmlibError(f"it holds a NumPy value of type {kind.code}, which is not a number")
    return np.frombuffer(raw, kind.code).item()


# Koh's script leaves NumPy scalars in its lists. They are decoded here, and nothing is imported.
_STAND_INS = {
    ("numpy", "dtype"): _NumberType,
    ("numpy.core.multiarray", "scalar"): _number,
    ("numpy._core.multiarray", "scalar"): _number,
    ("_codecs", "encode"): lambda text, _: text.encode("latin-1"),  # bytes, in protocol 2
}


class _PlainUnpickler(pickle.Unpickler):
    """Imports nothing. Plain values need no import, and without one a pickle can call nothing."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _STAND_INS:
            raise CbmlibError(f"it asks for {module}.{name}, and loading that could run code")
        return _STAND_INS[module, name]


def read_plain_pickle(path: Path) -> Any:
    """Return what the file holds, or raise if that is more than plain values."""
    try:
        with path.open("rb") as file:
            return _PlainUnpickler(file).load()
    except Exception as error:  # a damaged pickle can raise almost anything
        raise CbmlibError(
            f"Cannot read {path}: {error}. It must be a whole pickle of plain lists, dicts, "
            "strings and numbers. Get the original file again."
        ) from error
