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
from barstore.cli.model_commands.walk_forward import period_lines, print_model
from barstore.cli.summary import BLANK, print_lines, show, store_facts, store_lines
from barstore.errors import OutputError
from barstore.options import parsed, path
from barstore.train.settings.keywords import TrainOptions

_OUT_HELP = """Keep the bars, store, run, scores and report in this folder, which must be new or
empty. Default: use a temporary folder and delete it."""
_NOTICE = "These bars are synthetic and contain a planted signal. Real markets are far harder."
_FEATURES = {
    "_step": "close / lag(close, 1) - 1",
    "pressure": 'cs_rank(mean(imbalance, "today"))',  # the planted signal; the others are noise
    "day_return": "cs_rank(close / lag(close, days=1))",
    "volatility": 'cs_rank(std(_step, "today"))',
}
_TRAINING = TrainOptions(
    width=16, target="rank", epochs=3, batch_size=64, learning_rate=0.005, seeds=2
)


def demo(
    out: Annotated[str | None, Option(metavar="FOLDER", help=_OUT_HELP)] = None,
    *,
    as_json: AsJson = False,
) -> None:
    """Derive features, walk forward, evaluate and backtest on a small synthetic market.

    \b
    Example:
      barstore demo --out demo
    """
    from barstore.synthetic import write_market
    from barstore.train.evaluation.backtest.result import summary_rows

    with tempfile.TemporaryDirectory() if out is None else nullcontext(out) as name:
        folder: Path = parsed("--out", name, path)
        bars, run, scores = folder / "bars", folder / "run", folder / "scores.parquet"
        with writing(folder):
            if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
                raise OutputError(f"{folder} already exists; choose another --out")
            folder.mkdir(parents=True, exist_ok=True)
            days = write_market(bars, instruments=100, days=120, seed=0)
        say = (lambda _: None) if as_json else print_lines
        say([("", _NOTICE), BLANK])
        first = days[len(days) // 2]
        store = barstore.build(
            bars,
            folder / "store",
            derive=_FEATURES,
            window_of="decisions",
            lookback=3,
            label="next-open",
            valid_from=first,
        )
        say([*store_lines(store_facts(store)), BLANK])
        on_model = None if as_json else print_model
        walk = barstore.train_walk_forward(
            store, run, on_model=on_model, first=first, retrain="month", model="mlp", **_TRAINING
        )
        say([BLANK, *period_lines(walk), BLANK])
        scored = score_to_file(run, store, scores, None, {})
        evaluation = barstore.evaluate(scores, store, report=out and folder / "report.html")
        book = barstore.backtest(scores, bars, top=10, cost="5,15")
    facts = {
        "synthetic": True,
        "out": out and str(folder.absolute()),
        "windows": len(store),
        "scores": scored["scores"],
        "ic": evaluation["ic"],
        "rank_ic": evaluation["rank_ic"],
    }
    not_kept = ("scores", f"{scored['scores']:,} made; --out FOLDER keeps all files and a report")
    result = ("result", f"out-of-sample rank IC {evaluation['rank_ic']:.3f}, on synthetic bars")
    lines = [*evaluation_lines(evaluation), BLANK, *summary_rows(book), BLANK]
    show(facts, [*lines, scores_line(scored) if out else not_kept, result], as_json=as_json)
