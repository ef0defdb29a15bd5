"""The image networks that transformers builds, such as facebook/dinov2-small.

A name may come from a saved model, so no code of a network's own is ever run.
"""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from cbmlib.data.backbone import Backbone
from cbmlib.errors import CbmlibError

IMAGE_KEYS = {"vision_config", "num_channels", "image_size"}  # an image encoder's config has one
UNUSED = ("pooler.dense", "mask_token", "num_batches_tracked")  # so a checkpoint may lack them


class TransformersNetwork(nn.Module):
    """Gives one vector for each image, as a network of timm does without its classifier."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = getattr(model, "vision_model", model)  # CLIP has a half for texts too
        if hasattr(getattr(self.model, "pooler", None), "dense"):
            self.model.pooler = None  # a ViT's is not in its checkpoint, and is filled at random
        if hasattr(self.model.config, "mask_ratio"):
            self.model.config.mask_ratio = 0.0  # a masked autoencoder would hide random patches
        self.has_class_token = any("cls_token" in name for name in self.model.state_dict())
        parameters = inspect.signature(self.model.forward).parameters
        can_resample = "interpolate_pos_encoding" in parameters  # for images of another size
        self.options = {"interpolate_pos_encoding": True} if can_resample else {}

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(pixel_values=images, **self.options)
        if output.get("pooler_output") is not None:
            return output.pooler_output.flatten(1)
        states = output.last_hidden_state
        if states.ndim == 4:  # (rows, channels, height, width)
            return states.mean((2, 3))
        return states[:, 0] if self.has_class_token else states.mean(1)


@dataclass(frozen=True)
class TransformersBlueprint:
    """All that transformers needs to build a network, but for its weights."""

    config: dict[str, Any]
    inputs: dict[str, Any]
    version: str  # of transformers, which renames a network's tensors from time to time

    @classmethod
    def from_config(cls, config: dict[str, Any], source: str) -> "TransformersBlueprint":
        """Take a network's config.json, and read how the network at `source` takes its images."""
        vision = config.get("vision_config") or config
        if IMAGE_KEYS.isdisjoint(config) or config.get("is_encoder_decoder"):
            raise CbmlibError(
                f"{source} is a {config['model_type']} model, and not an encoder of images. Name "
                "one as the backbone, such as facebook/dinov2-small."
            )
        version = _transformers().__version__
        if Path(source).is_dir() and not any(Path(source).glob("*processor_config.json")):
            size = vision.get("image_size", 224)
            return cls(config, {"input_size": (3, size, size)}, version)
        return cls(config, _inputs_of_processor(source), version)

    def build(self, size: int) -> nn.Module:
        """Build the network with random weights. It takes images of any size."""
        transformers = _transformers()
        config = transformers.AutoConfig.for_model(**_without_kernels(self.config))
        model = transformers.AutoModel.from_config(
            config, trust_remote_code=False, dtype=torch.float32
        )
        network = TransformersNetwork(model)
        network.register_load_state_dict_pre_hook(self._require_known_names)
        return network

    def _require_known_names(
        self, network: nn.Module, stored: dict[str, Tensor], prefix: str, *_: object
    ) -> None:
        """Stop before `stored` tensors are loaded, if the network lacks any of their names.

        PyTorch calls this hook from `load_state_dict`. `stored` is a saved model's state dict, in
        which this network's names start with `prefix`.
        """
        stored_names = {name for name in stored if name.startswith(prefix)}
        if stored_names - set(network.state_dict(prefix=prefix)):
            raise CbmlibError(
                f"This model's backbone was fine-tuned under transformers {self.version}, which "
                f"gave its tensors other names. Install transformers=={self.version} to open it."
            )

    def pretrained(self, backbone: Backbone, size: int) -> nn.Module:
        """Build the network with the backbone's weights. It takes images of any size."""
        if backbone.file:
            raise CbmlibError(
                f"A file of weights is for a network of timm, and {backbone.name} is not one. "
                "Name the folder that holds those weights as the backbone."
            )
        transformers = _transformers()
        source = backbone.source()
        try:
            model, report = transformers.AutoModel.from_pretrained(
                source, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
            )
        except Exception as error:  # the hub's client has many ways to fail
            raise _cannot_get(source, error) from error
        for name in sorted(report["missing_keys"]):
            if not any(part in name for part in UNUSED):
                raise CbmlibError(
                    f"{source} has no weights for {name}, which would be random. Name another "
                    "backbone."
                )
        return TransformersNetwork(model).eval()

    def patch_size(self) -> int:
        """Return the side of the patches that the network cuts an image into, or else 1."""
        patch = (self.config.get("vision_config") or self.config).get("patch_size", 1)
        return patch if isinstance(patch, int) else patch[-1]


def _inputs_of_processor(source: str) -> dict[str, Any]:
    """Read the size and the normalisation off what the processor makes of black and of white.

    The processor is transformers' preprocessing for the network at `source`, a folder or a name on
    the hub. It maps a colour's value v, from 0 to 1, to (v - mean) / std. So black and white give
    two equations for those two numbers. The centre pixel is read, since the edges may be padding.
    """
    transformers = _transformers()
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        plain_images = [Image.new("RGB", (224, 224), colour) for colour in ("black", "white")]
        pixels = processor(plain_images, return_tensors="pt")["pixel_values"]
    except Exception as error:  # the hub's client has many ways to fail
        raise _cannot_get(source, error) from error
    size = pixels.shape[-1]
    black, white = pixels[..., size // 2, size // 2].double()
    std = 1 / (white - black)
    return {
        "mean": (-black * std).round(decimals=6).tolist(),
        "std": std.round(decimals=6).tolist(),
        "interpolation": Image.Resampling(processor.resample).name,
        "input_size": (3, size, size),
    }


def _without_kernels(config: dict[str, Any]) -> dict[str, Any]:
    """Drop every choice of an implementation, since one may name code on the hub.

    Such a key, as `attn_implementation`, chooses the code (the kernel) that computes a layer.
    Without it, transformers uses its own default.
    """
    return {
        key: _without_kernels(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if "implementation" not in key
    }


def _transformers() -> Any:
    """Import the optional package transformers, or stop and say how to get it."""
    try:
        import transformers
    except ImportError as error:
        raise CbmlibError(
            "This backbone needs the package transformers. Install cbmlib's extra `text`, or name "
            "a network of timm, such as vit_small_patch14_dinov2.lvd142m for DINOv2."
        ) from error
    return transformers


def _cannot_get(source: str, error: Exception) -> CbmlibError:
    """Return the error to raise when transformers fails to load the encoder at `source`."""
    return CbmlibError(
        f"Cannot get the image encoder {source} ({type(error).__name__}). Check the name and the "
        "network, or name a folder that holds it. An encoder that brings its own code is not run."
    )
