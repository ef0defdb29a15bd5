"""CUB and ResNet-18's weights in small parts, for a host that has no network."""

import hashlib
import io
import json
import tarfile
import tempfile
from pathlib import Path

from safetensors.torch import save_file

from cbmlib.backbones import TORCHVISION_RESNET18, pretrained
from cbmlib.data import load
from cbmlib.environment import data_folder
from cbmlib.errors import CbmlibError

FOLDER = Path(__file__).parents[2] / "gpu-pack"
PART_BYTES = 32 * 2**20  # so that one part and the checkout stay under 64 MiB
LIST, WEIGHTS = "parts.json", "resnet18.safetensors"
MEMBERS = ("CUB_200_2011", "attributes.txt", "class_attr_data_10", "CUB_processed")


def pack(root: Path, weights: Path, folder: Path) -> list[str]:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
        tar.add(weights, WEIGHTS)
        for name in MEMBERS:
            if (root / name).exists():
                tar.add(root / name, name)
    folder.mkdir(parents=True, exist_ok=True)
    archive.seek(0)
    sums: dict[str, str] = {}
    while part := archive.read(PART_BYTES):
        sums[name := f"part-{len(sums):02d}"] = hashlib.sha256(part).hexdigest()
        (folder / name).write_bytes(part)
    (folder / LIST).write_text(json.dumps({"format_version": 1, "parts": sums}))
    return list(sums)


def unpacked(folder: Path) -> Path | None:
    """The folder with the data and the weights, or None if there is no pack."""
    if (target := folder / "unpacked").is_dir():
        return target
    if not any(folder.glob("part*")):
        return None
    archive = io.BytesIO()
    for name, expected in json.loads(_content(folder / LIST))["parts"].items():
        archive.write(_content(folder / name, expected))
    archive.seek(0)
    with tempfile.TemporaryDirectory(dir=folder) as scratch, tarfile.open(fileobj=archive) as tar:
        tar.extractall(Path(scratch, target.name), filter="data")
        return Path(scratch, target.name).rename(target)


def _content(file: Path, checksum: str | None = None) -> bytes:
    content = file.read_bytes() if file.is_file() else b""
    if not content or checksum not in (None, hashlib.sha256(content).hexdigest()):
        raise CbmlibError(f"{file} is missing or damaged. Copy it from `make gpu-pack` again.")
    return content


def main() -> None:
    load("cub")  # so that a missing image shows here, and not on the host
    with tempfile.TemporaryDirectory() as scratch:
        weights = Path(scratch, WEIGHTS)
        save_file(pretrained(TORCHVISION_RESNET18, None).state_dict(), weights)
        parts = pack(data_folder(), weights, FOLDER)
    print(f"Copy {LIST} and the {len(parts)} parts in {FOLDER.name}/ to the host's checkout.")


if __name__ == "__main__":
    try:
        main()
    except CbmlibError as error:
        raise SystemExit(str(error)) from None
