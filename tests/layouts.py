"""Tiny made-up datasets, written in the real ones' on-disk layouts."""

import gzip
import json
import pickle
import struct
import zipfile

import numpy as np
import pandas as pd
from PIL import Image

from cbmlib.data.cub import CONCEPTS

# As in the files' own headers, written out here so that the loaders' lists are put to the test.
CHEXPERT = [
    "No Finding",
    "Enlarged Cardiomediastinum",
    "Cardiomegaly",
    "Lung Opacity",
    "Lung Lesion",
    "Edema",
    "Consolidation",
    "Pneumonia",
    "Atelectasis",
    "Pneumothorax",
    "Pleural Effusion",
    "Pleural Other",
    "Fracture",
    "Support Devices",
]
NIH = [
    "No Finding",
    "Atelectasis",
    "Cardiomegaly",
    "Consolidation",
    "Edema",
    "Effusion",
    "Emphysema",
    "Fibrosis",
    "Hernia",
    "Infiltration",
    "Mass",
    "Nodule",
    "Pleural_Thickening",
    "Pneumonia",
    "Pneumothorax",
]
SPECIES = (1, 4, 9)  # with gaps


def write_image(path, seed, mode="L", size=(24, 20)):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(pixels).convert(mode).save(path, "PNG" if mode == "RGBA" else "JPEG")


def write_mnist(root):
    """A digit's image is flat grey: 20 times its value, plus 1 in the test files."""
    raw = root / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for part, rows in (("train", 1000), ("t10k", 100)):
        labels = (np.arange(rows) % 10).astype(np.uint8)
        images = np.broadcast_to((20 * labels + (part == "t10k"))[:, None, None], (rows, 28, 28))
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            content = gzip.compress(header + array.astype(np.uint8).tobytes())
            (raw / f"{part}-{name}-ubyte.gz").write_bytes(content)
    return raw


def bird_concepts(species):
    return (np.random.default_rng(species).random(len(CONCEPTS)) < 0.3).astype(int)


def write_cub(root, pickles=False):
    """Eight images a species, five of them for training. The attributes are in shuffled order."""
    folder = root / "CUB_200_2011"
    (folder / "attributes").mkdir(parents=True)
    names = np.random.default_rng(0).permutation([*CONCEPTS, "has_size::huge", "has_leg::none"])
    tables = {name: [] for name in ("images", "image_class_labels", "train_test_split")}
    votes, records = [], {"train": [], "val": [], "test": []}
    for image, (species, nth) in enumerate(((s, n) for s in SPECIES for n in range(8)), start=1):
        file = f"{species:03}.Bird_{species}/Bird_{image}.jpg"
        write_image(folder / "images" / file, image, ("RGB", "L", "RGBA")[nth % 3], (20 + nth, 20))
        for table, value in zip(tables.values(), (file, species, int(nth < 5)), strict=True):
            table.append(f"{image} {value}")
        on = dict(zip(CONCEPTS, bird_concepts(species), strict=True))
        for attribute, name in enumerate(names, start=1):
            seconds = "0  2.500" if image == 2 else "2.500"  # some official lines look like this
            votes.append(f"{image} {attribute} {on.get(name, 1)} 4 {seconds}")
        foreign = f"/u/someone/train/CUB_200_2011/images/{file}"
        records["train" if nth < 4 else "val" if nth < 5 else "test"].append(
            {
                "id": image,
                "img_path": foreign if nth % 2 else "D:" + foreign.replace("/", "\\"),
                "class_label": species - 1,
                "attribute_label": bird_concepts(species).tolist(),
            }
        )
    tables["classes"] = [f"{species} {species:03}.Bird_{species}" for species in range(1, 11)]
    tables["attributes/image_attribute_labels"] = votes
    tables["../attributes"] = [f"{index} {name}" for index, name in enumerate(names, start=1)]
    for name, lines in tables.items():
        (folder / f"{name}.txt").write_text("\n".join(lines) + "\n")
    if pickles:
        (root / "class_attr_data_10").mkdir()
        for split, listed in records.items():
            (root / "class_attr_data_10" / f"{split}.pkl").write_bytes(pickle.dumps(listed))
    return folder


def findings(patient):
    """Even patients have no finding. Odd ones have edema and an uncertain fracture."""
    if patient % 2:
        return {"Edema": "1.0", "Fracture": "-1.0", "Pneumonia": "0.0"}
    return {"No Finding": "1.0"}


def write_chexpert(root, top="CheXpert-v1.0-small"):
    folder = root / top
    for split, patients in (("train", range(1, 31)), ("valid", range(31, 39))):
        rows = []
        for patient in patients:
            for view in ("view1_frontal", "view2_lateral"):
                file = f"{split}/patient{patient:05}/study1/{view}.jpg"
                write_image(folder / file, patient)
                rows.append({"Path": f"CheXpert-v1.0-small/{file}", **findings(patient)})
        columns = ["Path", "Sex", "Age", "Frontal/Lateral", "AP/PA", *CHEXPERT]
        pd.DataFrame(rows, columns=columns).to_csv(folder / f"{split}.csv", index=False)
    (folder / "train" / "patient00001" / "study1" / "._view1_frontal.jpg").write_bytes(b"\0\5")
    return folder


def write_mimic(root, top="mimic-cxr-jpg", suffix=".csv.gz"):
    """Twelve images in p10, one of whose studies has no labels, and four listed under p11."""
    folder, images, studies = root / top, [], []
    for subject in (*range(10000000, 10000012), *range(11000000, 11000004)):
        study, dicom = subject + 40000000, f"{subject:08x}-0000000b"
        images.append({"dicom_id": dicom, "subject_id": subject, "study_id": study})
        if subject != 10000011:
            studies.append({"subject_id": subject, "study_id": study, **findings(subject)})
        if subject < 11000000:
            write_image(
                folder / "files" / "p10" / f"p{subject}" / f"s{study}" / f"{dicom}.jpg", study
            )
    (folder / "files" / "index.html").write_text("<html></html>")
    labels = pd.DataFrame(studies[::-1], columns=["subject_id", "study_id", *sorted(CHEXPERT)])
    labels.to_csv(folder / f"mimic-cxr-2.0.0-chexpert{suffix}", index=False)
    listing = pd.DataFrame(images).assign(ViewPosition="")
    listing.to_csv(folder / f"mimic-cxr-2.0.0-metadata{suffix}", index=False)
    return folder


def write_nih(root):
    """Forty patients with a PA and an AP view each. Odd ones have a mass."""
    folder, rows = root / "nih-cxr14", []
    for patient in range(40):
        for view in ("PA", "AP"):
            file = f"images/{patient:08}_{view}.png"
            write_image(folder / file, patient)
            finding = "Mass" if patient % 2 else "No Finding"
            labels = {name: int(name == finding) for name in NIH}
            rows.append({"image": file, "patient_id": patient, "view": view, **labels})
    pd.DataFrame(rows).to_csv(folder / "labels.csv", index=False)
    return folder / "labels.csv"


def write_cebab(root, **changes):
    """Twenty reviews a split, with four versions each. The last has no agreed rating."""
    (root / "CEBaB").mkdir(parents=True, exist_ok=True)
    versions = [("Positive", "5"), ("Negative", "1"), ("unknown", "3"), ("Positive", "no majority")]
    with zipfile.ZipFile(path := root / "CEBaB" / "CEBaB-v1.1.zip", "w") as archive:
        for number, name in enumerate(["train_inclusive", "dev", "test"]):
            records = [
                {
                    "original_id": f"{100 * number + review:06d}",
                    "description": f"Café {number} {review} had {food} food.",
                    "review_majority": rating,
                    "food_aspect_majority": food,
                    "service_aspect_majority": "Negative",
                    "ambiance_aspect_majority": "no majority",
                    "noise_aspect_majority": "",
                }
                | changes
                for review in range(20)
                for food, rating in versions
            ]
            archive.writestr(f"CEBaB-v1.1/{name}.json", json.dumps(records, ensure_ascii=False))
    return path
