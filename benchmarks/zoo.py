"""Times the zoo on a GPU, and shows it beside Inductor's figures in zoo/targets.csv.

    python -m benchmarks.zoo [--page [docs/zoo.md]] [--rows ROWS.jsonl]

With --page it rewrites that page's table, and the plot beside it.
"""

import argparse
import csv
import json
import math
import statistics
import subprocess
import sys
from html import escape
from pathlib import Path
from typing import Any

from .chart import LABELS, LINE, WIDTH, drawing
from .workloads import device_name, replace_section

ROOT = Path(__file__).parent.parent
TICKS = 0.5, 1, 2, 4, 8, 16


def plot(gains: dict[str, float], caption: str) -> str:
    """A bar from 1 to each gain, on a logarithmic scale, so that a loss points left."""

    def x_of(gain: float) -> float:
        share = math.log(min(max(gain, TICKS[0]), TICKS[-1]) / TICKS[0], TICKS[-1] / TICKS[0])
        return LABELS + share * (WIDTH - LABELS - 50)

    parts, bottom = [], LINE * (len(gains) + 1)
    for tick in TICKS:
        place = f'x="{x_of(tick):.0f}"'
        parts.append(f'<rect {place} y="{LINE}" width="1" height="{bottom - 12}" class="other"/>')
        parts.append(f'<text {place} y="14" text-anchor="middle" class="faint">{tick:g}x</text>')
    for row, (name, gain) in enumerate(sorted(gains.items(), key=lambda item: -item[1])):
        y, (left, right) = LINE * (row + 2), sorted((x_of(1), x_of(gain)))
        size = f'width="{right - left:.1f}" height="15" class="{"own" if gain >= 1 else "loss"}"'
        parts.append(f'<text x="{LABELS - 8}" y="{y}" text-anchor="end">{escape(name)}</text>')
        parts.append(f'<rect x="{left:.1f}" y="{y - 12}" {size}/>')
        parts.append(f'<text x="{right + 6:.0f}" y="{y}">{gain:.2f}</text>')
    parts.append(f'<text x="10" y="{bottom + 30}" class="faint">{escape(caption)}</text>')
    return drawing(parts, bottom + 40)


def compared(rows: list[dict[str, Any]]) -> tuple[str, dict[str, float]]:
    """The table, and Flyback's speed as a multiple of Inductor's."""
    measured = {row["name"]: row for row in rows if row["engine"] == "flyback" and "ms" in row}
    lines = ["| entry | eager, ms | Inductor | Flyback | times Inductor | target | correct |"]
    lines.append("| --- " * 7 + "|")
    gains = {}
    for known in csv.DictReader((ROOT / "zoo" / "targets.csv").read_text().splitlines()):
        name, row = known["name"], measured.get(known["name"])
        if row and known["inductor_ms"]:
            gains[name] = float(known["inductor_ms"]) / row["ms"]
        cells = [f"`{name}`", known["eager_ms"] or "fails", known["inductor_ms"] or "fails"]
        cells += [
            f"{row['ms']:g}" if row else "fails",
            f"{gains[name]:.2f}" if name in gains else "",
        ]
        cells += [known["target_ms"], "yes" if row and row["correct"] else "no"]
        lines.append(f"| {' | '.join(cells)} |")
    mean = statistics.geometric_mean(gains.values())
    return "\n".join(
        lines
    ) + f"\n\nThe geometric mean is {mean:.2f} times Inductor's speed.\n", gains


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--page", type=Path, nargs="?", const=ROOT / "docs" / "zoo.md")
    parser.add_argument("--rows", type=Path, help="what zoo.measure printed, in place of a new run")
    parser.add_argument("--card", help="the GPU that those rows are from (default: this one)")
    args = parser.parse_args()
    words = [sys.executable, "-m", "zoo.measure", "--jobs", "8"]
    printed = args.rows.read_text() if args.rows else subprocess.check_output(words, text=True)
    table, gains = compared(list(map(json.loads, printed.splitlines())))
    caption = (
        f"Flyback's speed on one {args.card or device_name('cuda')}, over Inductor's on an H100"
    )
    print(table)
    if args.page:
        chart = args.page.with_suffix(".svg")
        chart.write_text(plot(gains, caption))
        replace_section(args.page, "<!-- zoo -->", f"![{caption}]({chart.name})\n\n{table}")


if __name__ == "__main__":
    main()
