"""A record: what one notebook's run measured, in a file from which it can be shown again.

The file is a zip archive. `index.json` holds the entries, by their signatures. A table is a Parquet
file. The samples' values are in `codes.npy`, a byte for each seed and row, which points into that
sample's stretch of `levels.npy`. Each seed's values are then moved by its `shift`, which restores
their mean. Nothing in the file is ever run as code.

A `Sample` is one metric's `values` (seeds, rows), with any `groups` (rows,) that mark rows which
belong together, such as one patient's. A signature is a hash of what the notebook asked for.
"""

import io
import json
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cbmlib.cache.ledger import Seconds
from cbmlib.environment import atomic_path, shipped_folder
from cbmlib.errors import CbmlibError
from cbmlib.measures import Sample

FORMAT_VERSION = 1
LEVELS = 256  # the most distinct values that a sample keeps


@dataclass
class Entry:
    """One measurement. `facts` holds whatever is neither a sample nor a table, as JSON does."""

    samples: dict[str, Sample] = field(default_factory=dict)
    table: pd.DataFrame | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    seconds: Seconds = field(default_factory=dict)


@dataclass
class Record:
    """A run's entries by their signatures, and `about` it: its commit, device and seeds."""

    entries: dict[str, Entry] = field(default_factory=dict)
    about: dict[str, Any] = field(default_factory=dict)

    @property
    def seconds(self) -> Seconds:
        """The time of each piece of work. Records that share a piece have one name for it."""
        return {
            work: seconds
            for entry in self.entries.values()
            for work, seconds in entry.seconds.items()
        }


def record_path(name: str, folder: Path | None = None) -> Path:
    """Return the file of a study's record in a run's folder, or else the one that cbmlib ships."""
    return (folder or shipped_folder()) / "results" / "records" / f"{name}.zip"


def write_record(record: Record, path: Path) -> None:
    """Write the record whole or not at all. Equal records give equal bytes."""
    files: dict[str, bytes] = {}
    codes = [np.empty(0, np.uint8)]
    levels = [np.empty(0)]
    index = {}
    for key, entry in record.entries.items():
        layouts = {}
        for metric, sample in entry.samples.items():
            sample_levels, sample_codes = _coded(sample.values)
            levels.append(sample_levels)
            codes.append(sample_codes.ravel())
            layouts[metric] = {
                "shape": sample_codes.shape,
                "levels": len(sample_levels),
                "shifts": (sample.values - sample_levels[sample_codes]).mean(1).tolist(),
                "groups": _add_groups(sample, files),
            }
        if entry.table is not None:
            files[f"{key}.parquet"] = entry.table.to_parquet(compression=None)
        seconds = {work: round(value, 2) for work, value in entry.seconds.items()}
        index[key] = {"samples": layouts, "facts": entry.facts, "seconds": seconds}
    header = {"format_version": FORMAT_VERSION, "about": record.about, "entries": index}
    files["index.json"] = json.dumps(header).encode()
    files["codes.npy"] = _npy(np.concatenate(codes))
    files["levels.npy"] = _npy(np.concatenate(levels))
    with atomic_path(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_LZMA)


def read_record(path: Path) -> Record:
    """Return the record in this file."""
    try:
        with zipfile.ZipFile(path) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
        header = json.loads(files["index.json"])
        if header["format_version"] <= FORMAT_VERSION:
            return Record(dict(_entries(header["entries"], files)), header["about"])
    except Exception as error:  # zip, LZMA, JSON, NumPy and Arrow each have errors of their own
        raise CbmlibError(
            f"The record {path} is damaged ({error}). Restore it from git, or install cbmlib again."
        ) from error
    raise CbmlibError(f"The record {path} was written by a newer cbmlib. Upgrade to read it.")


def _entries(index: dict[str, Any], files: dict[str, bytes]) -> Iterator[tuple[str, Entry]]:
    """Yield each signature and its entry. The samples take their bytes in the index's order.

    `files` holds the archive's contents by name. Each sample cuts its codes and its levels off the
    front of what is left. `np.c_` makes its shifts a column, with one for each seed.
    """
    codes = np.load(io.BytesIO(files["codes.npy"]))
    levels = np.load(io.BytesIO(files["levels.npy"]))
    for key, stored in index.items():
        entry = Entry(facts=stored["facts"], seconds=stored["seconds"])
        for metric, layout in stored["samples"].items():
            sample_codes, codes = np.split(codes, [np.prod(layout["shape"])])
            sample_levels, levels = np.split(levels, [layout["levels"]])
            groups = np.load(io.BytesIO(files[layout["groups"]])) if layout["groups"] else None
            values = sample_levels[sample_codes].reshape(layout["shape"])
            entry.samples[metric] = Sample(values + np.c_[layout["shifts"]], groups)
        if parquet := files.get(f"{key}.parquet"):
            entry.table = pd.read_parquet(io.BytesIO(parquet))
        yield key, entry


def _coded(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return at most 256 levels, and for each value the place of its level, as a byte.

    That is exact for few distinct values, such as an accuracy's. Others fall into bins of equal
    width, and a bin's level is the mean of its values.
    """
    levels, places = np.unique(values, return_inverse=True)
    if len(levels) > LEVELS:
        bins = np.round((LEVELS - 1) * (values - levels[0]) / (levels[-1] - levels[0]))
        _, places, sizes = np.unique(bins, return_inverse=True, return_counts=True)
        levels = np.bincount(places.ravel(), weights=values.ravel()) / sizes
    return levels, places.reshape(values.shape).astype(np.uint8)


def _add_groups(sample: Sample, files: dict[str, bytes]) -> str | None:
    """Put the sample's groups among the files, once and without their ids, and name that file.

    The ids become numbers from 0, and samples with equal groups share one file. `files` is changed
    in place. A sample without groups gives None.
    """
    if sample.groups is None:
        return None
    content = _npy(np.unique(sample.groups, return_inverse=True)[1].astype(np.int32))
    names = {stored: name for name, stored in files.items()}
    name = names.get(content, f"groups-{len(files)}.npy")
    files[name] = content
    return name


def _npy(array: np.ndarray) -> bytes:
    """Return the bytes of the array's npy file."""
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()
