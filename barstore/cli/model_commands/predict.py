from collections import deque
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from barstore.cli.options import AsJson, RunPath, with_settings
from barstore.cli.summary import Facts, Line, scored_lines, show
from barstore.options import StrPath, parsed, path
from barstore.pipeline.settings.build_options import ClusterSpec, MarketSpec, ReadSpec, Resources
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.train.settings.run_options import PredictSpec


@with_settings(PredictSpec, ReadSpec, FormatSpec, MarketSpec, Resources, ClusterSpec)
def predict(
    run: RunPath,
    sources: Annotated[
        list[str],
        typer.Argument(metavar="STORE|SOURCE...", help="A store, or bars as build takes them."),
    ],
    out: Annotated[str, typer.Option(metavar="FILE", help="A .parquet or .csv file to write.")],
    *,
    model: Annotated[
        str | None, typer.Option(metavar="module:Class", help="Your own, if the run has one.")
    ] = None,
    as_json: AsJson = False,
    **settings: Any,
) -> None:
    """Score a store, or raw bars, with a trained run.

    Bars are read with the run's own settings and statistics; the flags for reading overrule those.

    \b
    Example:
      barstore predict run bars/ --out scores.parquet --start 2025-07-01
    """
    if facts := score_to_file(run, sources, parsed("--out", out, path), model, settings):
        lines = scored_lines(facts) if "decisions" in facts else []
        show(facts, [*lines, scores_line(facts)], as_json=as_json)


def score_to_file(
    run: StrPath, source: Any, out: Path, model: str | None, settings: dict[str, Any]
) -> Facts:
    """Of torchrun's ranks, only the leader writes and has facts."""
    from barstore.atomic_write import nearest_folder, writing
    from barstore.train.artifacts.score_file import check_destination, write_scores
    from barstore.train.runtime.distributed import joined
    from barstore.train.scoring.predict import Scoring

    with joined(True) as ranks, writing(out), ExitStack() as stack:
        ranks.on_rank_zero(lambda: check_destination(out))
        scoring = Scoring(run, source, model, settings, nearest_folder(out), stack, ranks)
        if not ranks.is_rank_zero:
            deque(scoring.pieces(), 0)
            return {}
        provenance = scoring.provenance()
        count = write_scores(scoring.pieces(), out, provenance, daily=scoring.daily)
    return {
        "out": str(out.absolute()),
        "scores": count,
        "run_checksum": provenance["run"],
        "input_checksum": provenance["input"]["checksum"],
        **{
            key: own
            for key, own in scoring.report.items()
            if key in ("decisions", "left_out", "notes")
        },
    }


def scores_line(facts: Facts) -> Line:
    return "scores", f"{facts['scores']:,} rows of date, instrument, score in {facts['out']}"
