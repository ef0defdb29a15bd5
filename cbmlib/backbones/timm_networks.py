"""The networks that timm builds: those in its own list, and those on the hub or in a folder.

timm is a library of image networks, and the hub is Hugging Face's. A blueprint's `arguments` go to
the network's constructor, and its `inputs` describe the images that it was trained on. With
`num_classes=0`, timm leaves out the classifier, so that the network gives features.
"""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from cbmlib.data.backbone import Backbone, hub_name
from cbmlib.errors import CbmlibError

INPUT_KEYS = ("mean", "std", "interpolation", "input_size", "fixed_input_size")
LOADING_ARGUMENTS = ("pretrained", "checkpoint", "cache_dir")
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # as timm saves them
_UNREADABLE = (OSError, EOFError, RuntimeError, TypeError, SafetensorError, pickle.UnpicklingError)


@dataclass(frozen=True)
class TimmBlueprint:
    """All that timm needs to build a network, but for its weights."""

    architecture: str
    arguments: dict[str, Any]
    inputs: dict[str, Any]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TimmBlueprint":
        """Read the config.json that timm saves beside a network's weights."""
        inputs = _inputs_in(config.get("pretrained_cfg", config))
        return cls(config["architecture"], config.get("model_args") or {}, inputs)

    def pretrained(self, backbone: Backbone, size: int) -> nn.Module:
        """Build the network for images of `size` pixels, with the backbone's weights."""
        network = self._at_its_own_size(backbone)
        if not self._needs_rebuilding(size):
            return network
        # timm resamples the position embeddings of any weights that it loads.
        weights = {"state_dict": network.state_dict()}
        return self.build(size, pretrained=True, pretrained_cfg_overlay=weights).eval()

    def patch_size(self) -> int:
        """Return the side of the patches that the network cuts an image into, or else 1."""
        with torch.random.fork_rng([]):
            network = self.build(self.inputs.get("input_size", [224])[-1])
        patch = getattr(getattr(network, "patch_embed", None), "patch_size", 1)
        return patch if isinstance(patch, int) else patch[-1]

    def _at_its_own_size(self, backbone: Backbone) -> nn.Module:
        """Load the network as it was trained, with weights from a file, a folder or the hub.

        The `backbone` says where they are: in a user's `file`, in a `folder` that timm saved, or
        else on the hub. It stores a blueprint only for a network that is not in timm's own list,
        and timm finds such a one by the prefix "hf-hub:".
        """
        if backbone.file:
            return pretrained(self.architecture, backbone.file, self.arguments)
        if backbone.folder:
            files = [Path(backbone.source()) / name for name in WEIGHT_FILES]
            file = next(filter(Path.is_file, files), files[0])
            return pretrained(self.architecture, file, self.arguments)
        is_listed = backbone.blueprint is None
        return pretrained(self.architecture if is_listed else f"hf-hub:{backbone.source()}", None)

    def _needs_rebuilding(self, size: int) -> bool:
        """Say whether the network is made for one size of image, as a ViT is, and not for this."""
        is_fixed = self.inputs.get("fixed_input_size", False)
        return is_fixed and list(self.inputs["input_size"][-2:]) != [size, size]

    def build(self, size: int, **options: Any) -> nn.Module:
        """Build the network for images of `size` pixels. Its weights are random by default."""
        import timm  # slow to import, and the quick scale never needs it

        if not timm.is_model(self.architecture):
            raise CbmlibError(f"This timm has no network {self.architecture!r}. Upgrade timm.")
        if self._needs_rebuilding(size):
            options["img_size"] = size
        try:
            return _created(self.architecture, self.arguments, num_classes=0, **options)
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            raise CbmlibError(
                f"timm cannot build {self.architecture} for images of {size} pixels. Change "
                "image_size."
            ) from error


def listed_name(name: str) -> str | None:
    """Return timm's own name for the network, if it is in timm's list."""
    import timm

    if timm.is_model(name):
        return name
    short_name = hub_name(name).removeprefix("timm/")
    return short_name if short_name != name and short_name in timm.list_pretrained() else None


def registered(name: str) -> TimmBlueprint:
    """Return the blueprint of a network in timm's own list."""
    import timm

    architecture = listed_name(name)
    if not architecture:
        raise CbmlibError(f"This timm has no network {name!r}. Check the name, or upgrade timm.")
    try:
        config = timm.get_pretrained_cfg(architecture)
    except RuntimeError as error:
        raise CbmlibError(f"Unknown backbone {name!r}. Check its tag.") from error
    return TimmBlueprint(architecture, {}, _inputs_in(vars(config)) if config else {})


def _created(name: str, arguments: dict[str, Any] | None, **options: Any) -> nn.Module:
    """Build timm's network `name`, with the `arguments` of a blueprint and our own `options`.

    The arguments come from a file, so those that would make timm load anything are dropped.
    """
    import timm

    harmless = {
        key: value
        for key, value in (arguments or {}).items()
        if not key.startswith(LOADING_ARGUMENTS)
    }
    return timm.create_model(name, **harmless | options)


def _inputs_in(config: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of timm's configuration that describe a network's input images."""
    return {key: config[key] for key in INPUT_KEYS if key in config}


def pretrained(
    name: str, weights: str | Path | None, arguments: dict[str, Any] | None = None
) -> nn.Module:
    """Return timm's network at its own size. Its weights are downloaded, or read from a file."""
    try:
        network = _created(name, arguments, num_classes=0, pretrained=weights is None)
    except Exception as error:  # the hub's client has many ways to fail
        raise CbmlibError(
            f"Cannot get the pretrained weights of {name} ({type(error).__name__}). "
            "Check the name and the network, or give a local file as `weights`."
        ) from error
    if weights is not None:
        _load_weights(network, Path(weights).expanduser(), name, arguments)
    return network.eval()


def _load_weights(
    network: nn.Module, path: Path, name: str, arguments: dict[str, Any] | None
) -> None:
    """Load a state dict into timm's network `name`, or stop if it is another network's.

    `network` has no classifier, though the file may. To learn the names of a classifier's tensors,
    the network is built once more with one, for any number of classes. `fork_rng` keeps that from
    moving the caller's random generator.
    """
    try:
        is_safetensors = path.suffix == ".safetensors"
        state = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
        missing, left_over = network.load_state_dict(state, strict=False)
    except _UNREADABLE as error:
        raise CbmlibError(f"{path} does not hold plain weights for {name}.") from error
    if missing:
        raise CbmlibError(f"{path} lacks {missing[0]}. Give a state dict of {name}.")
    # Only the classifier may be left over. A deeper network has all that a shallower one has.
    if left_over:
        with torch.random.fork_rng([]):
            with_classifier = _created(name, arguments, num_classes=2)
        if foreign := sorted(set(left_over) - set(with_classifier.state_dict())):
            raise CbmlibError(
                f"{path} has {foreign[0]}, which {name} lacks, so it is another network's. "
                "Name that network as the backbone."
            )
