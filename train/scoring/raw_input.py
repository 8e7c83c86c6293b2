"""Score raw bars: make the windows of the main input and of each context, and match them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from barstore.errors import InputError
from barstore.machine import release_free_memory
from barstore.store.base.units import DAY, Ints
from barstore.train.artifacts.saved_run import SavedRun
from barstore.train.dataset.batch import MAIN, Batch, Windows
from barstore.train.dataset.contexts import Timeline, latest_windows
from barstore.train.scoring.batch_scorer import Scores

if TYPE_CHECKING:
    from barstore.pipeline.predict_input_windows import RawWindows, WindowArrays

ScoreColumns = tuple[NDArray[np.datetime64], pa.Array, Scores]
"""Some rows of the result: their dates, instruments and scores."""

_MAIN_ONLY = ("start", "resample", "bar_length", "sql")
"""Options that a context takes from the run alone. Its window may be of a day before --start."""
_TABLE_OPTIONS = ("join", "join_age", "universe")
"""Options that apply only to the inputs that were built with them, if any was."""


class RawInput:
    """Raw bars, read once with the settings of each store that a run was trained on.

    `given` are the user's options for reading. `sources` has the bars of any context that is not
    made from `source`.
    """

    def __init__(
        self,
        source: Any,
        sources: Mapping[str, Any],
        saved: SavedRun,
        given: Mapping[str, Any],
        scratch: Path,
        stack: ExitStack,
    ) -> None:
        from barstore.pipeline.predict_input import RawBars

        count = {"train_windows": saved.manifest["training"].get("train_windows")}
        records = {MAIN: saved.manifest["store"] | count, **saved.contexts}

        def read(name: str) -> RawBars:
            unused = set(() if name == MAIN else _MAIN_ONLY)
            for option in _TABLE_OPTIONS:
                users = [each for each in records if records[each]["settings"].get(option)]
                unused |= {option} if users and name not in users else set()
            options = {option: given[option] for option in given.keys() - unused}
            return RawBars(sources.get(name, source), records[name], options, scratch, stack)

        self.bars, self.contexts = read(MAIN), {name: read(name) for name in saved.contexts}
        self._saved, self.without_context = saved, 0

    @property
    def warnings(self) -> list[str]:
        """The warnings of reading all inputs, each once."""
        every = (self.bars, *self.contexts.values())
        return [*dict.fromkeys(message for bars in every for message in bars.warnings)]

    def scored(
        self, score: Callable[[Iterator[Batch]], Iterator[Scores]], batch_size: int
    ) -> Iterator[ScoreColumns]:
        """Pass all samples through `score`, and yield the scores in parts, in a store's order."""
        with ExitStack() as stack:
            main = stack.enter_context(self.bars.opened())
            contexts = {n: stack.enter_context(bars.opened()) for n, bars in self.contexts.items()}
            matches = {name: self._match(main, name, other) for name, other in contexts.items()}
            file = main.workspace.scratch(np.float32)
            release_free_memory()  # what the scan freed, before the model allocates its own
            for part in score(_batches(main, contexts, matches, batch_size)):
                file.append(part.ravel())
            scores = file.mapped().reshape(-1, len(self._saved.horizons))
            names = pa.array(main.order.instruments, pa.string())
            for times, days, ids, positions in main.in_time_order():
                kept = np.ones(len(ids), np.bool_)
                for found in matches.values():
                    kept &= found[positions] >= 0
                self.without_context += len(kept) - int(kept.sum())
                dates = days * DAY if self._saved.store_settings.is_daily else times
                yield dates[kept].view("M8[us]"), names.take(ids[kept]), scores[positions[kept]]

    def _match(self, main: "RawWindows", name: str, context: "RawWindows") -> Ints:
        """Return the position of the context's window for each position of `main`, or -1."""
        own, positions = _timeline(main, self.bars.report)
        other, other_positions = _timeline(context, self.contexts[name].report)
        numbers = latest_windows(own, other, age := self._saved.inputs["with_age"])
        if (numbers < 0).all():
            raise InputError(
                f"no window has a window of the context {name!r} from the last {age} trading days; "
                "add earlier bars"
            )
        found = np.empty_like(positions)
        found[positions] = np.where(numbers < 0, -1, other_positions[numbers])
        return found


def _timeline(raw: "RawWindows", report: Mapping[str, Any]) -> tuple[Timeline, Ints]:
    """Return the timeline of all windows, and their positions."""
    times, days, ids, positions = map(np.concatenate, zip(*raw.in_time_order(), strict=True))
    market, names = raw.market, raw.order.instruments
    about = market.bars.calendar, market.columns.clock, report["bar_seconds"]
    return Timeline(times, days, ids, names, *about), positions


def _batches(
    main: "RawWindows", contexts: Mapping[str, "RawWindows"], matches: Mapping[str, Ints], size: int
) -> Iterator[Batch]:
    """Yield all windows of `main`. One that lacks a context gets any; its score is not used."""
    for number, arrays in enumerate(main.batches(size)):
        part = slice(number * size, (number + 1) * size)
        others = {name: _tensors(raw.at(matches[name][part])) for name, raw in contexts.items()}
        (x, mask), days = _tensors(arrays), torch.from_numpy(arrays.days)
        yield Batch(x, torch.empty(len(x)), mask, {"day": days}, others or None)


def _tensors(arrays: "WindowArrays") -> Windows:
    mask = None if arrays.mask is None else torch.from_numpy(arrays.mask)
    return Windows(torch.from_numpy(arrays.x), mask)
