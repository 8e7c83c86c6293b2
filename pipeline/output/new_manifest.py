"""Assemble the manifest of a new store."""

from typing import Any

from barstore import __version__
from barstore.store.format.index_layout import NEWEST_VERSION, IndexLayout
from barstore.store.format.manifest import TAIL, Manifest, Stats, fingerprint


def manifest_of(
    settings: dict[str, Any], stats: Stats, files: dict[str, dict[str, Any]], **rest: Any
) -> Manifest:
    version = NEWEST_VERSION if TAIL in files else IndexLayout.of(settings).version_without_tail
    return Manifest(
        format_version=version,
        barstore_version=__version__,
        fingerprint=fingerprint(settings, stats.to_json(), files),
        settings=settings,
        stats=stats.to_json(),
        files=files,
        **rest,
    )
