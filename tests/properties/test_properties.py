"""Two routes to the same answer agree, for random markets under random mixes of all options.

A seed decides everything about a case. The first 30 seeds run by default. To run others:

    BARSTORE_SEEDS=0:2000 scripts/test tests/properties
    BARSTORE_SEEDS=417 scripts/test tests/properties -n 0 --basetemp /tmp/case

The files of a case that fails stay in its temporary folder.
"""

import functools
import itertools
import os
import re
import shutil
import traceback
import warnings
from dataclasses import fields

import numpy as np
import pandas as pd
import pytest
import torch

import barstore
from barstore.pipeline.bars.exchange_calendar import Exchange
from barstore.pipeline.builder import plan
from barstore.pipeline.execution.checkpoints import Checkpoints
from barstore.pipeline.settings.build_options import GROUPS
from properties.random_market import (
    DAY,
    MINUTE,
    draw_bars,
    draw_market,
    pick,
    some,
    with_another_future,
)
from properties.random_options import DRAWS, Mix, draw_joined, draw_labels, draw_universe
from properties.vendor_files import write_bars, write_side_table

SEEDS_PER_TEST = 10
HOUR = 60 * MINUTE

NOTHING_TO_STORE = (
    "no decision has the",
    "no bar is a decision",
    "no decision is of a member",
    "every full-length window",
    "--where is false",
    "no label in .* matches a window",
)
REFUSALS = {
    "build": (*NOTHING_TO_STORE, "no window is decided before", "say which with --stamp"),
    "check_instruments": ("no label in .* matches a window",),
    "check_scores": ("no labelled",),
    "check_append": NOTHING_TO_STORE,
    "check_rebuild": NOTHING_TO_STORE,
}
"""For each step, the errors that are the right answer to a few cases."""
NEEDS_BAR_LENGTH = "with --bar-length"
NEEDS_HISTORY = "--sql.*earlier bars"


@pytest.fixture(scope="module", autouse=True)
def _quick_cases():
    """Reuse calendars and checks of queries, and save no checkpoints, as nothing resumes here."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "Exchange", functools.cache(Exchange))
        patch.setattr(Exchange, "schedule", functools.cache(Exchange.schedule))
        patch.setattr(plan, "check_query", functools.cache(plan.check_query))
        patch.setattr(Checkpoints, "save", lambda *_: None)
        yield


class NotCheckedError(Exception):
    """The case gives a check nothing to compare."""


class Digest(torch.nn.Module):
    """A model whose score depends on every bit of its window, and on nothing else in the batch."""

    def __init__(self):
        super().__init__()
        self.unused = torch.nn.Parameter(torch.zeros(()))

    def forward(self, windows, mask=None):
        bits = windows.contiguous().view(torch.int32).flatten(1).long()
        total = (bits * torch.arange(1, bits.shape[1] + 1)).sum(1)
        total += 0 if mask is None else mask.sum(1)
        return total % 65_521 / 65_521 + 0 * self.unused


class Case:
    """A market, a mix of options, and the store `whole` that they give."""

    def __init__(self, seed, folder):
        self.seed, self.folder, self.log = seed, folder, []
        self._numbers = itertools.count()
        rng = np.random.default_rng(seed)
        self.market = market = draw_market(rng)
        self.mix = mix = Mix(seed, rng, market, folder)
        conflicts = mix.duplicates in ("first", "last")
        self.bars = draw_bars(rng, market, missing=mix.missing != "error", conflicts=conflicts)
        self.instants = self.bars["instant"].to_numpy()
        self.side_tables = {}
        if mix.labels:
            self.side_tables["labels"] = draw_labels(rng, market, self.bars)
        if mix.universe:
            self.side_tables["universe"] = draw_universe(rng, market)
        for name, table in self.side_tables.items():
            write_side_table(table, mix.options[name])
        if mix.join:
            write_side_table(draw_joined(rng, market), folder / "side.csv")
        self.source = self.write(self.bars)

    def __str__(self):
        return "\n".join([f"{self.market}", f"{self.mix}", *self.log])

    def new_path(self, name):
        return self.folder / f"{next(self._numbers)}-{name}"

    def write(self, bars):
        return write_bars(self.mix, bars, self.new_path("bars"))

    def build(self, source, **changes):
        """Build another store with the case's options, and the statistics of `whole`."""
        options = self.mix.options | {"stats_from": self.whole.path, "scheduler": None} | changes
        return barstore.build(source, self.new_path("store"), **options)

    def draw_cuts(self, rng, count):
        """Return instants in order: the ends of days, or any bar's time, or between two bars.

        All are after the days from which barstore infers the market's time, and after the first
        day of decisions.
        """
        inferred = self.whole.manifest.report.get("market_time") or {}
        first_day = self.whole.entries.date[0].astype("M8[D]")
        settled = max(first_day, self.market.days[2]) + DAY
        if inferred:  # without a time, even the last bars had a say
            until = inferred["inferred_until"] or str(self.market.days[-1])
            settled = max(settled, np.datetime64(until[:10]) + DAY)
        days = self.bars["day"].to_numpy()
        allowed = (days >= settled) & (self.instants < self.instants[-1])
        if not allowed.any():
            raise NotCheckedError("no bar comes after the days that settle the market's time")
        day_ends = allowed & np.append(days[1:] != days[:-1], False)
        masks = [allowed, day_ends] if day_ends.any() else [allowed]
        return sorted(rng.choice(self.instants[pick(rng, *masks)]) for _ in range(count))


def contents(store):
    """Return a frame of all that a store says about each window, with its values as bytes."""
    windows = [window.tobytes().hex() for window in store.windows(slice(None))]
    return store.index.assign(exit=store.entries.exit_time, window=windows)


def trained_on(rows):
    """Return the `contents` that training may use."""
    return rows[(rows["split"] == "train") & rows.filter(like="label").notna().any(axis=1)]


def assert_same(found, expected):
    """Assert that two frames are equal, bit for bit, and show the first rows that differ."""
    found, expected = found.reset_index(drop=True), expected.reset_index(drop=True)
    if not found.equals(expected):
        rows = found.merge(expected, "outer", indicator="side").query("side != 'both'")
        rows["side"] = rows["side"].map({"left_only": "found", "right_only": "expected"})
        raise AssertionError(
            f"{len(found)} rows, and {len(expected)} expected; these {len(rows)} differ:\n"
            + rows.head(8).to_string(max_colwidth=24)
        )


def build(case, rng):
    """Build the store from all bars. Every check compares something with it."""
    options = case.mix.options
    if earlier := case.mix.stats_from:
        changes = {"stats_from": None, "scheduler": None, "end": str(case.market.days[7])}
        barstore.build(case.source, earlier, **options | changes)
    case.whole = barstore.build(case.source, case.folder / "whole", **options)
    case.expected = contents(case.whole)
    case.chosen = some(rng, case.whole.instruments)[: max(1, len(case.whole.instruments) - 1)]


def check_market_time(case, rng):
    """The stamp and the bar length that barstore inferred are the true ones."""
    manifest, market = case.whole.manifest, case.market
    assert manifest.settings["stamp"] in (None, market.stamp)
    if record := manifest.report.get("market_time"):
        assert np.timedelta64(record["bar_length"], "us") == market.step * MINUTE


def check_audit(case, rng):
    """The audit finds no look-ahead."""
    source = case.source if case.mix.container == "frame" else None
    assert barstore.audit(case.whole, source, cuts=1, seed=case.seed, threads=1)["ok"]


def check_instruments(case, rng):
    """A build of some instruments holds just what the whole store holds for them."""
    if case.mix.mixes_instruments:  # then --instruments changes the values, as it should
        return
    case.log.append(f"--instruments {case.chosen}")
    if rng.random() < 0.5:
        subset = case.build(case.source, instruments=case.chosen)
    else:
        case.log.append("with --like instead of the options")
        out = case.new_path("store")
        subset = barstore.build(case.source, out, like=case.whole, instruments=case.chosen)
    assert_same(contents(subset), case.expected[case.expected["instrument"].isin(case.chosen)])


def check_scores(case, rng):
    """Scores from the bars equal those from the store, also for some instruments or days."""
    model, mix = Digest(), case.mix
    run = barstore.train_model(
        case.whole, case.new_path("run"), model=model, max_steps=1, device="cpu"
    )
    predict = functools.partial(barstore.predict, run, model=model, device="cpu")
    expected = predict(case.whole)
    assert len(expected) == len(case.whole)
    reading = {"start": mix.start, "end": mix.end, "threads": 1, "chunk_size": pick(rng, None, 1)}
    assert_same(predict(case.source, **reading), expected)
    chosen = case.expected["instrument"].isin(case.chosen)
    if rng.random() < 0.5:
        reading["start"] = rng.choice(case.expected["date"][chosen].to_numpy("M8[D]")).item()
        chosen &= case.expected["date"] >= pd.Timestamp(reading["start"])
    case.log.append(f"predict --instruments {case.chosen} with {reading}")
    assert_same(predict(case.source, instruments=case.chosen, **reading), expected[chosen])


def check_future(case, rng):
    """Changing, removing and adding bars after a time changes no window up to that time.

    If that time is after the first boundary, it changes nothing that a model is trained on.
    """
    market, mix, [cut] = case.market, case.mix, case.draw_cuts(rng, 1)
    # The index has local times, which cannot say what is before a cut in the repeated hour.
    if np.ptp(market.local([cut - HOUR, cut + HOUR])) < 2 * HOUR:
        cut += 2 * HOUR
    later = case.instants > cut
    if not later.any():
        raise NotCheckedError("no bar comes after the cut")
    [known_until, first_change] = market.local([cut, case.instants[later][0]])
    if case.whole.manifest.settings["stamp"] == "start":  # a bar is not known when it starts
        known_until = min(first_change, known_until + market.step * MINUTE)
    day_start = int((mix.day_start or "00")[:2]) * HOUR
    shift = DAY - day_start if day_start > 12 * HOUR else -day_start
    open_day = (first_change + shift - MINUTE).astype("M8[D]")
    boundary = mix.valid_from or mix.test_from
    fits_alike = boundary and np.datetime64(boundary) <= open_day
    case.log.append(f"other bars after {known_until}, from the trading day {open_day} on")
    source = case.write(with_another_future(rng, market, case.bars, later))
    changes = {"stats_from": mix.stats_from} if fits_alike else {}
    try:
        other = contents(case.build(source, **changes))
    except barstore.BarstoreError as error:
        if NEEDS_BAR_LENGTH not in str(error):
            raise
        case.log.append("again with --bar-length, as the error asks")
        other = contents(case.build(source, **changes, bar_length=f"{market.step}m"))
    if fits_alike:
        assert_same(trained_on(other), trained_on(case.expected))

    found, expected = (rows[rows["time"] <= known_until] for rows in (other, case.expected))
    keys = ["time", "instrument", "window"]
    assert_same(*(rows.loc[rows["date"] < open_day, ["date", *keys]] for rows in (found, expected)))
    if not mix.every:  # on the day of the cut, a decision moves if its instrument gets later bars
        shared = found[keys[:2]].merge(expected[keys[:2]]).drop_duplicates()
        found, expected = found.merge(shared), expected.merge(shared)
    assert_same(found[keys], expected[keys])


def check_append(case, rng):
    """A store that grows over several evenings equals one that is built from all the bars."""
    mix, instants = case.mix, case.instants
    cuts = [*case.draw_cuts(rng, pick(rng, 1, 2, 2, 3)), instants[-1]]
    if rng.random() < 0.15:  # an evening without a new bar
        cuts.insert(1, cuts[0])
    side_rows = pick(rng, "all", "so far", "new")

    def side_files(since, cut):
        """Write the labels and members as they are on one evening."""
        first, last = case.bars["day"].iloc[instants.searchsorted([since, cut], "right") - 1]
        first = first - DAY if side_rows == "new" and since >= cuts[0] else pd.Timestamp.min
        paths = {}
        for name, table in case.side_tables.items():
            if side_rows != "all" and "day" in table:
                rows = table[table["day"].between(first, last + 2 * DAY)]
                paths[name] = write_side_table(rows, case.new_path(mix.options[name].name))
        return paths

    case.log.append(f"build up to {cuts[0]} UTC; the side tables hold {side_rows} rows")
    source = case.write(case.bars[instants <= cuts[0]])
    store = case.build(source, **side_files(instants[0], cuts[0]))
    for since, cut in itertools.pairwise(cuts):
        overlap = pick(rng, 0, 0, 3, 48, 9999) * HOUR
        if mix.end and since == cuts[0]:  # the build left out the bars and labels after --end
            since, overlap = instants[0], 9999 * HOUR
        case.log.append(f"append up to {cut} UTC, with {overlap // HOUR} hours of overlap")
        options = side_files(since, cut) | {"threads": 1, "chunk_size": pick(rng, None, 1)}
        bars = case.bars[(instants > since - overlap) & (instants <= cut)]
        if bars.empty and mix.columns:  # a file of 0 bytes is refused as a failed download
            continue
        try:
            store = barstore.append(store, case.write(bars), **options)
        except barstore.BarstoreError as error:
            if not (mix.looks_back and re.search(NEEDS_HISTORY, str(error))):
                raise
            case.log.append("again with all earlier bars, as the error asks")
            store = barstore.append(store, case.write(case.bars[instants <= cut]), **options)
    expected = contents(case.build(case.source, end=None)) if mix.end else case.expected
    assert_same(contents(store), expected)


def check_rebuild(case, rng):
    """A store of wrong and incomplete bars, once rebuilt, is the store of the right ones."""
    [cut] = case.draw_cuts(rng, 1)
    early = case.bars[case.instants <= cut]
    early = early.assign(
        volume=early["volume"] + (early["instant"] == rng.choice(early["instant"]))
    )
    store = case.build(case.write(early))
    store = barstore.append(store, case.source, on_change="rebuild", threads=1)
    fresh = case.build(case.source, end=None) if case.mix.end else case.whole
    assert store.fingerprint == fresh.fingerprint


STEPS = (
    build,
    check_audit,
    check_instruments,
    check_scores,
    check_future,
    check_append,
    check_market_time,
    check_rebuild,
)


def is_right_refusal(error, step, mix):
    """Return whether an error is the right answer to a case. Any other error is a failure."""
    allowed = list(REFUSALS.get(step.__name__, ()))
    if mix.sql and mix.is_text and mix.times == "zoned" and not mix.tz:
        allowed.append("--sql.*--tz")  # DuckDB needs a named zone for the repeated hour
    if mix.strays_may_collide:
        allowed.append("in market time")
    return isinstance(error, barstore.BarstoreError) and any(
        re.search(pattern, str(error)) for pattern in allowed
    )


def run_case(seed, folder):
    """Run all steps of a case. Return its failures, and the reasons for which steps were left."""
    folder.mkdir()
    case, failures, left = Case(seed, folder), [], []
    for number, step in enumerate(STEPS):
        case.log.clear()
        try:
            step(case, np.random.default_rng([seed, number]))
        except Exception as error:
            if isinstance(error, NotCheckedError) or is_right_refusal(error, step, case.mix):
                left.append(f"seed {seed} left {step.__name__}: {error}")
            else:
                trace = "".join(traceback.format_exception(error, limit=-3, chain=False))
                failures.append(f"seed {seed} failed {step.__name__} in {folder}\n{case}\n{trace}")
            if step is build:
                break
    if not failures:
        shutil.rmtree(folder)
    return failures, left


def seed_ranges():
    """Return the seeds of BARSTORE_SEEDS, which is FIRST:STOP or one seed, a few for each test."""
    first, _, stop = os.environ.get("BARSTORE_SEEDS", "0:30").partition(":")
    seeds = range(int(first), int(stop or int(first) + 1))
    return [seeds[at : at + SEEDS_PER_TEST] for at in range(0, len(seeds), SEEDS_PER_TEST)]


@pytest.mark.parametrize("seeds", seed_ranges(), ids=lambda seeds: f"{seeds.start}:{seeds.stop}")
@pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")
def test_every_route_gives_the_same_answer(seeds, tmp_path):
    results = [run_case(seed, tmp_path / str(seed)) for seed in seeds]
    for reason in itertools.chain.from_iterable(left for _, left in results):
        warnings.warn(reason, stacklevel=1)
    if failures := [failure for failures, _ in results for failure in failures]:
        pytest.fail("\n".join(failures), pytrace=False)
    assert sum(not left for _, left in results) > len(seeds) / 2, "most cases must reach each check"


def test_every_build_option_is_in_the_mix(tmp_path):
    declared = {entry.name for group in GROUPS for entry in fields(group)}
    assert set(DRAWS) == declared, "give each build option a draw in random_options.DRAWS"
    drawn = set()
    for seed in range(2000):
        rng = np.random.default_rng(seed)
        drawn |= Mix(seed, rng, draw_market(rng), tmp_path).options.keys()
        if drawn == declared:
            break
    assert drawn == declared
