"""Prints rows as a table, and draws them as a chart."""

from __future__ import annotations

import platform
from collections.abc import Sequence
from html import escape
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.contest import OURS, Entry, Row, geometric_mean
from benchmarks.timing import Timing
from xlapy.codegen import usable_cores


def describe_machine() -> dict[str, str | int]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    found: dict[str, str | int] = {"cpu": next(names, platform.machine()), "cores": usable_cores()}
    for package in ("jax", "iree-base-runtime", "onnxruntime", "openvino"):
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found


def milliseconds(timing: Timing) -> str:
    return f"{timing.median * 1e3:.2f} ({timing.spread:.0%})"


def _megabytes(entry: Entry) -> str:
    return "?" if entry.peak_bytes is None else f"{entry.peak_bytes / 1e6:.0f}"


def print_rows(rows: Sequence[Row]) -> None:
    engines = list(dict.fromkeys(name for row in rows for name in row.entries))
    table = Table("row", "size", box=box.MARKDOWN)
    for title in (
        *[f"{name} ms" for name in engines],
        "ratio",
        "of roofline",
        "compile ms",
        "first result ms",
        "peak MB",
        "error",
    ):
        table.add_column(title, justify="right")
    for row in rows:
        entries, ours = [row.entries.get(name) for name in engines], row.entries[OURS]
        share = (
            row.roofline_seconds and f"{row.roofline_seconds / ours.timing.median:.0%} {row.bound}"
        )
        table.add_row(
            row.name,
            row.size,
            *[milliseconds(each.timing) if each else "" for each in entries],
            f"{row.ratio():.2f}",
            share or "",
            " / ".join(f"{each.compile_seconds * 1e3:.0f}" for each in entries if each),
            " / ".join(f"{each.first_seconds * 1e3:.0f}" for each in entries if each),
            " / ".join(_megabytes(each) for each in entries if each),
            " / ".join(f"{each.error:.1e}" for each in entries if each),
        )
    Console(width=230).print(table)
    worst = max(rows, key=Row.ratio)
    print("times are medians, with the interquartile range in brackets")
    mean = f"geometric mean {geometric_mean([row.ratio() for row in rows]):.2f}"
    print(f"against the fastest peer of each row: {mean}, worst {worst.ratio():.2f} ({worst.name})")


def draw_chart(rows: Sequence[Row]) -> str:
    """An SVG with one bar for each row: our time as a share of the fastest peer's."""
    left, unit, step = 190, 330, 21
    right = left + round(unit * max(1, *map(Row.ratio, rows))) + 170
    bottom = 36 + step * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{right}" height="{bottom + 26}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="8" y="20" font-weight="bold">Time of the cpu backend over that of the fastest '
        "peer (shorter is better)</text>",
    ]
    for number, row in enumerate(rows):
        top, length = 34 + step * number, unit * row.ratio()
        peer = min(row.peers, key=lambda name, row=row: row.entries[name].timing.median)
        colour = "#2a7ab0" if row.ratio() <= 1 else "#c8642a"
        parts += [
            f'<text x="{left - 8}" y="{top + 12}" text-anchor="end">{escape(row.name)}</text>',
            f'<rect x="{left}" y="{top}" width="{length:.1f}" height="15" fill="{colour}"/>',
            f'<text x="{right - 160}" y="{top + 12}">{row.ratio():.2f} of {escape(peer)}</text>',
        ]
    parts += [
        f'<path d="M{left + unit} 30V{bottom}" stroke="black" stroke-dasharray="3"/>',
        f'<text x="{left + unit}" y="{bottom + 15}" text-anchor="middle">level</text></svg>\n',
    ]
    return "\n".join(parts)
