"""The image files that a table's cells name, wherever its author kept them."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pandas as pd

from cbmlib.data.foreign_images import refuse_foreign_image
from cbmlib.errors import CbmlibError
from cbmlib.tables.files import LIMITS
from cbmlib.tables.table import holds_images, require_cells

SUFFIX = re.compile(r"\.(jpe?g|png|tiff?|bmp|gif|webp|p[bgpn]m|jp2)$", re.IGNORECASE)
SERVED = re.compile(r"(https?|s3|gs|file)://[^][]*$|/data/")
UPLOADED = re.compile(r"^(.*/)?[0-9a-f]{8}-")  # Label Studio's folders, and its prefix to the name
Parts = tuple[str, ...]


def _files_below(folder: Path) -> Iterator[Path]:
    """Yield the paths from that folder on. Hidden files and folders are skipped."""
    for place, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        for name in names:
            if not name.startswith("."):
                yield Path(place, name).relative_to(folder)


def image_files(folder: Path) -> list[Path]:
    """List the images below a folder. If it has only images that cannot be read, say so."""
    files = sorted(islice(_files_below(folder), 4 * LIMITS["rows"]))
    images = [file for file in files if SUFFIX.search(file.name)]
    if files and not images:
        commonest = Counter(file.suffix for file in files).most_common(1)[0][0]
        refuse_foreign_image(str(folder / next(f for f in files if f.suffix == commonest)))
    return images


def names_images(cells: pd.Series) -> bool:
    return holds_images(cells) or bool(SUFFIX.search(str(cells.iloc[0])))


def stem(cell: str) -> str:
    """Return an image's id, without folders, extension, letter case or zeros before a number."""
    name = SUFFIX.sub("", _parts(cell)[-1])
    return str(int(name)) if name.isdecimal() else name


def find_images(cells: pd.Series, root: Path | None) -> list[Path]:
    """A cell is a path from `root`, or else from its table's folder; or it is searched below that.

    The search takes an id without its extension. It lets the cell have more leading folders than
    the file, or fewer, but never other ones.
    """
    if root and not root.is_dir():
        raise CbmlibError(f"There is no folder {root}. Give the images' folder as --image-root.")
    files = cells.index.get_level_values("file")
    folders = {f: root or (Path(f) if Path(f).is_dir() else Path(f).parent) for f in set(files)}
    below: dict[Path, dict[str, list[Path]]] = {}

    def candidates(folder: Path, cell: str) -> list[Path]:
        if os.path.isfile(direct := folder / cell.replace("\\", "/")):  # noqa: PTH113, never raises
            return [direct]
        if folder not in below:
            below[folder] = defaultdict(list)
            for file in image_files(folder):
                below[folder][stem(file.name)].append(file)
        shared = {file: _shared(cell, file) for file in below[folder].get(stem(cell), [])}
        return [
            folder / file for file, count in shared.items() if 0 < count == max(shared.values())
        ]

    matches = [
        candidates(folders[file], cell) or candidates(folders[file], _before_upload(cell))
        for file, cell in zip(files, cells, strict=True)
    ]
    fix = "Check --image-root." if root else "Name the images' folder with --image-root."
    rule = f"an image file below {folders[files[0]].resolve()}"
    require_cells([bool(paths) for paths in matches], cells, rule, fix)
    rivals = next((f", and not {paths[0]} or {paths[1]}" for paths in matches if paths[1:]), "")
    require_cells([len(paths) == 1 for paths in matches], cells, f"one image file{rivals}", fix)
    images = [paths[0] for paths in matches]
    # With their folders dropped, a/1.jpg and b/1.jpg would both lead to 1.jpg.
    first_cells: dict[Path, str] = {}
    alike = [
        _same_image(first_cells.setdefault(image, cell), cell)
        for image, cell in zip(images, cells, strict=True)
    ]
    require_cells(alike, cells, "a file of its own, and not that of an earlier line", fix)
    return images


def _before_upload(cell: str) -> str:
    """Return the path that an address stands for, without what a labelling tool added to it."""
    if SERVED.match(cell):
        address = urlsplit(cell)
        cell = parse_qs(address.query).get("d", [unquote(address.path)])[0]
    return UPLOADED.sub("", cell)


def _same_image(cell: str, other: str) -> bool:
    return stem(cell) == stem(other) and _ends_alike(_parts(cell)[:-1], _parts(other)[:-1])


def _parts(path: str) -> Parts:
    return tuple(part for part in re.split(r"[\\/]", path.casefold()) if part not in ("", ".")) or (
        "",
    )


def _ends_alike(one: Parts, other: Parts) -> bool:
    return all(a == b for a, b in zip(reversed(one), reversed(other), strict=False))


def _shared(cell: str, file: Path) -> int:
    """Count the parts in which the two paths agree, or return 0 if any contradicts."""
    named, actual = _parts(cell), _parts(str(file))
    fits = not SUFFIX.search(cell) or Path(cell).suffix.lower() == file.suffix.lower()
    return min(len(named), len(actual)) if fits and _ends_alike(named[:-1], actual[:-1]) else 0
