"""The `score` command."""

import csv
import json
import math
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Unpack

from typer import Option

from barstore.cli.flags import RunPath, with_settings
from barstore.errors import InputError
from barstore.formatting import counted
from barstore.pipeline.settings.build_options import MarketSpec, ReadSpec, Resources
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.train.settings.keywords import PredictOptions
from barstore.train.settings.run_options import PredictSpec

if TYPE_CHECKING:
    import pandas as pd

_HISTORY_HELP = """Files, folders or globs of earlier bars, as for barstore build. They must cover a
window and the reach of its features. May be repeated."""
_MODEL_HELP = """Class of your own model, as it was given to barstore train. It is required if the
run was trained with one. Default: the run's built-in model."""
_JSON_HELP = "Write one JSON object for each score. Default: CSV."
_REFUSED = {"start": "", "end": ""}
_REASONS_SHOWN = 10


@with_settings(
    PredictSpec, ReadSpec, FormatSpec, MarketSpec, Resources, stored_in="run", reworded=_REFUSED
)
def score(
    run: RunPath,
    history: Annotated[list[str], Option(metavar="SOURCE", help=_HISTORY_HELP)],
    *,
    model: Annotated[str | None, Option(metavar="module:Class", help=_MODEL_HELP)] = None,
    as_json: Annotated[bool, Option("--json", help=_JSON_HELP)] = False,
    **settings: Unpack[PredictOptions],
) -> None:
    """Score bars as they arrive on standard input, as CSV or JSON lines in order of time.

    The date, instrument and score of each timestamp's decisions are written to standard output as
    soon as it is complete: at a line with another time, at an empty line, or at the end. They are
    the scores that barstore predict would give if the bars ended there.

    A repeated bar is passed over. An older or a changed one stops the command.

    \b
    Example:
      barstore score run --history bars/ < today.csv
    """
    from barstore.pipeline.live.line_groups import timestamp_files
    from barstore.train.scoring.live import Scorer

    scorer = Scorer(run, history, model=model, **settings)
    _note_waiting(scorer.waiting)
    if not as_json:
        print(*scorer.update(None).columns, sep=",", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        files = timestamp_files(sys.stdin.buffer, scorer.file_format, Path(folder))
        with _naming_input(folder, None):
            for file, lines in files:
                with _naming_input(folder, lines):
                    _write(scorer.update(file), as_json, scorer.is_daily)


@contextmanager
def _naming_input(folder: str, lines: range | None) -> Iterator[None]:
    """Put the place in the input into an error, instead of the temporary file in `folder`."""
    try:
        yield
    except InputError as error:
        message = str(error)
        for file in Path(folder).iterdir():
            message = message.replace(str(file), "this timestamp" if lines else "the input")
        place = f"lines {lines[0]:,} to {lines[-1]:,} of the input: " if lines else ""
        raise InputError(place + message) from None


def _write(scores: "pd.DataFrame", as_json: bool, is_daily: bool) -> None:
    dates = scores["date"].dt.date if is_daily else scores["date"]
    columns: list[Any] = [map(str, dates), scores["instrument"]]
    columns += [scores[name].to_numpy().astype(str) for name in scores.columns[2:]]
    rows = zip(*columns, strict=True)
    if as_json:
        for date, instrument, *texts in rows:
            numbers = [value if math.isfinite(value) else None for value in map(float, texts)]
            print(json.dumps(dict(zip(scores.columns, [date, instrument, *numbers], strict=True))))
    else:
        csv.writer(sys.stdout, lineterminator="\n").writerows(rows)
    sys.stdout.flush()


def _note_waiting(reasons: dict[str, str]) -> None:
    lines = [f"{name} cannot be scored yet: {reason}" for name, reason in reasons.items()]
    if (others := len(lines) - _REASONS_SHOWN) > 0:
        lines[_REASONS_SHOWN:] = [f"nor can {counted(others, 'other instrument')}"]
    for line in lines:
        print(f"note: {line}", file=sys.stderr)
