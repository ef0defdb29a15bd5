"""Running the notebooks headlessly, with this interpreter's kernel."""

import io
import json
import logging
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import nbformat
import papermill
from nbclient.exceptions import DeadKernelError
from papermill.exceptions import PapermillExecutionError

from cbmlib.data.catalog import SOURCES
from cbmlib.errors import CbmlibError, require_known
from cbmlib.folders import atomic_path, data_folder, require_writable_cache
from cbmlib.runs import datasets
from cbmlib.runs.cluster import connected
from cbmlib.runs.workers import Workers
from cbmlib.study import Study

KERNEL = "cbmlib"
NAMED_STUDY = r"""(Study|Scorecard)\(\s*["']([^"']+)"""
STUDY_PARAMETERS = (
    "scale",
    "seeds",
    "device",
    "out",
    "max_steps",
    "max_rows",
    "weights",
    "image_size",
)


def run_notebooks(
    notebooks: Sequence[Path], parameters: dict[str, Any], out: Path
) -> dict[Path, str]:
    """Returns why each failed notebook failed. The others run regardless.

    Each notebook gets the parameters it declares. One that none declares is an error.
    """
    sources = {path: _read(path) for path in notebooks}
    declared = {path: papermill.inspect_notebook(path) for path in notebooks}
    known = list({name: None for names in declared.values() for name in names})
    for name in parameters:  # papermill itself would only warn
        require_known("parameter", name, known)
    _check_ahead(sources, parameters)
    (out / "notebooks").mkdir(parents=True, exist_ok=True)
    failures = {}
    with _own_kernel(), _relayed() as relay:
        for count, path in enumerate(notebooks, start=1):
            print(f"[{count}/{len(notebooks)}] {path.stem}", file=sys.stderr, flush=True)
            own = {name: value for name, value in parameters.items() if name in declared[path]}
            start = time.monotonic()
            if failure := _execute(path, own, out / "notebooks" / path.name, relay):
                failures[path] = failure
            state = "FAILED after" if failure else "done in"
            print(f"      {state} {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
    return failures


def _execute(path: Path, parameters: dict[str, Any], executed: Path, relay: io.TextIOBase) -> str:
    """Returns what went wrong, if anything."""
    try:
        # stderr carries the notebook's own progress bars and warnings.
        papermill.execute_notebook(
            path,
            executed,
            parameters,
            kernel_name=KERNEL,
            progress_bar=False,
            stderr_file=relay,
        )
    except PapermillExecutionError as error:
        cause = "" if error.ename == "CbmlibError" else f"{error.ename}: "
        return f"{path.stem} failed. {cause}{error.evalue}\n(The traceback is in {executed}.)"
    except DeadKernelError:
        return (
            f"The kernel died in {path.stem}, perhaps out of memory. Run the command again: "
            "finished runs are cached."
        )
    finally:
        _restore_kernel_name(executed)
    return ""


class _Relay(io.TextIOBase):
    muted = False

    def write(self, text: str) -> int:
        if not self.muted:
            print(text, end="", file=sys.stderr, flush=True)
        return len(text)


@contextmanager
def _relayed() -> Iterator[_Relay]:
    """The notebooks' stderr, until Ctrl-C. What comes after is the noise of shutting down."""
    relay = _Relay()

    def interrupted(*_: object) -> None:
        relay.muted = logging.getLogger("asyncio").disabled = True
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGINT, interrupted)
    try:
        yield relay
    finally:
        signal.signal(signal.SIGINT, before)


def _check_ahead(notebooks: dict[Path, nbformat.NotebookNode], parameters: dict[str, Any]) -> None:
    """Fail now on what would stop a later notebook. Each lists its datasets in its metadata."""
    study = Study("", **{name: parameters[name] for name in STUDY_PARAMETERS if name in parameters})
    # Once more for the other backbone's file, which the second paper's notebooks give as `weights`.
    Study("", scale=study.scale_name, out=study.out, weights=parameters.get("resnet18_weights"))
    missing: dict[str, str] = {}
    ready: list[str] = []
    for path, notebook in notebooks.items():
        code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
        if (named := re.search(NAMED_STUDY, code)) and named[2] != path.stem:
            raise CbmlibError(
                f"{path.name} calls its study {named[2]!r}, and would replace that notebook's "
                f"results. Change the name in {named[1]}(...) to {path.stem!r}."
            )
        names = [
            datasets.xray_dataset(parameters.get("source"), study.scale) if name == "xray" else name
            for name in notebook.metadata.get("cbmlib", {}).get("data", [])
        ]
        absent = [part for name in names for part in datasets.absent(name, study.scale)]
        missing |= {name: SOURCES[name].how_to_get for name in absent}
        ready += [] if absent else [path.stem.split("_")[0]]
    if missing:
        raise CbmlibError(
            f"The {study.scale_name} scale needs data that is not in {data_folder()}:\n"
            + "".join(f"  {name}: {how}\n" for name, how in missing.items())
            + "CBMLIB_DATA names another folder. If make installed cbmlib, it is in .venv/bin."
            + (f" These notebooks can run now: {' '.join(ready)}." if ready else "")
        )
    require_writable_cache()
    if scheduler := Workers.chosen().scheduler:
        with connected(scheduler):
            pass


def _read(path: Path) -> nbformat.NotebookNode:
    try:
        return nbformat.read(path, as_version=4)
    except (ValueError, nbformat.ValidationError) as error:
        raise CbmlibError(f"{path} is not a valid notebook. Restore it from git.") from error


@contextmanager
def _own_kernel() -> Iterator[None]:
    """A kernel named python3 may belong to another environment, so name our own for the run."""
    with tempfile.TemporaryDirectory() as folder:
        argv = [
            sys.executable,
            "-m",
            "ipykernel_launcher",
            "--log-level=CRITICAL",
            "-f",
            "{connection_file}",
        ]
        spec = Path(folder, "kernels", KERNEL, "kernel.json")
        spec.parent.mkdir(parents=True)
        spec.write_text(json.dumps({"argv": argv, "display_name": KERNEL, "language": "python"}))
        with patch.dict(os.environ, JUPYTER_PATH=folder):
            yield


def _restore_kernel_name(executed: Path) -> None:
    # Our kernel is gone after the run, and JupyterLab would ask for it.
    with suppress(OSError, ValueError):  # it is missing or cut short, and that error matters more
        notebook = nbformat.read(executed, as_version=4)
        notebook.metadata.kernelspec.name = "python3"
        with atomic_path(executed) as scratch:
            nbformat.write(notebook, scratch)
