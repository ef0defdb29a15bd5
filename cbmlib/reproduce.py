"""Running the notebooks through papermill, with this interpreter's kernel.

papermill runs a notebook with other values for the variables in its cell tagged `parameters`. One
of those is the scale, which says how much the notebook trains and on which data. A notebook trains
through a `Study`, which writes its results under its own name. `Workers` says where: in `jobs`
local processes, or on the cluster of a Dask `scheduler`. A kernel learns those two from the
environment variables CBMLIB_JOBS and CBMLIB_SCHEDULER.
"""

import math
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import nbformat
import papermill
from joblib import cpu_count
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from nbclient.util import run_sync

from cbmlib import notebook_edits
from cbmlib.data.catalog import SOURCES
from cbmlib.device import describe_choice
from cbmlib.environment import data_folder, require_writable_cache
from cbmlib.errors import CbmlibError, require_known
from cbmlib.report import tables
from cbmlib.scales import Scale, scale_of
from cbmlib.study import Study
from cbmlib.study.cluster import connected
from cbmlib.study.workers import MAX_DEFAULT_JOBS, Workers

NAMED_STUDY = r"""(?P<kind>Study|Scorecard)\(\s*["'](?P<name>[^"']+)"""
DEFAULT_QUICK_SECONDS = 15  # for a notebook whose metadata does not say how long it takes
SCALE_PARAMETERS = ("max_steps", "max_rows", "image_size", "weights")
EXPECTED_ERRORS = ("CbmlibError", "NotRecorded", "RunsFailed")  # their messages say it all
Notebooks = dict[Path, nbformat.NotebookNode]


def run_notebooks(
    paths: Sequence[Path],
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
    notebooks = {path: read_notebook(path) for path in paths}
    workers = Workers.chosen(jobs, scheduler)
    scale, device = _check_ahead(notebooks, parameters, out, workers)
    if not (workers.scheduler or scale.is_recorded):  # a cluster's workers choose for themselves
        _say(describe_choice(parameters["device"]))

    # A quick grid is over before a pool of workers has started, so the notebooks share the cores.
    is_brief = scale.name in ("recorded", "quick") and device == "cpu" and not workers.scheduler
    side_by_side = is_brief and len(paths) > 1
    cores = workers.jobs or min(cpu_count(), MAX_DEFAULT_JOBS)
    variables = _sharing(notebooks, cores) if side_by_side else _in_turn(notebooks, workers)
    runs = [
        NotebookRun(path, out, parameters, os.environ | variables[path], quiet=side_by_side)
        for path in variables
    ]

    with ThreadPoolExecutor(cores if side_by_side else 1) as pool:
        try:
            failures = dict(zip(variables, pool.map(_run_and_report, runs), strict=True))
        except BaseException:  # such as Ctrl-C, which does not reach the kernels
            for run in runs:
                run.stop()
            raise
    return {path: failures[path] for path in paths if failures[path]}


def _run_and_report(run: "NotebookRun") -> str:
    """Print a line as the run starts and as it ends, and return what went wrong, if anything."""
    if run.is_stopped:
        return ""
    start = time.monotonic()
    _say(f"{run.path.stem} started")
    failure = run.execute()
    outcome = "FAILED after" if failure else "done in"
    if not run.is_stopped:
        _say(f"{run.path.stem} {outcome} {time.monotonic() - start:.0f} s")
    return failure


class NotebookRun:
    """One call of papermill, in a kernel that has these environment variables.

    The notebook gets those of `parameters` that it declares, and is saved in `out`/notebooks.
    Its progress bars and warnings go to standard error, unless the run is `quiet`.
    """

    def __init__(
        self,
        path: Path,
        out: Path,
        parameters: dict[str, Any],
        environment: Mapping[str, str],
        quiet: bool = False,
    ) -> None:
        self.path = path
        self.target = out / "notebooks" / path.name
        declared = _parameters_of(path)
        self.parameters = {name: parameters[name] for name in parameters if name in declared}
        self.environment = environment
        self.quiet = quiet
        self.is_stopped = False
        self._kernel: AsyncKernelManager | None = None

    def execute(self) -> str:
        """Run and save the notebook, and return what went wrong, if anything."""
        failure = ""
        with tempfile.TemporaryDirectory() as folder:
            executed = Path(folder, self.path.name)
            try:
                papermill.execute_notebook(
                    _for_papermill(self.path),
                    _for_papermill(executed),
                    self.parameters,
                    kernel_name="python3",
                    kernel_manager_class=self._own_kernel(),
                    extra_arguments=["--log-level=CRITICAL"],
                    on_cell_execute=self._require_not_stopped,
                    request_save_on_cell_execute=False,
                    progress_bar=False,
                    stderr_file=None if self.quiet else sys.stderr,
                )
            except papermill.PapermillExecutionError as error:
                cause = "" if error.ename in EXPECTED_ERRORS else f"{error.ename}: "
                where = f"(The traceback is in {self.target}.)"
                failure = f"{self.path.stem} failed. {cause}{error.evalue}\n{where}"
            except DeadKernelError:
                return (
                    f"The kernel died in {self.path.stem}, perhaps out of memory. Run the command "
                    "again: finished runs are cached."
                )
            saved = notebook_edits.save_run(read_notebook(executed), self.target, self.path)
        if saved != self.target:
            failure += f"\n{self.target} was edited meanwhile, so the run's notebook is {saved}."
        return failure.strip()

    def stop(self) -> None:
        """Send Ctrl-C to the kernel, and run no further cell."""
        self.is_stopped = True
        if self._kernel:
            with suppress(RuntimeError):  # it is still starting, or has ended
                run_sync(self._kernel.signal_kernel)(signal.SIGINT)

    def _own_kernel(self) -> type[AsyncKernelManager]:
        """Return a manager that starts this interpreter's kernel, with the run's variables.

        The manager stores itself as `_kernel`, through which `stop` can interrupt the run.
        """
        run = self

        class OwnKernel(AsyncKernelManager):
            async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
                # An installed python3 may be another environment's. With none, Jupyter takes ours.
                self.kernel_spec_manager = KernelSpecManager(kernel_dirs=[])
                run._kernel = self
                await super().start_kernel(env=dict(run.environment), **options)

        return OwnKernel

    def _require_not_stopped(self, **_: Any) -> None:
        """Stop before the next cell. Between two cells, a kernel ignores Ctrl-C.

        It is papermill's hook before each cell, and `is_stopped` is set by `stop` from another
        thread.
        """
        if self.is_stopped:
            raise CbmlibError("Stopped.")


def _in_turn(notebooks: Notebooks, workers: Workers) -> dict[Path, dict[str, str]]:
    """Return environment variables that give each notebook all of the workers.

    This is for notebooks that run one after another. An empty value leaves the choice open.
    """
    jobs = str(workers.jobs or "")
    variables = {"CBMLIB_JOBS": jobs, "CBMLIB_SCHEDULER": workers.scheduler or ""}
    return dict.fromkeys(notebooks, variables)


def _sharing(notebooks: Notebooks, cores: int) -> dict[Path, dict[str, str]]:
    """Return variables that give each notebook cores in proportion to its time, longest first.

    This is for notebooks that run side by side. The time is that of a quick run, which a notebook
    states in its metadata. The notebooks are started in the order of the result.
    """
    seconds = {
        path: notebook.metadata.get("cbmlib", {}).get("quick_seconds", DEFAULT_QUICK_SECONDS)
        for path, notebook in notebooks.items()
    }
    variables = {}
    for path in sorted(seconds, key=lambda path: -seconds[path]):
        jobs = str(math.ceil(cores * seconds[path] / sum(seconds.values())))
        variables[path] = {"CBMLIB_JOBS": jobs, "OMP_NUM_THREADS": jobs, "CBMLIB_SCHEDULER": ""}
    return variables


def _check_ahead(
    notebooks: Notebooks, parameters: dict[str, Any], out: Path, workers: Workers
) -> tuple[Scale, str]:
    """Fail now on what would stop a later notebook. Return the scale and the kind of device.

    Most calls here are made only for the errors that they raise: of a parameter that no notebook
    declares, a bad scale or device, a table of results in `out` that cannot be read, missing data,
    a cache that cannot be written, a cluster that does not answer, or an edited notebook in `out`
    that the run would replace. The kind of device is a name such as "cpu" or "cuda".
    """
    declared = dict.fromkeys(name for path in notebooks for name in _parameters_of(path))
    for name in parameters:  # papermill itself would only warn
        require_known("parameter", name, declared)
    caps = {name: parameters[name] for name in SCALE_PARAMETERS if name in parameters}
    scale = scale_of(parameters["scale"], **caps)
    scale_of(scale.name, weights=parameters.get("resnet18_weights"))  # checks that file too
    # Any study checks the device and the output folder.
    study = Study(
        "",
        scale="quick",
        device=parameters["device"],
        out=out,
        jobs=workers.jobs,
        scheduler=workers.scheduler,
    )

    for name in tables.COLUMNS:
        tables.read_table(out, name)  # refuses a file that could not be updated
    for path, notebook in notebooks.items():
        _require_named_as_its_file(path, notebook)
    _require_data(notebooks, scale, parameters)
    require_writable_cache()
    if workers.scheduler:
        with connected(workers.scheduler):
            pass
    notebook_edits.require_replaceable(list(notebooks), out / "notebooks")
    return scale, study.device.type


def _require_named_as_its_file(path: Path, notebook: nbformat.NotebookNode) -> None:
    """Stop if the notebook's study bears another notebook's name, as in a fresh copy."""
    code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    study = re.search(NAMED_STUDY, code)
    if study and study["name"] != path.stem:
        raise CbmlibError(
            f"{path.name} calls its study {study['name']!r}, and would replace that notebook's "
            f"results. Change the name in {study['kind']}(...) to {path.stem!r}."
        )


def _require_data(notebooks: Notebooks, scale: Scale, parameters: dict[str, Any]) -> None:
    """Stop if the scale needs the files of a dataset that a notebook lists in its metadata.

    `scale.absent` lists the sources of a dataset that are needed and not on disk. The error says
    how to get each, and names the notebooks that lack nothing by the numbers that start their
    files' names.
    """
    missing: dict[str, str] = {}  # how to get each
    ready = []
    for path, notebook in notebooks.items():
        datasets = _datasets_of(notebook, scale, parameters)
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


def _datasets_of(
    notebook: nbformat.NotebookNode, scale: Scale, parameters: dict[str, Any]
) -> list[str]:
    """Return the datasets that the notebook's metadata lists for this run.

    The metadata's entry "data", under "cbmlib", is one list, or a dict with a list for each scale's
    name. A key such as "source=nih" holds the list for a run with that parameter, and comes before
    the scale's.
    """
    listed = notebook.metadata.get("cbmlib", {}).get("data", [])
    if isinstance(listed, list):
        return listed
    keys = [*(f"{name}={value}" for name, value in parameters.items()), scale.name]
    return next((listed[key] for key in keys if key in listed), [])


def read_notebook(path: Path) -> nbformat.NotebookNode:
    """Open a notebook, or say that the file is damaged."""
    try:
        return nbformat.read(path, as_version=4)
    except (ValueError, nbformat.ValidationError) as error:
        raise CbmlibError(f"{path} is not a valid notebook. Restore it from git.") from error


def _parameters_of(path: Path) -> list[str]:
    """Return the names that the notebook's cell tagged `parameters` sets."""
    return list(papermill.inspect_notebook(_for_papermill(path)))


def _for_papermill(path: Path) -> str:
    """Return the path with its braces doubled, since papermill takes it for a format string."""
    return str(path).replace("{", "{{").replace("}", "}}")


def _say(line: str) -> None:
    """Write a line to standard error in one piece, so that no other thread's cuts into it."""
    sys.stderr.write(f"{line}\n")
