from typing import Annotated, Any

import typer

import barstore
from barstore.cli.options import AsJson, Overwrite, StorePath, with_settings
from barstore.cli.summary import result_lines, show, store_facts
from barstore.formatting import listed
from barstore.options import flag
from barstore.pipeline.settings.build_options import REFIT_GROUPS


@with_settings(*REFIT_GROUPS)
def refit(
    store: StorePath,
    out: Annotated[str, typer.Option(metavar="STORE", help="The folder to make.")],
    *,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    **settings: Any,
) -> None:
    """Move a store's split boundaries and refit its statistics, without the sources.

    \b
    Example:
      barstore refit store --out store-2026 --valid-from 2026-01-01
    """
    facts = store_facts(barstore.refit(store, out, overwrite=overwrite, **settings))
    chosen = {name: facts["settings"][name] for name in ("valid_from", "test_from", "embargo")}
    boundaries = listed(f"{flag(name)} {own}" for name, own in chosen.items() if own)
    show(facts, [("boundaries", boundaries), *result_lines(facts)], as_json=as_json)
