"""Draws a chart."""

import io
import threading
from itertools import cycle

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, Locator, LogLocator, MaxNLocator, NullLocator

from nccl_tuner_offline.reports.blocks import Chart
from nccl_tuner_offline.units import size

_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "nccl-tuner", "text.parse_math": False, "font.size": 9}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))
_FIGURE_INCHES = (9, 3.8)
_PLOT_AREA = (0.085, 0.13, 0.67, 0.78)  # Left, bottom, width and height, as shares. The legend is to the right.
_DASHES = ("-", "--", ":")
_MOST_MARKED_POINTS = 39
_UNDER_OTHER_LINES = 1.9  # Matplotlib draws lines at 2.

_drawing = threading.Lock()  # Matplotlib's settings are the whole process's.


def svg(chart: Chart) -> str:
    """An element to put in a page. Its text is escaped."""
    output = io.StringIO()
    with _drawing, rc_context(_STYLE):  # type: ignore[arg-type]
        _figure(chart).savefig(output, format="svg", metadata=_NO_METADATA)
    document = output.getvalue()
    return document[document.index("<svg") :]


def _figure(chart: Chart) -> Figure:
    figure = Figure(figsize=_FIGURE_INCHES)
    axes = figure.add_axes(_PLOT_AREA, title=chart.title, xlabel=chart.x, ylabel=chart.y, yscale="log")
    _draw_lines(axes, chart)
    if chart.x == "size":
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: size(round(value))))
    axes.yaxis.set_major_locator(_y_ticks(*axes.get_ylim()))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_locator(NullLocator())
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False)
    return figure


def _draw_lines(axes: Axes, chart: Chart) -> None:
    for name, dashes in zip(chart.lines, cycle(_DASHES)):
        points = chart.lines[name]
        x = list(points)
        y = list(points.values())
        marker = "." if len(points) <= _MOST_MARKED_POINTS else ""
        if name == chart.bold:
            axes.plot(x, y, "-", label=name, marker=marker, linewidth=2.4, color="black", zorder=_UNDER_OTHER_LINES)
        else:
            axes.plot(x, y, dashes, label=name, marker=marker, linewidth=1.2)


def _y_ticks(low: float, high: float) -> Locator:
    """The narrower the range, the finer the ticks, so that a log scale always has a few."""
    if high > 100 * low:
        return LogLocator(subs=(1,))
    if high > 6 * low:
        return LogLocator(subs=(1, 2, 5))
    return MaxNLocator(6)
