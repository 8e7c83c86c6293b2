from pathlib import Path
from typing import Annotated, Any

import typer

import barstore
from barstore.cli.options import AsJson, StorePath, with_settings
from barstore.cli.summary import Facts, Line, show
from barstore.settings import StrPath, parsed, path
from barstore.train.settings import PredictSpec


@with_settings(PredictSpec)
def predict(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A folder made by train.")],
    store: StorePath,
    out: Annotated[str, typer.Option(metavar="FILE", help="A .parquet or .csv file to write.")],
    *,
    as_json: AsJson = False,
    **settings: Any,
) -> None:
    """Score every window of a store with a trained run.

    \b
    Example:
      barstore predict run store --out scores.parquet --start 2025-07-01
    """
    spec = PredictSpec.pick(settings)
    facts = score_to_file(run, barstore.open(store), parsed("--out", out, path), spec)
    show(facts, [scores_line(facts)], as_json=as_json)


def score_to_file(run: StrPath, store: "barstore.Store", out: Path, spec: PredictSpec) -> Facts:
    from barstore.train.predict import score_pieces
    from barstore.train.scores import write_scores

    count = write_scores(score_pieces(run, store, spec), out, daily=store.daily)
    return {"out": str(out.absolute()), "scores": count}


def scores_line(facts: Facts) -> Line:
    return "scores", f"{facts['scores']:,} rows of date, instrument, score in {facts['out']}"
