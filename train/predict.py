"""Scoring a store with a run, piece by piece."""

import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from barstore.errors import BarstoreWarning, InputError
from barstore.settings import StrPath, gather, parsed, path
from barstore.store.reader import Store
from barstore.train.dataset import WindowDataset
from barstore.train.devices import choose_device
from barstore.train.run import Run
from barstore.train.scores import SCHEMA
from barstore.train.settings import PredictSpec
from barstore.wording import counted

if TYPE_CHECKING:
    import pandas as pd

_BATCHES_PER_PIECE = 16


def predict(run: StrPath, source: Store | StrPath, **settings: Any) -> "pd.DataFrame":
    """Score every window of the store `source`, labelled or not: date, instrument, score.

    The keywords are the flags of `barstore predict`: start, end, batch_size and device.
    """
    spec = PredictSpec.pick(gather([PredictSpec], settings, None))
    store = source if isinstance(source, Store) else Store(source)
    frame: pd.DataFrame = pa.Table.from_batches(score_pieces(run, store, spec), SCHEMA).to_pandas()
    return frame


def score_pieces(folder: StrPath, store: Store, spec: PredictSpec) -> Iterator[pa.RecordBatch]:
    run = Run.load(parsed("a run", folder, path))
    run.check_fits(store)
    run.model.to(choose_device(spec.device))
    chosen, size = store.between(spec.start, spec.end), spec.batch_size
    if not chosen:
        raise InputError(f"{store.path} has no window within --start and --end; {store.day_span}")
    windows, not_finite = WindowDataset(store, "all", labelled=False), 0
    with tqdm(desc="score", total=len(chosen), unit=" windows", disable=None, leave=False) as bar:
        for first in chosen[:: size * _BATCHES_PER_PIECE]:
            numbers = np.arange(first, min(first + size * _BATCHES_PER_PIECE, chosen.stop))
            scores = run.score(windows, numbers, size)
            not_finite += int(np.count_nonzero(~np.isfinite(scores)))
            instruments = store.table["instrument"].slice(first, len(numbers)).cast(pa.string())
            yield pa.record_batch([store.score_dates(numbers), instruments, scores], SCHEMA)
            bar.update(len(numbers))
    if not_finite:
        message = f"{counted(not_finite, 'window')} held values too extreme to get a finite score"
        warnings.warn(message, BarstoreWarning, stacklevel=3)
