"""The `predict` command."""

from collections import deque
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, Unpack

from typer import Argument, Option

from barstore.cli.flags import AsJson, RunPath, with_settings
from barstore.cli.summary import Facts, Line, decisions_line, note_lines, show
from barstore.options import StrPath, parsed, path
from barstore.pipeline.settings.build_options import ClusterSpec, MarketSpec, ReadSpec, Resources
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.train.settings.keywords import PredictOptions
from barstore.train.settings.run_options import PredictSpec

_GROUPS = (PredictSpec, ReadSpec, FormatSpec, MarketSpec, Resources, ClusterSpec)
_SOURCES_HELP = "A store, or files, folders or globs of raw bars, as for barstore build."
_OUT_HELP = """A .parquet or .csv file to write, with the columns date, instrument and score. With
several windows a day, date includes the time."""
_MODEL_HELP = """Class of your own model, as it was given to barstore train. It is required if the
run was trained with one. Default: the run's built-in model."""


@with_settings(*_GROUPS, stored_in="run")
def predict(
    run: RunPath,
    sources: Annotated[list[str], Argument(metavar="STORE|SOURCE", help=_SOURCES_HELP)],
    out: Annotated[str, Option(metavar="FILE", help=_OUT_HELP)],
    *,
    model: Annotated[str | None, Option(metavar="module:Class", help=_MODEL_HELP)] = None,
    as_json: AsJson = False,
    **settings: Unpack[PredictOptions],
) -> None:
    """Score the windows of a store, or of raw bars, with a trained run.

    Raw bars are read and normalised with the settings and statistics that the run recorded. Give
    '*' to --instruments, --universe or --sql to remove the run's setting. On the CPU, the default
    batch size for raw bars is 64.

    --start last scores only the newest day, and names the instruments that get no score on it.

    With several seeds, a score is their mean. A walk-forward scores each day with the models of
    its period, and no day before its first period.

    The flags that say how bars are read apply only to raw bars. For a store, all of its instruments
    are scored unless --instruments is given.

    \b
    Example:
      barstore predict run bars/ --out scores.parquet --start 2025-07-01
    """
    if facts := score_to_file(run, sources, parsed("--out", out, path), model, settings):
        from_bars = "decisions" in facts
        windows = facts["scores"] + facts.get("without_context", 0)
        lines = [decisions_line(facts, windows), *note_lines(facts)] if from_bars else []
        show(facts, [*lines, scores_line(facts)], as_json=as_json)


def score_to_file(
    run: StrPath, source: Any, out: Path, model: str | None, settings: PredictOptions
) -> Facts:
    """Score `source`, write the scores to `out` and return the command's facts.

    Under torchrun every rank scores, but only rank 0 writes. The other ranks return an empty dict.
    """
    from barstore.atomic_write import nearest_folder, writing
    from barstore.train.artifacts.score_file import check_destination, write_scores
    from barstore.train.runtime.distributed import join_ranks
    from barstore.train.scoring.predict import PredictJob

    with join_ranks(True) as ranks, writing(out), ExitStack() as stack:
        ranks.on_rank_zero(lambda: check_destination(out))
        scoring = PredictJob(run, source, model, dict(settings), nearest_folder(out), stack, ranks)
        if not ranks.is_rank_zero:
            deque(scoring.record_batches(), 0)  # compute this rank's part, and keep nothing
            return {}
        provenance = scoring.provenance()
        batches, schema = scoring.record_batches(), scoring.schema
        count = write_scores(batches, out, provenance, daily=scoring.daily, schema=schema)
    report = scoring.report
    return {
        "out": str(out.absolute()),
        "scores": count,
        **({"columns": schema.names} if len(schema) > 3 else {}),
        "run_checksum": provenance["run"],
        "input_checksum": provenance["input"]["checksum"],
        "last_seen_day": provenance["last_seen_day"],
        **scoring.unscored,
        **({"without_context": lacking} if (lacking := scoring.without_context) else {}),
        **{key: report[key] for key in report if key in ("decisions", "left_out", "notes")},
    }


def scores_line(facts: Facts) -> Line:
    """Return the summary line that says how many scores were written, and where."""
    day = f" for {facts['day']}" if "day" in facts else ""
    columns = ", ".join(facts.get("columns", ["date", "instrument", "score"]))
    return "scores", f"{facts['scores']:,} rows of {columns}{day} in {facts['out']}"
