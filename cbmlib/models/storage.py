"""A model in one safetensors file: its weights, and its `Spec` as JSON in the header.

A `Spec` is all that is needed to build the untrained model: its recipe (the kind of model), its
settings, the names of its concepts and classes, and any backbone (the pretrained network that reads
its images or texts). The settings are those in `SHARED`, which every model has, and the options
that single recipes declare. An anchor is a small fit that lets the model answer what-ifs.
"""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as to_bytes

from cbmlib.data.backbone import Backbone, old_backbone
from cbmlib.device import choose_device
from cbmlib.environment import atomic_path
from cbmlib.errors import CbmlibError
from cbmlib.models.anchor import Anchor
from cbmlib.models.base import ConceptModel, Spec
from cbmlib.models.modes import mode_of
from cbmlib.models.recipes import RECIPES, build
from cbmlib.models.settings import PAPERS, SHARED

# Earlier versions lack some settings, which take the papers' values. Version 4 added the backbone
# and a checksum, and version 5 the anchor and the backbone's fingerprint.
FORMAT_VERSION = 5
ANCHOR = "anchor."  # starts the names of the anchor's tensors


def save(model: ConceptModel, path: str | Path) -> None:
    """Write a model to one safetensors file, which holds no code and no pickle.

    It holds any anchor for what-ifs. Its header has the settings, the names, any backbone, a
    checksum, the format's version, and the seed, device and package versions of its training.

    Examples
    --------
    >>> from cbmlib import data, training
    >>> from cbmlib.models import Settings
    >>> model = training.train("cem", data.load("xor"), Settings(max_steps=1))
    >>> save(model, "cem.safetensors")
    """
    tensors, header = packed(model)
    header["record"] = json.dumps(model.provenance)
    header["checksum"] = _checksum(tensors, header)
    with atomic_path(Path(path)) as scratch:
        scratch.write_bytes(to_bytes(tensors, header))  # save_file would ignore the umask


def packed(model: ConceptModel) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Return a model's tensors, with its anchor's, and a header that holds its `Spec`."""
    settings = model.spec.settings
    spec = vars(model.spec) | {
        "settings": {name: getattr(settings, name) for name in SHARED} | dict(settings.options),
        "backbone": model.spec.backbone and model.spec.backbone.as_record(),
    }
    header = {"format_version": str(FORMAT_VERSION), "cbmlib_spec": json.dumps(spec)}
    tensors = dict(model.state_dict())
    if model.anchor:
        tensors |= {ANCHOR + name: tensor for name, tensor in model.anchor.tensors().items()}
    return {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, header


def _checksum(tensors: dict[str, torch.Tensor], header: dict[str, str]) -> str:
    """Return the SHA-256 of the header, and of each tensor's name, type, shape and bytes."""
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def stored_checksum(path: Path) -> str | None:
    """Return the checksum in a model file's header, which `load` has already verified."""
    with safe_open(path, "pt") as file:
        return file.metadata().get("checksum")


def unpacked(tensors: dict[str, torch.Tensor], header: dict[str, str]) -> ConceptModel:
    """Return the model whose tensors and header `packed` gave, in any format version."""
    with torch.random.fork_rng([]):
        model = build(_read_spec(json.loads(header["cbmlib_spec"])))
    weights = dict(tensors)
    of_anchor = {
        name.removeprefix(ANCHOR): weights.pop(name) for name in tensors if name.startswith(ANCHOR)
    }
    if of_anchor:
        model.anchor = Anchor.from_tensors(of_anchor)
    model.load_state_dict(weights, assign=True)
    model.provenance = json.loads(header.get("record", "{}"))
    return model.eval()


def _read_spec(stored: dict[str, Any]) -> Spec:
    """Turn the JSON in a file's header into a `Spec`, filling in what older versions lack.

    A shared setting that the file lacks takes its value from `PAPERS`. Before format version 4, a
    file described a fine-tuned backbone only by its name and image size among the settings.
    """
    if stored["recipe"] not in RECIPES:
        raise CbmlibError(
            f"This model is a {stored['recipe']!r}, which is not among the RECIPES. Run or import "
            "the code that registers it, and load it again."
        )
    shared = {name: value for name, value in stored["settings"].items() if name in SHARED}
    # The options go unchecked, since they may be those of recipes that this process does not know.
    options = tuple(item for item in stored["settings"].items() if item[0] not in SHARED)
    settings = PAPERS.changed(**shared, options=options)
    backbone = None
    if stored.get("backbone"):
        backbone = Backbone.from_record(stored["backbone"])
    elif settings.backbone:
        backbone = old_backbone(settings.backbone, settings.image_size)
    fields: dict[str, Any] = stored | {"settings": settings, "backbone": backbone}
    return Spec(**fields)


def load(
    path: str | Path, device: str | torch.device = "auto", weights: str | Path | None = None
) -> ConceptModel:
    """Read a model that `save` wrote, in this release or an earlier one.

    Parameters
    ----------
    path : str or Path
    device : str
        "cpu", "cuda", "cuda:N" or "mps". "auto" takes a GPU if there is one.
    weights : path, optional
        The file of its frozen backbone's weights, if one replaced the download in training, or
        the encoder's folder, if that has moved.

    Examples
    --------
    >>> from cbmlib import data, training
    >>> from cbmlib.models import Settings
    >>> save(training.train("cem", data.load("xor"), Settings(max_steps=1)), "cem.safetensors")
    >>> load("cem.safetensors").spec.concept_names
    ['x1 > 0.5', 'x2 > 0.5']
    """
    target = choose_device(device)
    if not Path(path).is_file():
        raise CbmlibError(f"There is no model file at {path}.")
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            # A copy is always aligned alike, and the last digits of a product follow that.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        version = int(header["format_version"])
        if version > FORMAT_VERSION and "cbmlib_spec" in header:
            raise CbmlibError(
                f"{path} has format version {version}, and this cbmlib reads up to "
                f"{FORMAT_VERSION}. Upgrade cbmlib."
            )
        claimed = header.pop("checksum", None)
        is_from_cache = "entry_version" in header  # the cache checks its own entries
        needs_checksum = not is_from_cache and (claimed or version >= 4)
        if needs_checksum and claimed != _checksum(tensors, header):
            raise ValueError("the checksum differs")
        model = unpacked(tensors, header)
    except CbmlibError:
        raise
    except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise CbmlibError(
            f"{path} is damaged or was not written by cbmlib.models.save. Restore it."
        ) from error
    return with_weights(model, weights).to(target)


def with_weights(model: ConceptModel, weights: str | Path | None) -> ConceptModel:
    """Tell the model where the weights of its frozen backbone are, and return the model."""
    backbone = model.spec.backbone
    if weights is None or backbone is None or mode_of(model.spec.settings).READS_IMAGES:
        return model
    located = backbone.with_file(weights)
    if located.weights != backbone.weights:
        fix = "Give that file as --weights" if backbone.weights else "Leave --weights out"
        raise CbmlibError(f"The model was trained on other weights of {backbone.name}. {fix}.")
    model.spec = replace(model.spec, backbone=located)
    return model
