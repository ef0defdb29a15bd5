"""Chest X-rays. The task is No Finding, and the other findings are the concepts."""

import csv
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from cbmlib.data.base import ConceptData, Split, random_share
from cbmlib.data.images import Images, existing_images
from cbmlib.data.spellings import BLANKS
from cbmlib.errors import CbmlibError, require_known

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
    """Stanford's archive has a top folder; Kaggle's unpacks wherever it is put."""
    places = ("CheXpert-v1.0-small", "chexpert/CheXpert-v1.0-small", "chexpert", ".")
    return next((root / place for place in places if (root / place / "valid.csv").is_file()), None)


def find_mimic(root: Path) -> Path | None:
    """The folder that holds `files/`. A recursive wget nests it under the site's name."""
    nested = "physionet.org/files/mimic-cxr-jpg/*"
    for place in ("mimic-cxr-jpg*", nested, f"mimic-cxr-jpg*/{nested}", "mimic-cxr-jpg*/*"):
        if found := sorted(root.glob(f"{place}/files/p[0-9][0-9]")):
            return found[-1].parent.parent
    return None


def find_nih(root: Path) -> Path | None:
    tables = (root / "nih-cxr14" / name for name in ("labels.csv", *NIH_OWN_TABLES))
    return next((table for table in tables if table.is_file()), None)


def read_chexpert(folder: Path) -> ConceptData:
    """The official validation set is the test set; a tenth of the training patients validate."""
    counts: Counter[str] = Counter()
    rows = _chexpert_split(folder / "train.csv", counts)
    held = random_share(rows.units, 0.1)  # `hold_out` would read every image, to look for repeats
    train, val = rows[~held], rows[held]
    splits = {"train": train, "val": val, "test": _chexpert_split(folder / "valid.csv", counts)}
    return ConceptData(
        "chexpert",
        splits,
        CHEXPERT_FINDINGS,
        CLASSES,
        description="CheXpert",
        counts=dict(counts),
        origin="chexpert",
    )


def _chexpert_split(path: Path, counts: Counter[str]) -> Split:
    table = _read_columns(path, ["Path", TASK, *CHEXPERT_FINDINGS])
    tails = table["Path"].str.replace("\\", "/").str.split("/").str[-4:]  # split/patient/study/file
    _require_cells(tails.str.len() == 4, table["Path"], "like train/patient1/study1/view1.jpg")
    images = existing_images([path.parent.joinpath(*tail) for tail in tails], path)
    labels = _labels(table[[TASK, *CHEXPERT_FINDINGS]], counts)
    return Split(images, labels[:, 1:], labels[:, 0], tails.str[1].to_numpy(str))


def read_mimic(folder: Path, root: Path) -> tuple[Split, dict[str, int]]:
    """Every labelled image that is on disk, in CheXpert's concept order."""
    listing, labelling = (_mimic_table(folder, root, kind) for kind in ("metadata", "chexpert"))
    images = _read_columns(listing, ["dicom_id", "subject_id", "study_id"])
    studies = _read_columns(labelling, ["study_id", TASK, *CHEXPERT_FINDINGS])
    for table, column in ((images, "subject_id"), (images, "study_id"), (studies, "study_id")):
        table[column] = _whole_numbers(table[column])
    _require_cells(~studies["study_id"].duplicated(), studies["study_id"], "unique")

    shard = "p" + images["subject_id"].str[:2]
    images["file"] = "p" + images["subject_id"] + "/s" + images["study_id"] + "/"
    images["file"] = "files/" + shard + "/" + images["file"] + images["dicom_id"] + ".jpg"
    fetched = images[shard.isin([entry.name for entry in (folder / "files").iterdir()])]
    on_disk = np.array([(folder / file).is_file() for file in fetched["file"]], bool)
    kept = fetched[on_disk & fetched["study_id"].isin(studies["study_id"])]
    if kept.empty:
        raise CbmlibError(f"No labelled image listed in {listing} is under {folder / 'files'}.")

    missing = fetched["file"][~on_disk]
    named = f" ({', '.join(missing[:3])})" if len(missing) else ""
    counts = Counter(
        {
            "images in folders that were not downloaded, dropped": len(images) - len(fetched),
            f"missing images, dropped{named}": len(missing),
            "images whose study has no labels, dropped": int(on_disk.sum()) - len(kept),
        }
    )
    rows = studies.iloc[pd.Index(studies["study_id"]).get_indexer(pd.Index(kept["study_id"]))]
    labels = _labels(rows[[TASK, *CHEXPERT_FINDINGS]], counts)
    files = Images([folder / file for file in kept["file"]])
    return Split(files, labels[:, 1:], labels[:, 0], kept["subject_id"].to_numpy(str)), dict(counts)


def _mimic_table(folder: Path, root: Path, kind: str) -> Path:
    # The tables are fetched apart from the images, so they may lie above or beside their tree.
    name = f"mimic-cxr-2.0.0-{kind}.csv"
    above = [place for place in folder.parents if place.is_relative_to(root)]
    for place in (folder, *above, *sorted(root.glob("mimic-cxr-jpg*"))):
        for path in (place / f"{name}.gz", place / name):
            if path.is_file():
                return path
    raise CbmlibError(f"{name}.gz is missing. Download it from PhysioNet into {folder}.")


def read_nih(path: Path) -> ConceptData:
    """PA views are the training domain, and AP views of patients unseen there the shifted one."""
    table = _nih_table(path)
    counts: Counter[str] = Counter()
    labels = _labels(table[[TASK, *NIH_FINDINGS]], counts)
    view = table["view"].str.upper()
    _require_cells(view.isin(["PA", "AP"]), table["view"], "PA or AP")
    patients = _whole_numbers(table["patient_id"]).to_numpy(int)
    files = [path.parent / name.replace("\\", "/") for name in table["image"]]
    whole = Split(existing_images(files, path), labels[:, 1:], labels[:, 0], patients)

    front = (view == "PA").to_numpy()
    # One seed gives nested shares: a quarter of the patients test, the next 15% validate.
    test, held = (random_share(patients, share) for share in (0.25, 0.4))
    seen = np.isin(patients, patients[front & ~test])
    masks = {
        "train": front & ~held,
        "val": front & held & ~test,
        "test": front & test,
        "shift": ~front & ~seen,
    }
    counts["AP views of training or validation patients, dropped"] = int((~front & seen).sum())
    return ConceptData(
        "nih",
        {name: whole[mask] for name, mask in masks.items()},
        NIH_FINDINGS,
        CLASSES,
        description=f"{len(whole):,} NIH X-rays, a stand-in for CheXpert and MIMIC-CXR",
        shift_name="nih-shift",
        counts=dict(counts),
        origin="nih",
    )


def _nih_table(path: Path) -> pd.DataFrame:
    """One column per finding, whether the file has those or NIH's own `Mass|Nodule` lists."""
    if path.name not in NIH_OWN_TABLES:
        return _read_columns(path, ["image", "patient_id", "view", TASK, *NIH_FINDINGS])
    own = _read_columns(path, ["Image Index", "Patient ID", "View Position", "Finding Labels"])
    table = own.iloc[:, :3].set_axis(["image", "patient_id", "view"], axis=1)
    on_disk = {
        name: os.path.relpath(Path(folder, name), path.parent)
        for folder, _, names in os.walk(path.parent, followlinks=True)
        for name in names
    }
    table["image"] = [on_disk.get(name, name) for name in table["image"]]
    listed = own["Finding Labels"].map(lambda cell: {n.strip().casefold() for n in cell.split("|")})
    known = {name.casefold() for name in (TASK, *NIH_FINDINGS)}
    _require_cells(listed.map(known.issuperset), own["Finding Labels"], "NIH's findings")
    for name in (TASK, *NIH_FINDINGS):
        table[name] = [str(int(name.casefold() in names)) for names in listed]
    return table


def _labels(cells: pd.DataFrame, counts: Counter[str]) -> np.ndarray:
    """0/1 labels. As in the paper (A.8), uncertain and blank become 0; both are counted."""
    values = cells.apply(_to_numbers)
    for column in cells:
        valid = values[column].isin([1, 0, -1]) | cells[column].str.casefold().isin(BLANKS)
        _require_cells(valid, cells[column], "1, 0, -1 or blank")
    counts["uncertain labels, read as 0"] += int((values == -1).to_numpy().sum())
    counts["blank labels, read as 0"] += int(values.isna().to_numpy().sum())
    return (values == 1).to_numpy()


def _whole_numbers(cells: pd.Series) -> pd.Series:
    """Ids as plain digits. A spreadsheet may have padded them or added `.0`."""
    _require_cells(cells.str.fullmatch(r"\d+([.,]0{1,2})?"), cells, "a whole number")
    return _to_numbers(cells).astype(int).astype(str)


def _read_columns(path: Path, names: Sequence[str]) -> pd.DataFrame:
    """Return the named columns as stripped text, indexed by file and line."""
    try:
        table = pd.read_csv(
            path,
            sep=None,
            engine="python",
            dtype=str,
            keep_default_na=False,
            skip_blank_lines=False,
            encoding="utf-8-sig",
        )
    except (ValueError, EOFError, csv.Error) as error:
        raise CbmlibError(f"{path} is empty, damaged or not CSV in UTF-8. Restore it.") from error
    table.index = pd.MultiIndex.from_product([[str(path)], range(2, len(table) + 2)])
    table = table[(table.fillna("") != "").any(axis=1)]
    if table.empty:
        raise CbmlibError(f"{path} has a header and no rows. Restore it.")
    if len(short_rows := table[table.isna().any(axis=1)]):
        raise CbmlibError(f"Line {short_rows.index[0][1]} of {path} lacks cells. Restore it.")
    columns = {title.strip().casefold(): table[title] for title in table}
    for name in names:
        require_known(f"column of {path}:", name.casefold(), columns)
    return pd.DataFrame({name: columns[name.casefold()].str.strip() for name in names})


def _require_cells(is_valid: pd.Series, cells: pd.Series, rule: str) -> None:
    """Raise at the first of the `cells` that is not valid, with its file and line."""
    if len(wrong := cells[~is_valid.to_numpy(bool)]):
        file, line = wrong.index[0]
        raise CbmlibError(
            f"Line {line} of {file} has {wrong.iloc[0]!r} under {cells.name!r}, which must be "
            f"{rule}. Mend that line, or restore the file."
        )


def _to_numbers(cells: pd.Series) -> pd.Series:
    """Small numbers with a decimal point or comma; NaN for anything else."""
    return pd.to_numeric(
        cells.str.replace(",", ".").str.replace("\N{MINUS SIGN}", "-"), errors="coerce"
    )
