"""`barstore.predict`: score the windows of a store, or of raw bars, with a trained run."""

import tempfile
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import fields
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from barstore.atomic_write import nearest_folder
from barstore.errors import BarstoreWarning, InputError, SettingsError
from barstore.formatting import counted
from barstore.options import StrPath, flag, merge_options
from barstore.store.format.manifest import WINDOW_SETTINGS
from barstore.store.reader import Store, as_store, is_store
from barstore.store.time.clock import day_text
from barstore.train.artifacts.saved_run import SavedRun
from barstore.train.artifacts.score_file import RECORD_KEY, SCHEMA
from barstore.train.dataset.batch import Batch
from barstore.train.dataset.window_dataset import WindowDataset
from barstore.train.models.adapter import Model
from barstore.train.runtime.devices import explain_out_of_memory
from barstore.train.runtime.distributed import SINGLE_RANK, Ranks
from barstore.train.scoring import batch_scorer
from barstore.train.scoring.batch_scorer import BATCHES_PER_GROUP, BatchScorer, Scores
from barstore.train.scoring.trained_model import TrainedModel
from barstore.train.settings.keywords import PredictOptions
from barstore.train.settings.run_options import PredictSpec

if TYPE_CHECKING:
    from barstore.pipeline.predict_input import RawBars

_Arrays = tuple[NDArray[np.float32], NDArray[np.bool_] | None]
"""A batch made from raw bars: its windows and their mask."""
_Columns = tuple[NDArray[np.datetime64], pa.Array, Scores]
"""Some rows of the result: their dates, instruments and scores."""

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

    `run` is a run's folder or its export. `source` is a store, or bars in any form that `build`
    accepts. If the run was trained with your own model, pass it as `model`; an `nn.Module`
    instance receives the run's weights. With a Dask `client`, its workers read the bars and make
    the windows. The other keywords are the flags of `barstore predict`. The table's `attrs`
    record the last day that the model saw, for `evaluate`.
    """
    given = {**settings, "scheduler": client} if client else settings
    # Dask workers may run on other hosts, which cannot see this host's temporary folder.
    scratch = nearest_folder(Path(run)) if given.get("scheduler") else Path(tempfile.gettempdir())
    with ExitStack() as stack:
        job = PredictJob(run, source, model, given, scratch, stack)
        frame: pd.DataFrame = pa.Table.from_batches(job.record_batches(), SCHEMA).to_pandas()
    frame.attrs[RECORD_KEY] = job.model_record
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
        spec, read = PredictSpec.pick(given), build.ReadSpec.pick(given)
        build.Resources.pick(given)  # a store needs none, but an invalid value is still an error
        self._ranks, self._saved = ranks, SavedRun.read(run, spec.weights)
        self.model_record = {"run": self._saved.checksum, **self._saved.training_summary}
        self._input: WindowDataset | RawBars | None = None
        if store := _store_or_none(source):
            bar_options = [option.name for group in bar_groups for option in fields(group)]
            for name in (*bar_options, "duplicates", "scheduler"):
                if name in given:
                    problem = f"{flag(name)} is for reading bars, and {store.path} is a store"
                    raise SettingsError(f"{problem}; leave it out")
            _check_store_matches(store, self._saved)
            if not store.between(read.start, read.end):
                problem = f"{store.path} has no window within --start and --end"
                raise InputError(f"{problem}; {store.day_span}")
            chosen = None if read.instruments == ("*",) else read.instruments
            self._input = WindowDataset(
                store, "all", start=read.start, end=read.end, instruments=chosen, labelled=False
            )
        elif ranks.is_rank_zero:
            from barstore.pipeline import predict_input

            reading = {name: value for name, value in given.items() if not hasattr(spec, name)}
            trained_on = self._saved.manifest["store"] | {
                "train_windows": self._saved.manifest["training"].get("train_windows")
            }
            self._input = predict_input.RawBars(source, trained_on, reading, scratch, stack)
        input_settings = store.settings if store else self._saved.store_settings
        self.daily, padded = input_settings.is_daily, input_settings.layout.padded
        self._device = ranks.device(spec.device)
        use_small_batches = not store and self._device.type == "cpu" and "batch_size" not in given
        self._batch_size = _CPU_BATCH_SIZE if use_small_batches else spec.batch_size
        self._scorer: BatchScorer = TrainedModel.load(self._saved, model, self._device, padded)

    def provenance(self) -> dict[str, Any]:
        """Return what a score file records about the run and the input.

        It holds checksums and no path, so moving the run or the input does not change the file.
        """
        if isinstance(self._input, WindowDataset):
            source = {"kind": "store", "checksum": self._input.store.fingerprint}
        else:
            source = {"kind": "bars", **(self._input.checksum() if self._input else {})}
        return self.model_record | {"input": source}

    @property
    def report(self) -> dict[str, Any]:
        """The report on reading the raw bars, once they are scored. It is empty for a store."""
        return getattr(self._input, "report", {})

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
            parts = self._score_bars(source)
        with explain_out_of_memory("lower --batch-size"):
            for dates, instruments, scores in parts:
                not_finite += int(np.count_nonzero(~np.isfinite(scores)))
                yield pa.record_batch([dates, instruments, scores], SCHEMA)
        messages = list(getattr(source, "warnings", ()))
        if isinstance(source, WindowDataset):
            messages += _partial_day_warnings(source)
        if not_finite:
            count = counted(not_finite, "window")
            messages.append(f"{count} held values too extreme to get a finite score")
        for message in messages:
            warnings.warn(message, BarstoreWarning, stacklevel=3)

    def _score_store(self, dataset: WindowDataset) -> Iterator[_Columns]:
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

    def _score_bars(self, bars: "RawBars") -> Iterator[_Columns]:
        score = self._score_locally if self._ranks.size == 1 else self._score_on_ranks
        for dates, names, instrument_ids, scores in bars.scored(score, self._batch_size):
            yield dates.view("M8[us]"), pa.array(names, pa.string()).take(instrument_ids), scores

    def _score_locally(self, arrays: Iterable[_Arrays]) -> Iterator[Scores]:
        batches = (_as_batch(x, mask).to(self._device) for x, mask in arrays)
        return batch_scorer.score_in_groups(self._scorer, batches)

    def _score_on_ranks(self, arrays: Iterator[_Arrays]) -> Iterator[Scores]:
        """Send each rank a group of rank 0's batches, and yield the scores, until none is left."""
        ranks = self._ranks
        while True:
            groups = [list(islice(arrays, BATCHES_PER_GROUP)) for _ in range(ranks.size)]
            local = list(self._score_locally(ranks.scatter(groups if ranks.is_rank_zero else None)))
            if not (scores := list(chain.from_iterable(ranks.gather(local)))):
                return
            yield from scores


def _partial_day_warnings(dataset: WindowDataset) -> list[str]:
    """Return a warning if the store's last day is scored, and has arrived only in part."""
    store, last = dataset.store, dataset.selection[np.array([len(dataset) - 1])]
    problem, day = store.manifest.report.get("partial_last_day"), store.entries.date[last[0]]
    if not problem or not problem.startswith(day_text(day)):
        return []
    return [f"a day looks incomplete: {problem}; append the rest, or leave it out with --end"]


def _as_batch(x: NDArray[np.float32], mask: NDArray[np.bool_] | None) -> Batch:
    mask_tensor = None if mask is None else torch.from_numpy(mask)
    return Batch(torch.from_numpy(x), torch.empty(0), mask_tensor)


def _store_or_none(source: Any) -> Store | None:
    """Open `source` if it is a store, or a list of one store."""
    if isinstance(source, list | tuple) and len(source) == 1:
        source = source[0]
    return as_store(source) if isinstance(source, Store) or is_store(source) else None


def _check_store_matches(store: Store, saved: SavedRun) -> None:
    """Raise `InputError` unless the store's windows were prepared like the training windows."""
    settings, stats = saved.store_settings, saved.manifest["store"]["stats"]
    pairs = {key: (getattr(store.settings, key), getattr(settings, key)) for key in WINDOW_SETTINGS}
    for key in stats | store.manifest.stats:
        pairs[f"statistics ({key})"] = store.manifest.stats.get(key), stats.get(key)
    for name, (found, expected) in pairs.items():
        if found != expected:
            raise InputError(
                f"{store.path} differs from the run in its {name}: it has {found}, and the run was "
                f"trained on {expected}; score the raw bars instead, or build the store with "
                f"--stats-from the training store and --lookback {settings.lookback}"
            )
