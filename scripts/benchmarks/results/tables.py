"""Format each section's figures as a Markdown table."""

from benchmarks.plan import LOOKBACK, Figures, Size
from benchmarks.sections.build import FRAMEWORKS, GROWING
from benchmarks.sections.feed import CASES, best_warm
from benchmarks.sections.gpu import LIMIT, PEER

TIMES = "\N{MULTIPLICATION SIGN}"


def table(header: list[str], rows: list[list[str]]) -> str:
    def line(cells: list[str]) -> str:
        padded = [cell.replace("|", "/") for cell in cells] + [""] * (len(header) - len(cells))
        return "| " + " | ".join(padded) + " |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])


def ratio(value: float) -> str:
    return f"{value:,.{2 if value < 3 else 1 if value < 30 else 0}f}{TIMES}"


def build(figures: Figures) -> str:
    rows = []
    for market in figures["markets"]:
        ours = market["rows"]["barstore"]["seconds"]
        for name, row in market["rows"].items():
            cells = [row["problem"]] if "problem" in row else [
                f"{row['seconds']:.1f}",
                "" if name == "barstore" else ratio(row["seconds"] / ours),
                f"{row['peak_mib']:,}",
                f"{row['disk_mib']:,}",
                str(len(row["turns"])),
            ]  # fmt: skip
            rows.append([str(Size(*market["size"])), name, *cells])
    header = ["Median seconds", "Against barstore", "Peak MiB", "Disk MiB", "Turns"]
    return table([f"Instruments {TIMES} days", "Built by", *header], rows)


def growth(figures: Figures) -> str:
    def cell(row: Figures) -> str:
        return row.get("problem") or f"{row['seconds']:.1f} s, {row['peak_mib']:,} MiB"

    base, rows = Size(*figures["markets"][0]["size"]), []
    for market in figures["markets"]:
        size = Size(*market["size"])
        grown = [
            f"{a // b}{TIMES} the {noun}"
            for noun, a, b in zip(Size._fields, size, base, strict=True)
            if a != b
        ]
        cells = [cell(market["rows"][name]) for name in GROWING]
        rows.append([grown[0] if grown else f"1{TIMES}", str(size), *cells])
    return table(["Market", f"Instruments {TIMES} days", *GROWING], rows)


def upkeep(figures: Figures) -> str:
    rows = [
        [
            str(Size(*market["size"])),
            name,
            f"{row['seconds']:.1f}",
            "" if name == "build" else ratio(row["seconds"] / market["rows"]["build"]["seconds"]),
            f"{row['peak_mib']:,}",
            str(len(row["turns"])),
        ]
        for market in figures["markets"]
        for name, row in market["rows"].items()
    ]
    header = ["Median seconds", "Against the build", "Peak MiB", "Turns"]
    return table([f"Instruments {TIMES} days", "Work", *header], rows)


def feed(figures: Figures) -> str:
    ours, rows = figures["rows"]["barstore.loader"], []
    for name, row in figures["rows"].items():
        label = f"{name}, on {Size(*figures['small'])}" if name in FRAMEWORKS else name
        if "problem" in row:
            rows.append([label, row["problem"]])
            continue
        cells = [f"{row[case] / 1000:,.1f}" if case in row else "" for case in CASES]
        if row is not ours and "problem" not in ours:
            cells.append(ratio(best_warm("barstore.loader", ours) / best_warm(name, row)))
        rows.append([label, *cells])
    corner = f"Thousand windows a second, median of {figures['rounds']}"
    cases = [
        case.capitalize().replace("workers", f"{figures['workers']} workers") for case in CASES
    ]
    return table([corner, *cases, "The loader against its best, warm"], rows)


def gpu(figures: Figures) -> str:
    limit, rows = figures["rows"][LIMIT].get("steps"), []
    for name, row in figures["rows"].items():
        cells = [row["problem"]] if "problem" in row else [
            f"{row['steps']:.1f}",
            f"{row['steps'] / limit:.0%}" if limit else "",
            "not read" if row["gpu_use"] is None else f"{row['gpu_use']:.0%}",
        ]  # fmt: skip
        rows.append([f"{name}, {figures['workers']} workers" if name == PEER else name, *cells])
    corner = f"Batches of {figures['batch_size']} {TIMES} {LOOKBACK} on {figures['device']}, fed by"
    return table([corner, "Steps a second", "Of the limit", "GPU use"], rows)


TABLES = {"build": build, "feed": feed, "growth": growth, "upkeep": upkeep, "gpu": gpu}
