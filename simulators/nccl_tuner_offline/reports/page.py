"""A report as one page that needs nothing else."""

from collections.abc import Iterable

from jinja2 import Environment, PackageLoader, StrictUndefined

from nccl_tuner_offline.reports.blocks import Block
from nccl_tuner_offline.reports.charts import svg

templates = Environment(
    loader=PackageLoader("nccl_tuner_offline.reports"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
templates.globals.update(svg=svg, kind=lambda block: type(block).__name__)


def html(title: str, blocks: Iterable[Block]) -> str:
    return templates.get_template("page.html").render(title=title, blocks=blocks)
