from collections.abc import Iterator
from typing import Any

import barstore
from barstore.cli.options import AsJson, StorePath, with_settings
from barstore.cli.summary import Facts, Line, show
from barstore.train.settings.run_options import TuneSpec

_VERDICTS = {
    "data": "data: gathering a batch takes longer than a step on it",
    "transfer": "transfer: copying a batch to the device takes longer than a step on it",
    "compute": "compute: batches are ready sooner than the model takes them",
}


@with_settings(TuneSpec)
def tune(store: StorePath, *, as_json: AsJson = False, **settings: Any) -> None:
    """Find the quickest loader settings here, and what limits training.

    \b
    Example:
      barstore tune store --step-ms 10 --seconds 30
    """
    spec, opened = TuneSpec.pick(settings), barstore.open(store)
    from barstore.train.profiling.tune import Tuner

    facts = Tuner(opened, spec).run()
    show(facts, _lines(facts), as_json=as_json)


def _lines(facts: Facts) -> Iterator[Line]:
    yield from (("", line) for line in _table(facts))
    costs = ", ".join(f"{name} {ms:,.2f} ms" for name, ms in facts["batch_ms"].items())
    yield "", ""
    yield "a batch", f"{costs}, for {facts['batch_size']:,} windows on {facts['device']}"
    yield "limit", _VERDICTS[facts["limit"]]
    yield from (("note", note) for note in facts["notes"])
    yield "best", facts["best"]


def _table(facts: Facts) -> Iterator[str]:
    rows = [("windows a second", "alone", "with step", "waiting", "")]
    for trial in facts["trials"]:
        changed = [
            f"{name}={value}"
            for name, value in trial["settings"].items()
            if (name, value) != ("batch_size", facts["batch_size"])
        ]
        alone, stepped, wait = (
            "" if trial[key] is None else format(trial[key], style)
            for key, style in (("alone", ",.0f"), ("with_step", ",.0f"), ("wait_share", ".1%"))
        )
        name = " ".join([trial["loader"], *changed])
        rows.append((name, alone, stepped, wait, trial["skipped"] or ""))
    width = max(len(row[0]) for row in rows)
    for name, alone, stepped, wait, skipped in rows:
        yield f"{name:<{width}} {alone:>11} {stepped:>11} {wait:>8}  {skipped}".rstrip()
