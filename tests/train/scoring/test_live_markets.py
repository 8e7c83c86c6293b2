"""A `Scorer` gives `predict`'s scores on ragged markets, with random mixes of options."""

import numpy as np
import pandas as pd
import pytest
import torch

import barstore
from barstore.errors import InputError
from barstore.train.scoring.live import Scorer
from grids import seeds
from properties.random_market import draw_bars, draw_market, pick, some
from properties.random_options import CROSS_SECTIONS, EXPRESSIONS

KEYS = ["date", "instrument"]
pytestmark = pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")


class EveryValue(torch.nn.Linear):
    """Returns a number that changes with each value of each input, its place and its mask."""

    def __init__(self):
        super().__init__(1, 1)

    def forward(self, x, mask=None):
        inputs = list(x.values()) if isinstance(x, dict) else [x]
        masks = list(mask.values()) if isinstance(mask, dict) else [mask]
        parts = [each.flatten(1).double().tanh() for each in inputs + masks if each is not None]
        return sum(part.cumsum(1).mean(1) for part in parts).float() + 0 * self.bias


def draw_options(rng, market, folder):
    """Return the options of reading that all stores of a run share, and a function for the rest."""

    def maybe(probability, *choices):
        return pick(rng, *choices) if rng.random() < probability else None

    shared = {"tz": market.zone, "stamp": market.stamp, "adjust": maybe(0.3, "factor")}
    shared["duplicates"] = "last"
    if market.kind == "futures":
        shared["day_start"] = "21:00"
    elif market.kind == "crypto":
        shared["day_start"] = maybe(0.5, "08:00", "17:00")
    if market.kind != "crypto" and (market.stamp == "end" or market.kind == "futures"):
        shared["calendar"] = maybe(0.25, market.calendar)
    rows = pd.MultiIndex.from_product([market.days, market.instruments], names=KEYS).to_frame()
    rows[rng.random(len(rows)) < 0.85].to_csv(folder / "members.csv", index=False)
    rows.assign(worth=rng.normal(size=len(rows)))[::2].to_csv(folder / "worth.csv", index=False)

    def of_store():
        options = {"resample": maybe(0.45, "1d", f"{2 * market.step}m", f"{3 * market.step}m")}
        is_daily, kind = options["resample"] == "1d", pick(rng, "close", "at", "every")
        if kind == "at" and not is_daily:
            minutes = [rng.integers(first + 60, last) // 30 * 30 for first, last in market.sessions]
            options["at"] = sorted({f"{n // 60 % 24:02}:{n % 60:02}" for n in minutes})
        elif kind == "every":
            options["every"] = pick(
                rng, 1, 3, *([] if is_daily else [options["resample"] or "1h"] * 2)
            )
        if "every" not in options:
            options["window_of"] = maybe(0.35, "decisions")
        options["lookback"] = pick(
            rng, 1, 3, *([] if is_daily or options.get("window_of") else [20])
        )
        options["min_lookback"] = maybe(0.4, 1)
        options["missing"] = pick(rng, "ffill", "drop", "mean")
        options["max_gap"] = maybe(0.2, "2d")
        options["clip"] = maybe(0.2, 2)
        options["universe"] = maybe(0.25, folder / "members.csv")
        options["instruments"] = maybe(0.15, list(market.instruments[:2]))
        options["features"] = some(rng, ["close", "volume", "signal", "high"])
        if rng.random() < 0.7:
            other = f'of("{market.instruments[0]}", signal) + weekday'
            texts = some(rng, [*EXPRESSIONS, *CROSS_SECTIONS, other])[:3]
            options["derive"] = {f"d{n}": text for n, text in enumerate(texts)}
            options["features"] += list(options["derive"])
        options["where"] = maybe(0.25, "signal > lag(signal, 1)")
        if rng.random() < 0.3:
            options["join"] = str(folder / "worth.csv") + pick(rng, "", "@10:00")
            options["join_age"] = maybe(0.5, 1)
            options["features"].append("worth")
        return {name: value for name, value in (shared | options).items() if value is not None}

    return of_store


def assert_among(found, expected):
    """Assert that `expected` has each score of `found`. Local times repeat when clocks go back."""
    both = found.reset_index(drop=True).reset_index().merge(expected, "left", KEYS)
    errors = (both["score_x"] - both["score_y"]).abs().groupby(both["index"]).min()
    assert (errors <= 1e-5).all(), both[~both["index"].map(errors <= 1e-5)]


@pytest.mark.parametrize("seed", seeds(300, default=6))
def test_updates_give_the_scores_of_predict(seed, tmp_path):
    rng = np.random.default_rng(seed)
    market = draw_market(rng)
    bars = draw_bars(rng, market, missing=True, conflicts=True).drop(columns=["day", "rank"])
    instants = bars.pop("instant")
    bars["time"] = instants.dt.tz_localize("UTC")
    draw = draw_options(rng, market, tmp_path)
    options, other = draw(), draw() if rng.random() < 0.3 else None
    print(market, options, other, sep="\n")
    try:
        store = barstore.build(bars, tmp_path / "store", **options)
        context = other and {"other": barstore.build(bars, tmp_path / "other", **other)}
        training = {"window_norm": pick(rng, None, None, "zscore"), "context": context}
        run = tmp_path / "run"
        barstore.train_model(store, run, model=EveryValue, target="raw", max_steps=1, **training)
    except InputError as error:
        pytest.skip(f"this mix makes no run: {error}")

    def predict(until):
        try:
            return barstore.predict(run, bars[instants <= until], model=EveryValue)
        except InputError as error:
            assert "no window" in str(error)
            return pd.DataFrame({"date": instants[:0], "instrument": "", "score": 0.0})

    stamps = instants.unique()
    at = int(rng.integers(len(stamps) // 4, len(stamps) // 2))
    scorer, found = Scorer(run, bars[instants <= stamps[at]], model=EveryValue), []
    before = predict(stamps[at])
    while at < len(stamps) - 1:
        repeated_from = stamps[at + 1 - pick(rng, 0, 0, 2)]
        at = min(at + pick(rng, 1, 1, 1, 1, 2, 5, 40), len(stamps) - 1)
        found.append(scorer.update(bars[instants.between(repeated_from, stamps[at])]))
        if rng.random() < 0.15 and len(found[-1]):
            assert_among(found[-1], predict(stamps[at]))
        if rng.random() < 0.1:
            scorer.save(tmp_path / "scorer")
            scorer = Scorer.load(tmp_path / "scorer", model=EveryValue)

    # Every later decision has been given its final score.
    final, found = predict(stamps[-1]), pd.concat(found)
    final = final[final["date"] > before["date"].max()] if len(before) else final
    if "at" in options:
        final = final[final["date"] < final["date"].max() - pd.Timedelta(days=1)]
    assert len(found) or not len(final)
    is_guessed = market.kind == "futures" and "calendar" not in options  # the day of a night
    if not other and not is_guessed:
        assert_among(final, found)
