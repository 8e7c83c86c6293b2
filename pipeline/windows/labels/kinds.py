"""Choose the class that computes a kind of label.

To add a kind, subclass `Labeller`, list the class in `_LABELLERS`, and give its name, columns and
description in store/format/label_kinds.py.
"""

from barstore.pipeline.settings.build_options import WindowSpec
from barstore.pipeline.windows.labels.bar_labels import CloseLabeller, NextBarLabeller
from barstore.pipeline.windows.labels.day_labels import NextOpenLabeller, VwapLabeller
from barstore.pipeline.windows.labels.labeller import Labeller
from barstore.pipeline.windows.labels.table_labels import TableLabeller

_LABELLERS = {
    "close": CloseLabeller,
    "next-bar": NextBarLabeller,
    "next-open": NextOpenLabeller,
    "vwap": VwapLabeller,
}


def labeller_class(window: WindowSpec) -> type[Labeller]:
    """Return the class that computes the labels of these settings."""
    return TableLabeller if window.labels else _LABELLERS[window.label]
