"""The folder of a walk-forward: its recorded settings, its periods and its scores."""

import datetime as dt
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from barstore.atomic_write import MANIFEST, remove_partial_files, staged_file, writing
from barstore.errors import OutputError, SettingsError
from barstore.options import flag
from barstore.store.reader import Store
from barstore.store.time.clock import day_text
from barstore.train.artifacts.saved_run import (
    PERIOD_FOLDER,
    RUN,
    WALK_SCORES,
    WALK_SETTINGS,
    member_folders,
)
from barstore.train.artifacts.score_file import read_provenance, write_scores
from barstore.train.artifacts.write_run import write_ensemble
from barstore.train.models.adapter import Model
from barstore.train.scoring.predict import PredictJob


class WalkFolder:
    """The folder that --out names. Lock it before creating this."""

    def __init__(self, out: Path) -> None:
        self.out, self.scores = out, out / WALK_SCORES
        with writing(out):
            if out.exists() and not (out / WALK_SETTINGS).exists():
                remove_partial_files(out)
                if not out.is_dir() or any(not each.match(".*") for each in out.iterdir()):
                    raise OutputError(
                        f"{out} exists and is not a walk-forward; choose another --out"
                    )

    def _periods(self) -> list[Path]:
        return sorted(each for each in self.out.glob("*") if PERIOD_FOLDER.fullmatch(each.name))

    def finished(self) -> list[Path]:
        """Return the folders of the models that have finished training."""
        members = chain.from_iterable(map(member_folders, self._periods()))
        return [member for member in members if (member / MANIFEST).exists()]

    def published_starts(self) -> list[dt.date]:
        """Return the first days of the periods that the manifest names."""
        names = RUN.read_manifest(self.out)["members"] if (self.out / MANIFEST).exists() else ()
        return sorted({dt.date.fromisoformat(name.partition("/")[0]) for name in names})

    def difference(self, settings: Mapping[str, Any]) -> str | None:
        """Return how `settings` differ from those that the folder records, or None."""
        try:
            saved = dict(json.loads((self.out / WALK_SETTINGS).read_bytes()))
        except (OSError, TypeError, ValueError):
            return f"has no readable {WALK_SETTINGS}"
        for name, value in json.loads(json.dumps(settings)).items():
            if value != saved.get(name, value):
                return f"was made with {flag(name)} {saved[name]}, and now it is {value}"
        return None

    def start(self, settings: Mapping[str, Any]) -> None:
        """Remove any earlier results, and record `settings`."""
        with writing(self.out):
            manifests = [folder / MANIFEST for folder in (self.out, *self.finished())]
            for file in (self.scores, *manifests):  # first, so that no half-deleted run is trusted
                file.unlink(missing_ok=True)
            for period in self._periods():
                shutil.rmtree(period)
        with staged_file(self.out / WALK_SETTINGS) as staged:
            staged.write_text(json.dumps(settings, indent=1) + "\n", "utf-8")

    def publish(self, starts: list[dt.date], seeds: list[str]) -> None:
        """Write the manifest that makes each new period a run, and then that of all periods."""
        for start in starts:
            if not (self.out / str(start) / MANIFEST).exists():
                write_ensemble(self.out / str(start), seeds)
        write_ensemble(self.out, [f"{start}/{seed}" for start in starts for seed in seeds])

    def add_scores(self, store: Store, model: Model | None, options: Mapping[str, Any]) -> int:
        """Add the windows that have no score yet to the file of scores, and return their number.

        `options` are those of `predict`. The last day that has scores is looked at again, because
        an append may have brought the rest of it.
        """
        remove_partial_files(self.out)
        earlier = read_provenance(self.scores)
        if self.scores.exists() and "last_day" not in earlier:
            raise OutputError(f"{self.scores} was changed; move it away to score all days again")
        if earlier.get("last_day", "") > (last_day := day_text(store.entries.date[-1])):
            raise SettingsError(
                f"{self.out} has scores up to {earlier['last_day']}, and {store.path} ends on "
                f"{last_day}; give the newer store, or start again with --overwrite"
            )
        with ExitStack() as stack:
            options = {**options, "start": earlier.get("last_day")}
            job = PredictJob(self.out, store, model, options, self.out, stack)
            record = job.provenance() | {"last_day": job.last_day}
            if earlier.items() >= record.items():
                return 0
            batches: Iterable[pa.RecordBatch] = job.record_batches()
            kept = 0
            if earlier:
                file = stack.enter_context(pq.ParquetFile(self.scores))
                old, kept = file.iter_batches(), file.metadata.num_rows
                batches = chain((each.cast(job.schema) for each in old), self._unscored(batches))
            count = write_scores(batches, self.scores, record, daily=store.daily, schema=job.schema)
            return count - kept

    def _unscored(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Yield the rows of `batches` whose date and instrument are not in the file of scores."""
        remaining = iter(batches)
        for batch in remaining:
            since = pc.field("date") >= pc.min(batch["date"])
            if not len(scored := pq.read_table(self.scores, filters=since)):
                yield from chain([batch], remaining)
            else:
                yield batch.filter(pc.invert(pc.is_in(_keys(batch), _keys(scored))))


def _keys(scores: pa.Table | pa.RecordBatch) -> Any:
    return pc.binary_join_element_wise(scores["date"].cast(pa.string()), scores["instrument"], " ")
