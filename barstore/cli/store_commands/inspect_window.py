"""Print and draw one window, for `inspect --window`."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from barstore.cli.summary import BLANK, Facts, Line
from barstore.formatting import counted
from barstore.store.format.schema import StoredSettings

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_CHARTS = 40


def window_lines(facts: Facts, settings: StoredSettings) -> Iterator[Line]:
    """Yield the lines on a window's decision, split and labels."""
    decision = f"{facts['instrument']} at {facts['time']}, on the trading day {facts['date']}"
    yield "window", f"number {facts['window']:,}: {decision}"
    why = ": its label ends in a later split, or in the embargo" * (facts["split"] == "purged")
    yield "split", facts["split"] + why
    bars = counted(len(facts["values"]), "bar")
    bars += f", after {counted(facts['padding'], 'row')} of padding" * bool(facts["padding"])
    if facts["filled"] is not None:
        count = sum(map(sum, facts["filled"]))
        filled = f"{counted(count, 'value')} filled by --missing {settings.missing}, marked with *"
        bars += f"; {filled if count else 'no value was filled'}"
    yield "bars", bars
    for label in facts["labels"]:
        style = ".6g" if settings.labels else "+.4%"
        value = "none" if label["label"] is None else format(label["label"], style)
        yield "label", f"{value} ({settings.describe_label(label['horizon'])})"
        for side in ("entry", "exit") if label["entry_time"] else ():
            yield side, f"{label[f'{side}_price']:.10g}, in the bar of {label[f'{side}_time']}"


def value_lines(facts: Facts) -> Iterator[Line]:
    """Yield a table with a row for each bar of a window, in the units of the sources."""
    values, times = facts["values"], facts["times"]
    filled = facts["filled"] or [[False] * len(facts["features"])] * len(values)
    table = [["time" if times else "bar", *(f"{name} " for name in facts["features"])]]
    for key, row, marks in zip(times or range(1 - len(values), 1), values, filled, strict=True):
        cells = (  # a value from the store has the precision of a float32
            f"{x:.6g}*" if is_filled else f"{x:.{10 if times else 6}g} "
            for x, is_filled in zip(row, marks, strict=True)
        )
        table.append([str(key), *cells])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    yield BLANK
    yield from (("", " ".join(map(str.rjust, row, widths)).rstrip()) for row in table)


def write_window_report(out: Path, facts: Facts, settings: StoredSettings) -> None:
    """Write a page with a chart of each feature of a window."""
    from barstore.html_page import BLUE, ORANGE, chart, write_page

    def draw(column: int, axes: "Axes") -> None:
        values = [row[column] for row in facts["values"]]
        bars = range(1 - len(values), 1)
        axes.plot(bars, values, color=BLUE, linewidth=1, marker="." * (len(values) < 20))
        if filled := [n for n, row in enumerate(facts["filled"] or ()) if row[column]]:
            points = [bars[n] for n in filled], [values[n] for n in filled]
            axes.plot(*points, "x", color=ORANGE, label="filled")
            axes.legend()
        axes.set_xlabel("bars before the decision")
        axes.locator_params("x", integer=True)

    names = facts["features"][:_MAX_CHARTS]
    charts = (chart(name, partial(draw, column)) for column, name in enumerate(names))
    title = f"The window of {facts['instrument']} at {facts['time']}"
    write_page(out, title, facts["warnings"], window_lines(facts, settings), charts)
