from typing import Annotated

import typer

import barstore
from barstore.cli.options import AsJson, Overwrite
from barstore.cli.summary import copied_lines, show


def push(
    folder: Annotated[str, typer.Argument(metavar="STORE|RUN", help="The folder to copy.")],
    url: Annotated[str, typer.Argument(metavar="URL", help="Such as s3://bucket/store.")],
    *,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Copy a store or a run to object storage: only the blocks that are not there.

    \b
    Example:
      barstore push store s3://research/stores/daily
    """
    facts = barstore.push(folder, url, overwrite=overwrite)
    show(facts, copied_lines(facts, facts["url"]), as_json=as_json)
