"""Plan a build: decide, or reject, everything that can be known before a bar is read."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

import msgspec

from barstore.errors import NoWindowError, SettingsError
from barstore.formatting import counted, listed
from barstore.options import flag
from barstore.pipeline.bars.exchange_calendar import Exchange
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.execution.dask_client import DaskExecutor, connect_to_dask
from barstore.pipeline.execution.diagnostics import Diagnostics
from barstore.pipeline.execution.memory_budget import Budget, plan_budget
from barstore.pipeline.settings import build_options
from barstore.pipeline.settings.build_options import BuildSettings, ClusterSpec, WindowSpec
from barstore.pipeline.sources.open_sources import Source, Sources, open_sources
from barstore.pipeline.sources.scan.column_map import Columns, headers_of, map_columns
from barstore.pipeline.sources.side_tables.label_table import LabelTable, read_labels
from barstore.pipeline.sources.side_tables.universe import Members, Universe
from barstore.pipeline.sources.sql.apply_query import query_sources
from barstore.pipeline.sources.sql.parse_tree import tables_named
from barstore.pipeline.sources.sql.query import check_query, derived_from_history
from barstore.pipeline.sources.table import Table
from barstore.store.reader import Store
from barstore.store.tail import BarInterval
from barstore.store.time.clock import time_of_day
from barstore.store.time.trading_days import DayRule

if TYPE_CHECKING:  # a plain build starts sooner without these modules
    from barstore.pipeline.features.feature_plan import FeaturePlan
    from barstore.pipeline.sources.side_tables.open_joined import SideSource

_FEATURE_OPTIONS = build_options.options_with_role("feature")
_COMPARED_OPTIONS = [
    *(each.name for each in fields(WindowSpec) if each.name not in (*_FEATURE_OPTIONS, "labels")),
    "day_start",
    "calendar",
]


@dataclass(frozen=True, kw_only=True, eq=False)
class BuildPlan:
    """The inputs of every stage. What a stage detects is in its result, and never in here."""

    settings: BuildSettings  # with the features and log1p filled in
    default_features: bool  # whether the user left the choice of features to barstore
    sources: Sources  # as given, before --sql
    columns: Columns  # of the tables to scan, after --sql
    budget: Budget
    cluster: DaskExecutor | None
    stats_source: Store | None  # from --stats-from
    given_labels: LabelTable | None  # from --labels
    universe: Universe | None
    exchange: Exchange | None
    rule: DayRule
    until: int | None  # in an audit, the last local time of a bar that is read
    interval: BarInterval | None = None  # of the store that the bars extend or are compared with
    needs_labels: bool = True
    feature_plan: "FeaturePlan | None"  # if the settings have feature rows
    members: Members  # of a cross-section
    windowed: tuple[str, ...] | None  # the instruments that get windows, or None for all
    diagnostics: Diagnostics
    on_scan: Callable[[MarketData], None] | None = None  # sees the bars as the sources have them

    @property
    def instruments_to_read(self) -> frozenset[str] | None:
        """The instruments whose bars the windows depend on, or None for all."""
        program = self.feature_plan.program if self.feature_plan else None
        needs_others = self.settings.market.merges_days or (program and program.crosses)
        others = self.members.names if needs_others else ()
        if self.windowed is None or others is None:
            return None
        return frozenset([*self.windowed, *others, *(program.instruments if program else ())])

    def only_for(self, instruments: tuple[str, ...] | None) -> Self:
        """Return the plan with windows for only these instruments, or with None for all.

        Unlike --instruments in a build, this changes no value: cross-sections keep their members.
        """
        read = replace(self.settings.read, instruments=instruments)
        return replace(self, windowed=instruments, settings=replace(self.settings, read=read))


@contextmanager
def plan_build(
    source: Source,
    settings: BuildSettings,
    scratch: Path,
    *,
    replayed: frozenset[str] = frozenset(),
    instruments: Sequence[str] = (),
    notes: Sequence[str] = (),
    until: int | None = None,
    unchanged: Callable[[Table], bool] = lambda _: False,
) -> Iterator[BuildPlan]:
    """Give the plan, and hold the cluster and the result of --sql (in `scratch`) meanwhile.

    `replayed` names the settings that come from a run or a store, and not from the user.
    `instruments` are those of the store, and decide between two readings of a file's name.
    Tables that are `unchanged` since an earlier reading are left out, unless that is all of them.
    """
    diagnostics, spec, market = Diagnostics(list(notes)), settings.file_format, settings.market
    if market.sessions and not (market.resample or settings.window.spans or replayed):
        raise SettingsError(
            "--sessions only says where --resample cuts, and how a span in --every or --horizon is "
            "counted; add --resample, or drop --sessions"
        )
    stats_source = Store(settings.split.stats_from) if settings.split.stats_from else None
    keep_names = "features" in replayed or bool(stats_source and not settings.window.features)
    if stats_source:
        settings = replace(settings, window=_with_stored_features(settings.window, stats_source))
    time_format = spec.time_format
    if spec.sql:
        check_query(spec.sql)
    exchange = Exchange(market.calendar) if market.calendar else None
    day_start = market.day_start or (exchange.evening_open if exchange else None)
    rule = DayRule(time_of_day(day_start) if day_start else 0)
    side_tables = []
    if settings.has_feature_rows:
        from barstore.pipeline.features.feature_plan import open_side_tables, plan_features

        side_tables = open_side_tables(settings)
    sources = _open_changed(source, settings, side_tables, unchanged, diagnostics)
    with ExitStack() as stack:
        cluster, resources = None, settings.resources
        if scheduler := settings.cluster.scheduler:
            cluster = stack.enter_context(connect_to_dask(scheduler))
            settings = replace(settings, cluster=ClusterSpec())  # a client cannot be pickled
            resources = replace(resources, threads=resources.threads or cluster.threads)
        tables, adjust, notes = sources.tables, market.adjust, diagnostics.notes
        tz = market.tz or (exchange.zone if exchange else None)
        if sql := spec.sql:
            if tables and "bars" in map(str.lower, tables_named(sql)):
                _check_has_rows(tables)
            folder = stack.enter_context(tempfile.TemporaryDirectory(".partial", ".sql.", scratch))
            replays = "sql" in replayed
            query = query_sources(
                sources, settings, Path(folder), tz, rule, notes, replayed=replays, until=until
            )
            tables, spec, tz, adjust = [query.table], query.spec, query.zone, query.adjust
        filled, window = _tables_with_rows(tables, notes), settings.window
        feature_plan, of_bars = None, window
        if settings.has_feature_rows:
            [header] = headers_of(filled[:1], spec)
            feature_plan = plan_features(
                settings, header, side_tables, diagnostics, keep_names=keep_names
            )
            of_bars, keep_names = replace(window, features=feature_plan.bar_columns, log1p=()), True
        columns = map_columns(
            filled,
            spec,
            of_bars,
            tz=tz,
            adjust=adjust,
            keep_names=keep_names,
            notes=notes,
            known=instruments,
        )
        if sql:
            prices, unhashed = columns.prices, derived_from_history(sql, columns.values)
            columns = replace(columns, prices=() if query.adjusted else prices, unhashed=unhashed)
            columns = replace(columns, nights_moved=query.nights_moved)
        settings, width = _with_detected_values(settings, columns), len(columns.values)
        if feature_plan:
            _check_read(feature_plan, columns)
            settings = feature_plan.recorded(settings, window.log1p)
            width += -(-len(settings.window.features or ()) * 2 // 3)  # which are never spilled
            feature_plan = feature_plan if settings.has_feature_rows else None  # no table is used
        budget = plan_budget(
            resources,
            files=len(tables),
            total_rows=columns.total_rows,
            columns=width,
            lookback=window.lookback,
            with_pandas=exchange is not None or cluster is not None,
            decoding_bytes=max(table.decoding_bytes for table in filled),
        )
        if "features" not in replayed:
            _check_named_features(settings.window)
        if stats_source:
            _check_stats_source(stats_source, settings, diagnostics)
            if "stats_from" not in replayed:
                diagnostics.warnings += _other_settings(stats_source, settings)
        zone, labels = tz or columns.clock.zone, None
        universe = Universe.read(market.universe, time_format, zone) if market.universe else None
        if window.labels:
            labels = stack.enter_context(read_labels(window.labels, scratch, time_format, zone))
            notes += labels.notes
        yield BuildPlan(
            settings=settings,
            default_features=of_bars.features is None,
            sources=sources,
            columns=columns,
            budget=budget,
            cluster=cluster,
            stats_source=stats_source,
            given_labels=labels,
            universe=universe,
            exchange=exchange,
            rule=rule,
            until=until,
            feature_plan=feature_plan,
            members=Members(universe, settings.read.instruments),
            windowed=settings.read.instruments,
            diagnostics=diagnostics,
        )


def side_files_of(settings: BuildSettings) -> list[Path]:
    """Return the files that a build reads beside the bars."""
    return [path for path in (settings.window.labels, settings.market.universe) if path]


def _open_changed(
    source: Source,
    settings: BuildSettings,
    side_tables: "list[SideSource]",
    unchanged: Callable[[Table], bool],
    log: Diagnostics,
) -> Sources:
    joined = [part.table.file for table in side_tables for part in table.files]
    paths = [*side_files_of(settings), *(file.path for file in joined if file)]
    side_files = {path.resolve() for path in paths}
    sources = open_sources(source, settings.file_format, side_files, log.notes, log.warnings)
    changed = [table for table in sources.tables if not unchanged(table)]
    return replace(sources, tables=changed) if any(table.rows for table in changed) else sources


def _check_has_rows(tables: list[Table]) -> None:
    if not any(table.rows for table in tables):
        others = ", nor has any other source" if len(tables) > 1 else ""
        raise NoWindowError(f"{tables[0].name} is empty: it has no rows{others}; check the export")


def _tables_with_rows(tables: list[Table], notes: list[str]) -> list[Table]:
    _check_has_rows(tables)
    if empty := [table.name for table in tables if not table.rows]:
        notes.append(f"{counted(len(empty), 'file')} had no rows, such as {empty[0]}")
    return [table for table in tables if table.rows]


def _with_detected_values(settings: BuildSettings, columns: Columns) -> BuildSettings:
    """Record what the columns showed, so that later bars, which may show less, are read alike."""
    form, market, clock = settings.file_format, settings.market, columns.clock
    if clock.adopted and clock.zone != "UTC":
        market = replace(market, tz=clock.zone)
    if columns.nights_moved:
        market = replace(market, night_dates="trading")
    log1p = tuple(name for name in columns.log1p if name in columns.features)
    window = replace(settings.window, features=columns.features, log1p=log1p)
    form = replace(form, time_format=form.time_format or columns.day_pattern)
    return replace(settings, window=window, market=market, file_format=form)


def _check_read(plan: "FeaturePlan", columns: Columns) -> None:
    """Raise if --where needs a column that is not among the default features, and so not read."""
    known = {*columns.values, *plan.joined_columns}
    if plan.program and (unread := [n for n in plan.program.columns if n not in known]):
        raise SettingsError(
            f"--where uses {listed(unread)}, which is read only if the features are named; add "
            f"--features {','.join(columns.features)}"
        )


def _check_named_features(window: WindowSpec) -> None:
    for option in ("normalise", "clip"):
        named = [item.rpartition("=")[0] for item in getattr(window, option) or ()]
        if unknown := [name for name in named if name and name not in (window.features or ())]:
            raise SettingsError(
                f"{flag(option)} names {listed(unknown)}, but the features are "
                f"{listed(window.features or ())}; choose among those"
            )


def _with_stored_features(window: WindowSpec, store: Store) -> WindowSpec:
    """Take each feature option that the user left out from the store of --stats-from."""
    left_out = [name for name in _FEATURE_OPTIONS if getattr(window, name) is None]
    return replace(window, **{name: getattr(store.settings, name) for name in left_out})


def _check_stats_source(store: Store, settings: BuildSettings, diagnostics: Diagnostics) -> None:
    """Raise if the statistics of --stats-from are for other features than this build's."""
    window, stored = settings.window, _with_stored_features(WindowSpec(), store)
    for name in _FEATURE_OPTIONS:
        per_feature = {"normalise": "normalisers", "clip": "clip_limits"}.get(name, name)
        if getattr(window, per_feature) != getattr(stored, per_feature):
            raise SettingsError(
                f"{flag(name)} is {listed(getattr(window, name) or ())}, but the statistics of "
                f"{store.path} are for {listed(getattr(stored, name) or ())}; "
                f"leave out {flag(name)}"
            )
    for name in ("adjust", "resample", "sql"):
        if bool(getattr(store.settings, name)) != bool(settings.to_json()[name]):
            diagnostics.warnings.append(f"only one of this store and {store.path} has {flag(name)}")


def _other_settings(store: Store, settings: BuildSettings) -> list[str]:
    """Return a warning if the windows or labels are not made as in the store of --stats-from."""
    ours, theirs = settings.to_json(), msgspec.structs.asdict(store.settings)
    names = [*_COMPARED_OPTIONS, *["resample"] * bool(ours["resample"] and theirs["resample"])]

    def text(value: object) -> str:
        return listed(value) if isinstance(value, list) else str(value or "not set")

    differences = [
        f"{flag(name)} is {text(ours.get(name))} here and {text(theirs[name])} there"
        for name in names
        if text(ours.get(name)) != text(theirs[name])
    ]
    if not differences:
        return []
    return [
        f"--stats-from takes only the features and statistics of {store.path}, and "
        f"{'; '.join(differences)}. To take all of its settings, use --like"
    ]
