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
from cbmlib.scales import Scale, scale_of
from cbmlib.study import Study
from cbmlib.study.cluster import connected
from cbmlib.study.workers import MAX_DEFAULT_JOBS, Workers

NAMED_STUDY = r"""(?P<kind>Study|Scorecard)\(\s*["'](?P<name>[^"']+)"""
PROGRESS_BAR = r"(?P<title>.*?):? +\d+%\|.*\| *(?P<count>\d+/\d+) .*"  # as tqdm draws one
DEFAULT_QUICK_SECONDS = 15  # for a notebook whose metadata does not say how long it takes
SCALE_PARAMETERS = ("max_steps", "max_rows", "image_size", "weights")
STUDY_PARAMETERS = ("seeds", "device", "out")


def run_notebooks(
    notebooks: Sequence[Path],
    parameters: dict[str, Any],
    out: Path,
    *,
    jobs: str | None = None,
    scheduler: str | None = None,
) -> dict[Path, str]:
    """Run each notebook into `out`/notebooks, and return why each failed one failed.

    The others run regardless. Each gets the parameters that it declares, and one that none
    declares is an error.
    """
    sources = {path: _read(path) for path in notebooks}
    declared = {path: inspect_notebook(path) for path in notebooks}
    known = dict.fromkeys(name for names in declared.values() for name in names)
    for name in parameters:  # papermill itself would only warn
        require_known("parameter", name, known)
    workers = Workers.chosen(jobs, scheduler)
    study = _study_with(parameters, workers)
    _check_ahead(sources, study, parameters.get("source"), workers)
    notebook_edits.require_replaceable(notebooks, out / "notebooks")
    if not workers.scheduler:  # a cluster's workers choose for themselves
        print(describe_choice(parameters["device"]), file=sys.stderr)
    # A quick grid is over before a pool of workers has started, so the notebooks share the cores.
    side_by_side = study.scale.stand_ins and study.device.type == "cpu" and not workers.scheduler
    at_once, environments = _plan(sources, workers, side_by_side)

    progress = _Progress(list(sources.values()))
    runs = {}
    for path in environments:
        values = {name: value for name, value in parameters.items() if name in declared[path]}
        notebook = parameterize_notebook(sources[path], values) if values else sources[path]
        runs[path] = _Run(notebook, path, out / "notebooks" / path.name, progress)
    with progress.bar, ThreadPoolExecutor(at_once) as pool:
        try:
            futures = {path: pool.submit(runs[path].finish, environments[path]) for path in runs}
            failures = {path: futures[path].result() for path in notebooks}
        except BaseException:  # such as Ctrl-C, which does not reach the kernels
            progress.stopped = True
            for run in runs.values():
                run.interrupt()
            raise
    return {path: failure for path, failure in failures.items() if failure}


def _plan(
    notebooks: dict[Path, nbformat.NotebookNode], workers: Workers, side_by_side: bool
) -> tuple[int, dict[Path, dict[str, str]]]:
    """Return how many notebooks run at once, and their environment variables in starting order.

    Side by side, the longest starts first, and each gets cores in proportion to its time.
    """
    shared = {"CBMLIB_JOBS": str(workers.jobs or ""), "CBMLIB_SCHEDULER": workers.scheduler or ""}
    if not side_by_side:
        return 1, dict.fromkeys(notebooks, shared)
    cores = workers.jobs or min(cpu_count(), MAX_DEFAULT_JOBS)
    seconds = {
        path: notebook.metadata.get("cbmlib", {}).get("quick_seconds", DEFAULT_QUICK_SECONDS)
        for path, notebook in notebooks.items()
    }
    environments = {}
    for path in sorted(seconds, key=lambda path: -seconds[path]):
        jobs = str(math.ceil(cores * seconds[path] / sum(seconds.values())))
        environments[path] = shared | {"CBMLIB_JOBS": jobs, "OMP_NUM_THREADS": jobs}
    return cores, environments


class _Progress:
    """A line as each notebook starts and ends. A terminal also gets one bar for all of them."""

    def __init__(self, notebooks: Sequence[nbformat.NotebookNode]) -> None:
        cells = sum(cell.cell_type == "code" for notebook in notebooks for cell in notebook.cells)
        form = "{percentage:3.0f}%|{bar:12}| {elapsed}{postfix}"
        self.bar = tqdm(total=cells, bar_format=form, disable=None, leave=False, dynamic_ncols=True)
        self.stopped = False  # what comes after Ctrl-C is the noise of shutting down
        self._activities: dict[str, str] = {}  # by running notebook
        self._ended = 0
        self._total = len(notebooks)
        self._lock = threading.Lock()

    def say(self, line: str) -> None:
        """Print a line on standard error, above the bar."""
        if not self.stopped:
            tqdm.write(line, sys.stderr)

    def now(self, name: str, activity: str = "") -> None:
        """Show beside the bar what a notebook is doing. Without a bar, say once that it started."""
        with self._lock:
            if name not in self._activities and self.bar.disable:
                self.say(f"        {name} started")
            self._activities[name] = f"{name.split('_')[0]} {activity}".strip()
            self.bar.set_postfix_str("; ".join(self._activities.values()))

    def end(self, name: str, outcome: str) -> None:
        """Say how a notebook ended, and how many have."""
        with self._lock:
            del self._activities[name]
            self._ended += 1
            count = f"[{self._ended}/{self._total}]"
            self.say(f"{count:7} {name} {outcome}")


class _Run(NotebookClient):
    """One notebook's run. It reports each cell, its grids' progress and its warnings."""

    def __init__(
        self, notebook: nbformat.NotebookNode, source: Path, target: Path, progress: _Progress
    ) -> None:
        # An installed python3 kernel may be another environment's. With none, Jupyter takes ours.
        self._kernel = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
        super().__init__(notebook, self._kernel, extra_arguments=["--log-level=CRITICAL"])
        self._source = source
        self._target = target
        self._name = target.stem
        self._progress = progress
        self.on_cell_execute = self._before_cell

    def finish(self, environment: dict[str, str]) -> str:
        """Run and save the notebook, and return what went wrong, if anything."""
        if self._progress.stopped:
            return ""
        start = time.monotonic()
        self._progress.now(self._name)
        failure = ""
        try:
            self.execute(env=os.environ | environment, cleanup_kc=True)
        except CellExecutionError as error:
            cause = "" if error.ename == "CbmlibError" else f"{error.ename}: "
            where = f"(The traceback is in {self._target}.)"
            failure = f"{self._name} failed. {cause}{error.evalue}\n{where}"
        except DeadKernelError:
            failure = (
                f"The kernel died in {self._name}, perhaps out of memory. Run the command again: "
                "finished runs are cached."
            )
        saved = self._save()
        if saved != self._target:
            notice = f"{self._target} was edited during the run, so the run's notebook is {saved}."
            failure = f"{failure}\n{notice}".strip()
        outcome = "FAILED after" if failure else "done in"
        self._progress.end(self._name, f"{outcome} {time.monotonic() - start:.0f} s")
        return failure

    def _save(self) -> Path:
        """Write the notebook to its target, or beside it if that was edited, and return where."""
        path = self._target
        if not notebook_edits.is_replaceable(path, self._source):
            path = path.with_stem(f"{path.stem}-{uuid.uuid4().hex[:8]}")
        notebook_edits.stamp(self.nb)
        with atomic_path(path) as scratch:
            nbformat.write(self.nb, scratch)
        return path

    def interrupt(self) -> None:
        """Send Ctrl-C to the kernel."""
        with suppress(RuntimeError):  # it has not started, or has ended
            run_sync(self._kernel.signal_kernel)(signal.SIGINT)

    def output(self, outs: list[Any], msg: dict[str, Any], *more: Any) -> Any:
        """Pass on what a cell writes to standard error. nbclient calls this for each output."""
        if msg["content"].get("name") == "stderr":
            for line in filter(str.strip, msg["content"]["text"].splitlines()):
                if bar := re.fullmatch(PROGRESS_BAR, line):
                    self._progress.now(self._name, f"{bar['title']} {bar['count']}")
                else:
                    self._progress.say(line)
        return super().output(outs, msg, *more)

    def _before_cell(self, cell: nbformat.NotebookNode, **_: Any) -> None:
        """Stop if Ctrl-C was pressed, and otherwise move the bar on by one cell."""
        if self._progress.stopped:  # between two cells, a kernel ignores an interrupt
            raise CbmlibError("Stopped.")
        self._progress.now(self._name)
        if "injected-parameters" not in cell.metadata.get("tags", []):
            self._progress.bar.update()


def _study_with(parameters: dict[str, Any], workers: Workers) -> Study:
    """Return a study such as the notebooks will make. A bad parameter fails here, and not there."""
    caps = {name: parameters[name] for name in SCALE_PARAMETERS if name in parameters}
    options = {name: parameters[name] for name in STUDY_PARAMETERS if name in parameters}
    scale = scale_of(parameters.get("scale"), **caps)
    scale_of(scale.name, weights=parameters.get("resnet18_weights"))  # checks that file too
    return Study("", scale=scale, jobs=workers.jobs, scheduler=workers.scheduler, **options)


def _check_ahead(
    notebooks: dict[Path, nbformat.NotebookNode],
    study: Study,
    xray_source: str | None,
    workers: Workers,
) -> None:
    """Fail now on what would stop a later notebook, hours into the run."""
    for name in tables.COLUMNS:
        tables.read_table(study.out, name)  # refuses a file that could not be updated
    for path, notebook in notebooks.items():
        _require_named_as_its_file(path, notebook)
    _require_data(notebooks, study.scale, xray_source)
    require_writable_cache()
    if workers.scheduler:
        with connected(workers.scheduler):
            pass


def _require_named_as_its_file(path: Path, notebook: nbformat.NotebookNode) -> None:
    """Stop if the notebook's study bears another notebook's name, as in a fresh copy."""
    code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    study = re.search(NAMED_STUDY, code)
    if study and study["name"] != path.stem:
        raise CbmlibError(
            f"{path.name} calls its study {study['name']!r}, and would replace that notebook's "
            f"results. Change the name in {study['kind']}(...) to {path.stem!r}."
        )


def _require_data(
    notebooks: dict[Path, nbformat.NotebookNode], scale: Scale, xray_source: str | None
) -> None:
    """Stop if the scale needs the files of a dataset that a notebook lists in its metadata."""
    missing: dict[str, str] = {}  # how to get each
    ready = []
    for path, notebook in notebooks.items():
        listed = notebook.metadata.get("cbmlib", {}).get("data", [])
        datasets = [scale.xrays(xray_source) if name == "xray" else name for name in listed]
        absent = [source for name in datasets for source in scale.absent(name)]
        missing |= {source: SOURCES[source].how_to_get for source in absent}
        if not absent:
            ready.append(path.stem.split("_")[0])
    if missing:
        raise CbmlibError(
            f"The {scale.name} scale needs data that is not in {data_folder()}:\n"
            + "".join(f"  {source}: {how}\n" for source, how in missing.items())
            + "CBMLIB_DATA names another folder. If make installed cbmlib, it is in .venv/bin."
            + (f" These notebooks can run now: {' '.join(ready)}." if ready else "")
        )


def _read(path: Path) -> nbformat.NotebookNode:
    """Open a notebook as papermill needs it, or say that the file is damaged."""
    try:
        return load_notebook_node(str(path))
    except (ValueError, nbformat.ValidationError) as error:
        raise CbmlibError(f"{path} is not a valid notebook. Restore it from git.") from error
