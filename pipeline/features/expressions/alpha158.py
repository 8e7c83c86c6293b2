"""The 158 factors of qlib's Alpha158, under qlib's names and in its order."""

_SPANS = (5, 10, 20, 30, 60)
_BODY_TOP, _BODY_BOTTOM = "maximum($open, $close)", "minimum($open, $close)"
_RANGE = "($high - $low + 1e-12)"
_TRADED_MOVE = "abs($close / lag($close, 1) - 1) * $volume"

_OF_ONE_BAR = {
    "KMID": "($close - $open) / $open",
    "KLEN": "($high - $low) / $open",
    "KMID2": f"($close - $open) / {_RANGE}",
    "KUP": f"($high - {_BODY_TOP}) / $open",
    "KUP2": f"($high - {_BODY_TOP}) / {_RANGE}",
    "KLOW": f"({_BODY_BOTTOM} - $low) / $open",
    "KLOW2": f"({_BODY_BOTTOM} - $low) / {_RANGE}",
    "KSFT": "(2 * $close - $high - $low) / $open",
    "KSFT2": f"(2 * $close - $high - $low) / {_RANGE}",
    **{f"{price.upper()}0": f"${price} / $close" for price in ("open", "high", "low", "vwap")},
}


def _shares_of_change(prefix: str, column: str, span: int) -> dict[str, str]:
    """Return the gains, the losses and their difference, each as a share of all change."""
    gains = f"sum(maximum(delta({column}, 1), 0), {span})"
    losses = f"sum(maximum(-delta({column}, 1), 0), {span})"
    change = f"(sum(abs(delta({column}, 1)), {span}) + 1e-12)"
    return {
        f"{prefix}P": f"{gains} / {change}",
        f"{prefix}N": f"{losses} / {change}",
        f"{prefix}D": f"({gains} - {losses}) / {change}",
    }


def _over(span: int) -> dict[str, str]:
    """Return the factors of one span, without the span in their names."""
    highest, lowest = f"max($high, {span})", f"min($low, {span})"
    rises, falls = (f"mean($close {test} lag($close, 1), {span})" for test in "><")
    return {
        "ROC": f"lag($close, {span}) / $close",
        "MA": f"mean($close, {span}) / $close",
        "STD": f"std($close, {span}) / $close",
        "BETA": f"slope($close, {span}) / $close",
        "RSQR": f"rsquare($close, {span})",
        "RESI": f"resid($close, {span}) / $close",
        "MAX": f"{highest} / $close",
        "MIN": f"{lowest} / $close",
        "QTLU": f"quantile($close, {span}, 0.8) / $close",
        "QTLD": f"quantile($close, {span}, 0.2) / $close",
        "RANK": f"rank($close, {span})",
        "RSV": f"($close - {lowest}) / ({highest} - {lowest} + 1e-12)",
        "IMAX": f"argmax($high, {span}) / {span}",
        "IMIN": f"argmin($low, {span}) / {span}",
        "IMXD": f"(argmax($high, {span}) - argmin($low, {span})) / {span}",
        "CORR": f"corr($close, log($volume + 1), {span})",
        "CORD": f"corr($close / lag($close, 1), log($volume / lag($volume, 1) + 1), {span})",
        "CNTP": rises,
        "CNTN": falls,
        "CNTD": f"{rises} - {falls}",
        **_shares_of_change("SUM", "$close", span),
        "VMA": f"mean($volume, {span}) / ($volume + 1e-12)",
        "VSTD": f"std($volume, {span}) / ($volume + 1e-12)",
        "WVMA": f"std({_TRADED_MOVE}, {span}) / (mean({_TRADED_MOVE}, {span}) + 1e-12)",
        **_shares_of_change("VSUM", "$volume", span),
    }


_BY_SPAN = {span: _over(span) for span in _SPANS}
ALPHA158 = _OF_ONE_BAR | {
    f"{name}{span}": _BY_SPAN[span][name] for name in _BY_SPAN[5] for span in _SPANS
}
