from typing import Annotated

import typer

import barstore
from barstore.cli.options import AsJson, Overwrite
from barstore.cli.summary import copied_lines, show


def pull(
    url: Annotated[str, typer.Argument(metavar="URL", help="One that was pushed to.")],
    folder: Annotated[str, typer.Argument(metavar="STORE|RUN", help="To make, or to update.")],
    *,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Copy a store or a run from object storage: only the blocks that are not here.

    \b
    Example:
      barstore pull s3://research/stores/daily store
    """
    facts = barstore.pull(url, folder, overwrite=overwrite)
    show(facts, copied_lines(facts, facts["path"]), as_json=as_json)
