"""The engine never looks ahead, and its bytes depend on nothing but the bars."""

import numpy as np
import pytest

from barstore.errors import InputError
from barstore.kernels import series
from barstore.pipeline.features.expressions import engine, evaluation
from barstore.pipeline.features.expressions.engine import Engine
from grids import seeds

from .expression_markets import (
    COLUMNS,
    block_of,
    evaluate,
    market,
    over_spans,
    program_of,
    random_expression,
)


def case(seed):
    """Return a market, its number of times, random expressions, and the generator."""
    random, bars = np.random.default_rng(seed), market(seed, instruments=5, days=7, bars=9)
    texts = [random_expression(random, random.integers(1, 4)) for _ in range(60)]
    texts += over_spans("wild", random.choice(["4", "26", "days=3", '"today"']))
    return bars, bars["date"].nunique(), texts, random


def assert_same_bytes(found, expected, texts):
    assert np.isfinite(expected).mean() > 0.2
    assert [
        t for t, a, b in zip(texts, found, expected, strict=True) if a.tobytes() != b.tobytes()
    ] == []


@pytest.mark.parametrize("seed", seeds(60, default=5))
def test_changing_or_removing_later_bars_changes_no_value(seed):
    bars, times, texts, random = case(seed)
    early = (bars["date"] <= np.unique(bars["date"])[random.integers(25, times - 1)]).to_numpy()
    expected, changed = evaluate(bars, texts), bars.copy()
    changed.loc[~early, COLUMNS] = random.normal(size=((~early).sum(), len(COLUMNS)))
    changed.loc[~early, ["member", "sector"]] = [True, 7.0]
    found = evaluate(changed, texts)
    assert found[:, ~early].tobytes() != expected[:, ~early].tobytes()
    assert_same_bytes(found[:, early], expected[:, early], texts)
    assert_same_bytes(evaluate(bars[early], texts), expected[:, early], texts)


@pytest.mark.parametrize("seed", seeds(60, default=3))
def test_blocks_threads_and_saved_states_change_no_byte(seed, monkeypatch):
    bars, times, texts, random = case(seed)
    expected, cuts = evaluate(bars, texts), random.integers(1, times, 6)
    assert_same_bytes(evaluate(bars, texts, range(1, times)), expected, texts)
    assert_same_bytes(evaluate(bars, texts, [1, *cuts], reload=True), expected, texts)
    monkeypatch.setattr(engine, "_ROWS_FOR_THREADS", 0)
    assert_same_bytes(evaluate(bars, texts, cuts, threads=4), expected, texts)


@pytest.mark.parametrize("seed", seeds(60, default=5))
def test_numpy_gives_the_bytes_of_c(seed, monkeypatch):
    assert evaluation.kernels is pytest.importorskip("barstore.kernels.compiled_series")
    bars, times, texts, random = case(seed)
    expected = evaluate(bars, texts)
    monkeypatch.setattr(evaluation, "kernels", series)
    assert_same_bytes(evaluate(bars, texts, random.integers(1, times, 2)), expected, texts)


def test_days_that_outgrow_the_rings_and_blocks_of_one_row():
    bars = market(1, instruments=1, days=2, bars=40)
    texts = [*over_spans("close", '"today"'), "abs(wild) ** (0.5 + 0 * close)", "close ** 2"]
    assert_same_bytes(evaluate(bars, texts, range(1, 80)), evaluate(bars, texts), texts)


@pytest.mark.parametrize("seed", seeds(20, default=3))
def test_bars_before_the_reach_do_not_matter(seed):
    random, bars = np.random.default_rng(seed), market(seed, instruments=1, days=60, bars=3)
    spans = ["2", "4", "days=2", "days=3", '"today"']
    inner = random.choice(over_spans("close", random.choice(spans)), 12)
    texts = [f"sum(fill({text}, 1), {random.choice(spans)})" for text in inner]
    day = bars["date"].dt.normalize().rank(method="dense")
    for text, reach in zip(texts, program_of(bars, texts).reach.values(), strict=True):
        recent = bars[day >= day.max() - reach.in_days(1)]
        assert len(recent) < len(bars)
        assert evaluate(recent, [text])[0, -1] == pytest.approx(
            evaluate(bars, [text])[0, -1], nan_ok=True
        )


def test_a_preview_gives_the_next_blocks_values_and_changes_nothing():
    bars, _, texts, _ = case(0)
    running = Engine(program_of(bars, texts), sorted(set(bars["instrument"])))
    late = (bars["date"] > "2024-01-08 09:34").to_numpy()
    running.advance(block_of(bars[~late], running.instruments))
    block, expected = block_of(bars[late], running.instruments), evaluate(bars, texts)[:, late]
    running.preview().advance(block_of(bars[late].assign(close=1.0), running.instruments))
    assert_same_bytes(running.preview().advance(block), expected, texts)
    assert_same_bytes(running.advance(block), expected, texts)


def started(text="cs_rank(sum(close, 3)) + max(close, 'today')"):
    bars = market(0)
    running = Engine(program_of(bars, [text]), sorted(set(bars["instrument"])))
    running.advance(block_of(bars[bars["date"] < "2024-01-06"], running.instruments))
    return running, bars


def test_a_late_bar_is_refused_and_changes_nothing():
    running, bars = started()
    before = running.state()
    with pytest.raises(InputError, match="already past a new bar of S000"):
        running.advance(block_of(bars, running.instruments))
    np.testing.assert_equal(running.state(), before)


@pytest.mark.parametrize(
    "damage",
    [lambda x: x[..., :1], lambda x: x[:1], lambda x: x.astype("f4"), lambda x: x.ravel()[:3]],
)
def test_a_damaged_state_is_refused(damage):
    running, _ = started()
    state = running.state()
    for name in state.keys() - {"calendar"}:
        with pytest.raises(InputError, match="damaged"):
            Engine(running.program, running.instruments, state | {name: damage(state[name])})
    with pytest.raises(InputError, match="damaged"):
        Engine(running.program, running.instruments, state | {"counters": -state["counters"]})


def test_the_state_of_other_expressions_is_refused():
    running, bars = started("sum(close, 3)")
    with pytest.raises(InputError, match="other expressions"):
        Engine(program_of(bars, ["sum(volume, 3)"]), running.instruments, running.state())


def test_an_unknown_instrument_is_refused_with_the_nearest():
    with pytest.raises(InputError, match=r"did you mean '000300\.SH'"):
        Engine(program_of(market(0), ['of("000300", close)']), ["000300.SH", "AAPL"])


def test_an_error_on_a_thread_reaches_the_caller(monkeypatch):
    monkeypatch.setattr(engine, "_ROWS_FOR_THREADS", 0)
    monkeypatch.setattr(evaluation.kernels, "across", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        evaluate(market(0), ["mean(cs_rank(close), 3)", "std(close, 4)"], threads=3)
