"""Newey-West errors, neutralising, decay, several tables of scores, and the work by blocks."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.stats import rankdata

import barstore
from barstore import BarstoreError, BarstoreWarning
from barstore.cli.model_commands.evaluate import evaluation_lines
from barstore.train import metrics
from barstore.train.evaluation import score_table
from barstore.train.evaluation.backtest.run import backtest
from barstore.train.evaluation.evaluate import evaluate_scores
from barstore.train.evaluation.figures import mean_with_error
from markets import days

pytestmark = pytest.mark.filterwarnings("ignore:--neutralise .* has no date")

NAMES = [f"{n:06}" for n in range(40)]
INDUSTRIES = pd.DataFrame({"code": NAMES, "industry": list("abcde") * 8})


def market(seed=0):
    """Return 120 days of bars with suspensions, in which each industry moves together."""
    rng = np.random.default_rng(seed)
    steps = rng.normal(0, 0.01, (40, 120)) + np.tile(rng.normal(0, 0.01, (5, 120)), (8, 1))
    bars = days(**dict(zip(NAMES, 20 * np.exp(steps.cumsum(1)), strict=True)))
    return bars[np.random.default_rng(0).random(len(bars)) < 0.95]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    out = tmp_path_factory.mktemp("judged") / "s"
    return barstore.build(market(), out, lookback=1, horizon="1,5,10", valid_from="2024-06-03")


def scored(store, seed=1, noise=0.1):
    index, rng = store.index, np.random.default_rng(seed)
    score = index["label_5"].fillna(0) + rng.normal(0, noise, len(index))
    return index.assign(score=score)[rng.random(len(index)) < 0.9]


def rank_ic(table, x="score", y="label"):
    pairs = table.dropna(subset=[x, y])
    return pairs.groupby("date")[[x, y]].corr("spearman")[x].xs(y, level=1)


def hac_fit(values, lags):
    model = sm.OLS(np.array(values), np.ones(len(values)))
    return model.fit(cov_type="HAC", cov_kwds={"maxlags": lags})


@pytest.mark.parametrize(("horizon", "lags"), [(1, 4), (5, 4), (10, 9)])
def test_the_t_statistics_equal_statsmodels(store, horizon, lags):
    result = barstore.evaluate(scored(store), store, split="all", horizon=horizon)
    assert result["nw_lags"] == lags
    for key in ("ic", "rank_ic", "long_short"):
        fit = hac_fit(result["by_date"][key], lags)
        assert result[f"{key}_t_nw"] == pytest.approx(fit.tvalues[0], rel=1e-10)
        assert_allclose(result[f"{key}_interval"], fit.conf_int()[0], atol=1e-5)


def test_about_one_seed_in_twenty_looks_significant_on_noise():
    passed = []
    for seed in range(400):
        rng = np.random.default_rng(seed)
        labels = np.lib.stride_tricks.sliding_window_view(rng.normal(size=(254, 10)), 5, 0).sum(2)
        ics = metrics.rank_ics(np.arange(250).repeat(10), rng.normal(size=2500), labels.ravel())
        passed.append(abs(mean_with_error("ic", ics, 5)["ic_t_nw"]) > 1.96)
    assert 0.03 < np.mean(passed) < 0.08


def test_the_summary_leads_with_the_verdict(store):
    good = scored(store)
    for table, significant, words in (
        (good, True, "above zero by more than chance"),
        (good.assign(score=-good["score"]), True, "rank in reverse"),
        (scored(store, noise=1e6), False, "cannot be told from zero"),
    ):
        result = barstore.evaluate(table, store, split="all")
        heading, line = evaluation_lines(result)[0]
        assert (heading, result["significant"]) == ("verdict", significant)
        assert words in line and "few dates" not in line
        assert "{:.4f} to {:.4f}".format(*result["rank_ic_interval"]) in line
    assert "few dates" in barstore.evaluate(good, store, horizon=5)["verdict"]


def test_equal_scores_get_one_message(store, tmp_path):
    with pytest.warns(BarstoreWarning, match="all the scores are equal"):
        result = barstore.evaluate(store.index.assign(score=0.1), store, report=tmp_path / "r.html")
    assert (result["rank_ic"], result["notes"], len(result["warnings"])) == (None, [], 1)
    json.dumps(result, allow_nan=False)


def test_decay_months_legs_and_losses_equal_pandas(store):
    table = scored(store)
    result = barstore.evaluate(table, store, split="all")
    expected = [rank_ic(table, y=f"label_{h}").mean() for h in result["decay"]["horizon"]]
    assert_allclose(result["decay"]["rank_ic"], expected)
    monthly = rank_ic(table).groupby(lambda date: f"{date:%Y-%m}")
    assert result["by_month"]["month"] == list(monthly.groups)
    assert result["by_month"]["dates"] == list(monthly.size())
    assert_allclose(result["by_month"]["rank_ic"], monthly.mean())
    table = table.dropna(subset="label")
    by_date = table.groupby("date")
    place = 10 * (by_date["score"].rank() - 1) / (by_date["score"].transform("size") - 1)
    long, short, mean = table[place > 9], table[place <= 1], by_date["label"].mean()
    assert_allclose(result["by_date"]["long_excess"], long.groupby("date")["label"].mean() - mean)
    assert_allclose(result["short_excess"], (mean - short.groupby("date")["label"].mean()).mean())
    parts = [leg["label"] / leg.groupby("date")["label"].transform("size") for leg in (long, short)]
    losses = pd.concat([parts[0], -parts[1]]).groupby(table["instrument"]).sum().nsmallest(5)
    assert result["worst_instruments"] == pytest.approx(losses[losses < 0].to_dict())


@pytest.mark.parametrize("on", [None, "industry", "size"])
def test_residuals_equal_a_least_squares_fit(store, on):
    table, rng = scored(store), np.random.default_rng(2)
    side = store.index[["date", "instrument"]].merge(
        INDUSTRIES.rename(columns={"code": "instrument"})
    )
    side = side.assign(size=rng.lognormal(size=len(side)).round(1), name=side["instrument"] + "x")
    side = side.assign(board=rng.choice(["main", "star"], len(side))).query("instrument > '000001'")
    result = barstore.evaluate(table, store, split="all", neutralise=(side, "15:00"), on=on)
    columns, rows = (on or "industry,board,size").split(","), table.merge(side)
    for _, day in rows.groupby("date"):
        x = pd.get_dummies(day.assign(size=day["size"].rank())[columns]).assign(constant=1)
        fit = np.linalg.lstsq(x := x.to_numpy(float), day["score"])[0]
        rows.loc[day.index, "score"] -= x @ fit
    expected = barstore.evaluate(rows, store, split="all")
    for key in ("ic", "rank_ic"):
        assert_allclose(result["by_date"][key], expected["by_date"][key], atol=1e-9)
    assert sorted(result["neutralised"]["on"]) == sorted(columns)
    assert result["neutralised"]["left_out"] == len(table) - len(rows) > 0
    assert any("'name' is left out" in note for note in result["notes"]) == (on is None)


def test_a_bet_on_industries_loses_its_ic(store):
    table = store.index.merge(INDUSTRIES, left_on="instrument", right_on="code").drop(
        columns="code"
    )
    table["score"] = table.groupby(["date", "industry"])["label"].transform("mean")
    assert barstore.evaluate(table, store)["rank_ic"] > 0.5
    result = barstore.evaluate(table, store, neutralise=INDUSTRIES.assign(size=range(40)))
    assert (result["rank_ic"], result["significant"]) == (0, False)
    assert "explains the scores fully" in result["notes"][-1]


def test_a_side_table_with_bare_dates_is_known_from_the_next_day(store):
    table = scored(store).assign(score=lambda t: t.groupby("date")["score"].rank())
    side = table[["date", "instrument"]].assign(copy=table["score"])
    assert barstore.evaluate(table, store, neutralise=(side, "15:00"))["rank_ic"] == 0
    assert barstore.evaluate(table, store, neutralise=side)["rank_ic"] > 0.05


def test_several_tables_are_compared_on_their_common_windows(store, tmp_path):
    a, b = scored(store), scored(store, seed=2, noise=0.03)
    result = barstore.evaluate({"a": a, "b": b}, store, split="all", report=tmp_path / "r.html")
    both = a.merge(b[["date", "instrument", "score"]], on=["date", "instrument"])
    ics = rank_ic(both, "score_x"), rank_ic(both, "score_y")
    assert [each["scores"] for each in result["compared"]] == ["a", "b"]
    assert_allclose([each["rank_ic"] for each in result["compared"]], np.mean(ics, axis=1))
    [pair], alike = result["pairs"], rank_ic(both.dropna(subset="label"), "score_x", "score_y")
    assert pair["rank_correlation"] == pytest.approx(alike.mean())
    assert pair["difference_t_nw"] == pytest.approx(hac_fit(ics[0] - ics[1], 4).tvalues[0])
    assert "Side by side" in (tmp_path / "r.html").read_text("utf-8")
    json.dumps(result, allow_nan=False)
    [pair] = barstore.evaluate([a, a], store)["pairs"]
    assert (pair["difference"], pair["difference_t_nw"], len({*pair["scores"]})) == (0, None, 2)


def test_start_and_end_and_a_walk_forward_choose_dates_whatever_their_split(store):
    table = scored(store)
    result = barstore.evaluate(table, store, start="2024-05-04", end="2024-07-01")
    assert (result["first_date"], result["last_date"]) == ("2024-05-06", "2024-07-01")
    assert_allclose(result["by_date"]["rank_ic"], rank_ic(table)["2024-05-04":"2024-07-01"])
    assert result["unmatched"] == 0
    walked = store.index.assign(score=range(len(store))).query("date >= '2024-05-01'")
    periods = [{"first_day": "2024-05-01"}, {"first_day": "2024-07-01"}]
    walked.attrs["barstore"] = {"periods": periods, "last_train_day": "2024-04-30"}
    result = barstore.evaluate(walked, store)
    assert (result["first_date"], result["coverage"], result["notes"]) == ("2024-05-01", 1, [])
    assert result["retrained"] == ["2024-05-01", "2024-07-01"]


def test_the_default_split_needs_scores_and_not_only_their_dates(store):
    table = scored(store).assign(score=lambda t: t["score"].where(t["split"] == "train"))
    assert barstore.evaluate(table, store)["split"] == "train"


def test_a_dict_that_is_also_a_path_is_one_table(store, tmp_path):
    class Result(dict):  # as `train_walk_forward` returns
        def __fspath__(self):
            return str(tmp_path)

    (table := scored(store)).to_parquet(tmp_path / "scores.parquet")
    result = barstore.evaluate(Result(periods=3), store)
    assert result["rank_ic"] == barstore.evaluate(table, store)["rank_ic"]


def test_equal_duplicates_get_one_note_and_change_no_figure(store):
    once = barstore.evaluate(table := scored(store), store)
    twice = barstore.evaluate(pd.concat([table, table[-3:]]), store)
    [note] = set(twice["notes"]) - set(once["notes"])
    assert "has 3 duplicates" in note
    assert twice | {"notes": once["notes"]} == once


def test_the_summary_needs_no_lists_by_date(store):
    full = barstore.evaluate(table := scored(store), store)
    short = evaluate_scores(table, store, {}, by_date=False)
    assert not any(short["by_date"].values())
    assert short | {"by_date": full["by_date"]} == full


def test_what_cannot_be_done_is_explained(store, saved):
    table, late = scored(store), INDUSTRIES.assign(date=pd.Timestamp("2030-01-01"))
    for scores, settings, message in (
        (table, {"start": "2030-01-01"}, "no window from --start to --end; its days run"),
        (table, {"start": "2024-06-01", "end": "2024-05-01"}, "is after --end"),
        (table[:500], {"start": "2024-06-01"}, "change --start and --end"),
        ([table[:500], table[500:]], {}, "has a score in each of"),
        (table.assign(instrument="x" + table["instrument"].astype(str)), {}, "spell the instr"),
        (table, {"neutralise": saved("code,size\n000001,1\n000002,2\n000003,#DIV/0!\n")}, "--on$"),
        ([], {}, "from 1 to 16 tables"),
        (table, {"cost": 5}, "use barstore backtest"),
        (table, {"on": "industry"}, "name it with --neutralise"),
        (table, {"neutralise": INDUSTRIES, "on": "sector"}, "no column 'sector'"),
        (table, {"neutralise": INDUSTRIES.assign(industry=NAMES)}, "has only industry"),
        (table, {"neutralise": late}, "check the table's dates"),
        (table, {"neutralise": late[["date", "industry"]][:1]}, "no instrument column"),
    ):
        with pytest.raises(BarstoreError, match=message):
            barstore.evaluate(scores, store, **settings)


@pytest.mark.parametrize("view", ["cross-section", "time-series"])
def test_blocks_threads_and_the_order_of_rows_change_no_figure(store, monkeypatch, view):
    a, b = scored(store).round({"score": 2}), scored(store, seed=2)
    a.loc[a["date"].between("2024-04-01", "2024-04-20"), "score"] = 1  # blocks with no portfolio
    settings = {"split": "all", "neutralise": INDUSTRIES, "view": view}
    expected = barstore.evaluate([a, b], store, threads=1, **settings)
    monkeypatch.setattr(score_table, "_MOST_BLOCK_ROWS", 256)
    shuffled = [a.sample(frac=1, random_state=0), b.sort_values("instrument")]
    assert barstore.evaluate(shuffled, store, threads=3, **settings) == expected


def test_a_backtests_page_has_every_part_and_names_stay_text(tmp_path):
    name = "<b>&"
    bars = days(**{name: [9, 8, 7, 6], "B": [5, 5, 6, 6]}).assign(open=lambda t: t["close"])
    scores = bars[["date", "instrument"]].assign(score=bars["close"])
    backtest(scores, bars, top=1, cost="5,5", report=tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text("utf-8")
    assert name not in page
    assert "<td>&lt;b&gt;&amp;</td><td>-25.04%</td>" in page  # bought at 8 for 5 bp, and held to 6
    assert "<td>2024-03</td><td>-25.04%</td>" in page
    assert page.count("<img") == 8


@pytest.mark.filterwarnings("ignore:prices jump")
def test_later_bars_and_scores_change_no_earlier_figure(store, build):
    bars, table = market(), scored(store)
    changed = build(bars.where(bars["date"] < "2024-06-04", market(1)), lookback=1)
    other = table.assign(score=table["score"].where(table["date"] < "2024-06-01", -table["score"]))
    before, after = (
        pd.DataFrame(barstore.evaluate(*given, split="all")["by_date"]).set_index("date")
        for given in ((table, store), (other, changed))
    )
    assert before[:"2024-05-31"].equals(after[:"2024-05-31"])
    assert not before[:"2024-06-03"].equals(after[:"2024-06-03"])


@pytest.mark.parametrize("seed", range(5))
def test_ranks_equal_scipys_for_values_that_differ_in_any_bit(seed):
    rng = np.random.default_rng(seed)
    kinds = [0.0, -0.0, 1e-310, -1e308, 1e308, *(1 + 2e-16 * np.arange(9)), *rng.normal(size=30)]
    values = rng.choice(kinds, 2000) * rng.choice([-1, 1], 2000)
    sections = metrics.Sections(np.sort([0, 0, 2000, 2000, *rng.integers(2000, size=3**seed)]))
    parts = np.split(values, sections.bounds[1:-1])
    expected = np.concatenate([rankdata(part) - (len(part) + 1) / 2 for part in parts])
    assert sections.ranks(values).tolist() == expected.tolist()
    ics = sections.correlation(*[sections.deviations(values)] * 2)
    assert_allclose(ics, [1 if len(set(part)) > 1 else np.nan for part in parts])
