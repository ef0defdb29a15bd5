"""Running the notebooks headlessly, with this interpreter's kernel."""

import math
import os
import re
import signal
import sys
import threading
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import nbformat
from joblib import cpu_count
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError
from nbclient.util import run_sync
from papermill import inspect_notebook
from papermill.iorw import load_notebook_node
from papermill.parameterize import parameterize_notebook
from tqdm import tqdm

from cbmlib import notebook_edits
from cbmlib.data.catalog import SOURCES
from cbmlib.device import describe_choice
from cbmlib.environment import atomic_path, data_folder, require_writable_cache
from cbmlib.errors import CbmlibError, require_known
from cbmlib.report import tables
from cbmlib.scales import scale_of
from cbmlib.study import Study
from cbmlib.study.cluster import connected
from cbmlib.study.workers import MAX_DEFAULT_JOBS, Workers

NAMED_STUDY = r"""(Study|Scorecard)\(\s*["']([^"']+)"""
PROGRESS_BAR = r"(.*?):? +\d+%\|.*\| *(\d+/\d+) .*"  # its title and its count
SCALE_PARAMETERS = ("max_steps", "max_rows", "image_size", "weights")
STUDY_PARAMETERS = ("seeds", "device", "out")


def run_notebooks(
    notebooks: Sequence[Path],
    parameters: dict[str, Any],
    out: Path,
    jobs: str | None = None,
    scheduler: str | None = None,
) -> dict[Path, str]:
    """Run each notebook into `out`/notebooks, and return why each failed one failed.

    The others run regardless. Each gets the parameters that it declares, and one that none
    declares is an error.
    """
    sources = {path: _read(path) for path in notebooks}
    declared = {path: inspect_notebook(path) for path in notebooks}
    known = list({name: None for names in declared.values() for name in names})
    for name in parameters:  # papermill itself would only warn
        require_known("parameter", name, known)
    workers = Workers.chosen(jobs, scheduler)
    study = _check_ahead(sources, parameters, workers)
    notebook_edits.require_replaceable(notebooks, out / "notebooks")
    if not workers.scheduler:  # a cluster's workers choose for themselves
        print(describe_choice(parameters["device"]), file=sys.stderr)
    # A quick grid is over before a pool of workers has started, so the notebooks share the cores.
    side_by_side = study.scale.stand_ins and study.device.type == "cpu" and not workers.scheduler
    lanes, variables = _plan(sources, workers, side_by_side)

    progress = _Progress(list(sources.values()))
    runs = {}
    for path in variables:
        own = {name: value for name, value in parameters.items() if name in declared[path]}
        notebook = parameterize_notebook(sources[path], own) if own else sources[path]
        runs[path] = _Run(notebook, path, out / "notebooks" / path.name, progress)
    with progress.bar, ThreadPoolExecutor(lanes) as pool:
        try:
            started = {path: pool.submit(run.finish, variables[path]) for path, run in runs.items()}
            return {path: why for path in notebooks if (why := started[path].result())}
        except BaseException:  # such as Ctrl-C, which does not reach the kernels
            progress.stopped = True
            for run in runs.values():
                run.interrupt()
            raise


def _plan(
    notebooks: dict[Path, nbformat.NotebookNode], workers: Workers, side_by_side: bool
) -> tuple[int, dict[Path, dict[str, str]]]:
    """How many notebooks run at once, and each one's environment variables, in starting order."""
    given = {"CBMLIB_JOBS": str(workers.jobs or ""), "CBMLIB_SCHEDULER": workers.scheduler or ""}
    if not side_by_side:
        return 1, dict.fromkeys(notebooks, given)
    cores = workers.jobs or min(cpu_count(), MAX_DEFAULT_JOBS)
    seconds = {
        path: notebook.metadata.get("cbmlib", {}).get("quick_seconds", 15)
        for path, notebook in notebooks.items()
    }
    variables = {}
    for path in sorted(seconds, key=lambda path: -seconds[path]):
        jobs = str(math.ceil(cores * seconds[path] / sum(seconds.values())))
        variables[path] = given | {"CBMLIB_JOBS": jobs, "OMP_NUM_THREADS": jobs}
    return cores, variables


class _Progress:
    """A line as each notebook starts and ends. A terminal also gets one bar for all of them."""

    def __init__(self, notebooks: Sequence[nbformat.NotebookNode]) -> None:
        cells = sum(cell.cell_type == "code" for notebook in notebooks for cell in notebook.cells)
        form = "{percentage:3.0f}%|{bar:12}| {elapsed}{postfix}"
        self.bar = tqdm(total=cells, bar_format=form, disable=None, leave=False, dynamic_ncols=True)
        self.stopped = False  # what comes after Ctrl-C is the noise of shutting down
        self._running: dict[str, str] = {}
        self._ended, self._count, self._lock = 0, len(notebooks), threading.Lock()

    def say(self, line: str) -> None:
        if not self.stopped:
            tqdm.write(line, sys.stderr)

    def now(self, name: str, doing: str = "") -> None:
        with self._lock:
            if name not in self._running and self.bar.disable:
                self.say(f"        {name} started")
            self._running[name] = f"{name.split('_')[0]} {doing}".strip()
            self.bar.set_postfix_str("; ".join(self._running.values()))

    def end(self, name: str, how: str) -> None:
        with self._lock:
            del self._running[name]
            self._ended += 1
            self.say(f"{f'[{self._ended}/{self._count}]':7} {name} {how}")


class _Run(NotebookClient):
    """One notebook's run. It reports each cell, its grids' progress and its warnings."""

    def __init__(
        self, notebook: nbformat.NotebookNode, source: Path, target: Path, progress: _Progress
    ) -> None:
        # An installed python3 kernel may be another environment's. With none, Jupyter takes ours.
        self._kernel = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
        super().__init__(notebook, self._kernel, extra_arguments=["--log-level=CRITICAL"])
        self._source, self._target = source, target
        self._name, self._progress = target.stem, progress
        self.on_cell_execute = self._before_cell

    def finish(self, variables: dict[str, str]) -> str:
        """Returns what went wrong, if anything."""
        if self._progress.stopped:
            return ""
        start, failure = time.monotonic(), ""
        self._progress.now(self._name)
        try:
            self.execute(env=os.environ | variables, cleanup_kc=True)
        except CellExecutionError as error:
            cause = "" if error.ename == "CbmlibError" else f"{error.ename}: "
            where = f"(The traceback is in {self._target}.)"
            failure = f"{self._name} failed. {cause}{error.evalue}\n{where}"
        except DeadKernelError:
            failure = (
                f"The kernel died in {self._name}, perhaps out of memory. Run the command again: "
                "finished runs are cached."
            )
        if (saved := self._save()) != self._target:
            kept = f"{self._target} was edited during the run, so the run's notebook is {saved}."
            failure = f"{failure}\n{kept}".strip()
        state = "FAILED after" if failure else "done in"
        self._progress.end(self._name, f"{state} {time.monotonic() - start:.0f} s")
        return failure

    def _save(self) -> Path:
        """Write the notebook to its target, or beside it if that was edited. Return where."""
        path = self._target
        if not notebook_edits.is_replaceable(path, self._source):
            path = path.with_stem(f"{path.stem}-{uuid.uuid4().hex[:8]}")
        notebook_edits.stamp(self.nb)
        with atomic_path(path) as scratch:
            nbformat.write(self.nb, scratch)
        return path

    def interrupt(self) -> None:
        with suppress(RuntimeError):  # it has not started, or has ended
            run_sync(self._kernel.signal_kernel)(signal.SIGINT)

    def output(self, outs: list[Any], msg: dict[str, Any], *more: Any) -> Any:
        if msg["content"].get("name") == "stderr":
            for line in filter(str.strip, msg["content"]["text"].splitlines()):
                if bar := re.fullmatch(PROGRESS_BAR, line):
                    self._progress.now(self._name, f"{bar[1]} {bar[2]}")
                else:
                    self._progress.say(line)
        return super().output(outs, msg, *more)

    def _before_cell(self, cell: nbformat.NotebookNode, **_: Any) -> None:
        if self._progress.stopped:  # between two cells, a kernel ignores an interrupt
            raise CbmlibError("Stopped.")
        self._progress.now(self._name)
        self._progress.bar.update("injected-parameters" not in cell.metadata.get("tags", []))


def _check_ahead(
    notebooks: dict[Path, nbformat.NotebookNode], parameters: dict[str, Any], workers: Workers
) -> Study:
    """Fail now on what would stop a later notebook. Each lists its datasets in its metadata."""
    caps = {name: parameters[name] for name in SCALE_PARAMETERS if name in parameters}
    shared = {name: parameters[name] for name in STUDY_PARAMETERS if name in parameters}
    scale = scale_of(parameters.get("scale"), **caps)
    scale_of(scale.name, weights=parameters.get("resnet18_weights"))  # checks that file too
    study = Study("", scale=scale, jobs=workers.jobs, scheduler=workers.scheduler, **shared)
    for name in tables.COLUMNS:
        tables.read_table(study.out, name)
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
            scale.xrays(parameters.get("source")) if name == "xray" else name
            for name in notebook.metadata.get("cbmlib", {}).get("data", [])
        ]
        absent = [part for name in names for part in scale.absent(name)]
        missing |= {name: SOURCES[name].how_to_get for name in absent}
        ready += [] if absent else [path.stem.split("_")[0]]
    if missing:
        raise CbmlibError(
            f"The {scale.name} scale needs data that is not in {data_folder()}:\n"
            + "".join(f"  {name}: {how}\n" for name, how in missing.items())
            + "CBMLIB_DATA names another folder. If make installed cbmlib, it is in .venv/bin."
            + (f" These notebooks can run now: {' '.join(ready)}." if ready else "")
        )
    require_writable_cache()
    if workers.scheduler:
        with connected(workers.scheduler):
            pass
    return study


def _read(path: Path) -> nbformat.NotebookNode:
    try:
        return load_notebook_node(str(path))
    except (ValueError, nbformat.ValidationError) as error:
        raise CbmlibError(f"{path} is not a valid notebook. Restore it from git.") from error
