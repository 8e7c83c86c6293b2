import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

import barstore
from barstore.atomic_write import writing
from barstore.cli.model_commands.evaluate import evaluation_lines
from barstore.cli.model_commands.predict import score_to_file, scores_line
from barstore.cli.model_commands.train import train_aloud
from barstore.cli.options import AsJson
from barstore.cli.summary import Line, show, store_facts, store_lines
from barstore.errors import OutputError
from barstore.options import parsed, path


def demo(
    out: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="Keep the bars, store, run, scores and report."),
    ] = None,
    *,
    as_json: AsJson = False,
) -> None:
    """Build, train, score and evaluate on a small synthetic market.

    \b
    Example:
      barstore demo --out demo
    """
    from barstore.synthetic import BARS_A_DAY, write_market

    def say(*lines: Line) -> None:
        if not as_json:
            show({}, lines, as_json=False)

    with ExitStack() as cleanup:
        name = cleanup.enter_context(tempfile.TemporaryDirectory()) if out is None else out
        folder: Path = parsed("--out", name, path)
        with writing(folder):
            if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
                raise OutputError(f"{folder} already exists; choose another --out")
            folder.mkdir(parents=True, exist_ok=True)
            days = write_market(folder / "bars", instruments=100, days=120, seed=0)
        say(("", "These bars are synthetic, with a planted signal. Real markets are far harder.\n"))
        store = barstore.build(
            folder / "bars", folder / "store", lookback=BARS_A_DAY, valid_from=days[-25]
        )
        say(*store_lines(store_facts(store)), ("", ""))
        run, scores = folder / "run", folder / "scores.parquet"
        train_aloud(store, run, as_json, {"epochs": 4, "batch_size": 128})
        scored = score_to_file(run, store, scores, None, {})
        judged = barstore.evaluate(scores, store, report=out and folder / "report.html")
    facts = {
        "synthetic": True,
        "out": out and str(folder.absolute()),
        "windows": len(store),
        "scores": scored["scores"],
        "ic": judged["ic"],
        "rank_ic": judged["rank_ic"],
    }
    gone = ("scores", f"{scored['scores']:,} made; --out FOLDER keeps everything, with a report")
    result = ("result", f"validation rank IC {judged['rank_ic']:.3f}, on synthetic bars")
    show(
        facts,
        [("", ""), scores_line(scored) if out else gone, *evaluation_lines(judged), result],
        as_json=as_json,
    )
