"""The `push` and `pull` commands, which copy stores and runs to and from object storage."""

from collections.abc import Iterator
from typing import Annotated

from typer import Argument, Option

import barstore
from barstore.cli.flags import AsJson
from barstore.cli.summary import Facts, Line, show
from barstore.formatting import counted, size

_OVERWRITE_HELP = """Replace a different store or run at the destination. An earlier state of the
same store is updated without this flag. For push, it also sends every block again."""
_Overwrite = Annotated[bool, Option("--overwrite", help=_OVERWRITE_HELP)]


def push(
    folder: Annotated[str, Argument(metavar="STORE|RUN", help="Local folder to upload.")],
    url: Annotated[str, Argument(metavar="URL", help="Destination, such as s3://bucket/store.")],
    *,
    overwrite: _Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Upload a store or a run to S3 object storage.

    Files are sent in blocks of a few megabytes, and only those that the destination lacks.

    \b
    Example:
      barstore push store s3://research/stores/daily
    """
    facts = barstore.push(folder, url, overwrite=overwrite)
    show(facts, _lines(facts, facts["url"]), as_json=as_json)


def pull(
    url: Annotated[str, Argument(metavar="URL", help="URL that barstore push uploaded to.")],
    folder: Annotated[str, Argument(metavar="STORE|RUN", help="Local folder to create or update.")],
    *,
    overwrite: _Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Download a store or a run from S3 object storage.

    Only the blocks that the local folder does not have yet are fetched.

    \b
    Example:
      barstore pull s3://research/stores/daily store
    """
    facts = barstore.pull(url, folder, overwrite=overwrite)
    show(facts, _lines(facts, facts["path"]), as_json=as_json)


def _lines(facts: Facts, destination: str) -> Iterator[Line]:
    blocks = f"{facts['copied_blocks']:,} of {counted(facts['blocks'], 'block')}"
    yield "copied", f"{blocks}, {size(facts['copied_bytes'])} of {size(facts['bytes'])}"
    yield facts["kind"], destination
