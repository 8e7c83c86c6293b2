"""Small ragged markets, and a way to run the engine on them in blocks."""

import io
from itertools import pairwise

import numpy as np
import pandas as pd

from barstore.pipeline.features.expressions.engine import Engine, EngineBlock
from barstore.pipeline.features.expressions.program import compile_program

COLUMNS = ["close", "volume", "large", "wild"]
OF_ONE = [
    "first",
    "count",
    "sum",
    "mean",
    "min",
    "max",
    "median",
    "var",
    "std",
    "skew",
    "kurt",
    "rank",
    "argmin",
    "argmax",
    "slope",
    "rsquare",
    "resid",
    "wma",
]
ACROSS = ["cs_rank", "cs_zscore", "cs_mean", "cs_median", "cs_demean"]


def market(seed, instruments=4, days=6, bars=7):
    """Bars with late listings, suspensions, holes, ties, constant stretches and outliers."""
    random, frames = np.random.default_rng(seed), []
    day = np.repeat(pd.bdate_range("2024-01-03", periods=days).to_numpy(), bars)
    times = day + np.tile(np.arange(571, 571 + bars), days).astype("m8[m]")
    for number in range(instruments):
        n = len(times)
        moves = random.integers(-3, 4, n) * (np.arange(n) // 9 % 3 != number % 3)
        frame = pd.DataFrame({"date": times, "instrument": f"S{number:03}"}).assign(
            close=500 + moves.cumsum() / 4,
            volume=random.integers(0, 4, n) * 100.0,
            large=1e9 + random.normal(size=n),
            wild=random.normal(size=n) * np.where(random.random(n) < 0.05, 1e12, 1),
            sector=random.choice([0, 1, 2, np.nan], n, p=[0.4, 0.4, 0.1, 0.1]),
            member=random.random(n) < 0.8,
        )
        for name in COLUMNS:
            frame.loc[
                (random.random(n) < 0.1) | (np.arange(n) // 6 == random.integers(8)), name
            ] = np.nan
        suspended = np.repeat(random.random(days) < 0.15, bars)
        frames.append(frame[(random.random(n) > 0.1) & ~suspended][number % 4 * 3 :])
    return pd.concat(frames, ignore_index=True)


def block_of(bars, instruments):
    minutes = bars["date"].to_numpy().astype("M8[m]").astype(np.int64)
    return EngineBlock(
        owner=np.searchsorted(instruments, bars["instrument"].to_numpy(str)),
        times=minutes,
        days=minutes // 1440,
        columns={name: bars[name].to_numpy(float) for name in bars.select_dtypes("number")},
        minutes=minutes % 1440,
        members=bars["member"].to_numpy() if "member" in bars else None,
    )


def program_of(bars, expressions):
    if not isinstance(expressions, dict):
        expressions = {f"f{number}": text for number, text in enumerate(expressions)}
    return compile_program(expressions, list(bars.select_dtypes("number")))


def evaluate(bars, expressions, cuts=(), reload=False, **options):
    """Return (features, bars). With `reload`, each block has a new engine and a saved state."""
    program, times = program_of(bars, expressions), np.unique(bars["date"], return_inverse=True)[1]
    result, engine = np.empty((len(program.outputs), len(bars))), None
    for start, stop in pairwise([0, *sorted(cuts), len(bars)]):
        if engine is None or reload:
            seen = bars["instrument"][times < stop] if reload else bars["instrument"]
            state = engine and saved(engine.state())
            engine = Engine(program, sorted({*seen, *program.instruments}), state, **options)
        rows = (start <= times) & (times < stop)
        result[:, rows] = engine.advance(block_of(bars[rows], engine.instruments))
    return result


def saved(state):
    np.savez(file := io.BytesIO(), **state)
    return dict(np.load(io.BytesIO(file.getvalue()), allow_pickle=False))


def over_spans(x, span):
    """Every operator over one span."""
    texts = [f"{name}({x}, {span})" for name in OF_ONE]
    texts += [f"{name}({x}, volume, {span})" for name in ("corr", "cov")]
    texts += [f"quantile({x}, 0.3, {span})" if "=" in span else f"quantile({x}, {span}, 0.3)"]
    return texts + [
        f"{name}({x}, {span})" for name in ("lag", "delta", "ema") if "today" not in span
    ]


def random_expression(random, depth):
    def pick(*choices):
        return choices[random.integers(len(choices))]

    if not depth:
        return pick(*COLUMNS, *COLUMNS, "bar_of_day", "minute_of_day", "weekday", "2")
    x, y = random_expression(random, depth - 1), random_expression(random, random.integers(depth))
    span = pick("1", "2", "3", "11", "19", "days=1", "days=2", "days=3", '"today"')
    return pick(
        *(pick(*over_spans(x, span)) for _ in range(4)),
        f"corr({x}, {y}, {span})",
        f"{pick(*ACROSS)}({x}{pick('', ', sector')})",
        f'of("S001", {x})',
        f"({x} {pick(*'+-*/<>&|', '**', '==', '!=', '>=')} {y})",
        f"{pick('abs', 'sign', 'sqrt', 'exp', 'log', 'log1p', 'is_missing', '-', '~')}({x})",
        pick(f"fill({x}, {y})", f"where({x} > 0, {y}, 1)", f"clip({x}, 0, {y})"),
    )
