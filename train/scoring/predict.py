"""`barstore.predict`: score the windows of a store, or of raw bars, with a trained run."""

import tempfile
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import fields
from itertools import chain, islice
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd
import pyarrow as pa
from tqdm import tqdm

from barstore.atomic_write import nearest_folder
from barstore.errors import BarstoreWarning, SettingsError
from barstore.formatting import counted, listed
from barstore.options import StrPath, day, flag, merge_options
from barstore.store.reader import Store, as_store, is_store
from barstore.train.artifacts.saved_run import read_run
from barstore.train.artifacts.score_file import RECORD_KEY, schema_of, score_columns
from barstore.train.dataset.batch import Batch
from barstore.train.dataset.window_dataset import WindowDataset
from barstore.train.models.adapter import Model
from barstore.train.runtime.devices import explain_out_of_memory, within_cpu_quota
from barstore.train.runtime.distributed import SINGLE_RANK, Ranks
from barstore.train.scoring import batch_scorer
from barstore.train.scoring.batch_scorer import BATCHES_PER_GROUP, Scores
from barstore.train.scoring.last_day import LastDay
from barstore.train.scoring.raw_input import RawInput, ScoreColumns
from barstore.train.scoring.run_scorer import RunScorer
from barstore.train.scoring.store_input import last_day_warnings, last_scored_day, store_windows
from barstore.train.settings.keywords import PredictOptions
from barstore.train.settings.run_options import PredictSpec

_CPU_BATCH_SIZE = 64
"""The default for raw bars on a CPU. It fits the cache: 25% faster than 512, in 130 MB less."""


def predict(
    run: StrPath,
    source: Any,
    *,
    model: Model | None = None,
    client: Any = None,
    **settings: Unpack[PredictOptions],
) -> pd.DataFrame:
    """Return a table of date, instrument and score for every window, with or without a label.

    `run` is the folder of a run or of a walk-forward, or an export. `source` is a store, or bars in
    any form that `build` accepts. If the run was trained with your own model, pass it as `model`;
    an `nn.Module` instance receives the weights of a run that has one model. With a Dask `client`,
    its workers read the bars and make the windows. The other keywords are the flags of `barstore
    predict`. The table's `attrs` record the last day that the model saw, for `evaluate`. A model
    of several horizons adds a column `score_N` for each, and `score` is the first one's.
    """
    given = {**settings, "scheduler": client} if client else settings
    # Dask workers may run on other hosts, which cannot see this host's temporary folder.
    scratch = nearest_folder(Path(run)) if given.get("scheduler") else Path(tempfile.gettempdir())
    with ExitStack() as stack:
        job = PredictJob(run, source, model, given, scratch, stack)
        frame: pd.DataFrame = pa.Table.from_batches(job.record_batches(), job.schema).to_pandas()
    frame.attrs[RECORD_KEY] = job.model_record | job.unscored
    return frame


class PredictJob:
    """One prediction: a scorer, and the store or raw bars that it scores.

    The constructor checks the settings, the run and the input. Windows are read only while the
    scores are consumed. With several ranks, only rank 0 opens raw bars. Their temporary files go
    in the folder `scratch`, and are removed when `stack` closes.
    """

    def __init__(
        self,
        run: StrPath,
        source: Any,
        model: Model | None,
        settings: Mapping[str, Any],
        scratch: Path,
        stack: ExitStack,
        ranks: Ranks = SINGLE_RANK,
    ) -> None:
        from barstore.pipeline.settings import build_options as build
        from barstore.pipeline.settings.format_options import FormatSpec

        bar_groups = [FormatSpec, build.MarketSpec]
        groups = [PredictSpec, build.ReadSpec, *bar_groups, build.Resources, build.ClusterSpec]
        given = merge_options(groups, settings, None)
        if wants_last_day := isinstance(given.get("start"), str) and given["start"] == "last":
            del given["start"]
        spec, read = PredictSpec.pick(given), build.ReadSpec.pick(given)
        build.Resources.pick(given)  # a store needs none, but an invalid value is still an error
        stack.enter_context(within_cpu_quota())
        self._ranks, models = ranks, read_run(run, spec.weights)
        self.model_record = {"run": models.checksum, **models.training_summary}
        saved, contexts = models.newest, spec.context or {}
        self._horizons, self.schema = saved.horizons, schema_of(saved.horizons)
        if unknown := contexts.keys() - saved.contexts.keys():
            known = f"only {listed(saved.contexts)}" if saved.contexts else "none; leave it out"
            raise SettingsError(f"--with names {listed(sorted(unknown))}, but the run has {known}")
        start = models.first_day_within(read.start, read.end)
        self._input: WindowDataset | RawInput | None = None
        self._last: LastDay | None = None
        chosen = None if read.instruments == ("*",) else read.instruments
        if store := _store_or_none(source):
            bar_options = [option.name for group in bar_groups for option in fields(group)]
            for name in (*bar_options, "duplicates", "scheduler"):
                if name in given:
                    problem = f"{flag(name)} is for reading bars, and {store.path} is a store"
                    raise SettingsError(f"{problem}; leave it out")
            if wants_last_day:
                self._last = LastDay.of_store(store, read.end)
                start = models.first_day_within(day(self._last.day), day(self._last.day))
            self._input = store_windows(store, contexts, models, start, read.end, chosen)
        elif stores := [path for path in contexts.values() if is_store(path)]:
            raise SettingsError(
                f"{stores[0]} is a store, and the source is raw bars; leave out --with, and the "
                "context is made from them too"
            )
        elif ranks.is_rank_zero:
            reading = {name: value for name, value in given.items() if not hasattr(spec, name)}
            if wants_last_day:
                with ExitStack() as first_pass:
                    bars = RawInput(source, contexts, saved, reading, scratch, first_pass).bars
                    self._last = LastDay.of_bars(bars.last_days())
                start = models.first_day_within(day(self._last.day), day(self._last.day))
            reading |= {"start": start} if start else {}
            self._input = RawInput(source, contexts, saved, reading, scratch, stack)
        if self._last and chosen:
            self._last.keep(chosen)
        input_settings = store.settings if store else saved.store_settings
        self.daily, padded = input_settings.is_daily, input_settings.layout.padded
        self._device = ranks.device(spec.device)
        use_small_batches = not store and self._device.type == "cpu" and "batch_size" not in given
        self._batch_size = _CPU_BATCH_SIZE if use_small_batches else spec.batch_size
        self._scorer = RunScorer(models, model, self._device, padded)

    def provenance(self) -> dict[str, Any]:
        """Return what a score file records about the run and the input.

        It holds checksums and no path, so moving the run or the input does not change the file.
        """
        source: dict[str, Any]
        if isinstance(self._input, WindowDataset):
            source = {"kind": "store", "checksum": self._input.store.fingerprint}
            if contexts := self._input.contexts.items():
                source["contexts"] = {name: each.store.fingerprint for name, each in contexts}
        else:
            source = {"kind": "bars", **(self._input.bars.checksum() if self._input else {})}
        return self.model_record | {"input": source}

    @property
    def report(self) -> dict[str, Any]:
        """The report on reading the raw bars, once they are scored. It is empty for a store."""
        return self._input.bars.report if isinstance(self._input, RawInput) else {}

    @property
    def without_context(self) -> int:
        """The number of windows that lack a context and get no score, once all are scored."""
        return self._input.without_context if self._input else 0

    @property
    def unscored(self) -> dict[str, Any]:
        """With --start last, the `day`, and why each instrument in `unscored` has no score."""
        return {"day": self._last.day, "unscored": self._last.unscored()} if self._last else {}

    @property
    def last_day(self) -> str | None:
        """The last trading day of a store that gets a score. None for raw bars."""
        return last_scored_day(self._input) if isinstance(self._input, WindowDataset) else None

    def record_batches(self) -> Iterator[pa.RecordBatch]:
        """Yield the scores in order, as record batches of date, instrument and score.

        Every rank must iterate to the end, but only rank 0 is sure to receive the scores.
        """
        source, not_finite = self._input, 0
        if source is None:  # score the batches that rank 0 sends
            deque(self._score_on_ranks(iter(())), 0)
            return
        if isinstance(source, WindowDataset):
            parts = self._score_store(source)
        else:
            score = self._score_locally if self._ranks.size == 1 else self._score_on_ranks
            parts = source.scored(score, self._batch_size)
        with explain_out_of_memory("lower --batch-size"):
            for dates, instruments, scores in parts:
                if self._last:
                    self._last.scored.update(instruments.unique().to_pylist())
                columns = score_columns(scores, self._horizons)
                not_finite += int(np.count_nonzero(~np.isfinite(columns["score"])))
                yield pa.record_batch([dates, instruments, *columns.values()], self.schema)
        messages = list(getattr(source, "warnings", ()))
        if self._last and self._ranks.is_rank_zero:
            messages += self._last.warnings()
        if isinstance(source, WindowDataset):
            messages += last_day_warnings(source)
        if lacking := self.without_context:
            messages.append(
                f"{counted(lacking, 'window')} got no score, because a --with store has no recent "
                "window of the instrument"
            )
        if not_finite:
            count = counted(not_finite, "window")
            messages.append(f"{count} held values too extreme to get a finite score")
        for message in messages:
            warnings.warn(message, BarstoreWarning, stacklevel=3)

    def _score_store(self, dataset: WindowDataset) -> Iterator[ScoreColumns]:
        store, ranks, done = dataset.store, self._ranks, 0
        names = store.table["instrument"].dictionary
        loader = batch_scorer.scoring_loader(dataset, self._batch_size, ranks, self._device, "none")
        hide = None if ranks.is_rank_zero else True  # with None, tqdm shows it only in a terminal
        progress_bar = tqdm(None, "score", len(dataset), leave=False, unit=" windows", disable=hide)
        with progress_bar, closing(loader.named_batches()) as batches:
            for scores in batch_scorer.score_on_all_ranks(self._scorer, batches, ranks):
                numbers = dataset.selection[done + np.arange(len(scores))]
                instruments = names.take(store.entries.instrument[numbers])
                yield store.score_dates(numbers), instruments, scores
                done += len(scores)
                progress_bar.update(len(scores))

    def _score_locally(self, batches: Iterable[Batch]) -> Iterator[Scores]:
        on_device = (batch.to(self._device) for batch in batches)
        return batch_scorer.score_in_groups(self._scorer, on_device)

    def _score_on_ranks(self, batches: Iterator[Batch]) -> Iterator[Scores]:
        """Send each rank a group of rank 0's batches, and yield the scores, until none is left."""
        ranks = self._ranks
        while True:
            groups = [list(islice(batches, BATCHES_PER_GROUP)) for _ in range(ranks.size)]
            local = list(self._score_locally(ranks.scatter(groups if ranks.is_rank_zero else None)))
            if not (scores := list(chain.from_iterable(ranks.gather(local)))):
                return
            yield from scores


def _store_or_none(source: Any) -> Store | None:
    """Open `source` if it is a store, or a list of one store."""
    if isinstance(source, list | tuple) and len(source) == 1:
        source = source[0]
    return as_store(source) if isinstance(source, Store) or is_store(source) else None
