"""Named arrays from an npz file. Nothing is ever unpickled."""

import math
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from cbmlib.errors import CbmlibError
from cbmlib.tables.limits import first_bytes, parsing, require_within
from cbmlib.tables.names import plain


def read_arrays(
    path: Path, needed: Sequence[str], optional: Sequence[str]
) -> dict[str, np.ndarray]:
    first_bytes(path)
    with parsing(path, "an npz file"), zipfile.ZipFile(path) as archive:
        members = {plain(name.removesuffix(".npy")): name for name in archive.namelist()}
        if missing := [name for name in needed if name not in members]:
            raise CbmlibError(
                f"{path} has no array named {missing[0]!r}, only {list(members)[:10]}. "
                f"Save it with numpy.savez and the names {', '.join(needed)}."
            )
        wanted = {name: members[name] for name in (*needed, *optional) if name in members}
        require_within(path, size=sum(archive.getinfo(m).file_size for m in wanted.values()))
        for name, member in wanted.items():
            _check_header(path, name, archive, member)
        return {
            name: npy.read_array(archive.open(m), allow_pickle=False) for name, m in wanted.items()
        }


def _check_header(path: Path, name: str, archive: zipfile.ZipFile, member: str) -> None:
    with archive.open(member) as file:
        first = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(file)
    if dtype.hasobject or dtype.names:
        raise CbmlibError(
            f"{name!r} in {path} is an object or record array, and objects could run code when "
            "read. Save it as numbers or text: array.astype(float) or array.astype(str)."
        )
    rows, columns = math.prod(shape[:1]), math.prod(shape[1:])
    require_within(path, rows, columns, rows * columns * dtype.itemsize)
