"""A report as one page that needs nothing else."""

from collections.abc import Iterable

from jinja2 import Environment, PackageLoader, StrictUndefined

from simulators.report.blocks import Block
from simulators.report.charts import svg

templates = Environment(
    loader=PackageLoader("simulators.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
templates.globals.update(svg=svg, kind=lambda block: type(block).__name__)


def html(title: str, blocks: Iterable[Block]) -> str:
    return templates.get_template("page.html").render(title=title, blocks=blocks)
