"""Everything about a build that can be settled, or refused, before a bar is read."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from barstore.errors import NoWindowError, SettingsError
from barstore.formatting import counted, listed
from barstore.options import flag
from barstore.pipeline.bars import market_time
from barstore.pipeline.bars.exchange_calendar import Exchange
from barstore.pipeline.bars.market_data import MarketData, read_market, stop_day
from barstore.pipeline.execution.dask_client import Cluster, connected
from barstore.pipeline.execution.memory_budget import Budget, plan_budget
from barstore.pipeline.execution.workspace import Workspace, workspace
from barstore.pipeline.settings.build_options import BuildSettings, ClusterSpec, WindowSpec
from barstore.pipeline.sources.change_check import detecting_changes
from barstore.pipeline.sources.open_sources import Source, open_sources
from barstore.pipeline.sources.parsing.utc_offsets import Offsets
from barstore.pipeline.sources.scan.column_map import Columns, map_columns
from barstore.pipeline.sources.side_tables.universe import Universe
from barstore.pipeline.sources.sql.apply_query import query_sources
from barstore.pipeline.sources.sql.query import check_query, derived_from_history
from barstore.pipeline.sources.table import Table
from barstore.pipeline.windows.find_windows import WindowFinder, WindowSet
from barstore.pipeline.windows.fit_stats import check_features
from barstore.pipeline.windows.labels import Labeller
from barstore.store.reader import Store
from barstore.store.tail import BarInterval
from barstore.store.time.clock import AS_WRITTEN, day_number, time_of_day
from barstore.store.time.trading_days import DayRule
from barstore.store.value_table import ValueTable

Result = TypeVar("Result")

_OF_STATS = ("features", "log1p", "normalise", "clip")


@dataclass(kw_only=True, eq=False)
class BuildPlan:
    settings: BuildSettings  # with the features and log1p filled in
    default_features: bool
    tables: list[Table]  # the sources, which --sql stands between
    columns: Columns
    budget: Budget
    stats_source: Store | None  # of --stats-from
    given_labels: ValueTable | None  # from --labels
    exchange: Exchange | None
    rule: DayRule
    until: int | None  # the last local time of a bar that is read, in an audit
    interval: BarInterval | None = None  # of the store that the bars are added to, or compared with
    cluster: Cluster | None
    inputs: list[str]  # the paths as they were given, but absolute
    universe: Universe | None
    notes: list[str]  # what was assumed
    warnings: list[str]

    def use_features(self, features: tuple[str, ...]) -> None:
        log1p = tuple(name for name in self.columns.log1p if name in features)
        window = replace(self.settings.window, features=features, log1p=log1p)
        self.settings = replace(self.settings, window=window)

    @property
    def shared(self) -> list[object]:
        """What every attempt and every worker has its own copy of."""
        return [*(own.table for own in self.columns.tables), *self.columns.tables]

    def on_cluster(self, space: Workspace) -> AbstractContextManager[None]:
        """Lets the cluster, if there is one, run the tasks of a workspace with its own folder."""
        return self.cluster.serving(space, self.shared) if self.cluster else nullcontext()

    @contextmanager
    def workspace(self, scratch: Path) -> Iterator[Workspace]:
        """For work that is neither resumed nor kept."""
        with ExitStack() as stack:
            if self.cluster:
                folder = tempfile.TemporaryDirectory(
                    ".partial", ".scratch.", scratch, ignore_cleanup_errors=True
                )
                scratch = Path(stack.enter_context(folder)).absolute()
            with workspace(scratch, self.budget) as space, self.on_cluster(space):
                yield space

    def step(self, space: Workspace, compute: Callable[[], Result]) -> Result:
        """As the workspace's, with what the job learns on the way."""
        result, self.settings, self.notes[:], self.warnings[:] = space.step(
            lambda: (compute(), self.settings, list(self.notes), list(self.warnings))
        )
        return result

    def read(self, space: Workspace, columns: Columns | None = None) -> MarketData:
        """The bars in market time: all of their columns, or else these."""
        market = self.scan(space, columns)
        return self.finish(space, market, self.plan(market))

    def scan(
        self,
        space: Workspace,
        columns: Columns | None = None,
        *,
        hashed: bool = False,
        offsets: Offsets | None = None,
    ) -> MarketData:
        """The bars as the sources have them, but with their nights in true order."""
        with detecting_changes(self.tables):
            market = read_market(
                space,
                columns or self.columns,
                self.settings,
                self.rule,
                stop_day=stop_day(self.settings, self.until),
                hashed=hashed,
                offsets=offsets or Offsets(),
            )
        if self.columns.clock.adopted or self.columns.clock.zone == AS_WRITTEN:
            zone = market.columns.clock.zone
            self.notes.append(
                f"days and times follow {zone}, as the timestamps do; --tz sets another zone"
            )
        self.notes += market.tally.skipped.sentences("line")
        if self.exchange:
            market = market_time.with_schedule(market, self.settings, self.exchange)
        if market_time.nights_need_moving(market, self.settings.market):
            market = market_time.with_true_nights(space, market, hashed=hashed)
            self.notes.append(
                "night bars carry their trading day's date, and were moved to the eve"
            )
            self.settings = replace(
                self.settings, market=replace(self.settings.market, night_dates="trading")
            )
        return market

    def plan(self, market: MarketData) -> market_time.MarketTimePlan | None:
        """None where the bars' times stay as they are."""
        spec, trims = (
            self.settings.market,
            self.settings.market.day_start and self.settings.read.end,
        )
        if not (spec.stamp or spec.resample or self.exchange or trims or self.until is not None):
            return None
        plan = market_time.MarketTimePlan(
            market, self.settings, self.exchange, self.notes, self.interval, self.until
        )
        self.settings = replace(self.settings, market=plan.spec)
        return plan

    def finish(
        self, space: Workspace, market: MarketData, plan: market_time.MarketTimePlan | None
    ) -> MarketData:
        market = plan.apply(space) if plan else market
        if not market.bars.instruments:
            if market.drop_counts["outside_hours"]:
                raise NoWindowError(
                    f"no bar lies in the hours of --calendar "
                    f"{self.settings.market.calendar}; check it, and --tz"
                )
            raise NoWindowError(
                f"no bar is of a day up to --end {self.settings.read.end}; widen it"
            )
        if self.default_features and market.columns.values == self.columns.values:
            self._leave_out_empty_columns(market)
        return market

    def window_set(
        self, space: Workspace, market: MarketData, *, labels: bool, fit: bool, first_row: int = 0
    ) -> WindowSet:
        settings = self.settings
        if not set(market.columns.values) >= set(settings.window.features or ()):
            settings = replace(settings, window=replace(settings.window, features=None))
        labeller = Labeller(market, settings, self.given_labels) if labels else None
        return WindowFinder(market, settings, labeller, self.universe, fit=fit).window_set(
            space, first_row
        )

    def _leave_out_empty_columns(self, market: MarketData) -> None:
        features = self.columns.features
        filled = market.bars.spill.row_counts.sum() - market.missing
        empty = [name for n, name in enumerate(features) if not filled[n]]
        late = [name for n, name in enumerate(features) if 0 < filled[n] == market.at_the_end(n)]
        if kept := tuple(name for name in features if name not in empty + late):
            self.use_features(kept)
            for words, names in (
                ("without a single value", empty),
                ("with a value in the last bar alone", late),
            ):
                if names:
                    self.notes.append(f"columns {words} were left out: {listed(names)}")

    @property
    def first_day(self) -> int | None:
        return day_number(start) if (start := self.settings.read.start) else None


@contextmanager
def prepared(
    source: Source,
    settings: BuildSettings,
    scratch: Path,
    *,
    replayed: frozenset[str] = frozenset(),
    until: int | None = None,
    unchanged: Callable[[Table], bool] = lambda _: False,
) -> Iterator[BuildPlan]:
    """`replayed` names the settings that come from a run or a store, and not from the user.

    Tables that are `unchanged` since an earlier reading are left out, unless that is all of them.
    """
    notes: list[str] = []
    warnings: list[str] = []
    window, spec, market = settings.window, settings.form, settings.market
    stats_source = Store(settings.split.stats_from) if settings.split.stats_from else None
    if stats_source is not None:
        theirs: dict[str, Any] = {
            name: stats_source.manifest.settings.get(name) for name in _OF_STATS
        }
        window = replace(
            window, **{name: own for name, own in theirs.items() if getattr(window, name) is None}
        )
    if spec.sql:
        check_query(spec.sql)
    exchange = Exchange(market.calendar) if market.calendar else None
    universe = Universe.read(market.universe, spec.time_format) if market.universe else None
    tz = market.tz or (exchange.zone if exchange else None)
    beside = {path.resolve() for path in (window.labels, market.universe) if path}
    sources = open_sources(source, spec, beside, notes, warnings)
    if any(table.rows and not unchanged(table) for table in sources.tables):
        sources = replace(sources, tables=[own for own in sources.tables if not unchanged(own)])
    tables, adjust, queried = sources.tables, market.adjust, None
    start = market.day_start or (exchange.evening_open if exchange else None)
    rule = DayRule(time_of_day(start) if start else 0)
    with ExitStack() as stack:
        cluster, resources = None, settings.resources
        if scheduler := settings.cluster.scheduler:
            cluster = stack.enter_context(connected(scheduler))
            settings = replace(settings, cluster=ClusterSpec())  # a client cannot be pickled
            resources = replace(resources, threads=resources.threads or cluster.threads)
        if spec.sql:
            folder = stack.enter_context(tempfile.TemporaryDirectory(".partial", ".sql.", scratch))
            queried = query_sources(
                sources,
                settings,
                Path(folder),
                tz,
                rule,
                notes,
                replayed="sql" in replayed,
                until=until,
            )
            tables, spec, tz, adjust = [queried.table], queried.spec, queried.zone, queried.adjust
            if queried.nights_moved:
                settings = replace(settings, market=replace(market, night_dates="trading"))
        columns = map_columns(
            _with_rows(tables, notes),
            spec,
            window,
            tz=tz,
            adjust=adjust,
            keep_names="features" in replayed
            or (stats_source is not None and not settings.window.features),
            notes=notes,
        )
        if queried:
            columns = replace(
                columns,
                nights_moved=queried.nights_moved,
                prices=() if queried.adjusted else columns.prices,
                unhashed=derived_from_history(settings.form.sql, columns.values),
            )
        settings = _with_findings(settings, columns)
        job = BuildPlan(
            settings=replace(settings, window=window),
            default_features=window.features is None,
            tables=sources.tables,
            columns=columns,
            budget=plan_budget(
                resources,
                files=len(tables),
                total_rows=columns.total_rows,
                columns=len(columns.values),
                lookback=window.lookback,
                with_pandas=exchange is not None or cluster is not None,
            ),
            stats_source=stats_source,
            given_labels=ValueTable.read(window.labels, ("value", "label"))
            if window.labels
            else None,
            exchange=exchange,
            rule=rule,
            until=until,
            cluster=cluster,
            inputs=sources.inputs,
            universe=universe,
            notes=notes,
            warnings=warnings,
        )
        job.use_features(columns.features)
        check_features(job.settings.window)
        if stats_source is not None:
            _check_donor(stats_source, job.settings.window)
            for name in ("adjust", "resample", "sql"):
                if bool(stats_source.manifest.settings.get(name)) != bool(
                    job.settings.to_json()[name]
                ):
                    warnings.append(
                        f"only one of this store and {stats_source.path} has {flag(name)}"
                    )
        yield job


def _with_rows(tables: list[Table], notes: list[str]) -> list[Table]:
    if not (with_rows := [table for table in tables if table.rows]):
        others = ", nor has any other source" if len(tables) > 1 else ""
        raise NoWindowError(f"{tables[0].name} is empty: it has no rows{others}; check the export")
    if empty := [table.name for table in tables if not table.rows]:
        notes.append(f"{counted(len(empty), 'file')} had no rows, such as {empty[0]}")
    return with_rows


def _with_findings(settings: BuildSettings, columns: Columns) -> BuildSettings:
    """So that later bars are read alike, though they may not show as much."""
    form, market, clock = settings.form, settings.market, columns.clock
    if clock.adopted and clock.zone != "UTC":
        market = replace(market, tz=clock.zone)
    return replace(
        settings,
        market=market,
        form=replace(form, time_format=form.time_format or columns.day_pattern),
    )


def _check_donor(stats_source: Store, window: WindowSpec) -> None:
    theirs = WindowSpec.pick({name: stats_source.manifest.settings.get(name) for name in _OF_STATS})
    for name, meaning in zip(
        _OF_STATS, ("features", "log1p", "normalisers", "limits"), strict=True
    ):
        if getattr(window, meaning) != getattr(theirs, meaning):
            raise SettingsError(
                f"{flag(name)} is {listed(getattr(window, name) or ())}, but the statistics of "
                f"{stats_source.path} are for {listed(getattr(theirs, name) or ())}; "
                f"leave out {flag(name)}"
            )
