"""The `demo` command, which runs the whole workflow on synthetic bars."""

import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Option

import barstore
from barstore.atomic_write import writing
from barstore.cli.flags import AsJson
from barstore.cli.model_commands.evaluate import evaluation_lines
from barstore.cli.model_commands.predict import score_to_file, scores_line
from barstore.cli.model_commands.train import print_epoch
from barstore.cli.summary import BLANK, print_lines, show, store_facts, store_lines
from barstore.errors import OutputError
from barstore.options import parsed, path

_OUT_HELP = """Keep the bars, store, run, scores and report in this folder, which must be new or
empty. Default: use a temporary folder and delete it."""
_NOTICE = "These bars are synthetic and contain a planted signal. Real markets are far harder."


def demo(
    out: Annotated[str | None, Option(metavar="FOLDER", help=_OUT_HELP)] = None,
    *,
    as_json: AsJson = False,
) -> None:
    """Build, train, score and evaluate on a small synthetic market.

    \b
    Example:
      barstore demo --out demo
    """
    from barstore.synthetic import BARS_A_DAY, write_market

    with tempfile.TemporaryDirectory() if out is None else nullcontext(out) as name:
        folder: Path = parsed("--out", name, path)
        bars, run, scores = folder / "bars", folder / "run", folder / "scores.parquet"
        with writing(folder):
            if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
                raise OutputError(f"{folder} already exists; choose another --out")
            folder.mkdir(parents=True, exist_ok=True)
            days = write_market(bars, instruments=100, days=120, seed=0)
        if not as_json:
            print_lines([("", _NOTICE), BLANK])
        store = barstore.build(bars, folder / "store", lookback=BARS_A_DAY, valid_from=days[-25])
        if not as_json:
            print_lines([*store_lines(store_facts(store)), BLANK])
        on_epoch = None if as_json else print_epoch
        barstore.train_model(store, run, on_epoch=on_epoch, epochs=4, batch_size=128)
        scored = score_to_file(run, store, scores, None, {})
        evaluation = barstore.evaluate(scores, store, report=out and folder / "report.html")
    facts = {
        "synthetic": True,
        "out": out and str(folder.absolute()),
        "windows": len(store),
        "scores": scored["scores"],
        "ic": evaluation["ic"],
        "rank_ic": evaluation["rank_ic"],
    }
    not_kept = ("scores", f"{scored['scores']:,} made; --out FOLDER keeps all files and a report")
    result = ("result", f"validation rank IC {evaluation['rank_ic']:.3f}, on synthetic bars")
    lines = [BLANK, scores_line(scored) if out else not_kept, *evaluation_lines(evaluation), result]
    show(facts, lines, as_json=as_json)
