"""The audit as one HTML file. Users' names are escaped, and plots are inert images."""

import base64
import io
import warnings
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from jinja2 import Environment, PackageLoader

from cbmlib import __version__
from cbmlib.auditing.plots import PLOTS
from cbmlib.auditing.result import Audit
from cbmlib.auditing.sections import Section, scope, sections
from cbmlib.folders import atomic_path


def write_page(
    path: Path,
    title: str,
    audit: Audit | None,
    notes: Sequence[str] = (),
    first: Sequence[Section] = (),
) -> None:
    """`notes` and the sections `first` come before the audit's own. Without one, they say why."""
    own = sections(audit) if audit else []
    template = Environment(loader=PackageLoader(__package__, ""), autoescape=True, trim_blocks=True)
    text = template.get_template("page.html").render(
        title=title,
        audit=audit,
        scope=scope(audit) if audit else "",
        notes=[*notes, *(audit.notes if audit else ())],
        sections=[*first, *own],
        plots={s.key: _image(audit, s.key) for s in own if audit and s.key in PLOTS},
        version=__version__,
    )
    with atomic_path(path) as scratch:
        scratch.write_text(text, "utf-8", errors="replace")


def _image(audit: Audit, key: str) -> str:
    buffer = io.BytesIO()
    # The browser sets the text, in its own fonts: Matplotlib's lacks most scripts.
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "text.usetex": False}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        PLOTS[key](audit).savefig(buffer, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
