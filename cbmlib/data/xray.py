"""Chest X-rays. The task is No Finding, and the other findings are the concepts.

There are three datasets: Stanford's CheXpert, MIMIC-CXR from the site PhysioNet, and ChestX-ray14
of the US National Institutes of Health (NIH). A study is one examination of a patient, with one or
more images. The first two label each finding as 1 (present), 0 (absent), -1 (uncertain) or blank
(not mentioned in the report).

A `Split` holds the images, the concepts, the label and each row's patient. `counts` says how many
labels or rows were recoded or dropped, by cause.
"""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from cbmlib.data.base import ConceptData, Split, random_share
from cbmlib.data.images import Images, existing_images
from cbmlib.data.label_tables import read_columns, require_cells
from cbmlib.data.spellings import BLANKS
from cbmlib.errors import CbmlibError

TASK = "No Finding"
CLASSES = ["Some finding", TASK]
CHEXPERT_FINDINGS = [
    *("Enlarged Cardiomediastinum", "Cardiomegaly", "Lung Opacity", "Lung Lesion", "Edema"),
    *("Consolidation", "Pneumonia", "Atelectasis", "Pneumothorax", "Pleural Effusion"),
    *("Pleural Other", "Fracture", "Support Devices"),
]
NIH_FINDINGS = [
    *("Atelectasis", "Cardiomegaly", "Consolidation", "Edema", "Effusion", "Emphysema"),
    *("Fibrosis", "Hernia", "Infiltration", "Mass", "Nodule", "Pleural_Thickening"),
    *("Pneumonia", "Pneumothorax"),
]
NIH_OWN_TABLES = ("Data_Entry_2017_v2020.csv", "Data_Entry_2017.csv", "sample_labels.csv")


def find_chexpert(root: Path) -> Path | None:
    """Return the folder with the tables. Stanford's archive has a top folder, and Kaggle's none."""
    places = ("CheXpert-v1.0-small", "chexpert/CheXpert-v1.0-small", "chexpert", ".")
    return next((root / place for place in places if (root / place / "valid.csv").is_file()), None)


def find_mimic(root: Path) -> Path | None:
    """Return the folder that holds `files/`. A recursive wget nests it under the site's name."""
    nested = "physionet.org/files/mimic-cxr-jpg/*"
    for place in ("mimic-cxr-jpg*", nested, f"mimic-cxr-jpg*/{nested}", "mimic-cxr-jpg*/*"):
        if shards := sorted(root.glob(f"{place}/files/p[0-9][0-9]")):
            return shards[-1].parent.parent
    return None


def find_nih(root: Path) -> Path | None:
    """Return the table of labels, which lies beside the images."""
    tables = (root / "nih-cxr14" / name for name in ("labels.csv", *NIH_OWN_TABLES))
    return next((table for table in tables if table.is_file()), None)


def read_chexpert(folder: Path) -> ConceptData:
    """Read CheXpert. Its validation set is the test set, and a tenth of the patients validate."""
    counts: Counter[str] = Counter()
    rows = _chexpert_split(folder / "train.csv", counts)
    is_val = random_share(rows.units, 0.1)  # `hold_out` would read every image, to find repeats
    test = _chexpert_split(folder / "valid.csv", counts)
    splits = {"train": rows[~is_val], "val": rows[is_val], "test": test}
    return ConceptData(
        "chexpert",
        splits,
        CHEXPERT_FINDINGS,
        CLASSES,
        description="CheXpert",
        counts=dict(counts),
    )


def _chexpert_split(path: Path, counts: Counter[str]) -> Split:
    """Return the rows of one CheXpert table, grouped by patient, and add to the `counts`."""
    table = read_columns(path, ["Path", TASK, *CHEXPERT_FINDINGS])
    tails = table["Path"].str.replace("\\", "/").str.split("/").str[-4:]  # split/patient/study/file
    require_cells(tails.str.len() == 4, table["Path"], "like train/patient1/study1/view1.jpg")
    images = existing_images([path.parent.joinpath(*tail) for tail in tails], path)
    labels = _labels(table[[TASK, *CHEXPERT_FINDINGS]], counts)
    return Split(images, labels[:, 1:], labels[:, 0], tails.str[1].to_numpy(str))


def read_chexpert_and_mimic(chexpert_folder: Path, mimic_folder: Path, root: Path) -> ConceptData:
    """Read CheXpert, with MIMIC-CXR as its shifted domain. Both lie in the data folder `root`."""
    chexpert = read_chexpert(chexpert_folder)
    mimic, counts = _read_mimic(mimic_folder, root)
    return replace(
        chexpert,
        splits={**chexpert.splits, "shift": mimic},
        description="CheXpert, shifted to MIMIC-CXR",
        shift_name="mimic",
        counts={**chexpert.counts, **{f"MIMIC-CXR: {what}": counts[what] for what in counts}},
    )


def _read_mimic(folder: Path, root: Path) -> tuple[Split, Counter[str]]:
    """Return each labelled image on disk, in CheXpert's concept order, and what was dropped.

    `folder` holds the images, somewhere in the data folder `root`. One table lists the images, each
    with its patient (`subject_id`) and its study. Another labels the studies as CheXpert does. The
    images are shared out over folders such as files/p10, by the first two digits of the patient's
    id, and a user may have downloaded only some of these shards.
    """
    listing = _find_mimic_table(folder, root, "metadata")
    labelling = _find_mimic_table(folder, root, "chexpert")
    images = read_columns(listing, ["dicom_id", "subject_id", "study_id"])
    studies = read_columns(labelling, ["study_id", TASK, *CHEXPERT_FINDINGS])
    for table, column in ((images, "subject_id"), (images, "study_id"), (studies, "study_id")):
        table[column] = _whole_numbers(table[column])
    require_cells(~studies["study_id"].duplicated(), studies["study_id"], "unique")

    shard = "p" + images["subject_id"].str[:2]
    images["file"] = "p" + images["subject_id"] + "/s" + images["study_id"] + "/"
    images["file"] = "files/" + shard + "/" + images["file"] + images["dicom_id"] + ".jpg"
    fetched = images[shard.isin([entry.name for entry in (folder / "files").iterdir()])]
    on_disk = np.array([(folder / file).is_file() for file in fetched["file"]], bool)
    kept = fetched[on_disk & fetched["study_id"].isin(studies["study_id"])]
    if kept.empty:
        raise CbmlibError(f"No labelled image listed in {listing} is under {folder / 'files'}.")

    missing = fetched["file"][~on_disk]
    examples = f" ({', '.join(missing[:3])})" if len(missing) else ""
    counts = Counter(
        {
            "images in folders that were not downloaded, dropped": len(images) - len(fetched),
            f"missing images, dropped{examples}": len(missing),
            "images whose study has no labels, dropped": int(on_disk.sum()) - len(kept),
        }
    )
    rows = studies.iloc[pd.Index(studies["study_id"]).get_indexer(pd.Index(kept["study_id"]))]
    labels = _labels(rows[[TASK, *CHEXPERT_FINDINGS]], counts)
    files = Images([folder / file for file in kept["file"]])
    return Split(files, labels[:, 1:], labels[:, 0], kept["subject_id"].to_numpy(str)), counts


def _find_mimic_table(folder: Path, root: Path, kind: str) -> Path:
    """Return the path of MIMIC-CXR's "metadata" or "chexpert" table, gzipped or not.

    It may lie in the images' `folder`, above it, or in another folder of MIMIC-CXR's within the
    data folder `root`.
    """
    name = f"mimic-cxr-2.0.0-{kind}.csv"
    above = [place for place in folder.parents if place.is_relative_to(root)]
    for place in (folder, *above, *sorted(root.glob("mimic-cxr-jpg*"))):
        for path in (place / f"{name}.gz", place / name):
            if path.is_file():
                return path
    raise CbmlibError(f"{name}.gz is missing. Download it from PhysioNet into {folder}.")


def read_nih(path: Path) -> ConceptData:
    """Read NIH's X-rays. PA views are for training, and other patients' AP views are the shift."""
    table = _nih_table(path)
    counts: Counter[str] = Counter()
    labels = _labels(table[[TASK, *NIH_FINDINGS]], counts)
    view = table["view"].str.upper()
    require_cells(view.isin(["PA", "AP"]), table["view"], "PA or AP")
    patients = _whole_numbers(table["patient_id"]).to_numpy(int)
    files = [path.parent / name.replace("\\", "/") for name in table["image"]]
    rows = Split(existing_images(files, path), labels[:, 1:], labels[:, 0], patients)

    is_pa = (view == "PA").to_numpy()
    # One seed gives nested shares: a quarter of the patients test, the next 15% validate.
    is_test = random_share(patients, 0.25)
    is_held_out = random_share(patients, 0.4)
    is_seen = np.isin(patients, patients[is_pa & ~is_test])
    masks = {
        "train": is_pa & ~is_held_out,
        "val": is_pa & is_held_out & ~is_test,
        "test": is_pa & is_test,
        "shift": ~is_pa & ~is_seen,
    }
    counts["AP views of training or validation patients, dropped"] = int((~is_pa & is_seen).sum())
    return ConceptData(
        "nih",
        {name: rows[mask] for name, mask in masks.items()},
        NIH_FINDINGS,
        CLASSES,
        description=f"{len(rows):,} NIH X-rays, a stand-in for CheXpert and MIMIC-CXR",
        shift_name="nih-shift",
        counts=dict(counts),
    )


def _nih_table(path: Path) -> pd.DataFrame:
    """Return a table with a column per finding, even from NIH's own `Mass|Nodule` lists.

    Its other columns are `image`, a path from the table's folder, `patient_id` and `view`, which is
    the direction of the X-ray. All cells are text. NIH's own tables give only a file's name, so the
    file is searched for below that folder.
    """
    if path.name not in NIH_OWN_TABLES:
        return read_columns(path, ["image", "patient_id", "view", TASK, *NIH_FINDINGS])
    nih = read_columns(path, ["Image Index", "Patient ID", "View Position", "Finding Labels"])
    table = nih.iloc[:, :3].set_axis(["image", "patient_id", "view"], axis=1)
    on_disk = {
        name: os.path.relpath(Path(folder, name), path.parent)
        for folder, _, names in os.walk(path.parent, followlinks=True)
        for name in names
    }
    table["image"] = [on_disk.get(name, name) for name in table["image"]]
    findings = nih["Finding Labels"].str.casefold().str.split("|")
    listed = findings.map(lambda names: {name.strip() for name in names})
    known = {name.casefold() for name in (TASK, *NIH_FINDINGS)}
    require_cells(listed.map(known.issuperset), nih["Finding Labels"], "NIH's findings")
    for name in (TASK, *NIH_FINDINGS):
        table[name] = [str(int(name.casefold() in names)) for names in listed]
    return table


def _labels(cells: pd.DataFrame, counts: Counter[str]) -> np.ndarray:
    """Return a mask (rows, columns) of the cells that are 1.

    Uncertain (-1) and blank cells count as 0, as in the first paper's appendix A.8, and their
    numbers are added to `counts`. Any other value is an error.
    """
    values = cells.apply(_to_numbers)
    for column in cells:
        valid = values[column].isin([1, 0, -1]) | cells[column].str.casefold().isin(BLANKS)
        require_cells(valid, cells[column], "1, 0, -1 or blank")
    counts["uncertain labels, read as 0"] += int((values == -1).to_numpy().sum())
    counts["blank labels, read as 0"] += int(values.isna().to_numpy().sum())
    return (values == 1).to_numpy()


def _whole_numbers(cells: pd.Series) -> pd.Series:
    """Return the ids as plain digits. A spreadsheet may have padded them or added `.0`."""
    require_cells(cells.str.fullmatch(r"\d+([.,]0{1,2})?"), cells, "a whole number")
    return _to_numbers(cells).astype(int).astype(str)


def _to_numbers(cells: pd.Series) -> pd.Series:
    """Return the cells as numbers, with a decimal point or comma, and NaN for anything else."""
    return pd.to_numeric(
        cells.str.replace(",", ".").str.replace("\N{MINUS SIGN}", "-"), errors="coerce"
    )
