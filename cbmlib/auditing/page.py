"""One HTML page that stands alone: plain answers first, then tables and plots.

Users' names are escaped, plots are inert images, and the page loads nothing else.
"""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jinja2 import Environment, PackageLoader

from cbmlib import __version__
from cbmlib.auditing.advice import steps_for
from cbmlib.auditing.answers import TONES, WHAT_TO_DO, Answer, answers_to
from cbmlib.auditing.findings import VERDICTS, Findings
from cbmlib.auditing.sections import (
    Section,
    audit_sections,
    explaining_sections,
    performance_sections,
    scope_of,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MISSING_GLYPH = "Glyph|Matplotlib currently does not support"  # how its warnings start


def render_page(
    title: str,
    audit: Findings | None,
    notes: Sequence[str] = (),
    first: Sequence[Section] = (),
    *,
    answers: Sequence[Answer] = (),
    conclusion: Sequence[tuple[str, str]] = (),
) -> bytes:
    """Return the page: an audit's answers and recalls, the sections `first`, its detail, and notes.

    A page without an audit opens with its own `answers`, or with a `conclusion`, which pairs a tone
    with each sentence.
    """
    sections = list(first)
    details: list[Section] = []
    of_audit: dict[str, Any] = {}
    if audit:
        answers = answers_to(audit)
        notes = [*notes, *audit.notes]
        if audit.performance:
            sections = [*performance_sections(audit.performance), *first]
        sections = [*explaining_sections(audit), *sections]
        details = list(audit_sections(audit))
        of_audit = {"scope": scope_of(audit), "shares": _shares(audit), "verdicts": VERDICTS}
    template = Environment(loader=PackageLoader(__package__, ""), autoescape=True, trim_blocks=True)
    text = template.get_template("page.html").render(
        title=title,
        audit=audit,
        answers=answers,
        steps=steps_for(audit) if audit else [],
        tones=TONES,
        what_to_do=WHAT_TO_DO,
        conclusion=conclusion,
        sections=sections,
        details=details,
        plots={part.title: _as_urls(part.plot) for part in sections + details if part.plot},
        notes=notes,
        version=__version__,
        **of_audit,
    )
    return text.encode("utf-8", errors="replace")


def _shares(audit: Findings) -> dict[str, float]:
    """Split the label's entropy H(y) into what the concepts give, a found leak, and the rest.

    The page draws these nats as one bar. They are clipped, so that none is negative and they add up
    to H(y). The *ceiling* is what the concepts leave. An inconclusive audit gets no bar.
    """
    if not audit.conclusive:
        return {}
    ceiling = float(np.clip(audit.ceiling.estimate, 0, audit.label_entropy))
    leak = ceiling * audit.leaked_share
    return {"concepts": audit.label_entropy - ceiling, "leak": leak, "left": ceiling - leak}


def _as_urls(plot: Callable[[], Figure]) -> dict[str, str]:
    """Draw a plot, and return it as an "svg" and a "pdf" data URL that are the same in every run.

    Matplotlib's font lacks some scripts, such as Chinese. The browser sets an SVG's text in its own
    fonts, but a PDF would show empty boxes, so such a plot gets none.
    """
    import matplotlib

    # A fixed salt for the SVG's ids, and no date, keep the bytes the same.
    settings: Any = {
        "svg.fonttype": "none",
        "svg.hashsalt": "",
        "pdf.fonttype": 42,
        "text.usetex": False,
    }
    with matplotlib.rc_context(settings), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", MISSING_GLYPH)
        figure = plot()
        urls = {"svg": _as_url(figure, "svg", "image/svg+xml", undated="Date")}
        if not any(str(warning.message).startswith("Glyph") for warning in caught):
            figure.set_layout_engine("none")  # it is laid out already, which is the slow part
            urls["pdf"] = _as_url(figure, "pdf", "application/pdf", undated="CreationDate")
    return urls


def _as_url(figure: Figure, form: str, media_type: str, undated: str) -> str:
    """Return the figure as a data URL. `undated` names the format's field for the date."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=form, metadata={undated: None})
    return f"data:{media_type};base64,{base64.b64encode(buffer.getvalue()).decode()}"
