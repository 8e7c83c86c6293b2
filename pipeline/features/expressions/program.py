"""Compile named expressions into the program that the engine runs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from barstore.errors import SettingsError
from barstore.formatting import listed
from barstore.pipeline.features.expressions.alpha158 import ALPHA158
from barstore.pipeline.features.expressions.graph import FeatureReach, Node
from barstore.pipeline.features.expressions.translate import Translator


@dataclass(frozen=True, kw_only=True)
class Program:
    """The operations that some derived features need, and what is known before they run."""

    nodes: dict[int, Node]
    """By number, each after its inputs."""
    keys: dict[int, str]
    """A hash of what each node computes."""
    results: dict[str, int]
    """The node of each feature."""
    reach: dict[str, FeatureReach]
    """For each feature, all earlier bars that can change its value."""
    warm_up: dict[str, FeatureReach]
    """For each feature, the earlier bars that its longest span needs to be complete."""
    notes: tuple[str, ...]
    warnings: tuple[str, ...]

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of the features, in the order of the engine's results."""
        return tuple(self.results)

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that are read, numbers and groups alike."""
        return self._names("column")

    @property
    def instruments(self) -> tuple[str, ...]:
        """The instruments that `of` names."""
        return self._names("of")

    @property
    def has_cross_sections(self) -> bool:
        """Whether a value depends on which other instruments have bars."""
        return bool(self._names("sections"))

    @property
    def crosses(self) -> bool:
        """Whether one instrument's values can depend on another's bars."""
        return self.has_cross_sections or bool(self.instruments)

    @property
    def needs_minutes(self) -> bool:
        """Whether a block must hold each bar's minute of the day."""
        return bool(self._names("minute_of_day"))

    def _names(self, operator: str) -> tuple[str, ...]:
        return tuple({node.name: 0 for node in self.nodes.values() if node.operator == operator})


def compile_program(
    definitions: Mapping[str, str],
    columns: Collection[str],
    groups: Collection[str] = (),
    outputs: Sequence[str] | None = None,
    intraday: bool = False,
) -> Program:
    """Check all expressions, and return the program for `outputs`.

    `columns` hold numbers and `groups` text. The default outputs are the names that do not start
    with an underscore. `intraday` says that a day has several bars, which only adds messages.
    """
    translator = Translator(columns, groups, definitions)
    for name, text in definitions.items():
        translator.define(name, text)
    if outputs is None:
        outputs = [name for name in definitions if not name.startswith("_")]
    if unknown := [name for name in outputs if name not in definitions]:
        raise SettingsError(f"--derive does not define {listed(unknown)}")
    graph, results = translator.graph, {name: translator.named[name] for name in outputs}
    used = graph.used_by(results.values())
    notes = [note for number, note in translator.notes.items() if number in used]
    if intraday and ALPHA158.items() <= definitions.items():
        notes.append(
            "the spans of alpha158 are bars, not days; for qlib's daily factors add --resample 1d"
        )
    warnings = translator.warnings | (translator.intraday_warnings if intraday else {})
    return Program(
        nodes={number: graph.nodes[number] for number in used},
        keys={number: graph.keys[number] for number in used},
        results=results,
        reach={name: graph.reach[number] for name, number in results.items()},
        warm_up={name: graph.warm_up[number] for name, number in results.items()},
        notes=tuple(notes),
        warnings=tuple(warning for number, warning in warnings.items() if number in used),
    )
