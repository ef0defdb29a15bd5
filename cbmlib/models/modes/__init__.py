"""The three ways to use a backbone: frozen, with its last block trained, or fine-tuned whole.

Each way is a module, and all three have the same names:

- `READS_IMAGES` says whether the model takes images, and not what a frozen network made of them.
- `prepared` turns a dataset into such inputs, and `check` stops if it does not hold them.
- `pretrained` gives the part of the backbone that a new model holds, and `untrained` gives that
  part with random weights, for a stored model to fill.
- `embed` takes a batch through that part and the model's encoder.
"""

from types import ModuleType

from cbmlib.errors import CbmlibError
from cbmlib.models.modes import fine_tuned, frozen, last_block
from cbmlib.models.settings import Settings


def mode_of(settings: Settings) -> ModuleType:
    """Return the module for the way in which these settings use a backbone."""
    if settings.backbone and settings.last_block:
        raise CbmlibError(
            "The setting backbone fine-tunes a whole network, and last_block only the end of the "
            "data's own. Leave one out."
        )
    if settings.backbone:
        return fine_tuned
    return last_block if settings.last_block else frozen
