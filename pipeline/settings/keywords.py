"""Types of the keywords of `build`, `append`, `refit` and `audit`. See `barstore.keywords`."""

import datetime as dt
from collections.abc import Iterable, Mapping
from typing import Any

from barstore import keywords as kw


class BuildOptions(kw.ReadOptions, total=False):
    """Keywords of `barstore.build`: the flags of `barstore build`, with underscores."""

    features: kw.Names
    derive: kw.Names | Mapping[str, str]
    log1p: kw.Names
    normalise: kw.Names | Mapping[str, str]
    clip: kw.Numbers | Mapping[str, kw.Number]
    lookback: kw.Integer
    window_of: kw.Text
    min_lookback: kw.Integer
    at: kw.TimeOfDay | Iterable[kw.TimeOfDay]
    every: kw.Integer | dt.timedelta
    where: kw.Text
    horizon: kw.Integer | dt.timedelta | Iterable[kw.Integer | dt.timedelta]
    label: kw.Text
    same_day: kw.Switch
    labels: kw.File
    missing: kw.Text
    max_gap: kw.TimeSpan
    valid_from: kw.Day
    test_from: kw.Day
    embargo: kw.Integer
    stats_from: kw.File


class FeatureOptions(kw.ReadOptions, total=False):
    """Keywords of `barstore.features`: those of `barstore.build` that decide a feature's values."""

    features: kw.Names
    derive: kw.Names | Mapping[str, str]
    window_of: kw.Text
    at: kw.TimeOfDay | Iterable[kw.TimeOfDay]
    where: kw.Text


class UpdateOptions(kw.FormatOptions, kw.ResourceOptions, total=False):
    """The keywords that `barstore.append` and `barstore.audit` share."""

    duplicates: kw.Text
    bar_length: kw.TimeSpan
    universe: kw.File
    labels: kw.File
    join: Any


class AppendOptions(UpdateOptions, total=False):
    """Keywords of `barstore.append`: the flags of `barstore append`, with underscores."""

    on_change: kw.Text


class RefitOptions(kw.ResourceOptions, total=False):
    """Keywords of `barstore.refit`: the flags of `barstore refit`, with underscores."""

    valid_from: kw.Day
    test_from: kw.Day
    embargo: kw.Integer


class AuditOptions(UpdateOptions, total=False):
    """Keywords of `barstore.audit`: the flags of `barstore audit`, with underscores."""

    cuts: kw.Integer
    seed: kw.Integer
