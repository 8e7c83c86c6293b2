"""`barstore.audit`: run the four checks for look-ahead, and combine their findings."""

import os
from typing import Any, Unpack

import numpy as np

from barstore.errors import CheckError
from barstore.options import StrPath, merge_options
from barstore.pipeline.audit.check_feature_leaks import check_features
from barstore.pipeline.audit.check_splits import check_labels, check_stats
from barstore.pipeline.audit.check_truncation import check_windows
from barstore.pipeline.audit.rebuild import Rebuilder
from barstore.pipeline.settings.build_options import AUDIT_GROUPS, AuditSpec
from barstore.pipeline.settings.keywords import AuditOptions
from barstore.pipeline.sources.open_sources import Source
from barstore.store.reader import Store, as_store


def audit(
    store: Store | StrPath, source: Source = None, **options: Unpack[AuditOptions]
) -> dict[str, Any]:
    """Test a store for look-ahead, and return what was tried. A leak raises a `BarstoreError`.

    `source` is needed only if the bars have moved, or were frames. The keywords are the flags of
    `barstore audit`.
    """
    given = merge_options(AUDIT_GROUPS, options, None)
    spec, opened = AuditSpec.pick(given), as_store(store)
    opened.check_entries()
    scratch = opened.path.parent if os.access(opened.path.parent, os.W_OK) else None
    reading = {name: value for name, value in given.items() if name not in vars(spec)}
    rebuilder, rng = Rebuilder(opened, source, reading, scratch), np.random.default_rng(spec.seed)
    checks = {
        "windows": check_windows(rebuilder, spec.cuts, rng),
        "statistics": check_stats(rebuilder),
        "labels": check_labels(opened),
        "features": check_features(opened, rng),
    }
    findings = [{"check": name} | found for name in checks for found in checks[name].findings]
    facts = {
        "store": str(opened.path),
        "ok": not findings,
        "checks": {
            name: {
                "result": "skipped" if check.skipped else "failed" if check.findings else "passed",
                "summary": check.summary,
            }
            for name, check in checks.items()
        },
        "findings": findings,
    }
    if findings:
        raise CheckError(
            f"{opened.path} looks ahead: {findings[0]['problem']}; correct that in --sql, in the "
            "sources or in the side tables, and build the store again",
            facts,
        )
    return facts
