import base64
import json
from html.parser import HTMLParser
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import barstore
from barstore import BarstoreError, BarstoreWarning
from barstore.cli.model_commands.predict import score_to_file
from barstore.train import metrics
from markets import days, run_barstore, write


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Suspensions leave labels missing, and coarse prices tie them."""
    folder, rng = tmp_path_factory.mktemp("market"), np.random.default_rng(0)
    bars = days(**{f"{n:06}": rng.integers(8, 13, 40) for n in range(57)}).sample(
        frac=0.9, random_state=0
    )
    splits = {"valid_from": "2024-03-18", "test_from": "2024-04-15"}
    return barstore.build(
        write(bars, folder / "b.parquet"), folder / "s", lookback=1, horizon="1,2", **splits
    )


def scored(store, decimals=12):
    index, rng = store.index, np.random.default_rng(1)
    score = (index["label"].fillna(0) + rng.normal(0, 0.5, len(index))).round(decimals)
    return index.assign(score=score.where(rng.random(len(index)) < 0.9))


@pytest.mark.parametrize("decimals", [0, 1, 12])
def test_ic_equals_scipys_with_ties_and_missing_labels(store, decimals, monkeypatch):
    monkeypatch.setattr(metrics, "_WINDOWS_AT_ONCE", 120)
    table = scored(store, decimals)
    table.loc[table["date"] == "2024-03-20", "score"] = 1
    facts = barstore.evaluate(table[["score", "date", "instrument"]].sample(frac=1), store)
    valid = table.query("split == 'valid'")
    groups = [own for _, own in valid.dropna(subset=["score", "label"]).groupby("date")]
    for key, correlate in (("ic", stats.pearsonr), ("rank_ic", stats.spearmanr)):
        daily = np.array(
            [correlate(own["score"], own["label"])[0] for own in groups if own["score"].std() > 0]
        )
        assert_allclose(
            [own for own in facts["by_date"][key] if own is not None], daily, atol=1e-12
        )
        expected = (
            daily.mean(),
            daily.mean() / daily.std(ddof=1),
            stats.ttest_1samp(daily, 0)[0],
            np.mean(daily > 0),
        )
        assert [facts[key + end] for end in ("", "_ir", "_t", "_hit_rate")] == pytest.approx(
            expected
        )
    assert (facts["split"], facts["dates"]) == ("valid", len(groups))
    assert facts["coverage"] == pytest.approx(valid["score"].notna().mean())
    assert facts["notes"] == ["2 dates had no two different scores and labels, so no IC"]
    json.dumps(facts, allow_nan=False)


@pytest.mark.parametrize("horizon", [1, 2])
def test_deciles_and_the_long_short_book_equal_pandas(store, horizon):
    facts = barstore.evaluate(scored(store), store, horizon=horizon, days_per_year=250)
    table = scored(store).query("split == 'valid'").dropna(subset=["score", f"label_{horizon}"])
    table = table.groupby("date").filter(lambda own: len(own) > 1)
    # Whole ranks, nudged down, so that rounding cannot move one that lies on an edge.
    table["decile"] = table.groupby("date")["score"].transform(
        lambda own: pd.cut(
            own.rank() - 1e-9, [0, *own.rank().quantile(np.arange(1, 11) / 10)], labels=False
        )
    )
    means = table.groupby(["date", "decile"])[f"label_{horizon}"].mean().unstack()
    spread = means[9] - means[0]
    curve = np.cumsum([0, *spread]) / horizon
    books = [
        [set(own["instrument"]) for _, own in table[table["decile"] == n].groupby("date")]
        for n in (0, 9)
    ]
    replaced = [len(new - old) / len(new) for own in books for old, new in pairwise(own)]
    assert_allclose(facts["deciles"], means.mean())
    assert [
        facts[key] for key in ("long_short", "sharpe", "max_drawdown", "turnover")
    ] == pytest.approx(
        [
            spread.mean(),
            spread.mean() / spread.std() * (250 / horizon) ** 0.5,
            (np.maximum.accumulate(curve) - curve).max(),
            np.mean(replaced),
        ]
    )
    assert any("overlaps 1 later" in note for note in facts["notes"]) == (horizon == 2)


def test_deciles_are_qcuts_and_never_part_equal_scores():
    scores = np.random.default_rng(0).normal(size=48)
    assert (
        metrics.deciles(np.zeros(48), scores).tolist() == pd.qcut(scores, 10, labels=False).tolist()
    )
    found = metrics.deciles(np.array([0, 0, 0, 0, 1, 1, 2]), np.array([5.0, 1, 5, 5, 2, 2, 7]))
    assert found.tolist() == [6, 0, 6, 6, -1, -1, -1]


@pytest.mark.filterwarnings("ignore:the train split has no windows")
def test_a_book_that_loses_from_the_first_day_is_in_drawdown(build):
    store = build(days(A=[2, 1, 1, 1], B=[1, 1, 2, 3]), lookback=1, valid_from="2024-03-05")
    facts = barstore.evaluate(store.index.assign(score=[1, 0] * 4), store)
    assert [facts[key] for key in ("ic", "max_drawdown", "turnover", "ic_ir")] == [-1, 1.5, 0, None]


def test_it_says_which_split_it_judged_and_warns_of_the_training_one(store):
    table = scored(store)
    assert barstore.evaluate(table.query("date >= '2024-04-15'"), store)["split"] == "test"
    for scores, split in (
        (table, "train"),
        (table, "all"),
        (table.query("split == 'train'"), None),
    ):
        with pytest.warns(BarstoreWarning, match="judges the train split"):
            assert barstore.evaluate(scores, store, split=split)["split"] == (split or "train")


def test_scores_made_after_their_decision_are_warned_of(store):
    table = scored(store)
    assert not barstore.evaluate(table.assign(date=table["time"]), store)["warnings"]
    with pytest.warns(BarstoreWarning, match="a time after their window's decision"):
        barstore.evaluate(table.assign(date=table["time"] + pd.Timedelta(minutes=1)), store)


def test_with_several_decisions_a_day_each_is_judged_apart(keyed_store):
    index = keyed_store.index
    facts = barstore.evaluate(index.assign(date=index["time"], score=index["label"]), keyed_store)
    assert facts["rank_ic"] == pytest.approx(1)
    assert facts["by_date"]["date"][:2] == ["2024-05-13 10:00:00", "2024-05-13 15:00:00"]


def test_scores_that_cannot_be_judged_are_explained(store):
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


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_the_report_stands_alone_and_names_stay_text(store, train, tmp_path, suffix):
    scores, report = tmp_path / f"<img src=x onerror=alert(1)>.{suffix}", tmp_path / "report.html"
    score_to_file(train(store=store), store, scores, None, {})
    done = run_barstore("evaluate", scores, store.path, "--report", report, check=True)
    assert done.stdout.startswith("split        valid: ")
    page = Page(report)
    assert scores.name in page.text
    assert not {"script", "link", "a"} & {tag for tag, _ in page.tags}
    images = [own["src"].split(",") for tag, own in page.tags if tag == "img"]
    assert [kind for kind, _ in images] == ["data:image/svg+xml;base64"] * 4
    assert b"validation rank IC" in base64.b64decode(images[3][1])


def test_the_learning_curve_of_other_scores_comes_from_the_run(store, train, tmp_path):
    report = tmp_path / "report.html"
    for run, images in ((None, 3), (train(store=store), 4)):
        barstore.evaluate(scored(store), store, report=report, run=run)
        assert report.read_text().count("<img") == images
    report.write_text("mine")
    with pytest.raises(BarstoreError, match="exists and is not a report"):
        barstore.evaluate(scored(store), store, report=report)
