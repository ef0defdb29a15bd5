"""Downloading the datasets that need no licence."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from cbmlib.data import cebab
from cbmlib.data.catalog import SOURCES
from cbmlib.errors import CbmlibError, require_known


@dataclass(frozen=True)
class Download:
    address: str
    checksums: dict[str, str]  # by file name
    folder: str = "."  # under the data folder
    algorithm: str = "md5"


DOWNLOADS = {
    "mnist": Download(
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
        folder="MNIST/raw",
    ),
    "cub": Download(
        "https://data.caltech.edu/records/65de6-vp158/files",
        {"CUB_200_2011.tgz": "97eceeb196236b17998738112f37df78"},
    ),
    "cebab": Download(
        "https://raw.githubusercontent.com/CEBaBing/CEBaB/40e68518fe66a3b5e53b52741c5b180c8a096295",
        {cebab.ARCHIVE: "afe8ebcb5d18f33297512cd5c7e05f1590b82fb0683367042454c3eda7d5c6ae"},
        folder="CEBaB",
        algorithm="sha256",
    ),
}


def require_fetchable(name: str) -> None:
    """Raise unless `fetch` can download this dataset."""
    require_known("dataset", name, SOURCES)
    if name not in DOWNLOADS:
        raise CbmlibError(f"cbmlib cannot download {name}. {SOURCES[name].how_to_get}")


def fetch(name: str, root: Path, mirror: str | None = None) -> bool:
    """Download a dataset into `root`, and return whether it was missing. Nothing is overwritten."""
    require_fetchable(name)
    if SOURCES[name].find(root):
        return False
    download = DOWNLOADS[name]
    address = (mirror or download.address).rstrip("/")
    staging = root.absolute() / f".download-{name}"  # checked files wait here for any retry
    try:
        staging.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=staging) as unpacked:
            for file_name in download.checksums:
                _retrieve(f"{address}/{file_name}", download, staging, unpacked)
            _move_contents(Path(unpacked), root / download.folder)
        shutil.rmtree(staging)
    except OSError as error:
        raise CbmlibError(
            f"Cannot write to {root} ({error.strerror}). Free some space, or set CBMLIB_DATA to "
            "a folder you can write to."
        ) from error
    return True


def _retrieve(url: str, download: Download, staging: Path, unpacked: str) -> None:
    """Get one file into `staging`, and check it. Then unpack or copy it into `unpacked`.

    The library pooch does the work. It skips the download if `staging` already has the file with
    the right checksum, so a user can put it there by hand.
    """
    import pooch  # slow to import
    import requests

    name = Path(url).name
    checksum = download.checksums[name]
    by_hand = f"Or get the file by hand, put it into {staging}, and run the command again."

    def download_and_check(url: str, target: str, _: object) -> None:
        pooch.HTTPDownloader(progressbar=True, chunk_size=1 << 16, timeout=60)(url, target, None)
        with Path(target).open("rb") as file:
            is_web_page = file.read(256).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<")
        if is_web_page:
            raise CbmlibError(
                f"{url} gave a web page in place of the archive. A proxy or a login may be in "
                f"the way: open the address in a browser, or give a --mirror. {by_hand}"
            )
        if pooch.file_hash(target, download.algorithm) != checksum:
            raise CbmlibError(
                f"The checksum of {url} is wrong: the transfer was cut short or the file has "
                f"changed. Try again, or give a --mirror. {by_hand}"
            )

    # pooch unpacks only what has the right checksum, so only the publisher's own archive.
    untar = pooch.Untar(extract_dir=unpacked) if name.endswith(".tgz") else None
    known_hash = f"{download.algorithm}:{checksum}"
    pooch.get_logger().setLevel("WARNING")
    try:
        pooch.retrieve(
            url, known_hash, name, staging, processor=untar, downloader=download_and_check
        )
    except requests.exceptions.ChunkedEncodingError as error:
        raise CbmlibError(f"The transfer of {url} was cut short. Try again. {by_hand}") from error
    except requests.RequestException as error:
        cause = type(error).__name__ if error.response is None else error.response.status_code
        raise CbmlibError(
            f"Cannot download {url} ({cause}). Check the network, or give a --mirror. {by_hand}"
        ) from error
    if not untar:
        shutil.copy(staging / name, unpacked)


def _move_contents(source: Path, target: Path) -> None:
    """Move what `source` holds into `target`, without replacing anything.

    A file that `target` already has is kept. A folder that it already has is an error, raised
    before anything moves: `fetch` did not find the dataset there, so that folder is incomplete.
    """
    names = sorted(entry.name for entry in source.iterdir())
    for name in names:
        if (target / name).is_dir():
            raise CbmlibError(
                f"{target / name} exists but is incomplete. Move it away and run the "
                "command again; the download is kept."
            )
    target.mkdir(parents=True, exist_ok=True)
    for name in names:
        if not (target / name).exists():
            (source / name).rename(target / name)
