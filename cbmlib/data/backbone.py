"""The record of which pretrained network reads a dataset's images or texts, and how."""

import hashlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from cbmlib.data.images import Range
from cbmlib.errors import CbmlibError

IMAGE_BACKBONE, TEXT_BACKBONE = "resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2"
OLD_PIXEL_RANGE = 0.0, 65535.0  # by which models before format version 4 read deep pixels


@dataclass(frozen=True)
class Backbone:
    """The pretrained network that reads a dataset's images or texts. A saved model records it."""

    name: str  # of timm, or of Hugging Face
    reads_text: bool = False
    size: int | None = None  # of an image, in pixels. None is the network's own.
    pixel_range: Range | None = None  # of deep images
    own_inputs: bool = True  # or else ImageNet's statistics and bilinear resizing, as in old models
    weights: str | None = None  # the SHA-256 of a file that replaced the download
    file: Path | None = None  # where that is now, which is never saved
    is_cut: bool = False  # it stops before its last block, which the model holds and trains

    def with_file(self, file: str | Path | None) -> "Backbone":
        if file is None:
            return self
        if not isinstance(file, str | Path):
            raise CbmlibError(f"weights must be a file's path, not a {type(file).__name__}.")
        if not (path := Path(file).expanduser().resolve()).is_file():
            raise CbmlibError(f"There is no file {file}. Give the weights as a state dict's path.")
        return replace(self, weights=hashlib.sha256(path.read_bytes()).hexdigest(), file=path)

    def as_record(self) -> dict[str, Any]:
        """Return what a saved model stores of it."""
        return asdict(replace(self, file=None))

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Backbone":
        """Return the backbone that a saved model stored."""
        pixel_range = record["pixel_range"] and tuple(record["pixel_range"])
        return cls(**record | {"pixel_range": pixel_range, "file": None})


def old_backbone(name: str, size: int, weights: str | None = None) -> Backbone:
    """Return the backbone as models before format version 4 used it."""
    return Backbone(name, False, size, OLD_PIXEL_RANGE, own_inputs=False, weights=weights)
