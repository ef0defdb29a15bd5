"""A model in one safetensors file: its weights, and its `Spec` as JSON in the header."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as to_bytes

from cbmlib.device import choose_device
from cbmlib.environment import atomic_path
from cbmlib.errors import CbmlibError
from cbmlib.models.base import ConceptModel, Spec
from cbmlib.models.recipes import RECIPES, build
from cbmlib.models.settings import SHARED, Settings

FORMAT_VERSION = 3  # earlier versions lack some settings, which then take their defaults


def save(model: ConceptModel, path: str | Path) -> None:
    """Write a model to one safetensors file, which holds no code and no pickle.

    Its header has the settings, the names, the format's version, and the seed, device and package
    versions of its training.

    Examples
    --------
    >>> from cbmlib import data, training
    >>> model = training.train("cem", data.load("xor"), Settings(max_steps=1))
    >>> save(model, "cem.safetensors")
    """
    weights, header = packed(model)
    header["record"] = json.dumps(model.provenance)
    with atomic_path(Path(path)) as scratch:
        scratch.write_bytes(to_bytes(weights, header))  # save_file would ignore the umask


def packed(model: ConceptModel) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    spec = vars(model.spec) | {"settings": model.spec.settings.as_dict()}
    header = {"format_version": str(FORMAT_VERSION), "cbmlib_spec": json.dumps(spec)}
    return {name: t.cpu().contiguous() for name, t in model.state_dict().items()}, header


def unpacked(weights: dict[str, torch.Tensor], header: dict[str, str]) -> ConceptModel:
    stored = json.loads(header["cbmlib_spec"])
    if stored["recipe"] not in RECIPES:
        raise CbmlibError(
            f"This model is a {stored['recipe']!r}, which is not among the RECIPES. Run or import "
            "the code that registers it, and load it again."
        )
    shared = {name: value for name, value in stored["settings"].items() if name in SHARED}
    # The options may include those of recipes that this process does not know.
    options = tuple(item for item in stored["settings"].items() if item[0] not in SHARED)
    with torch.random.fork_rng([]):
        model = build(Spec(**stored | {"settings": Settings(options=options, **shared)}))
    model.load_state_dict(weights, assign=True)
    model.provenance = json.loads(header.get("record", "{}"))
    return model.eval()


def load(path: str | Path, device: str | torch.device = "auto") -> ConceptModel:
    """Read a model that `save` wrote, in this release or an earlier one.

    Parameters
    ----------
    path : str or Path
    device : str
        "cpu", "cuda", "cuda:N" or "mps". "auto" takes a GPU if there is one.

    Examples
    --------
    >>> from cbmlib import data, training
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
