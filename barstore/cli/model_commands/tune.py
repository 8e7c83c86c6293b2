"""The `tune` command."""

from collections.abc import Iterator
from typing import Unpack

import barstore
from barstore.cli.flags import AsJson, StorePath, with_settings
from barstore.cli.summary import BLANK, Facts, Line, note_lines, show
from barstore.train.settings.keywords import TuneOptions
from barstore.train.settings.run_options import TuneSpec

_BOTTLENECKS = {
    "data": "data: gathering a batch takes longer than a training step",
    "transfer": "transfer: copying a batch to the device takes longer than a training step",
    "compute": "compute: batches are ready before the model needs them",
}


@with_settings(TuneSpec)
def tune(store: StorePath, *, as_json: AsJson = False, **settings: Unpack[TuneOptions]) -> None:
    """Find the fastest loader settings on this machine.

    It times each setting alone and together with a training step. It prints the results, whether
    data, transfer or compute limits the speed, and the best loader as a line of Python.

    \b
    Example:
      barstore tune store --step-ms 10 --seconds 30
    """
    spec, opened = TuneSpec.pick(settings), barstore.open(store)
    from barstore.train.profiling.tune import Tuner  # after the checks, as torch is slow to import
    from barstore.train.runtime.devices import within_cpu_quota

    with within_cpu_quota():
        facts = Tuner(opened, spec).run()
    show(facts, _lines(facts), as_json=as_json)


def _lines(facts: Facts) -> Iterator[Line]:
    yield from _trial_table(facts)
    yield BLANK
    costs = ", ".join(f"{name} {ms:,.2f} ms" for name, ms in facts["batch_ms"].items())
    yield "a batch", f"{costs}, for {facts['batch_size']:,} windows on {facts['device']}"
    yield "limit", _BOTTLENECKS[facts["limit"]]
    yield from note_lines(facts)
    yield "best", facts["best"]


def _trial_table(facts: Facts) -> Iterator[Line]:
    """Yield a row per trial: its speed without and with a step, and the time spent waiting."""
    rows = [("windows per second", "alone", "with step", "waiting", "")]
    for trial in facts["trials"]:
        changed = [
            f"{name}={value}"
            for name, value in trial["settings"].items()
            if (name, value) != ("batch_size", facts["batch_size"])
        ]
        alone, with_step, wait = (
            "" if trial[key] is None else format(trial[key], style)
            for key, style in (("alone", ",.0f"), ("with_step", ",.0f"), ("wait_share", ".1%"))
        )
        name = " ".join([trial["loader"], *changed])
        rows.append((name, alone, with_step, wait, trial["skipped"] or ""))
    width = max(len(row[0]) for row in rows)
    for name, alone, with_step, wait, skipped in rows:
        yield "", f"{name:<{width}} {alone:>11} {with_step:>11} {wait:>8}  {skipped}".rstrip()
