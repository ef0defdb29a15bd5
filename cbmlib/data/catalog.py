"""Every dataset by name: how to find it, how to get it and how to load it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from cbmlib.data import synthetic, xray
from cbmlib.data.base import ConceptData
from cbmlib.data.cub import load_cub
from cbmlib.data.incomplete import CUB_INCOMPLETE, keep_groups
from cbmlib.data.mnist import load_mnist
from cbmlib.errors import CbmlibError, require_known
from cbmlib.folders import data_folder


@dataclass(frozen=True)
class Source:
    find: Callable[[Path], Path | None]
    how_to_get: str


def _find_mnist(root: Path) -> Path | None:
    raw = root / "MNIST" / "raw"
    return raw if len({file.stem for file in raw.glob("t*-idx?-ubyte*")}) >= 4 else None


def _find_cub(root: Path) -> Path | None:
    folder = root / "CUB_200_2011"
    return folder if (folder / "images").is_dir() else None


SOURCES = {
    "mnist": Source(_find_mnist, "Run `cbmlib data fetch mnist` (12 MB)."),
    "cub": Source(_find_cub, "Run `cbmlib data fetch cub` (1.2 GB; non-commercial use only)."),
    "nih": Source(
        xray.find_nih,
        "Download ChestX-ray14 from the NIH Clinical Center, or its sample from Kaggle "
        "(nih-chest-xrays/sample), and unpack the images and label table into nih-cxr14/.",
    ),
    "chexpert": Source(
        xray.find_chexpert,
        "Accept Stanford's licence, and unpack CheXpert-v1.0-small (or Kaggle's ashery/chexpert) "
        "into CheXpert-v1.0-small/.",
    ),
    "mimic": Source(
        xray.find_mimic,
        "Get credentialed access to MIMIC-CXR-JPG on PhysioNet, and put files/p10 and the "
        "chexpert and metadata tables into mimic-cxr-jpg/.",
    ),
}
LOADABLE = [
    *synthetic.GENERATORS,
    "mnist",
    "cub",
    "cub-incomplete",
    "nih",
    "chexpert",
    "chexpert+mimic",
]


def _locate(name: str, root: Path) -> Path:
    if found := SOURCES[name].find(root):
        return found
    raise CbmlibError(
        f"The {name} dataset is not in {root}. {SOURCES[name].how_to_get} "
        "If you keep data elsewhere, set CBMLIB_DATA to that folder."
    )


def load(name: str, root: str | Path | None = None) -> ConceptData:
    """Generate a synthetic set, or read a real one from `root` (default: `CBMLIB_DATA`).

    "chexpert+mimic" is CheXpert with MIMIC-CXR as its shifted domain.
    """
    require_known("dataset", name, LOADABLE)
    if name in synthetic.GENERATORS:
        return synthetic.generate(name)
    if name == "cub-incomplete":
        complete, groups, seed = CUB_INCOMPLETE
        return keep_groups(load(complete, root), groups, seed)
    root = data_folder() if root is None else Path(root).expanduser()
    found, *shifted = (_locate(part, root) for part in name.split("+"))
    if name in ("mnist", "cub"):
        return load_mnist(root) if name == "mnist" else load_cub(root)
    data = xray.read_nih(found) if name == "nih" else xray.read_chexpert(found)
    if not shifted:
        return data
    mimic, counts = xray.read_mimic(shifted[0], root)
    return replace(
        data,
        splits={**data.splits, "shift": mimic},
        description="CheXpert, shifted to MIMIC-CXR",
        shift_name="mimic",
        counts={**data.counts, **{f"MIMIC-CXR: {what}": count for what, count in counts.items()}},
    )
