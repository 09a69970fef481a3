"""A report as one HTML page that loads nothing and runs nothing."""

from importlib.resources import files

import jinja2
from markupsafe import Markup

from hbmtop import __version__
from hbmtop.base.text import inert
from hbmtop.outputs.report.content import Report
from hbmtop.outputs.report.plots import svg


def render_page(report: Report) -> str:
    folder = files("hbmtop.outputs.report")
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else inert(str(value)),
    )
    return environment.from_string((folder / "page.html").read_text("utf-8")).render(
        report=report,
        version=__version__,
        style=Markup((folder / "page.css").read_text("utf-8")),
        draw=lambda chart: Markup(svg(chart)),  # matplotlib escapes the text in it
    )
