"""Every dataset by name: how to find it, how to get it and how to load it."""

import shutil
import tarfile
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from cbmlib.data import cebab, synthetic, xray
from cbmlib.data.base import CUB_INCOMPLETE, ConceptData, keep_groups
from cbmlib.data.cub import load_cub
from cbmlib.data.mnist import load_mnist
from cbmlib.environment import data_folder
from cbmlib.errors import CbmlibError, require_known


@dataclass(frozen=True)
class Source:
    find: Callable[[Path], Path | None]
    how_to_get: str


@dataclass(frozen=True)
class Download:
    address: str
    checksums: dict[str, str]  # by file name
    folder: str = "."  # under the data folder
    algorithm: str = "md5"


def _find_mnist(root: Path) -> Path | None:
    raw = root / "MNIST" / "raw"
    return raw if len({file.stem for file in raw.glob("t*-idx?-ubyte*")}) >= 4 else None


def _find_cub(root: Path) -> Path | None:
    folder = root / "CUB_200_2011"
    return folder if (folder / "images").is_dir() else None


SOURCES = {
    "mnist": Source(_find_mnist, "Run `cbmlib data fetch mnist` (12 MB)."),
    "cub": Source(_find_cub, "Run `cbmlib data fetch cub` (1.2 GB; non-commercial use only)."),
    "cebab": Source(cebab.find_cebab, "Run `cbmlib data fetch cebab` (2 MB)."),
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
# The datasets that need no licence.
DOWNLOADS = {
    "mnist": Download(
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
        "MNIST/raw",
    ),
    "cub": Download(
        "https://data.caltech.edu/records/65de6-vp158/files",
        {"CUB_200_2011.tgz": "97eceeb196236b17998738112f37df78"},
    ),
    "cebab": Download(
        "https://raw.githubusercontent.com/CEBaBing/CEBaB/40e68518fe66a3b5e53b52741c5b180c8a096295",
        {cebab.ARCHIVE: "afe8ebcb5d18f33297512cd5c7e05f1590b82fb0683367042454c3eda7d5c6ae"},
        "CEBaB",
        "sha256",
    ),
}
REAL = ("mnist", "cub", "cub-incomplete", "cebab", "nih", "chexpert", "chexpert+mimic")


def _locate(name: str, root: Path) -> Path:
    if found := SOURCES[name].find(root):
        return found
    raise CbmlibError(
        f"The {name} dataset is not in {root}. {SOURCES[name].how_to_get} "
        "If you keep data elsewhere, set CBMLIB_DATA to that folder."
    )


def load(name: str, root: str | Path | None = None) -> ConceptData:
    """Generate a synthetic dataset, or read a real one from disk.

    Parameters
    ----------
    name : str
        Generated: "xor", "dot" or "trig". Real: "mnist", "cub", "cub-incomplete", "cebab", "nih",
        "chexpert", or "chexpert+mimic", which has MIMIC-CXR as its shifted domain.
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
    if name == "cub-incomplete":
        complete, groups, seed = CUB_INCOMPLETE
        return keep_groups(load(complete, root), groups, seed)
    root = data_folder() if root is None else Path(root).expanduser()
    found, *shifted = (_locate(part, root) for part in name.split("+"))
    if name in ("mnist", "cub"):
        return load_mnist(root) if name == "mnist" else load_cub(root)
    if name == "cebab":
        return cebab.read_cebab(found)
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


def require_fetchable(name: str) -> None:
    require_known("dataset", name, SOURCES)
    if name not in DOWNLOADS:
        raise CbmlibError(f"cbmlib cannot download {name}. {SOURCES[name].how_to_get}")


def fetch(name: str, root: Path, mirror: str | None = None) -> bool:
    """Download a dataset into `root`. False if it is there already; nothing is overwritten."""
    require_fetchable(name)
    if SOURCES[name].find(root):
        return False
    download = DOWNLOADS[name]
    staging = root / f".download-{name}"  # checked files wait here, so that a retry keeps them
    try:
        staging.mkdir(parents=True, exist_ok=True)
        url = (mirror or download.address).rstrip("/")
        files = [_retrieve(f"{url}/{file}", download, staging) for file in download.checksums]
        _install(files, staging, root / download.folder)
        shutil.rmtree(staging)
    except OSError as error:
        raise CbmlibError(
            f"Cannot write to {root} ({error.strerror}). Free some space, or set CBMLIB_DATA to "
            "a folder you can write to."
        ) from error
    return True


def _retrieve(url: str, source: Download, staging: Path) -> Path:
    import pooch  # slow to import
    import requests

    name = Path(url).name
    checksum = source.checksums[name]

    def failure(message: str) -> CbmlibError:
        by_hand = f"Or get the file by hand, put it into {staging}, and run the command again."
        return CbmlibError(f"{message} {by_hand}")

    def download(url: str, target: str, _: object) -> None:
        pooch.HTTPDownloader(progressbar=True, chunk_size=1 << 16, timeout=60)(url, target, None)
        with Path(target).open("rb") as start:
            if start.read(256).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
                raise failure(
                    f"{url} gave a web page in place of the archive. A proxy or a login may be in "
                    "the way: open the address in a browser, or give a --mirror."
                )
        if pooch.file_hash(target, source.algorithm) != checksum:
            raise failure(
                f"The checksum of {url} is wrong: the transfer was cut short or the file has "
                "changed. Try again, or give a --mirror."
            )

    pooch.get_logger().setLevel("WARNING")
    try:
        known = f"{source.algorithm}:{checksum}"
        return Path(pooch.retrieve(url, known, name, staging, downloader=download))
    except requests.exceptions.ChunkedEncodingError as error:
        raise failure(f"The transfer of {url} was cut short. Try again.") from error
    except requests.RequestException as error:
        cause = type(error).__name__ if error.response is None else error.response.status_code
        raise failure(
            f"Cannot download {url} ({cause}). Check the network, or give a --mirror."
        ) from error


def _install(files: list[Path], staging: Path, target: Path) -> None:
    with tempfile.TemporaryDirectory(dir=staging) as unpacked:
        for file in files:
            if file.suffix == ".tgz":
                with tarfile.open(file) as archive:
                    archive.extractall(unpacked, filter="data")
            else:
                shutil.copy(file, unpacked)
        entries = sorted(Path(unpacked).iterdir())
        for entry in entries:
            if (target / entry.name).is_dir():
                raise CbmlibError(
                    f"{target / entry.name} exists but is incomplete. Move it away and run the "
                    "command again; the download is kept."
                )
        target.mkdir(parents=True, exist_ok=True)
        for entry in entries:
            if not (target / entry.name).exists():
                entry.rename(target / entry.name)
