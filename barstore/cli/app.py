"""The entry point of the `barstore` command.

Only the module of the command that runs is imported, and it imports numpy, DuckDB or torch only
when it starts its work. That keeps `--help` quick.
"""

import atexit
import gc
import io
import os
import signal
import sys
import time
import warnings
from importlib import import_module
from typing import Annotated

import typer

from barstore import __version__
from barstore.cli.flags import Commands, CommandWithOptionHelp
from barstore.errors import BarstoreError, BarstoreWarning
from barstore.machine import launched_rank

_MODEL_COMMANDS = (
    "train",
    "walk-forward",
    "predict",
    "score",
    "evaluate",
    "backtest",
    "explain",
    "export",
    "tune",
)
COMMANDS = {
    **{name: f"store_commands.{name}" for name in ("build", "inspect")},
    **dict.fromkeys(("append", "refit"), "store_commands.append_refit"),
    **dict.fromkeys(("verify", "audit"), "store_commands.verify_audit"),
    **dict.fromkeys(("push", "pull"), "store_commands.push_pull"),
    **{name: f"model_commands.{name}" for name in _MODEL_COMMANDS},
    "demo": "demo",
}
"""The module below `barstore.cli` that defines each command, as a function of the same name."""


def _app(command: str) -> typer.Typer:
    """Return an app with only this command, or with all commands if the name is unknown.

    typer prepares every flag of every command that it is given, which takes time at the start.
    """
    app = typer.Typer(
        cls=Commands,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
        callback=_barstore,
    )
    for name in [command] if command in COMMANDS else COMMANDS:
        module = import_module(f"barstore.cli.{COMMANDS[name]}".replace("-", "_"))
        app.command(name, cls=CommandWithOptionHelp)(getattr(module, name.replace("-", "_")))
    return app


def _print_version(requested: bool) -> None:
    if requested:
        print(f"barstore {__version__}")
        raise typer.Exit


def _barstore(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Turn minute bars into a memory-mapped store of normalised windows, and train models on it.

    Run `barstore COMMAND --help` for the flags of a command.
    """


def main() -> None:
    """Run the command in `sys.argv`. Print a BarstoreError as one message, without a traceback."""
    command = "".join(sys.argv[1:2])
    # These do not use numpy's BLAS, whose idle threads spin for 0.1 s on every core at import.
    if COMMANDS.get(command, "").startswith("store_commands"):
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports make many objects and little garbage: collecting rarely, and not at exit, saves 0.1 s.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # SystemExit unwinds the stack, which removes files that are only partly written.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console may lack the characters of a name
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.simplefilter("always", BarstoreWarning)
    warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
    is_silent_rank = command in ("train", "predict") and launched_rank()[0] > 0
    if is_silent_rank:  # under torchrun, only rank 0 prints
        sys.stdout = io.StringIO()
        warnings.simplefilter("ignore", BarstoreWarning)
    try:
        _app(command)(prog_name="barstore")
    except BarstoreError as error:
        if is_silent_rank:  # rank 0 usually has the same error, and its exit stops this process
            time.sleep(3)
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
