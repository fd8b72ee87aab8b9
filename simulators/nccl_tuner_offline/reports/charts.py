"""Draws a chart."""

import io
import threading

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from nccl_tuner_offline.reports.blocks import Chart
from nccl_tuner_offline.units import size

_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "nccl-tuner", "text.parse_math": False, "font.size": 9}
_DASHES = ("-", "--", ":")
_drawing = threading.Lock()  # Matplotlib's settings are the whole process's.


def svg(chart: Chart) -> str:
    """An element to put in a page. Its text is escaped."""
    output = io.StringIO()
    with _drawing, rc_context(_STYLE):  # type: ignore[arg-type]
        _figure(chart).savefig(output, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "<svg" + output.getvalue().partition("<svg")[2]


def _figure(chart: Chart) -> Figure:
    figure = Figure(figsize=(9, 3.8))
    axes = figure.add_axes((0.085, 0.13, 0.67, 0.78), title=chart.title, xlabel=chart.x, ylabel=chart.y, yscale="log")
    for i, (name, points) in enumerate(chart.lines.items()):
        style = {"color": "black", "linewidth": 2.4, "zorder": 1.9} if name == chart.bold else {"linewidth": 1.2}
        marker = "." if len(points) < 40 else ""
        axes.plot(
            list(points),
            list(points.values()),
            "-" if name == chart.bold else _DASHES[i % 3],
            label=name,
            marker=marker,
            **style,
        )
    if chart.x == "size":
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: size(round(value))))
    low, high = axes.get_ylim()
    ticks = LogLocator(subs=(1,) if high > 100 * low else (1, 2, 5)) if high > 6 * low else MaxNLocator(6)
    axes.yaxis.set_major_locator(ticks)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_locator(NullLocator())
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False)
    return figure
