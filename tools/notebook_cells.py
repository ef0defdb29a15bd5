"""Reading an experiment's settings from its notebook, so that no tool keeps a copy of them.

This needs no Jupyter, so it works on a host that has only the packages for training.
"""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from cbmlib.errors import require_known

NOTEBOOKS = Path(__file__).parent.parent / "notebooks"


def settings_in(number: str, **parameters: Any) -> SimpleNamespace:
    """Run the notebook's cells tagged `parameters` and `settings`, and return what they define.

    `parameters` replace the notebook's own, as under papermill. A `settings` cell must import
    what it needs.
    """
    (path,) = NOTEBOOKS.glob(f"{number}_*.ipynb")
    names: dict[str, Any] = {"__name__": "__main__"}
    _run_cells(path, "parameters", names)
    for name in parameters:
        require_known("parameter", name, names)
    names |= parameters
    _run_cells(path, "settings", names)
    return SimpleNamespace(**names)


def _run_cells(path: Path, tag: str, names: dict[str, Any]) -> None:
    """Run each cell that has this tag, with `names` as its global variables."""
    for cell in json.loads(path.read_bytes())["cells"]:
        if tag in cell["metadata"].get("tags", []):
            exec(compile("".join(cell["source"]), f"<{path.stem}, {tag}>", "exec"), names)
