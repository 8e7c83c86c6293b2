"""The `barstore` command. Each command imports its work only when it runs."""

import atexit
import gc
import io
import os
import signal
import sys
import time
import warnings
from importlib import import_module
from typing import Annotated, Any, NoReturn

import typer

from barstore import __version__
from barstore.errors import BarstoreError, BarstoreWarning
from barstore.machine import launched_rank

_WITHOUT_TORCH = ("build", "inspect", "append", "refit", "verify", "audit", "push", "pull")
COMMANDS = (*_WITHOUT_TORCH, "train", "predict", "evaluate", "export", "tune", "demo")


def _app(wanted: str) -> typer.Typer:
    """With the wanted command alone: typer prepares every flag of all that it is given."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
        callback=_barstore,
    )
    for name in [wanted] if wanted in COMMANDS else COMMANDS:
        group = "store_commands." if name in _WITHOUT_TORCH else "model_commands."
        module = import_module(f"barstore.cli.{'' if name == 'demo' else group}{name}")
        app.command()(getattr(module, name))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"barstore {__version__}")
        raise typer.Exit


def _barstore(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Minute bars of any size to a memory-mapped store of normalised training windows."""


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _terminate(number: int, _: Any) -> NoReturn:
    sys.exit(128 + number)  # unwinds, so that what is half written gets removed


def main() -> None:
    # These do not use numpy's BLAS, whose idle threads spin for 0.1 s on every core at import.
    if "".join(sys.argv[1:2]) in _WITHOUT_TORCH:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports make many objects and little garbage: collecting rarely, and not at exit, saves 0.1 s.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    signal.signal(signal.SIGTERM, _terminate)
    warnings.simplefilter("always", BarstoreWarning)
    warnings.showwarning = _show_warning
    is_follower = sys.argv[1:2] in (["train"], ["predict"]) and launched_rank()[0] > 0
    if is_follower:
        sys.stdout = io.StringIO()
        warnings.simplefilter("ignore", BarstoreWarning)
    try:
        _app("".join(sys.argv[1:2]))(prog_name="barstore")
    except BarstoreError as error:
        if is_follower:  # rank 0 mostly has the same to say, and its exit then ends this one
            time.sleep(3)
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
