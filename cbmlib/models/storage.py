"""A model in one safetensors file: its weights, and its `Spec` as JSON in the header."""

import json
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as to_bytes

from cbmlib.device import choose_device
from cbmlib.errors import CbmlibError
from cbmlib.folders import atomic_path
from cbmlib.models.model import ConceptModel, Spec
from cbmlib.models.recipes import build
from cbmlib.models.settings import Settings

FORMAT_VERSION = 3  # earlier versions lack some settings, which then take their defaults


def save(model: ConceptModel, path: str | Path) -> None:
    weights, header = packed(model)
    header["record"] = json.dumps(model.provenance)
    with atomic_path(Path(path)) as scratch:
        scratch.write_bytes(to_bytes(weights, header))  # save_file would ignore the umask


def packed(model: ConceptModel) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    header = {"format_version": str(FORMAT_VERSION), "cbmlib_spec": json.dumps(asdict(model.spec))}
    return {name: t.cpu().contiguous() for name, t in model.state_dict().items()}, header


def unpacked(weights: dict[str, torch.Tensor], header: dict[str, str]) -> ConceptModel:
    stored = json.loads(header["cbmlib_spec"])
    spec = Spec(**{**stored, "settings": Settings().changed(**stored["settings"])})
    # The meta device allocates nothing, but a backbone may have buffers that are not stored.
    with torch.device("cpu" if spec.settings.backbone else "meta"), torch.random.fork_rng([]):
        model = build(spec)
    model.load_state_dict(weights, assign=True)
    model.provenance = json.loads(header.get("record", "{}"))
    return model.eval()


def load(path: str | Path, device: str | torch.device = "auto") -> ConceptModel:
    target = choose_device(device)
    if not Path(path).is_file():
        raise CbmlibError(f"There is no model file at {path}.")
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if (version := int(header["format_version"])) > FORMAT_VERSION and "cbmlib_spec" in header:
            raise CbmlibError(
                f"{path} has format version {version}, and this cbmlib reads up to "
                f"{FORMAT_VERSION}. Upgrade cbmlib."
            )
        model = unpacked(weights, header)
    except CbmlibError:
        raise
    except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise CbmlibError(
            f"{path} is damaged or was not written by cbmlib.models.save. Save the model again."
        ) from error
    return model.to(target)
