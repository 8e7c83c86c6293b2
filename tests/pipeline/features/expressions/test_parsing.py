"""Reading and compiling expressions: spellings, reach, messages and limits."""

import re
from pathlib import Path

import pytest

from barstore.errors import SettingsError
from barstore.pipeline.features.expressions.definitions import columns_named, read_definitions
from barstore.pipeline.features.expressions.operators import CLOCK, PARAMETERS, QLIB_NAMES
from barstore.pipeline.features.expressions.program import compile_program

COLUMNS = ["open", "high", "low", "close", "volume", "pe", "peTTM", "成交额"]
PAGE = (Path(__file__).parents[4] / "docs/features.md").read_text()


def compiled(*items, columns=COLUMNS, intraday=True):
    return compile_program(read_definitions(items), columns, ["industry"], intraday=intraday)


@pytest.mark.parametrize(
    ("qlib", "plain"),
    [
        ("Ref($close, 1) / $CLOSE", "lag(close, 1) / close"),
        ("MED($low, 5) + IdxMax($high, 5)", "argmax(high, 5) + median(low, 5)"),
        (
            "If(Gt($close, $open), Greater($low, 1), Less($low, 1))",
            "where(open < close, maximum(low, 1), minimum(low, 1))",
        ),
        ("if(and($low, not($high)), 1, or($low, 2))", "where(low & ~high, 1, low | 2)"),
        ("Power(Resi($close, 9), 2)", "resid(close, 9) ** 2"),
        ("Mask($close, '$if(#')", "of('$if(#', close)  # a comment"),
        ("$vwap", "(high + low + close) / 3"),
        ("Quantile($close, 0.2, days=3)", "quantile(close,  # a comment\n days=3, q=0.2)"),
    ],
)
def test_two_spellings_are_one_node(qlib, plain):
    results = compiled(f"a = {qlib}", f"b = {plain}", "c = close").results
    assert results["a"] == results["b"] != results["c"]


def test_only_what_the_features_need_is_computed():
    program = compiled("_a = cs_rank(pe)", "_b = std(close, 9)", "c = _b / std(close, 9)")
    assert (program.outputs, program.columns, len(program.nodes)) == (("c",), ("close",), 3)
    assert not program.crosses and compiled("a = cs_rank(pe, industry)").crosses


def test_vwap_is_the_column_or_else_an_earlier_name():
    assert compiled("a = $vwap", columns=["vwap"]).columns == ("vwap",)
    program = compiled("_vwap = open", "a = $vwap")
    assert (program.columns, program.notes) == (("open",), ())
    assert "(high + low + close) / 3" in compiled("a = $vwap").notes[0]
    assert columns_named({"a": "$VWAP + pe"}) >= {"vwap", "high", "low", "close", "pe"}


def test_spans_that_mean_something_else_on_intraday_bars_are_pointed_out():
    items = ["alpha158", "a = sum(volume, days=20)", 'b = sum(sum(volume, "today"), days=20)']
    [warning], daily = compiled(*items).warnings, compiled(*items, intraday=False)
    assert 'sum(sum(volume, "today"), days=20)' in warning and "--derive a" in warning
    assert "spans of alpha158 are bars" in compiled(*items).notes[-1]
    assert not daily.warnings and len(daily.notes) == 1


@pytest.mark.parametrize(
    ("text", "reach", "warm_up"),
    [
        ("close", "this bar", "this bar"),
        ("std(delta(close, 1), 20)", "20 bars", "20 bars"),
        ("ema(close, 10)", "39 bars", "9 bars"),
        ('sum(close, "today")', "today", "today"),
        (
            "mean(lag(close, days=20), 5) + lag(close, 2)",
            "20 days and 4 bars",
            "20 days and 4 bars",
        ),
    ],
)
def test_reach(text, reach, warm_up):
    program = compiled(f"a = {text}")
    assert (str(program.reach["a"]), str(program.warm_up["a"])) == (reach, warm_up)


@pytest.mark.parametrize(
    ("text", "marked", "advice"),
    [
        ("Ref($close, -1)", "-1", "look-ahead"),
        ("lag(close, days=-2)", "-2", "look-ahead"),
        ("1 + close.shift(-1)", "close.shift(-1)", "look-ahead"),
        ("shift(close, -1)", "shift(close, -1)", "look-ahead"),
        ("shift(close, 1)", "shift", "lag(x, SPAN)"),
        ("ts_maen(close, 3)", "ts_maen", "mean(x, SPAN)"),
        ("Mad($close, 3)", "Mad", "lists the operators"),
        ("weekday()", "weekday", "without brackets"),
        ("open / clsoe", "clsoe", "did you mean 'close'"),
        ("vol * 2", "vol", "did you mean 'volume'"),
        ("later + 1", "later", "only earlier names"),
        ("industry + 1", "industry", "only be a group"),
        ("cs_rank(pe, 'industry')", "'industry'", "without quotes"),
        ("of(SPY, close)", "SPY", "in quotes"),
        ("rank(close)", "rank(close)", "cs_rank(x)"),
        ("mean(close, window=3)", "window=3", "no such keyword"),
        ("mean(close, 3, days=3)", "mean(close, 3, days=3)", "number of arguments"),
        ("mean(close, 2.5)", "2.5", "whole number"),
        ("Ref($close, 0)", "0", "whole number"),
        ("max(close, open)", "open", "maximum(x, y)"),
        ("mean(close, 100001)", "100001", "100,000 bars"),
        ("mean(close, days=10001)", "10001", "10,000 days"),
        ('ema(close, "today")', '"today"', "number of bars"),
        ("quantile(close, 5, 80)", "80", "from 0 to 1"),
        ("low > 1 & low < 2", "low > 1 & low < 2", "brackets"),
        ("low and high", "low and high", "write &"),
        ("close ^ 2", "close ^ 2", "write **"),
        ("close * 1e999", "1e999", "too large"),
        ("mean(close, 5", "(", "never closed"),
        ("close +\0 1", "?", "U+0000"),
        ("__import__('os')", "__import__", "no operator"),
        ("(lambda: 1)()", "(lambda: 1)()", "only numbers"),
    ],
)
def test_a_fault_is_marked_and_explained(text, marked, advice):
    with pytest.raises(SettingsError) as caught:
        compiled(f"a = {text}", "later = 1")
    message, line, carets = str(caught.value).splitlines()
    assert message.startswith("--derive a: ") and advice in message
    assert line[carets.index("^") : len(carets)] == marked


@pytest.mark.parametrize(
    ("text", "warns"),
    [
        ("(close > open) & volume > 100", True),
        ("volume > 100 | ~(close > open)", True),
        ("(close > open) & (volume > 100)", False),
        ("(low & high) == (open | close)", False),
        ("close + 1 > open * 2", False),
    ],
)
def test_a_comparison_that_lacks_its_brackets_gets_a_warning(text, warns):
    warnings = compiled(f"a = 2 * ({text})", intraday=False).warnings
    assert [f"in {text}, & and | apply before" in warning for warning in warnings] == [True] * warns


def test_the_caret_allows_for_wide_characters():
    with pytest.raises(SettingsError, match=r"\n    成交额 \+ x\n {13}\^$"):
        compiled("a = 成交额 + x")


@pytest.mark.parametrize(
    ("items", "message"),
    [
        (["a = " + "close + " * 600 + "1"], "limit is 4,000"),
        (["a = " + "-" * 3000 + "close"], "100 levels"),
        (["a = " + "abs(" * 300 + "1" + ")" * 300], "100 levels"),
        (["a = 1" + "+1" * 1500], "100 levels"),
        ([f"a{n} = 1" for n in range(2001)], "at most 2,000"),
        (["close = 1"], "already a column"),
        (["a = 1", "a = 2"], "twice"),
        (["a ="], "empty"),
        (["5d = 1"], "cannot name"),
        (["close >= open"], "not NAME=EXPRESSION"),
        (["@no-such-file"], "cannot read"),
    ],
)
def test_bad_definitions_are_refused(items, message):
    with pytest.raises(SettingsError, match=message):
        compiled(*items)


def test_a_long_chain_of_names_needs_no_recursion():
    items = ["_0 = close", *(f"_{n + 1} = lag(_{n}, 1)" for n in range(1500)), "a = _1500"]
    assert compiled(*items).reach["a"].bars == 1500


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_a_file_of_expressions(tmp_path, encoding):
    text = "# 动量\r\n\r\n_a\t= close  # 收盘\r\nalpha158\r\nb = _a == 1\r\n"
    (path := tmp_path / "features.txt").write_bytes(text.encode(encoding))
    found = read_definitions([f"@{path}"])
    assert (len(found), found["_a"], found["b"]) == (160, "close", "_a == 1")


def test_the_manual_lists_every_operator_and_its_recipes_compile():
    assert {*PARAMETERS, *QLIB_NAMES, *CLOCK} <= set(re.findall(r"\w+", PAGE.lower()))
    recipes = re.findall(r"```ini\n(.*?)```", PAGE, re.DOTALL)
    assert len(recipes) >= 3
    for recipe in recipes:
        program = compiled(*(line for line in recipe.splitlines() if line and line[0] != "#"))
        assert program.outputs and not program.warnings
