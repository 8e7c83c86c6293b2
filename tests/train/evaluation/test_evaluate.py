"""The figures of `barstore.evaluate`, its warnings and errors, and its HTML report."""

import base64
import json
import statistics
from html.parser import HTMLParser
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import barstore
from barstore import BarstoreError, BarstoreWarning
from barstore.cli.model_commands.evaluate import evaluation_lines
from barstore.cli.model_commands.predict import score_to_file
from barstore.train import metrics
from barstore.train.evaluation import score_table
from markets import days, keyed, write


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Return a store with labels that are missing (suspensions) and tied (coarse prices)."""
    folder, rng = tmp_path_factory.mktemp("market"), np.random.default_rng(0)
    bars = days(**{f"{n:06}": rng.integers(8, 13, 40) for n in range(57)}).sample(
        frac=0.9, random_state=0
    )
    splits = {"valid_from": "2024-03-18", "test_from": "2024-04-15"}
    return barstore.build(
        write(bars, folder / "b.parquet"), folder / "s", lookback=1, horizon="1,2", **splits
    )


def pearson(x, y):
    return statistics.correlation(list(x), list(y))


def spearman(x, y):
    """Correlate mean ranks. A value's rank grows with the count below it minus the count above."""
    return pearson(*(np.sign(np.subtract.outer(v, v)).sum(1) for v in map(np.array, (x, y))))


def scored(store, decimals=12):
    """Return the store's index with a noisy copy of the label as score, a tenth of it missing."""
    index, rng = store.index, np.random.default_rng(1)
    score = (index["label"].fillna(0) + rng.normal(0, 0.5, len(index))).round(decimals)
    return index.assign(score=score.where(rng.random(len(index)) < 0.9))


@pytest.mark.parametrize("decimals", [0, 1, 12])
@pytest.mark.filterwarnings("ignore:prices jump")
def test_ic_equals_its_definition_with_ties_and_missing_labels(store, decimals, monkeypatch):
    monkeypatch.setattr(score_table, "_MOST_BLOCK_ROWS", 256)
    table = scored(store, decimals)
    table.loc[table["date"] == "2024-03-20", "score"] = 1
    result = barstore.evaluate(table[["score", "date", "instrument"]].sample(frac=1), store)
    valid = table.query("split == 'valid'")
    groups = [day for _, day in valid.dropna(subset=["score", "label"]).groupby("date")]
    for key, correlate in (("ic", pearson), ("rank_ic", spearman)):
        daily = np.array(
            [correlate(day["score"], day["label"]) for day in groups if day["score"].std() > 0]
        )
        assert_allclose(
            [value for value in result["by_date"][key] if value is not None], daily, atol=1e-12
        )
        expected = (
            daily.mean(),
            daily.mean() / daily.std(ddof=1),
            daily.mean() / (daily.var(ddof=1) / len(daily)) ** 0.5,
            np.mean(daily > 0),
        )
        assert [result[key + end] for end in ("", "_ir", "_t", "_hit_rate")] == pytest.approx(
            expected
        )
    assert (result["split"], result["dates"]) == ("valid", len(groups))
    assert result["coverage"] == pytest.approx(valid["score"].notna().mean())
    assert len(groups) - len(daily) == 1
    assert result["notes"] == ["1 date had no IC, because all scores or all labels were equal"]
    json.dumps(result, allow_nan=False)


@pytest.mark.parametrize("horizon", [1, 2])
def test_deciles_and_the_long_short_portfolio_equal_pandas(store, horizon):
    result = barstore.evaluate(scored(store), store, horizon=horizon, days_per_year=250)
    table = scored(store).query("split == 'valid'").dropna(subset=["score", f"label_{horizon}"])
    table = table.groupby("date").filter(lambda day: len(day) > 1)
    # The ranks are lowered slightly, so that rounding cannot move one across a decile's edge.
    table["decile"] = table.groupby("date")["score"].transform(
        lambda day: pd.cut(
            day.rank() - 1e-9, [0, *day.rank().quantile(np.arange(1, 11) / 10)], labels=False
        )
    )
    means = table.groupby(["date", "decile"])[f"label_{horizon}"].mean().unstack()
    spread = means[9] - means[0]
    curve = np.cumsum([0, *spread]) / horizon
    holdings = [
        [set(day["instrument"]) for _, day in table[table["decile"] == n].groupby("date")]
        for n in (0, 9)
    ]
    replaced = [len(new - old) / len(new) for side in holdings for old, new in pairwise(side)]
    assert_allclose(result["deciles"], means.mean())
    assert [
        result[key] for key in ("long_short", "sharpe", "max_drawdown", "turnover")
    ] == pytest.approx(
        [
            spread.mean(),
            spread.mean() / spread.std() * (250 / horizon) ** 0.5,
            (np.maximum.accumulate(curve) - curve).max(),
            np.mean(replaced),
        ]
    )
    assert any("overlaps 1 later" in note for note in result["notes"]) == (horizon == 2)


def test_deciles_are_qcuts_and_never_separate_equal_scores():
    scores = np.random.default_rng(0).normal(size=48)
    expected = pd.Series(scores).groupby(pd.qcut(scores, 10, labels=False)).mean()
    assert_allclose(metrics.decile_means(np.zeros(48), scores, scores), [expected])
    scores, expected = np.array([5.0, 1, 5, 5, 2, 2, 7]), np.full((3, 10), np.nan)
    expected[0, [0, 6]] = 1, 5
    assert_allclose(metrics.decile_means(np.array([0, 0, 0, 0, 1, 1, 2]), scores, scores), expected)


@pytest.mark.filterwarnings("ignore:the train split has no windows")
def test_a_portfolio_that_loses_from_the_first_day_is_in_drawdown(build):
    store = build(days(A=[2, 1, 1, 1], B=[1, 1, 2, 3]), lookback=1, valid_from="2024-03-05")
    result = barstore.evaluate(store.index.assign(score=[1, 0] * 4), store)
    assert [result[key] for key in ("ic", "max_drawdown", "turnover", "ic_ir")] == [
        -1,
        1.5,
        0,
        None,
    ]


def test_it_says_which_split_it_used_and_does_not_accuse_an_unknown_model(store):
    table = scored(store)
    assert barstore.evaluate(table.query("date >= '2024-04-15'"), store)["split"] == "test"
    for scores, split in (
        (table, "train"),
        (table, "all"),
        (table.query("split == 'train'"), None),
    ):
        result = barstore.evaluate(scores, store, split=split)
        assert (result["split"], result["warnings"]) == (split or "train", [])
        assert result["last_seen_day"] is None
        assert "nothing records which days" in result["notes"][-1]


def test_scores_made_after_their_decision_are_warned_of(store):
    table = scored(store)
    assert not barstore.evaluate(table.assign(date=table["time"]), store)["warnings"]
    with pytest.warns(BarstoreWarning, match="a time after their window's decision"):
        barstore.evaluate(table.assign(date=table["time"] + pd.Timedelta(minutes=1)), store)


def test_with_several_decisions_a_day_each_is_evaluated_separately(keyed_store):
    index = keyed_store.index
    result = barstore.evaluate(index.assign(date=index["time"], score=index["label"]), keyed_store)
    assert result["rank_ic"] == pytest.approx(1)
    assert result["by_date"]["date"][:2] == ["2024-05-13 10:00:00", "2024-05-13 15:00:00"]


@pytest.mark.parametrize(
    ("settings", "later_labels"),
    [({"every": 2, "horizon": 6}, 2), ({"at": "10:00,15:00", "horizon": 2}, 3)],
)
def test_overlap_counts_the_decisions_within_a_horizon(build, settings, later_labels):
    store = build(keyed(), lookback=2, valid_from="2024-05-13", **settings)
    index = store.index
    notes = barstore.evaluate(index.assign(date=index["time"], score=index["label"]), store)[
        "notes"
    ]
    assert any(f"overlaps {later_labels} later" in note for note in notes)


def test_a_score_file_is_read_like_any_table_and_skipped_lines_are_noted(store, tmp_path):
    table = scored(store)[["date", "instrument", "score"]]
    text = table.to_csv(index=False, header=["trade_date", "ts_code", "pred"])
    (file := tmp_path / "scores.csv").write_text("Scores of my model\n" + text)
    result = barstore.evaluate(file, store)
    assert result["rank_ic"] == pytest.approx(barstore.evaluate(table, store)["rank_ic"])
    assert "lines above the table" in result["notes"][0]


def test_scores_that_cannot_be_evaluated_are_explained(store):
    table = scored(store)
    numbered = table.assign(instrument=table["instrument"].astype(int))
    for scores, settings, message in (
        (numbered, {}, "no score in the DataFrame matches a window.*such as '0'.*with '000000'"),
        (table.assign(date=table["date"] + pd.Timedelta(days=999)), {}, "run from 2026-11-28"),
        (table.query("split == 'train'"), {"split": "test"}, "only for train; choose one"),
        (table.query("date == date.max()"), {}, "has a label yet"),
        (table.assign(score=np.nan), {}, "every score .* is blank"),
        (table.drop(columns="score"), {}, "needs one column named 'score'"),
        (table, {"splits": "test"}, "did you mean 'split'"),
        (table, {"horizon": 3}, "no labels at horizon 3"),
    ):
        with pytest.raises(BarstoreError, match=message):
            barstore.evaluate(scores, store, **settings)
    with pytest.warns(BarstoreWarning, match="1 score matched no window"):
        barstore.evaluate(pd.concat([table, table[:1].assign(instrument="X")]), store)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def run(store, tmp_path_factory):
    return barstore.train_model(
        store, tmp_path_factory.mktemp("run") / "run", model="linear", epochs=2
    )


@pytest.mark.parametrize("suffix", ["csv", pytest.param("parquet", marks=pytest.mark.exhaustive)])
def test_the_report_stands_alone_and_names_stay_text(store, run, tmp_path, suffix):
    scores, report = tmp_path / f"<img src=x onerror=alert(1)>.{suffix}", tmp_path / "report.html"
    score_to_file(run, store, scores, None, {})
    result = barstore.evaluate(scores, store.path, report=report)
    rows = dict(evaluation_lines(result))
    assert rows["split"].startswith("valid: ")
    assert rows["rank IC"].startswith(
        f"mean {result['rank_ic']:.4f}, IR {result['rank_ic_ir']:.2f}"
    )
    assert rows["report"] == str(report)
    page = Page(report)
    assert scores.name in page.text
    assert not {"script", "link", "a"} & {tag for tag, _ in page.tags}
    images = [attributes["src"].split(",") for tag, attributes in page.tags if tag == "img"]
    assert [kind for kind, _ in images] == ["data:image/svg+xml;base64"] * 8
    assert b"validation rank IC" in base64.b64decode(images[-1][1])


def test_the_learning_curve_of_other_scores_comes_from_the_run(store, run, tmp_path):
    report = tmp_path / "report.html"
    for given_run, images in ((None, 7), (run, 8)):
        barstore.evaluate(scored(store), store, report=report, run=given_run)
        assert report.read_text().count("<img") == images
    report.write_text("mine")
    with pytest.raises(BarstoreError, match="exists and is not a report"):
        barstore.evaluate(scored(store), store, report=report)
