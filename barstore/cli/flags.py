"""Arguments that several commands share, and flags generated from the groups of options."""

import ast
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import cache, partial
from itertools import pairwise
from typing import Annotated, Any, TypeVar

from typer import Argument, Option
from typer.core import TyperCommand, TyperGroup, TyperOption

from barstore.options import Settings, flag

Command = TypeVar("Command", bound=Callable[..., None])

_RUN_HELP = "Folder made by barstore train, or a file made by barstore export."
_CONFIG_HELP = """Read options from this TOML file. Its keys are the flags without the leading
dashes, one `name = value` per line. Flags override the file. Default: no file."""

AsJson = Annotated[bool, Option("--json", help="Print one JSON object instead of the summary.")]
Config = Annotated[str | None, Option(metavar="FILE.toml", help=_CONFIG_HELP)]
RunPath = Annotated[str, Argument(metavar="RUN", help=_RUN_HELP)]
StorePath = Annotated[str, Argument(metavar="STORE", help="Folder made by barstore build.")]
NewStore = Annotated[str, Option(metavar="STORE", help="Folder to create for the new store.")]
Overwrite = Annotated[
    bool,
    Option("--overwrite", help="Replace an existing store at --out once the new one is complete."),
]


def with_settings(
    *groups: type[Settings], stored_in: str = "", reworded: Mapping[str, str] | None = None
) -> Callable[[Command], Command]:
    """Return a decorator that gives a command's `**settings` a flag for each option of `groups`.

    The command receives text, which the groups parse, and None for a flag that was not given.
    `stored_in` is "store" or "run" for a command that repeats their way of reading bars. The help
    then gives the stored setting as the default of those flags. `reworded` has the help of flags
    that mean something else in this command; an empty one hides a flag that the command refuses.
    """

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        named = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        flags = []
        for entry in (entry for group in groups for entry in fields(group)):
            name, is_switch = flag(entry.name), isinstance(entry.default, bool)
            declaration = f"{name}/--no-{name[2:]}" if is_switch else name
            option = Option(declaration, metavar=entry.metadata["metavar"] or None)
            value: Any = bool if is_switch else list[str] if entry.metadata["repeated"] else str
            annotation: Any = Annotated[value | None, option]
            kind = inspect.Parameter.KEYWORD_ONLY
            flags.append(inspect.Parameter(entry.name, kind, default=None, annotation=annotation))
        parameters = sorted([*flags, *named], key=lambda parameter: parameter.kind)
        vars(command)["__signature__"] = signature.replace(parameters=parameters)
        vars(command)["help_texts"] = lambda: _help_texts(groups, stored_in) | dict(reworded or {})
        return command

    return decorate


def _skip_conversion(parameters: list[Any]) -> list[Any]:
    """Turn off typer's conversion of these parameters' values, which takes 0.1 s to import.

    Every value is text, a list of texts or a switch. The options parse them later.
    """

    def process(parameter: Any, ctx: Any, value: Any) -> Any:
        if parameter.required and parameter.value_is_missing(value):
            return type(parameter).process_value(parameter, ctx, value)  # raises typer's error
        value = list(value or ()) if parameter.multiple or parameter.nargs == -1 else value
        return parameter.callback(ctx, parameter, value) if parameter.callback else value

    for parameter in parameters:
        parameter.process_value = partial(process, parameter)
    return parameters


class Commands(TyperGroup):
    """The `barstore` command itself."""

    def get_params(self, ctx: Any) -> list[Any]:
        """Return the parameters, which take their values as they are."""
        return _skip_conversion(super().get_params(ctx))


class CommandWithOptionHelp(TyperCommand):
    """A command that takes the help of its generated flags from the options' docstrings.

    Python discards the docstrings of fields, so they are read from the source. That is done only
    when the help is printed, so that it does not slow down the start of a command.
    """

    def get_params(self, ctx: Any) -> list[Any]:
        """Return the parameters, which take their values as they are."""
        return _skip_conversion(super().get_params(ctx))

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Fill in the help of the generated flags, then list all flags."""
        texts: dict[Any, str] = getattr(self.callback, "help_texts", dict)()
        for parameter in self.params:
            if isinstance(parameter, TyperOption):
                parameter.help = texts.get(parameter.name, parameter.help)
                parameter.hidden |= parameter.help == ""
        super().format_options(ctx, formatter)


def _help_texts(groups: tuple[type[Settings], ...], stored_in: str) -> dict[str, str]:
    """Return each option's docstring, followed by its default, by the option's name."""
    texts = {}
    for group in groups:
        for entry in fields(group):
            owner = next(base for base in group.__mro__ if entry.name in base.__annotations__)
            docstring = _field_docstrings(owner.__module__)[owner.__name__, entry.name]
            text, _, default = " ".join(docstring.split()).partition(" Default: ")
            if stored_in and entry.metadata["role"] == "window":
                default = f"the {stored_in}'s setting."
            default = default or f"{'off' if entry.default is False else entry.default}."
            texts[entry.name] = f"{text} {entry.metadata['help']}".strip() + f" Default: {default}"
    return texts


@cache
def _field_docstrings(module: str) -> dict[tuple[str, str], str]:
    """Return the docstrings of the fields of a module's classes, by class name and field name."""
    return {
        (node.name, ast.unparse(field.target)): ast.literal_eval(below.value)
        for node in ast.parse(inspect.getsource(sys.modules[module])).body
        if isinstance(node, ast.ClassDef)
        for field, below in pairwise(node.body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }
