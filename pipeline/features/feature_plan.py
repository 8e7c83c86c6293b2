"""Decide where each feature comes from: a column of the bars, a side table or an expression."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from barstore.errors import SettingsError
from barstore.formatting import listed
from barstore.pipeline.execution.diagnostics import Diagnostics
from barstore.pipeline.features.expressions.definitions import columns_named, read_definitions
from barstore.pipeline.features.expressions.program import Program, compile_program
from barstore.pipeline.settings.build_options import BuildSettings
from barstore.pipeline.sources.scan.column_roles import Header
from barstore.pipeline.sources.side_tables.open_joined import (
    SideSource,
    open_side_table,
    without_repeated_columns,
)
from barstore.store.format.feature_kinds import is_size

WHERE = "--where"
"""The name of that expression among a program's outputs. No feature can have it."""


@dataclass(frozen=True, kw_only=True, eq=False)
class FeaturePlan:
    """The expressions and side tables of a build that has feature rows."""

    features: tuple[str, ...] | None  # None stands for every numeric column
    definitions: dict[str, str]  # the derived names that the features need, with their expressions
    known_columns: tuple[str, ...]  # the numeric columns that expressions may use
    program: Program | None  # None if no feature is derived
    tables: list[SideSource]  # with only the columns that are used
    is_replayed: bool  # whether the side tables are those of a store or a run

    @property
    def joined_columns(self) -> list[str]:
        """The columns that come from side tables."""
        return [name for table in self.tables for name in table.columns]

    @property
    def bar_columns(self) -> tuple[str, ...] | None:
        """The columns to read from the bars, or None for every numeric one."""
        if self.features is None:
            return None
        inputs = [*self.features, *(self.program.columns if self.program else ())]
        others = {*self.definitions, *self.joined_columns}
        return tuple(dict.fromkeys(name for name in inputs if name not in others)) or ("close",)

    @property
    def crosses(self) -> bool:
        """Whether a feature of one instrument depends on the bars of another."""
        return bool(self.program and self.program.crosses)

    def intraday_program(self) -> Program:
        """Return the program again, with the notes and warnings that apply to intraday bars."""
        assert self.program is not None
        groups = [name for table in self.tables for name in table.text]
        return _compile(
            self.definitions, self.known_columns, groups, self.program.outputs, intraday=True
        )

    def recorded(self, settings: BuildSettings, log1p: tuple[str, ...] | None) -> BuildSettings:
        """Complete settings whose features are only the bars' columns. `log1p` is as given."""
        features = self.features or (*(settings.window.features or ()), *self.joined_columns)
        if log1p is None:
            log1p = tuple(n for n in features if is_size(n) and n not in self.definitions)
        elif unknown := [name for name in log1p if name not in features]:
            raise SettingsError(
                f"--log1p names {listed(unknown)}, but the features are {listed(features)}; "
                "choose among those"
            )
        texts = _with_vwap_spelled_out(self.definitions, self.known_columns)
        where = texts.pop(WHERE, None)
        window = replace(
            settings.window,
            features=features,
            log1p=tuple(name for name in features if name in log1p),
            derive=tuple(f"{name} = {text}" for name, text in texts.items()) or None,
            where=where,
        )
        specs = tuple(
            replace(t.spec, source=t.spec.to_json()["path"], columns=t.columns) for t in self.tables
        )
        age = settings.market.join_age if specs or self.definitions else None
        market = replace(settings.market, join=specs, join_age=age)
        return replace(settings, window=window, market=market)


def open_side_tables(settings: BuildSettings) -> list[SideSource]:
    """Open the tables of --join.

    A table that a store or a run recorded is replaced by a given one that has its columns, and
    that one takes over its prefix and its time of day.
    """
    specs, form = settings.market.join or (), settings.file_format
    given = [open_side_table(spec, form) for spec in specs if spec.columns is None]
    if not (recorded := [spec for spec in specs if spec.columns]):
        return given
    tables, unused = [], list(given)
    for spec in recorded:
        columns, newer = set(spec.columns or ()), None
        for table in given:
            prefix = "" if table.spec.prefix or not spec.prefix else f"{spec.prefix}_"
            if columns <= {prefix + name for name in table.columns}:
                newer, unused = table.spec, [other for other in unused if other is not table]
        if newer:
            spec = replace(spec, source=newer.source, at=newer.at or spec.at)
        tables.append(opened := open_side_table(spec, form).only(columns))
        if lacking := sorted(columns - set(opened.columns)):
            raise SettingsError(
                f"{opened.name} no longer has {listed(lacking)}; give a table that has with --join"
            )
    if unused:
        needed = "; ".join(listed(spec.columns or ()) for spec in recorded)
        raise SettingsError(
            f"{unused[0].name} has {listed(unused[0].columns)}, and so cannot replace a recorded "
            f"side table; give one with all the columns of such a table ({needed})"
        )
    return tables


def plan_features(
    settings: BuildSettings,
    header: Header,
    tables: list[SideSource],
    diagnostics: Diagnostics,
    *,
    keep_names: bool,
) -> FeaturePlan:
    """Compile the expressions, and choose the features. `header` is that of the bars.

    With `keep_names` the features are those of a store or a run, so a column that the bars have
    gained since then does not take the place of a derived or a joined one.
    """
    window, of_bars = settings.window, list(header.positions)
    definitions = read_definitions(window.derive) if window.derive else {}
    if keep_names:
        taken = {*definitions, *(name for table in tables for name in table.spec.columns or ())}
        of_bars = [name for name in of_bars if name not in taken]
    tables = without_repeated_columns(tables, of_bars, diagnostics.warnings)
    groups = [name for table in tables for name in table.columns if name in table.text]
    joined = [name for table in tables for name in table.columns if name not in table.text]
    features = window.features
    if features is None and definitions:
        features = tuple(name for name in definitions if not name.startswith("_")) or None
        if not features and not window.where:
            raise SettingsError(
                "every name of --derive starts with _, so none is a feature; remove the _ from "
                "those that are, or name them with --features"
            )
    elif features and not keep_names:
        own = {*definitions, *joined, *groups}
        features = tuple(name if name in own else header.standard_name(name) for name in features)
        _check_features(features, [*definitions, *of_bars, *joined], groups)
    program, known = None, (*of_bars, *joined)
    definitions |= {WHERE: window.where} if window.where else {}
    if definitions:
        outputs = [name for name in (*(features or ()), WHERE) if name in definitions]
        compiled = _compile(definitions, known, groups, outputs)
        program, definitions = compiled if outputs else None, _needed(definitions, outputs)
        if not outputs:
            diagnostics.warnings.append("--features names no derived value, so --derive is unused")
    used = {*(features or joined), *columns_named(definitions)}
    used.update(program.columns if program else ())
    for table in tables:
        if used.isdisjoint(table.columns):
            diagnostics.warnings.append(
                f"no feature uses {table.name}, which has {listed(table.columns)}; name a column "
                "of it in --features or in --derive"
            )
    return FeaturePlan(
        features=features,
        definitions=definitions,
        known_columns=known,
        program=program,
        tables=[table.only(used) for table in tables if not used.isdisjoint(table.columns)],
        is_replayed=any(table.spec.columns for table in tables),
    )


def _compile(
    definitions: dict[str, str],
    columns: Sequence[str],
    groups: Sequence[str],
    outputs: Sequence[str],
    intraday: bool = False,
) -> Program:
    """Call `compile_program`, whose messages take every expression for one of --derive."""
    try:
        program = compile_program(definitions, columns, groups, outputs, intraday)
    except SettingsError as error:
        raise SettingsError(str(error).replace(f"--derive {WHERE}", WHERE)) from None
    warnings = (text.replace(f"--derive {WHERE}", WHERE) for text in program.warnings)
    return replace(program, warnings=tuple(warnings))


def _needed(definitions: dict[str, str], outputs: Sequence[str]) -> dict[str, str]:
    """Return the definitions that `outputs` use, so that later bars need no other's columns."""
    wanted = set(outputs)
    for name, text in reversed(definitions.items()):
        if name in wanted:
            named = columns_named({name: text})
            wanted |= {*named, "_vwap"} if "vwap" in named else named
    return {name: text for name, text in definitions.items() if name in wanted}


def _check_features(features: Sequence[str], known: Sequence[str], groups: Sequence[str]) -> None:
    if repeated := {name for name in features if features.count(name) > 1}:
        raise SettingsError(f"--features names {listed(repeated)} twice; name each once")
    if text := [name for name in features if name in groups]:
        raise SettingsError(
            f"--features names {text[0]}, a column of text; use it as a group instead, as in "
            f"--derive 'ranked = cs_rank(close, {text[0]})'"
        )
    if unknown := [name for name in features if name not in known]:
        raise SettingsError(
            f"--features names {listed(unknown)}, but the columns and derived names are "
            f"{listed(known, 40)}; choose among those"
        )


def _with_vwap_spelled_out(definitions: dict[str, str], columns: Sequence[str]) -> dict[str, str]:
    """Return the definitions with `$vwap` replaced by what it stands for in this build.

    Otherwise its meaning would change if later bars gained or lost a column `vwap`.
    """
    texts, meaning = {}, "vwap" if "vwap" in columns else "((high + low + close) / 3)"
    for name, text in definitions.items():
        texts[name] = re.sub(r"(?i)\$vwap\b", meaning, text.strip())
        meaning = name if name in ("vwap", "_vwap") and meaning != "vwap" else meaning
    return texts
