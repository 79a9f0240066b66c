"""`report.html`: one file, with nothing to fetch."""

from base64 import b64encode
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from circuitmatch.plots import shares
from circuitmatch.records.report import Report
from circuitmatch.report import explaining, lengths, text, viewer
from circuitmatch.sites import counted

_MOST_ROWS = 600


def render_page(report: Report, pictures: dict[str, bytes]) -> str:
    """Return the page as HTML. `pictures` are the figures as PNG, by name."""
    encoded = {name: b64encode(data).decode() for name, data in pictures.items()}
    return _templates().get_template("page.html.jinja").render(r=report, pictures=encoded)


def render_summary(report: Report) -> str:
    """Return the page's first screen alone, for notebooks."""
    return _templates().get_template("summary.html.jinja").render(r=report)


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("circuitmatch.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"text": text, "explaining": explaining, "lengths": lengths}
    environment.globals |= {"shares": shares, "viewer": viewer, "most": _MOST_ROWS}
    environment.filters |= {"number": text.number, "span": text.span, "sites": counted}
    return environment
