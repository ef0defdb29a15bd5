"""The notebooks that come with cbmlib, in a clone or in the installed package."""

from collections.abc import Sequence
from pathlib import Path

from cbmlib.errors import CbmlibError, require_known
from cbmlib.folders import atomic_path, checkout


def shipped_folder() -> Path:
    """It holds notebooks/ and results/claims.csv."""
    return checkout() or Path(__file__).resolve().parent


def find_notebooks(names: Sequence[str]) -> list[Path]:
    """Each name is a number, a file's stem or its path. No names means every notebook."""
    folder = shipped_folder() / "notebooks"
    known = {path.stem: path for path in sorted(folder.glob("[0-9][0-9]_*.ipynb"))}
    if not known:
        raise CbmlibError(f"There are no notebooks in {folder}. Install cbmlib again.")
    by_number = {int(stem.split("_")[0]): stem for stem in known}
    chosen = {}
    for name in names or known:
        if name.endswith(".ipynb") and Path(name).is_file():
            chosen[Path(name).stem] = Path(name).resolve()
            continue
        stem = by_number.get(int(name), name) if name.isdecimal() else name.removesuffix(".ipynb")
        require_known("notebook", stem, known)
        chosen[stem] = known[stem]
    return list(chosen.values())


def copy_notebooks(folder: Path) -> tuple[list[str], list[str]]:
    """Returns the names of those copied, and of those that were there already and are kept."""
    if folder.exists() and not folder.is_dir():
        raise CbmlibError(f"{folder} is a file. Name a folder for the notebooks.")
    copied, kept = [], []
    for path in find_notebooks([]):
        if (folder / path.name).exists():
            kept.append(path.name)
            continue
        with atomic_path(folder / path.name) as scratch:
            scratch.write_bytes(path.read_bytes())
        copied.append(path.name)
    return copied, kept
