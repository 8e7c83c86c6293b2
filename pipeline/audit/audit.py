"""barstore.audit: all four checks, and their verdict."""

import os
from typing import Any

import numpy as np

from barstore.errors import CheckError
from barstore.options import StrPath, gather
from barstore.pipeline.audit.check_feature_leaks import check_features
from barstore.pipeline.audit.check_splits import check_labels, check_stats
from barstore.pipeline.audit.check_truncation import check_windows
from barstore.pipeline.audit.rebuild import Rebuilder
from barstore.pipeline.settings.build_options import AUDIT_GROUPS, AuditSpec
from barstore.pipeline.sources.open_sources import Source
from barstore.store.reader import Store, as_store


def audit(store: Store | StrPath, source: Source = None, **settings: Any) -> dict[str, Any]:
    """Test a store for look-ahead, and return what was tried. A leak raises a `BarstoreError`.

    `source` is needed only if the bars have moved, or were frames. The keywords are the flags of
    `barstore audit`.
    """
    given = gather(AUDIT_GROUPS, settings, None)
    spec, opened = AuditSpec.pick(given), as_store(store)
    opened.check_entries()
    beside = opened.path.parent if os.access(opened.path.parent, os.W_OK) else None
    reading = {name: own for name, own in given.items() if name not in vars(spec)}
    rebuilder, rng = Rebuilder(opened, source, reading, beside), np.random.default_rng(spec.seed)
    checks = {
        "windows": check_windows(rebuilder, spec.cuts, rng),
        "statistics": check_stats(rebuilder),
        "labels": check_labels(opened),
        "features": check_features(opened, rng),
    }
    findings = [{"check": name} | own for name in checks for own in checks[name].findings]
    facts = {
        "store": str(opened.path),
        "ok": not findings,
        "checks": {
            name: {
                "result": "skipped" if own.skipped else "failed" if own.findings else "passed",
                "summary": own.summary,
            }
            for name, own in checks.items()
        },
        "findings": findings,
    }
    if findings:
        raise CheckError(
            f"{opened.path} looks ahead: {findings[0]['problem']}; correct that in --sql or in the "
            "sources, and build the store again",
            facts,
        )
    return facts
