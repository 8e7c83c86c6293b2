"""`barstore.backtest`: read scores and bars, trade the book, and write its files."""

import warnings
from contextlib import ExitStack
from dataclasses import fields
from itertools import chain
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from barstore.errors import BarstoreWarning, InputError, SettingsError
from barstore.formatting import counted, listed
from barstore.options import day, merge_options, parsed
from barstore.store.base.units import Floats, Ints
from barstore.store.time.clock import day_number, day_text
from barstore.store.value_table import unmatched_names
from barstore.train.evaluation.backtest.daily_scores import DailyScores
from barstore.train.evaluation.backtest.forecast_quality import ForecastQuality
from barstore.train.evaluation.backtest.result import Backtest, summary_rows
from barstore.train.evaluation.backtest.simulation import Simulation
from barstore.train.evaluation.backtest.trade_file import check_destination, trade_writer
from barstore.train.evaluation.score_table import ScoreSource, ScoreTable
from barstore.train.settings.backtest_options import BacktestOptions, BacktestSpec

if TYPE_CHECKING:
    from barstore.pipeline.daily_prices import DailyPrices


def backtest(
    scores: ScoreSource, source: Any, **settings: Unpack[BacktestOptions]
) -> dict[str, Any]:
    """Trade a long-only book of the best scores, and return the figures in docs/backtesting.md.

    `scores` is a file, a folder, a frame or a walk-forward, with one score for each date and
    instrument. `source` is any source of bars, as for `barstore.build`. The keywords are the flags
    of `barstore backtest`, and the result is what it prints with --json.
    """
    from barstore.pipeline.daily_prices import GROUPS, DailyPrices

    given = merge_options([BacktestSpec, *GROUPS], settings, None)
    spec = BacktestSpec(
        **{entry.name: given.pop(entry.name, None) for entry in fields(BacktestSpec)}
    )
    if isinstance(spec.limit, str) != ("join" in given):
        raise SettingsError(
            "--join only supplies the column of --limit; name that column, or drop --join"
            if "join" in given
            else f"--limit {spec.limit} names a column; give its table with --join, or a number"
        )
    if spec.trades:
        check_destination(spec.trades)
    if spec.report:
        from barstore.html_page import check_report_path

        check_report_path(spec.report)
    with ExitStack() as stack:
        prices = DailyPrices(source, given, stack)
        memory, time_format = prices.settings.resources.memory, given.get("time_format")
        table = ScoreTable.read(scores, memory, time_format, prices.zone)
        book = _trade(spec, table, prices, stack)
    files = {"report": spec.report, "trades": spec.trades}
    result = book.to_json() | {key: file and str(file.absolute()) for key, file in files.items()}
    if spec.report:
        from barstore.train.evaluation.html_report import write_backtest_report

        write_backtest_report(spec.report, book, summary_rows(result))
    for message in book.warnings:
        warnings.warn(message, BarstoreWarning, stacklevel=2)
    return result


def _trade(
    spec: BacktestSpec, table: ScoreTable, prices: "DailyPrices", stack: ExitStack
) -> Backtest:
    """Run the book from the day after the first scores to the day after the last."""
    names = sorted({*table.instruments, *filter(None, [spec.benchmark])})
    scores = DailyScores(table, names, spec.at, prices.rule, prices.span)
    if scores.first_day > scores.last_day:
        raise InputError(
            f"no score lies between --start and --end: {table.name} runs from {table.describe()}"
        )
    prices.read(scores.first_day)
    calendar, notes = prices.calendar, prices.diagnostics.notes
    first, last = calendar.searchsorted([scores.first_day, scores.last_day], "right").tolist()
    days = calendar[(first := max(first, 1)) : last + 1]
    _check_overlap(spec, table, prices, len(days))
    notes += table.notes
    _check_seen_days(table, days, prices)
    eligible, limit = prices.eligible(names), _Limit(spec, prices, names)
    write = spec.trades and stack.enter_context(trade_writer(spec.trades, names, notes))
    run, quality = Simulation(spec, names, days), ForecastQuality(len(days))
    known = chain([None], scores.on(calendar))  # at each day's open
    for number, (date, opens, closes) in enumerate(prices.days(names, first + len(days)), -first):
        today = next(known)
        if number < 0:
            run.remember(closes)
            continue
        if today is not None:
            today[~eligible(calendar[first + number - 1])] = np.nan
        trades = run.step(number, today, opens, closes, limit.on(date, today))
        if write and trades:
            write(date, trades)
        if spec.report:
            quality.add(number, today, opens)
    for _ in known:  # the rest of the scores are checked too
        pass
    if not run.scored.any():
        raise InputError(
            f"no score in {table.name} is left to trade on the days of the bars; check --at, "
            "--universe, --instruments, --start and --end"
        )
    if 2 * (trading := int(np.count_nonzero(run.scored))) <= len(days):
        notes.append(f"{counted(trading, 'day')} had scores to trade on, and the others had none")
    return Backtest(
        title=table.name,
        settings=spec.describe(),
        days_per_year=spec.days_per_year,
        days=days,
        value=run.values[:, 0],
        gross=run.values[:, 1],
        benchmark=np.cumprod(1 + run.benchmark_returns, dtype=np.float64),
        benchmark_name=spec.benchmark or "the scored instruments, equally weighted",
        turnover=run.turnover,
        held=run.held,
        costs=run.costs,
        blocked_buys=run.book.blocked_buys,
        blocked_sells=run.book.blocked_sells,
        names=names,
        profit=run.profit,
        rank_ic=quality.rank_ics[1],
        deciles=quality.deciles,
        decay=quality.decay,
        retrained=np.array(table.retrained, "M8[D]").astype(np.int64),
        notes=notes,
        warnings=[*prices.diagnostics.warnings, *scores.warnings, *limit.warnings, *run.warnings()],
    )


def _check_overlap(spec: BacktestSpec, table: ScoreTable, prices: "DailyPrices", days: int) -> None:
    """Raise if the scores and the bars have nothing in common, and warn if they have little."""
    with_bars, cautions = set(prices.instruments), prices.diagnostics.warnings
    examples = listed(map(repr, prices.instruments), 3)
    if not days or with_bars.isdisjoint(table.instruments):
        first, last = map(day_text, prices.calendar[[0, -1]])
        raise InputError(
            f"the scores and the bars share no {'instrument' if days else 'day to trade on'}: "
            f"{table.name} runs from {table.describe()}, and the bars read from {first} to {last}, "
            f"with {examples}; give the scored instruments' bars, up to the day after the scores"
        )
    if spec.benchmark and spec.benchmark not in with_bars:
        raise SettingsError(
            f"--benchmark {spec.benchmark} has no bars (they have {examples}); add its bars to "
            "the sources"
        )
    if spelling := unmatched_names(table.name, table.instruments, with_bars):
        cautions.append(spelling)
    elif absent := sorted(set(table.instruments) - with_bars):
        cautions.append(f"scored instruments without bars cannot be bought: {listed(absent, 3)}")
    if table.all_equal:
        cautions.append(f"all scores in {table.name} are equal, so the book goes by name alone")


def _check_seen_days(table: ScoreTable, days: Ints, prices: "DailyPrices") -> None:
    """Say so if the scores record that their model saw days on which the book trades."""
    log = prices.diagnostics
    uses = {"last_train_day": "was trained on", "last_seen_day": "chose its epoch on"}
    for (key, use), messages in zip(uses.items(), (log.warnings, log.notes), strict=True):
        last = parsed(f"the scores' {key}", table.provenance.get(key) or "0001-01-01", day)
        if not table.retrained and (count := int(np.count_nonzero(days <= day_number(last)))):
            messages.append(
                f"the model {use} days up to {last}, which covers {count:,} of the book's "
                f"{counted(len(days), 'day')}, so it looks better here than it will on new bars; "
                "give a later --start"
            )
            return


class _Limit:
    """The price limit of each instrument and day, as a fraction. It is NaN where there is none."""

    def __init__(self, spec: BacktestSpec, prices: "DailyPrices", names: list[str]) -> None:
        self._limit, self._names, self.warnings = spec.limit, names, list[str]()
        percent = spec.limit if isinstance(spec.limit, float) else np.nan
        self._constant = np.full(len(names), percent / 100)
        if isinstance(spec.limit, str):
            self._column = prices.known_at_open(spec.limit, names)

    def on(self, day: int, scores: Floats | None) -> Floats:
        if scores is None or not isinstance(self._limit, str):
            return self._constant
        percent = self._column(day)
        if len(wrong := np.flatnonzero(percent < 0.5)):
            raise InputError(
                f"--limit {self._limit} is {percent[wrong[0]]:g} for {self._names[wrong[0]]} on "
                f"{day_text(day)}; give it in percent, such as 9.5"
            )
        if not self.warnings and len(lack := np.flatnonzero(np.isnan(percent) & ~np.isnan(scores))):
            self.warnings.append(
                f"--limit {self._limit} is missing for some scored instruments, the first being "
                f"{self._names[lack[0]]} on {day_text(day)}; they trade without a limit"
            )
        return percent / 100
