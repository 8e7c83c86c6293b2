"""`barstore.Scorer`: score bars as they arrive, with the numbers that `predict` gives."""

import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from barstore.errors import BarstoreWarning, SettingsError
from barstore.formatting import counted, listed
from barstore.options import StrPath, flag, merge_options, parsed, path
from barstore.store.base.units import DAY, Ints
from barstore.store.reader import Store, is_store
from barstore.train.artifacts.saved_run import RunModels, SavedRun, read_run
from barstore.train.artifacts.score_file import schema_of, score_columns
from barstore.train.dataset.batch import MAIN, Batch, Windows
from barstore.train.dataset.contexts import Timeline, latest_windows
from barstore.train.models.adapter import Model
from barstore.train.runtime.devices import explain_out_of_memory, within_cpu_quota
from barstore.train.runtime.distributed import SINGLE_RANK
from barstore.train.scoring.live_file import read_scorer, write_scorer
from barstore.train.scoring.raw_input import RawInput
from barstore.train.scoring.run_scorer import RunScorer
from barstore.train.settings.keywords import BatchOptions, PredictOptions
from barstore.train.settings.run_options import BatchSpec, PredictSpec

if TYPE_CHECKING:
    from barstore.pipeline.live.decide import FeedWindows
    from barstore.pipeline.live.feed import Feed
    from barstore.pipeline.live.live_tables import LiveTables
    from barstore.pipeline.settings.format_options import FormatSpec


class Scorer:
    """Scores bars as they arrive, with the features and the models of a run.

    `run` is as for `predict`; of a walk-forward, the latest period's models are used. `history` is
    earlier bars in any form that `build` accepts, of which only what later scores need is kept.
    `model` and the keywords are those of `predict`, apart from `start` and `end`. Call it from one
    thread at a time.
    """

    def __init__(
        self,
        run: StrPath,
        history: Any,
        *,
        model: Model | None = None,
        **settings: Unpack[PredictOptions],
    ) -> None:
        from barstore.pipeline.live.history import start_feed
        from barstore.pipeline.settings import build_options as build
        from barstore.pipeline.settings.format_options import FormatSpec

        groups = [PredictSpec, build.ReadSpec, FormatSpec, build.MarketSpec, build.Resources]
        given = merge_options(groups, settings, None)
        if ranges := [name for name in ("start", "end") if name in given]:
            raise SettingsError(f"a scorer takes all bars that it is given; drop {flag(ranges[0])}")
        sources = given.pop("context") if isinstance(given.get("context"), Mapping) else {}
        spec = PredictSpec.pick(given)
        models, sources = read_run(run, spec.weights).latest(), spec.context or sources
        saved, scratch = models.newest, Path(tempfile.gettempdir())
        _check_contexts(sources, saved.contexts)
        for source in (history, *sources.values()):
            if isinstance(source, Store) or is_store(source):
                raise SettingsError("a store does not hold the history; give the bars themselves")
        self._load_models(models, model, spec)
        self._feeds: dict[str, Feed] = {}
        self._own_sources = sorted(sources)
        records = {MAIN: saved.manifest["store"], **saved.contexts}
        reading = {name: value for name, value in given.items() if not hasattr(spec, name)}
        with ExitStack() as stack:
            raw = RawInput(history, sources, saved, reading, scratch, stack)
            for name, bars in {MAIN: raw.bars, **raw.contexts}.items():
                feed = start_feed(bars.plan, records[name], scratch, is_context=name != MAIN)
                self._feeds[name] = feed
        for message in [*raw.warnings, *_unfinished_contexts(saved, sources)]:
            warnings.warn(message, BarstoreWarning, stacklevel=2)

    def _load_models(self, models: RunModels, model: Model | None, spec: BatchSpec) -> None:
        self._models, self._batch_size = models, spec.batch_size
        self._device, settings = SINGLE_RANK.device(spec.device), models.newest.store_settings
        self.is_daily = settings.is_daily
        self._scorer = RunScorer(models, model, self._device, settings.layout.padded)

    def update(
        self,
        bars: Any,
        *,
        join: Any = None,
        universe: StrPath | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> pd.DataFrame:
        """Take in newer bars, and return the date, instrument and score of their decisions.

        All bars of one timestamp must come in one call. A repeated bar is passed over. An older or
        a changed one raises `InputError`, and the scorer stays as it was. `join` and `universe`
        replace side tables from these bars on. `context` has the new bars of each context that has
        a history of its own.
        """
        from barstore.pipeline.live.decide import FeedWindows

        if unknown := sorted((context or {}).keys() - {*self._own_sources}):
            raise SettingsError(
                f"the scorer was given no history of its own for the context {listed(unknown)}; "
                "leave it out"
            )
        sources = dict.fromkeys(self._own_sources) | dict(context or {})
        tables = self._newer_tables(join, universe)
        self._feeds = {
            name: feed.prepared(sources.get(name, bars), tables[name])
            for name, feed in self._feeds.items()
        }
        for feed in self._feeds.values():
            feed.advance()
        inputs = {name: FeedWindows(feed) for name, feed in self._feeds.items()}
        try:
            scores: pd.DataFrame = self._scores(inputs).to_pandas()
            return scores
        finally:
            for windows in inputs.values():
                windows.settle()

    def _newer_tables(self, join: Any, universe: StrPath | None) -> "dict[str, LiveTables]":
        from barstore.pipeline.settings.join_options import side_tables

        feeds, tables = self._feeds, {name: feed.tables for name, feed in self._feeds.items()}
        about = {name: (feed.recipe.settings, feed.market.clock) for name, feed in feeds.items()}
        for spec in () if join is None else parsed("join", join, side_tables) or ():
            newer = {name: tables[name].with_table(spec, *about[name]) for name in feeds}
            if newer == tables:
                used = "; ".join(listed(t.columns) for each in tables.values() for t in each.joined)
                raise SettingsError(
                    f"{spec.name} replaces no side table of the run; give one with all the columns "
                    f"of such a table ({used or 'it has none'})"
                )
            tables = newer
        if universe is not None:
            if not (users := [name for name in feeds if tables[name].universe]):
                raise SettingsError(
                    "the scorer has no universe to replace; give it one at the start"
                )
            file = parsed("universe", universe, path)
            tables |= {name: tables[name].with_universe(file, *about[name]) for name in users}
        return tables

    def _scores(self, inputs: "dict[str, FeedWindows]") -> pa.Table:
        main, feed, saved = inputs[MAIN], self._feeds[MAIN], self._models.newest
        positions = self._samples(inputs)
        chosen, horizons = positions[MAIN], saved.horizons
        if not len(chosen):
            return schema_of(horizons).empty_table()
        with within_cpu_quota(), explain_out_of_memory("lower batch_size"):
            scores = self._scorer.score(self._batches(inputs, positions))
        if count := int(np.count_nonzero(~np.isfinite(scores))):
            message = f"{counted(count, 'window')} held values too extreme to get a finite score"
            warnings.warn(message, BarstoreWarning, stacklevel=3)
        times = main.times[chosen]
        dates = main.days(times) * DAY if self.is_daily else feed.market.clock.local(times)
        columns = [dates.view("M8[us]"), feed.names.take(main.owner[chosen])]
        columns += score_columns(scores, horizons).values()
        return pa.table(columns, schema=schema_of(horizons))

    def _samples(self, inputs: "dict[str, FeedWindows]") -> dict[str, Ints]:
        """Return the position of each sample's window in each input, by time and instrument."""
        positions = {name: np.lexsort((each.owner, each.times)) for name, each in inputs.items()}
        main = positions[MAIN]
        for name in self._models.newest.contexts:
            own = self._timeline(MAIN, inputs[MAIN].owner[main], inputs[MAIN].times[main])
            positions[name] = self._matches(own, name, inputs[name])
        is_whole = np.all([found >= 0 for found in positions.values()], axis=0)
        return {name: found[is_whole] for name, found in positions.items()}

    def _matches(self, own: Timeline, name: str, context: "FeedWindows") -> Ints:
        """Return the position of the context's window for each of `own`, or -1."""
        if not len(order := np.lexsort((context.owner, context.times))):
            return np.full(len(own.times), -1)
        other = self._timeline(name, context.owner[order], context.times[order])
        numbers = latest_windows(own, other, self._models.newest.inputs["with_age"])
        return np.where(numbers < 0, -1, order[numbers])

    def _timeline(self, name: str, owner: Ints, times: Ints) -> Timeline:
        feed = self._feeds[name]
        days, seconds = feed.market.days, feed.recipe.bar_seconds
        keys = (local := days.clock.local(times)), days.of_local(local), owner, feed.instruments
        return Timeline(*keys, days.calendar, days.clock, seconds)

    def _batches(
        self, inputs: "dict[str, FeedWindows]", positions: dict[str, Ints]
    ) -> Iterator[Batch]:
        for first in range(0, len(positions[MAIN]), self._batch_size):
            windows = {}
            for name, each in inputs.items():
                x, mask = each.gather(positions[name][first : first + self._batch_size])
                tensor = None if mask is None else torch.from_numpy(mask)
                windows[name] = Windows(torch.from_numpy(x), tensor)
            yield Batch.of(windows, torch.empty(len(x))).to(self._device)

    @property
    def file_format(self) -> "FormatSpec":
        """How the scorer reads files of bars."""
        return self._feeds[MAIN].recipe.settings.file_format

    @property
    def waiting(self) -> dict[str, str]:
        """The instruments that cannot be scored at their newest bar, each with the reason."""
        from barstore.pipeline.live.decide import FeedWindows

        feed = self._feeds[MAIN]
        reasons, owner = FeedWindows(feed).waiting(), np.flatnonzero(feed.is_chosen)
        own = self._timeline(MAIN, owner, np.full(len(owner), feed.market.now))
        for name in self._models.newest.contexts:
            for n in owner[self._matches(own, name, FeedWindows(self._feeds[name])) < 0]:
                reason = f"the context {name!r} has no recent window of it"
                reasons.setdefault(feed.instruments[n], reason)
        return dict(sorted(reasons.items()))

    def save(self, file: StrPath) -> None:
        """Write all that `load` needs to one file: the models, the side tables and the state."""
        write_scorer(parsed("the file", file, path), self._models, self._feeds, self._own_sources)

    @classmethod
    def load(
        cls, file: StrPath, *, model: Model | None = None, **settings: Unpack[BatchOptions]
    ) -> Self:
        """Return the scorer that `save` wrote. It needs neither the run nor the history."""
        scorer, spec = cls.__new__(cls), BatchSpec.pick(merge_options([BatchSpec], settings, None))
        models, scorer._feeds, scorer._own_sources = read_scorer(parsed("the file", file, path))
        scorer._load_models(models, model, spec)
        return scorer


def _check_contexts(given: Mapping[str, Any], known: Mapping[str, Any]) -> None:
    if unknown := sorted(given.keys() - known.keys()):
        has = f"only {listed(known)}" if known else "none; leave it out"
        raise SettingsError(f"--with names {listed(unknown)}, but the run has {has}")


def _unfinished_contexts(saved: SavedRun, sources: Mapping[str, Any]) -> Iterator[str]:
    """Warn of contexts whose newest window is not yet the one that a store would hold."""
    main = saved.store_settings
    for name, other in saved.context_settings.items():
        if (main.at or main.every) and not (other.at or other.every or name in sources):
            yield (
                f"the context {name!r} has one window a day, and the run decides within the day. "
                "In training it got the previous day's window; a scorer gives it that of the day "
                "so far, as predict does where the bars end. To get the previous day's, give the "
                f"context its own history, and pass each finished day as context={{{name!r}: bars}}"
            )
