"""Write the result of an evaluation or of a backtest as an HTML page with charts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from barstore.html_page import table, write_page
from barstore.train.evaluation import charts
from barstore.train.evaluation.charts import bars, lines, summed
from barstore.train.evaluation.figures import json_list, monthly_means
from barstore.train.evaluation.summary import summary_rows, text
from barstore.train.metrics import mean_of_known, outer_deciles, period_returns

if TYPE_CHECKING:
    from barstore.train.evaluation.backtest.result import Backtest

_Record = Mapping[str, Any]
_Rows = Iterable[tuple[str, str]]

_RANK_IC = "A steady rise means steady skill, and a flat part means none."
_LEGS = "A rising line is a gain: from holding the highest decile, or from selling the lowest."
_INSTRUMENTS_LISTED = 40
_FIGURES = (
    ("rank IC", "rank_ic", ".4f"),
    ("its Newey-West t", "rank_ic_t_nw", ".2f"),
    ("IC", "ic", ".4f"),
    ("long-short return", "long_short", ".3%"),
    ("Sharpe ratio", "sharpe", ".2f"),
    ("maximum drawdown", "max_drawdown", ".1%"),
    ("turnover", "turnover", ".0%"),
)


def write_report(out: Path, result: _Record, history: Sequence[_Record]) -> None:
    """Write the result of `evaluate` to `out`. `history` holds the run's epochs, if known."""
    series = result["time_series"]
    sections = [*(_time_series(series) if series else _cross_section(result))]
    if history:
        sections += ["<h1>Training</h1>", charts.learning_curve(history)]
    rows = [*summary_rows(result), ("store", result["store"])]
    rows += [] if result["compared"] else [("scores", result["scores"])]
    dates = "all dates" if result["split"] == "all" else f"the {result['split']} split"
    names = " and ".join(_short(each["scores"]) for each in result["compared"] or [result])
    _write(out, f"{names} on {dates}", result["warnings"], rows, sections)


def write_backtest_report(out: Path, book: "Backtest", rows: _Rows) -> None:
    """Write the result of `backtest` to `out`. `rows` are the lines of its summary."""
    _write(out, f"Backtest of {_short(book.title)}", book.warnings, [*rows], [*_backtest(book)])


def _write(out: Path, title: str, cautions: list[str], rows: _Rows, sections: list[str]) -> None:
    lead = [f"Verdict: {line}" for name, line in rows if name == "verdict"]
    write_page(out, title, cautions, [row for row in rows if row[0] != "verdict"], sections, lead)


def _short(name: str) -> str:
    """Return a path's last part, or its last two if the last is every walk-forward's."""
    parts = Path(name).parts
    return "/".join(parts[-2:] if parts[-1:] == ("scores.parquet",) else parts[-1:]) or name


def _cross_section(result: _Record) -> Iterator[str]:
    by_date, by_month, overlap = result["by_date"], result["by_month"], result["overlap"]
    dates, decay = np.array(by_date["date"], "M8[s]"), result["decay"]
    ics = {"rank IC": summed(by_date["rank_ic"]), "IC": summed(by_date["ic"])}
    curves = {"long-short": np.array(by_date["curve"], float)}
    if compared := result["compared"]:
        names = [f"{n}: {_short(each['scores'])[-36:]}" for n, each in enumerate(compared, 1)]
        series = dict(zip(names, (each["by_date"] for each in compared), strict=True))
        ics = {name: summed(each["rank_ic"]) for name, each in series.items()}
        curves = {name: np.array(each["curve"], float) for name, each in series.items()}
    yield lines("Cumulative rank IC", _RANK_IC, dates, ics, "sum over dates", result["retrained"])
    caption = "The highest decile minus the lowest, before costs."
    yield lines("Long-short return", caption, dates, curves, "sum of returns %")
    if compared:
        rows = [
            [name, *(text(each[key], form) for each in compared)] for name, key, form in _FIGURES
        ]
        head = ["scores", *map(str, range(1, len(compared) + 1))]
        yield table("Side by side", [head, *rows], "; ".join(names) + ".")
        yield "<h1>The first scores in detail</h1>"
    yield charts.deciles(result["deciles"], f"The label is {result['label']}.", "mean label %")
    legs = {f"{leg} leg": summed(by_date[f"{leg}_excess"]) / overlap for leg in ("long", "short")}
    yield lines("The two legs", _LEGS, dates, legs, "return over the mean instrument %")
    curve = np.array(by_date["curve"], float)
    yield charts.drawdown(dates, {"long-short": curve - np.fmax.accumulate(curve).clip(0)})
    caption = "The part of the two deciles that is new on each date."
    yield charts.turnover(dates, by_date["turnover"], caption)
    if len(decay["horizon"]) > 1:
        heights = dict(zip(decay["horizon"], decay["rank_ic"], strict=True))
        yield bars(
            "Decay", "Rank IC at each of the store's horizons.", heights, "horizon", "rank IC"
        )
    yield "<h1>Largest losses</h1>"
    columns = {"long-short": "long_short", "long leg": "long_excess", "short leg": "short_excess"}
    returns = {name: by_date[key] for name, key in columns.items()}
    yield charts.worst("date", "Returns over one horizon.", by_date["date"], returns)
    losses, caption = result["worst_instruments"], "What each added to the long-short return."
    yield charts.worst("instrument", caption, [*losses], {"return": [*losses.values()]})
    yield from charts.months(
        by_month["month"],
        {
            "dates": (by_month["dates"], ","),
            "rank IC": (by_month["rank_ic"], ".4f"),
            "IC": (by_month["ic"], ".4f"),
            "mean long-short": (by_month["long_short"], ".3%"),
        },
    )


def _time_series(figures: _Record) -> Iterator[str]:
    by_day, each, by_month = figures["by_day"], figures["by_instrument"], figures["by_month"]
    days = np.array(by_day["date"], "M8[D]")
    keys = {"after costs": "net_return", "before costs": "gross_return"}
    keys = keys if figures["cost"] else {"before costs": "gross_return"}
    curves = {name: summed(by_day[key]) for name, key in keys.items()}
    caption = "Long where the score is above 0, and short where it is below."
    yield lines("Following the score's sign", caption, days, curves, "sum of returns %")
    falls = {name: c - np.maximum.accumulate(c).clip(0) for name, c in curves.items()}
    yield charts.drawdown(days, falls)
    caption = "The deciles are of each instrument's scores over time."
    yield charts.deciles(figures["deciles"], caption, "mean label %")
    returns = {name: by_day[key] for name, key in keys.items()}
    yield charts.worst("day", "Returns of the position.", by_day["date"], returns)
    columns = {
        "windows": ("windows", ","),
        "rank IC": ("rank_ic", ".4f"),
        "t": ("rank_ic_t_nw", ".2f"),
        "hit rate": ("hit_rate", ".1%"),
    }
    shown = np.argsort(np.negative(each["windows"]), kind="stable")[:_INSTRUMENTS_LISTED]
    rows = [
        [each["instrument"][n], *(text(each[key][n], form) for key, form in columns.values())]
        for n in np.sort(shown)
    ]
    caption = f"The {len(rows)} with the most windows." * (len(rows) < len(each["windows"]))
    yield table("By instrument", [["instrument", *columns], *rows], caption)
    daily = {f"daily, {name}": (by_month[key], ".3%") for name, key in keys.items()}
    yield from charts.months(by_month["month"], {"days": (by_month["dates"], ","), **daily})


def _backtest(book: "Backtest") -> Iterator[str]:
    days = book.days.astype("M8[D]")
    values = {"after costs": book.value, "before costs": book.gross, "benchmark": book.benchmark}
    if np.array_equal(book.value, book.gross):
        del values["after costs"]
    caption = f"The benchmark is {book.benchmark_name}."
    growth = {name: value - 1 for name, value in values.items()}
    yield lines("The book against its benchmark", caption, days, growth, "total return %")
    both = {"book": book.value, "benchmark": book.benchmark}
    yield charts.drawdown(days, {k: v / np.fmax.accumulate(v).clip(1) - 1 for k, v in both.items()})
    excess = {name: v - book.benchmark for name, v in values.items() if name != "benchmark"}
    caption = "The book's total return minus the benchmark's."
    yield lines("Excess return", caption, days, excess, "excess return %")
    yield charts.turnover(days, book.turnover, "Half of the day's trades, over the book's value.")

    yield "<h1>The scores, before costs and limits</h1>"
    ics = {"rank IC": summed(book.rank_ic)}
    yield lines("Cumulative rank IC", _RANK_IC, days, ics, "sum over days", book.retrained)
    caption = "Returns from the next day's open to the open after that."
    yield charts.deciles([*map(mean_of_known, book.deciles.T)], caption, "mean daily return %")
    high, low = (book.deciles.ravel()[ends] for ends in outer_deciles(~np.isnan(book.deciles)))
    middle = np.array([*map(mean_of_known, book.deciles)])
    legs = {"long leg": summed(high - middle), "short leg": summed(middle - low)}
    yield lines("The two legs", _LEGS, days, legs, "return over the mean decile %")
    caption = "Rank IC against the return over several days."
    yield bars("Decay", caption, book.decay, "horizon in trading days", "rank IC")

    yield "<h1>Largest losses</h1>"
    returns = {name: period_returns(value) for name, value in both.items()}
    yield charts.worst("day", "Daily returns.", days.astype(str).tolist(), returns)
    caption = "Losses after costs, as a part of the starting cash."
    yield charts.worst("instrument", caption, book.names, {"return": book.profit})
    by_month = monthly_means(book.days, {"rank_ic": book.rank_ic})
    own, other = (
        period_returns(value[np.cumsum(by_month["dates"]) - 1]) for value in both.values()
    )
    columns = {"book": own, "benchmark": other, "difference": own - other}
    monthly = {name: (json_list(column), ".2%") for name, column in columns.items()}
    yield from charts.months(by_month["month"], monthly | {"rank IC": (by_month["rank_ic"], ".3f")})
