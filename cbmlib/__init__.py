"""Understand, measure and control information leakage in concept bottleneck models.

The public names are those listed in docs/reference.md. Importing this module stays cheap, so that
the command line starts without loading PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cbmlib.errors import CbmlibError

if TYPE_CHECKING:
    from cbmlib.auditing import audit, audit_model, random_control
    from cbmlib.estimator import ConceptClassifier

__version__ = "0.2.0"
__all__ = [
    "CbmlibError",
    "ConceptClassifier",
    "__version__",
    "audit",
    "audit_model",
    "random_control",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'cbmlib' has no attribute {name!r}")
    home = "estimator" if name == "ConceptClassifier" else "auditing"
    return getattr(import_module(f"cbmlib.{home}"), name)
