"""Flags that commands share, and flags made from groups of settings."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, TypeVar

import typer

from barstore.options import Settings, flag

Command = TypeVar("Command", bound=Callable[..., None])

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object instead.")]
Config = Annotated[
    str | None, typer.Option(metavar="FILE.toml", help="Settings; flags overrule them.")
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace a store, once the new one is whole.")
]
RunPath = Annotated[
    str, typer.Argument(metavar="RUN", help="A folder made by train, or its export.")
]
StorePath = Annotated[str, typer.Argument(metavar="STORE", help="A folder made by build.")]


def with_settings(*groups: type[Settings]) -> Callable[[Command], Command]:
    """Give a command's `**settings` a flag for each option. Settings parse the text themselves."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        flags = []
        for entry in (entry for group in groups for entry in fields(group)):
            name, is_switch = flag(entry.name), isinstance(entry.default, bool)
            default = "" if entry.default is None or is_switch else f" Default: {entry.default}."
            option = typer.Option(
                f"{name}/--no-{name[2:]}" if is_switch else name,
                metavar=entry.metadata["metavar"] or None,
                help=entry.metadata["help"] + default,
            )
            flags.append(
                inspect.Parameter(
                    entry.name,
                    inspect.Parameter.KEYWORD_ONLY,
                    default=None,
                    annotation=Annotated[bool | None if is_switch else str | None, option],
                )
            )
        parameters = sorted([*flags, *own], key=lambda parameter: parameter.kind)
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return command

    return decorate
