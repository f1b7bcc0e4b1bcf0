"""Render Jinja templates to self-contained HTML, and embed pages in notebooks.

No page loads an external resource or runs any script other than `page.js`.
"""

import html
from base64 import b64encode
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from raysuite.report.findings import (
    METHOD_NAMES,
    describe_baseline_check,
    describe_inputs,
    describe_word_changes,
)
from raysuite.report.heat_maps import build_shaded_segments, summarize_evidence

REPORT_FILE = "report.html"
_HEAD_NAMES = {"spc": "BERT-SPC", "rgat": "R-GAT"}

# Without this base URL, links inside the iframe would resolve to the notebook's URL.
_IFRAME_HEAD = '<head><base href="about:srcdoc">'


def format_head_name(head: str) -> str:
    """Return the display name of a `model.head` value, such as BERT-SPC for spc."""
    return _HEAD_NAMES.get(head, head.upper())


def _format_points(value: float | None) -> str:
    """Format a fraction as signed percentage points, or None as a dash."""
    # Adding 0 turns -0.0 into 0.0.
    return "–" if value is None else f"{round(100 * value, 1) + 0:+.1f}"


def render_template(template: str, **context: Any) -> str:
    """Render the packaged `template` with HTML escaping. An undefined variable is an error."""
    environment = Environment(
        loader=PackageLoader("raysuite.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    environment.filters |= {
        "format_percent": lambda value: "–" if value is None else f"{value:.1%}",
        "format_count": lambda value: f"{value:,.0f}",
        "format_points": _format_points,
        "compute_digest": lambda text: b64encode(sha256(text.encode()).digest()).decode(),
        "summarize_evidence": summarize_evidence,
        "build_shaded_segments": build_shaded_segments,
        "describe_baseline_check": describe_baseline_check,
    }
    environment.globals |= {
        "describe_inputs": describe_inputs,
        "describe_word_changes": describe_word_changes,
    }
    return environment.get_template(template).render(context, method_names=METHOD_NAMES)


@dataclass(frozen=True)
class NotebookPage:
    """An HTML page that notebooks display in a sandboxed iframe, which isolates it from them."""

    page: str = field(repr=False)

    def _repr_html_(self) -> str:
        """Return the iframe element that IPython displays."""
        escaped_page = html.escape(self.page.replace("<head>", _IFRAME_HEAD, 1))
        return (
            '<iframe title="raysuite" sandbox="allow-scripts allow-downloads" '
            f'srcdoc="{escaped_page}" style="width: 100%; height: 800px; border: 0"></iframe>'
        )
