"""Every dataset by name: how to find it, how to get it and how to load it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from cbmlib.data import cebab, cub, mnist, synthetic, wbcatt, xray
from cbmlib.data.base import ConceptData, keep_groups
from cbmlib.environment import data_folder
from cbmlib.errors import CbmlibError, require_known


@dataclass(frozen=True)
class Source:
    find: Callable[[Path], Path | None]  # from the data folder to the dataset, if it is there
    how_to_get: str


SOURCES = {
    "mnist": Source(mnist.find_mnist, "Run `cbmlib data fetch mnist` (12 MB)."),
    "cub": Source(cub.find_cub, "Run `cbmlib data fetch cub` (1.2 GB; non-commercial use only)."),
    "cebab": Source(cebab.find_cebab, "Run `cbmlib data fetch cebab` (2 MB)."),
    "wbcatt": Source(
        wbcatt.find_wbcatt,
        "Put the four pbc_attr_*.csv tables from submission/ of github.com/apple2373/wbcatt into "
        "WBCAtt/, and unpack PBC_dataset_normal_DIB there, from "
        "https://data.mendeley.com/datasets/snkd93bnjr/1.",
    ),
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
READERS = {
    "mnist": mnist.read_mnist,
    "cub": cub.read_cub,
    "cebab": cebab.read_cebab,
    "wbcatt": wbcatt.read_wbcatt,
    "nih": xray.read_nih,
    "chexpert": xray.read_chexpert,
}
# Each of these is another dataset with some of its concepts withheld.
INCOMPLETE: dict[str, Callable[[ConceptData], ConceptData]] = {
    "cub-incomplete": lambda birds: keep_groups(birds, cub.INCOMPLETE_GROUPS),
    "wbcatt-incomplete": wbcatt.without_granules,
}
REAL = (*READERS, *INCOMPLETE, "wbcatt-reannotated", "chexpert+mimic")


def _locate(name: str, root: Path) -> Path:
    """Return the dataset's file or folder under `root`, or raise an error on how to get it."""
    if path := SOURCES[name].find(root):
        return path
    raise CbmlibError(
        f"The {name} dataset is not in {root}. {SOURCES[name].how_to_get} "
        "If you keep data elsewhere, set CBMLIB_DATA to that folder."
    )


def load(name: str, root: str | Path | None = None) -> ConceptData:
    """Generate a synthetic dataset, or read a real one from disk.

    Parameters
    ----------
    name : str
        Generated: "xor", "dot" or "trig". Real: "mnist", "cub", "cub-incomplete", "cebab",
        "wbcatt", "wbcatt-incomplete", "nih" or "chexpert". "chexpert+mimic" has MIMIC-CXR as its
        shifted domain, and "wbcatt-reannotated" has a second annotator's concepts, or blanks.
    root : str or Path, optional
        The folder of real datasets, in place of `CBMLIB_DATA`.

    Returns
    -------
    ConceptData
        A generated set has features as `x`, and a real one has `Images` or `Texts`.

    Examples
    --------
    >>> load("trig")["train"].c.shape
    (2100, 3)
    """
    require_known("dataset", name, [*synthetic.GENERATORS, *REAL])
    if name in synthetic.GENERATORS:
        return synthetic.generate(name)
    if name in INCOMPLETE:
        return INCOMPLETE[name](load(name.removesuffix("-incomplete"), root))
    root = data_folder() if root is None else Path(root).expanduser()
    if name == "chexpert+mimic":
        return xray.read_chexpert_and_mimic(_locate("chexpert", root), _locate("mimic", root), root)
    if name == "wbcatt-reannotated":
        return wbcatt.read_reannotated(_locate("wbcatt", root))
    return READERS[name](_locate(name, root))
