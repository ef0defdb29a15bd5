"""The image files that a table's cells name, wherever its author kept them."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pandas as pd

from cbmlib.data.foreign_images import refuse_foreign_image
from cbmlib.errors import CbmlibError
from cbmlib.tables.files import LIMITS
from cbmlib.tables.table import holds_images, require_cells

IMAGE_SUFFIX = re.compile(r"\.(jpe?g|png|tiff?|bmp|gif|webp|p[bgpn]m|jp2)$", re.IGNORECASE)
ADDRESS = re.compile(r"(https?|s3|gs|file)://[^][]*$|/data/")
UPLOAD_PREFIX = re.compile(r"^(.*/)?[0-9a-f]{8}-")  # Label Studio's folders, and its id of a file


def image_files(folder: Path) -> list[Path]:
    """List the images below a folder. If it has only images that cannot be read, say so."""
    files = sorted(islice(_files_below(folder), 4 * LIMITS["rows"]))
    images = [file for file in files if IMAGE_SUFFIX.search(file.name)]
    if files and not images:
        suffix_counts = Counter(file.suffix for file in files)
        typical = max(files, key=lambda file: suffix_counts[file.suffix])
        refuse_foreign_image(str(folder / typical))
    return images


def _files_below(folder: Path) -> Iterator[Path]:
    """Yield the path of each file below the folder, relative to it.

    Hidden files and folders are skipped, and so is __MACOSX, which macOS adds to zip archives.
    """
    for place, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        for name in names:
            if not name.startswith("."):
                yield Path(place, name).relative_to(folder)


def names_images(cells: pd.Series) -> bool:
    """Say whether a column holds images, or starts with the name of an image file."""
    return holds_images(cells) or bool(IMAGE_SUFFIX.search(str(cells.iloc[0])))


def image_id(path: str) -> str:
    """Return an image's id, without folders, extension, letter case or zeros before a number."""
    name = IMAGE_SUFFIX.sub("", _parts(path)[-1])
    return str(int(name)) if name.isdecimal() else name


def find_images(cells: pd.Series, root: Path | None) -> list[Path]:
    """Return the one file that each cell names, below `root` or else below its table's folder.

    A cell that is no path from there is searched for. It may lack its extension, and may have more
    leading folders than the file, or fewer, but never other ones.
    """
    if root and not root.is_dir():
        raise CbmlibError(f"There is no folder {root}. Give the images' folder as --image-root.")
    tables = cells.index.get_level_values("file")
    folders = {table: root or _folder_of(Path(table)) for table in tables.unique()}
    images_by_id = cache(_images_by_id)

    def search(folder: Path, cell: str) -> list[Path]:
        if os.path.isfile(direct := folder / cell.replace("\\", "/")):  # noqa: PTH113, never raises
            return [direct]
        scores = {file: _agreement(cell, file) for file in images_by_id(folder)[image_id(cell)]}
        best = max([1, *scores.values()])
        return [folder / file for file, score in scores.items() if score == best]

    matches = [
        search(folders[table], cell) or search(folders[table], _before_upload(cell))
        for table, cell in zip(tables, cells, strict=True)
    ]
    fix = "Check --image-root." if root else "Name the images' folder with --image-root."
    rule = f"an image file below {folders[tables[0]].resolve()}"
    require_cells([bool(paths) for paths in matches], cells, rule, fix)
    if rivals := next((paths for paths in matches if len(paths) > 1), None):
        rule = f"one image file, and not {rivals[0]} or {rivals[1]}"
        require_cells([len(paths) == 1 for paths in matches], cells, rule, fix)
    images = [paths[0] for paths in matches]

    # With their folders dropped, a/1.jpg and b/1.jpg would both lead to 1.jpg.
    first_cells: dict[Path, str] = {}
    agrees_with_first = [
        _may_be_same_image(first_cells.setdefault(image, cell), cell)
        for image, cell in zip(images, cells, strict=True)
    ]
    rule = "a file of its own, and not that of an earlier line"
    require_cells(agrees_with_first, cells, rule, fix)
    return images


def _folder_of(source: Path) -> Path:
    """Return the folder that holds a table, or the source itself if it is a folder."""
    return source if source.is_dir() else source.parent


def _images_by_id(folder: Path) -> defaultdict[str, list[Path]]:
    """Map each id, a file's name without its extension, to the images below that have it."""
    images = defaultdict(list)
    for file in image_files(folder):
        images[image_id(file.name)].append(file)
    return images


def _before_upload(cell: str) -> str:
    """Return the path that an address stands for, without what a labelling tool added to it.

    Label Studio names a local file as /data/local-files/?d=PATH. Before the name of an uploaded
    file it puts its own folders, eight hexadecimal digits and a dash.
    """
    if ADDRESS.match(cell):
        address = urlsplit(cell)
        cell = parse_qs(address.query).get("d", [unquote(address.path)])[0]
    return UPLOAD_PREFIX.sub("", cell)


def _parts(path: str) -> list[str]:
    """Return a path's folders and its name in lower case, whichever slashes part them.

    The list is never empty, so that its last item can always be taken as the name.
    """
    return [part for part in re.split(r"[\\/]", path.casefold()) if part not in ("", ".")] or [""]


def _may_be_same_image(path: str, other: str) -> bool:
    """Say whether two paths have one id, and the same last folders as far as both have any."""
    folders = zip(reversed(_parts(path)[:-1]), reversed(_parts(other)[:-1]), strict=False)
    return image_id(path) == image_id(other) and all(one == two for one, two in folders)


def _agreement(cell: str, file: Path) -> int:
    """Score how well a file fits the path in a cell, so that the best of several can be chosen.

    The score is the number of folders and names, counted from the end, that both paths have. It is
    0 if they differ in any of those, or if the cell has another image extension than the file.
    """
    has_other_suffix = IMAGE_SUFFIX.search(cell) and not cell.lower().endswith(file.suffix.lower())
    if has_other_suffix or not _may_be_same_image(cell, str(file)):
        return 0
    return min(len(_parts(cell)), len(file.parts))
