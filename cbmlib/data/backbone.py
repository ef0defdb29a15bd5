"""The record of which pretrained network reads a dataset's images or texts, and how."""

import hashlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from cbmlib.data.pixels import Range
from cbmlib.errors import CbmlibError

IMAGE_BACKBONE = "resnet18.a1_in1k"
TEXT_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
OLD_PIXEL_RANGE = 0.0, 65535.0  # by which models before format version 4 read deep pixels
ENCODER_FILES = ("config.json", "modules.json")  # an encoder's folder has one of them


@dataclass(frozen=True)
class Backbone:
    """The pretrained network that reads a dataset's images or texts. A saved model records it."""

    name: str  # of timm, of Hugging Face, or of a folder
    reads_text: bool = False
    size: int | None = None  # of an image, in pixels. None is the network's own.
    pixel_range: Range | None = None  # of deep images
    # False in old models, which ignored how their encoder is configured. They resized images
    # bilinearly and used ImageNet's statistics, or they took the mean of a text's tokens.
    own_inputs: bool = True
    weights: str | None = None  # the SHA-256 of a file that replaced the download
    file: Path | None = None  # where that is now, which is never saved
    is_cut: bool = False  # it stops before its last block, which the model holds and trains
    first_frame_on_white: bool = False  # as older models read a stack, and a transparent image
    folder: str | None = None  # the absolute path of a folder that replaced the download
    blueprint: str | None = None  # JSON, from which to build an image network that timm lacks
    fingerprint: tuple[float, ...] | None = None  # of the frozen encoder that made the features

    def with_file(self, file: str | Path | None) -> "Backbone":
        """Return the backbone with its weights in this state dict's file, or encoder's folder."""
        if file is None:
            return self
        if not isinstance(file, str | Path):
            raise CbmlibError(f"weights must be a file's path, not a {type(file).__name__}.")
        path = Path(file).expanduser().resolve()
        if any((path / name).is_file() for name in ENCODER_FILES):
            return replace(self, weights=None, file=None, folder=str(path))
        if not path.is_file():
            raise CbmlibError(
                f"There is no file {file}. Give the weights as a state dict's path, or as an "
                "encoder's folder, which holds a config.json."
            )
        with path.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        return replace(self, weights=digest, file=path)

    def located(self) -> "Backbone":
        """Note the absolute path if the name is a folder's, so that any directory can find it."""
        name = str(self.name)
        path = Path(name.removeprefix("local-dir:")).expanduser()
        folder = self.folder or (str(path.resolve()) if path.is_dir() else None)
        return replace(self, name=name, folder=folder)

    def source(self) -> str:
        """Return the folder that holds the encoder now, or else its name on the hub."""
        if not self.folder:
            return hub_name(self.name)
        # A relative name still leads to the folder if a whole project has moved.
        for place in (Path(self.folder), Path(self.name).expanduser()):
            if place.is_dir():
                return str(place.resolve())
        raise CbmlibError(
            f"The model's frozen encoder was in {self.folder}, which is gone. Give its folder as "
            "--weights, or as `weights` to cbmlib.models.load."
        )

    def portable(self) -> "Backbone":
        """Return the backbone without what may differ between machines, for a key of the cache."""
        return replace(self, file=None, folder=None, fingerprint=None)

    def as_record(self) -> dict[str, Any]:
        """Return what a saved model stores of it."""
        return asdict(replace(self, file=None))

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Backbone":
        """Return the backbone that a saved model stored."""
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in record.items()
        }
        if "fingerprint" not in record:  # format version 4
            fields["first_frame_on_white"] = True
            fields["own_inputs"] = record["own_inputs"] and not record["reads_text"]
        return replace(cls(**fields), file=None)


def hub_name(name: str) -> str:
    """Return the name without the prefix by which timm marks one on Hugging Face's hub."""
    return name.removeprefix("hf-hub:").removeprefix("hf_hub:")


def old_backbone(name: str, size: int, weights: str | None = None) -> Backbone:
    """Return the backbone as models before format version 4 used it."""
    return Backbone(
        name,
        size=size,
        pixel_range=OLD_PIXEL_RANGE,
        own_inputs=False,
        weights=weights,
        first_frame_on_white=True,
    )
