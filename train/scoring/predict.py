"""Scoring a store, or bars as they are, piece by piece."""

import tempfile
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import fields
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from barstore.atomic_write import nearest_folder
from barstore.errors import BarstoreWarning, InputError, SettingsError
from barstore.formatting import counted
from barstore.options import StrPath, flag, gather
from barstore.store.format.index_layout import IndexLayout, is_daily
from barstore.store.reader import Store, is_store
from barstore.train.artifacts.saved_run import SavedRun
from barstore.train.artifacts.score_file import SCHEMA
from barstore.train.dataset.window_dataset import WindowDataset
from barstore.train.models.adapter import Model
from barstore.train.runtime.devices import memory_advice
from barstore.train.runtime.distributed import ALONE, Ranks
from barstore.train.scoring.trained_model import (
    BATCHES_AT_ONCE,
    TrainedModel,
    check_fits,
    scoring_loader,
)
from barstore.train.settings.run_options import PredictSpec

if TYPE_CHECKING:
    import pandas as pd

    from barstore.pipeline.predict_input import Batches, RawBars

Source = Any
"""A store, or bars as `build` takes them."""

_CPU_BATCH_SIZE = 64  # stays in the cache: a quarter quicker than 512, in 130 MB less


def predict(
    run: StrPath, source: Source, *, model: Model | None = None, client: Any = None, **settings: Any
) -> "pd.DataFrame":
    """Score every window, labelled or not: date, instrument, score.

    `run` is a run or its export, and `source` a store or bars. The keywords are the flags of
    `barstore predict`; `model` may also be an `nn.Module`, which is given the run's weights.
    `client` is a Dask client, whose workers then read the bars and make the windows.
    """
    with ExitStack() as stack:
        settings |= {"scheduler": client} if client else {}
        # Workers cannot see this host's temporary folder.
        scratch = nearest_folder(Path(run)) if settings.get("scheduler") else tempfile.gettempdir()
        scoring = Scoring(run, source, model, settings, Path(scratch), stack)
        frame: pd.DataFrame = pa.Table.from_batches(scoring.pieces(), SCHEMA).to_pandas()
    return frame


class Scoring:
    """All is checked on making it, and nothing is read until `pieces`."""

    def __init__(
        self,
        run: StrPath,
        source: Source,
        model: Model | None,
        settings: dict[str, Any],
        scratch: Path,
        stack: ExitStack,
        ranks: Ranks = ALONE,
    ) -> None:
        self._ranks = ranks
        from barstore.pipeline.settings.build_options import (
            ClusterSpec,
            MarketSpec,
            ReadSpec,
            Resources,
        )
        from barstore.pipeline.settings.format_options import FormatSpec

        groups = [PredictSpec, ReadSpec, FormatSpec, MarketSpec, Resources, ClusterSpec]
        given = gather(groups, settings, None)
        self._spec, read, _ = PredictSpec.pick(given), ReadSpec.pick(given), Resources.pick(given)
        self._saved = saved = SavedRun.read(run, self._spec.weights)
        if store := _store_if_any(source):
            of_bars = [own.name for group in (FormatSpec, MarketSpec) for own in fields(group)]
            if wrong := [
                flag(name) for name in (*of_bars, "duplicates", "scheduler") if name in given
            ]:
                raise SettingsError(
                    f"{wrong[0]} is for reading bars, and {store.path} is a store; drop it"
                )
            check_fits(saved, store)
            if not store.between(read.start, read.end):
                raise InputError(
                    f"{store.path} has no window within --start and --end; {store.day_span}"
                )
            chosen = None if read.instruments == ("*",) else read.instruments
            self._input: WindowDataset | RawBars | None = WindowDataset(
                store, "all", start=read.start, end=read.end, instruments=chosen, labelled=False
            )
            self.daily, layout = store.daily, store.manifest.layout
        else:
            from barstore.pipeline import predict_input as scoring

            reading = {name: own for name, own in given.items() if not hasattr(self._spec, name)}
            trained_on, self._input = saved.body["store"], None
            if ranks.is_rank_zero:
                self._input = scoring.RawBars(source, trained_on, reading, scratch, stack)
            self.daily, layout = (
                is_daily(trained_on["settings"]),
                IndexLayout.of(trained_on["settings"]),
            )
        self._device, self._run = ranks.device(self._spec.device), TrainedModel.load(saved, model)
        small = self._device.type == "cpu" and "batch_size" not in given
        self._bars_batch_size = _CPU_BATCH_SIZE if small else self._spec.batch_size
        self._run.network.prepare(self._device, padded=layout.padded)

    def provenance(self) -> dict[str, Any]:
        """What a file of scores records. It names no path, so moving things changes no byte."""
        if isinstance(self._input, WindowDataset):
            source = {"kind": "store", "checksum": self._input.store.fingerprint}
        else:
            source = {"kind": "bars", **(self._input.checksum() if self._input else {})}
        return {"run": self._saved.checksum, "input": source, **self._saved.record}

    @property
    def report(self) -> dict[str, Any]:
        """Of bars, once they are scored."""
        return getattr(self._input, "report", {})

    def pieces(self) -> Iterator[pa.RecordBatch]:
        """Every rank must go through them, though only the leader is sure to get any."""
        source, not_finite = self._input, 0
        if source is None:
            deque(self._scores_of(iter(())), 0)
            return
        pieces = (
            self._of_store(source) if isinstance(source, WindowDataset) else self._of_bars(source)
        )
        with memory_advice("lower --batch-size"):
            for dates, instruments, scores in pieces:
                not_finite += int(np.count_nonzero(~np.isfinite(scores)))
                yield pa.record_batch([dates, instruments, scores], SCHEMA)
        messages = [] if isinstance(source, WindowDataset) else list(source.warnings)
        if not_finite:
            messages.append(
                f"{counted(not_finite, 'window')} held values too extreme to get a finite score"
            )
        for message in messages:
            warnings.warn(message, BarstoreWarning, stacklevel=3)

    def _of_store(self, dataset: WindowDataset) -> Iterator["_Piece"]:
        store, done = dataset.store, 0
        names = store.table["instrument"].dictionary
        feed: dict[str, Any] = {"device": self._device, "cache": "none"}
        batches = iter(scoring_loader(dataset, self._spec.batch_size, self._ranks, **feed))
        bar = tqdm(
            desc="score",
            total=len(dataset),
            unit=" windows",
            disable=None if self._ranks.is_rank_zero else True,
            leave=False,
        )
        with bar, closing(batches):
            for scores in self._run.all_scores(batches, self._ranks):
                numbers = dataset.selection[done + np.arange(len(scores))]
                instruments = names.take(store.entries.instrument[numbers])
                yield store.score_dates(numbers), instruments, scores
                done += len(scores)
                bar.update(len(scores))

    def _of_bars(self, bars: "RawBars") -> Iterator["_Piece"]:
        for dates, names, places, scores in bars.scored(self._scores_of, self._bars_batch_size):
            yield dates.view("M8[us]"), pa.array(names, pa.string()).take(places), scores

    def _scores_of(self, batches: "Batches") -> Iterator[NDArray[np.float32]]:
        """The leader has the batches, and deals them out."""

        def scores(some: Iterable[Any]) -> Iterator[NDArray[np.float32]]:
            return self._run.scores((moved(x), None, moved(mask)) for x, mask in some)

        def moved(array: NDArray[Any] | None) -> torch.Tensor | None:
            return None if array is None else torch.from_numpy(array).to(self._device)

        if (ranks := self._ranks).size == 1:
            yield from scores(batches)
            return
        while True:
            turns = [list(islice(batches, BATCHES_AT_ONCE)) for _ in range(ranks.size)]
            own = list(scores(ranks.scatter(turns if ranks.is_rank_zero else None)))
            if not (pieces := [piece for some in ranks.gather(own) for piece in some]):
                return
            yield from pieces


_Piece = tuple[NDArray[np.datetime64], pa.Array, NDArray[np.float32]]


def _store_if_any(source: Source) -> Store | None:
    if isinstance(source, list | tuple) and len(source) == 1:
        source = source[0]
    if isinstance(source, Store):
        return source
    return Store(source) if is_store(source) else None
