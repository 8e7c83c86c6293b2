"""Types of the keywords of `build`, `append`, `refit` and `audit`. See `barstore.keywords`."""

from collections.abc import Iterable, Mapping

from barstore import keywords as kw


class BuildOptions(kw.ReadOptions, total=False):
    """Keywords of `barstore.build`: the flags of `barstore build`, with underscores."""

    features: kw.Names
    log1p: kw.Names
    normalise: kw.Names | Mapping[str, str]
    clip: kw.Numbers | Mapping[str, kw.Number]
    lookback: kw.Integer
    min_lookback: kw.Integer
    at: kw.TimeOfDay | Iterable[kw.TimeOfDay]
    every: kw.Integer
    horizon: kw.Integer | Iterable[kw.Integer]
    label: kw.Text
    labels: kw.File
    missing: kw.Text
    max_gap: kw.TimeSpan
    valid_from: kw.Day
    test_from: kw.Day
    embargo: kw.Integer
    stats_from: kw.File


class AppendOptions(kw.FormatOptions, kw.ResourceOptions, total=False):
    """Keywords of `barstore.append`: the flags of `barstore append`, with underscores."""

    duplicates: kw.Text
    bar_length: kw.TimeSpan
    universe: kw.File
    labels: kw.File


class RefitOptions(kw.ResourceOptions, total=False):
    """Keywords of `barstore.refit`: the flags of `barstore refit`, with underscores."""

    valid_from: kw.Day
    test_from: kw.Day
    embargo: kw.Integer


class AuditOptions(AppendOptions, total=False):
    """Keywords of `barstore.audit`: the flags of `barstore audit`, with underscores."""

    cuts: kw.Integer
    seed: kw.Integer
