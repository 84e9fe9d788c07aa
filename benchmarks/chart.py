"""A bar chart of times, as SVG."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

WIDTH, LABELS, LONGEST, LINE = 760, 230, 440, 20
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1b2230 }
.page { fill: #fff } .faint { fill: #616b7d; font-size: 11px } .bold { font-weight: 600 }
.other { fill: #b9c1cf } .own { fill: #2f6fde } .loss { fill: #c9402f }
"""


class Bar(NamedTuple):
    label: str
    ms: float
    is_own: bool


def bar_chart(groups: Mapping[str, Sequence[Bar]], caption: str) -> str:
    """Each group has a scale of its own. A bar that would dwarf the others is drawn broken."""
    parts, y = [], LINE

    def text(x: float, words: str, style: str = "", anchor: str = "start") -> None:
        place = f'x="{x:.0f}" y="{y}" text-anchor="{anchor}"'
        parts.append(f'<text {place} class="{style}">{escape(words)}</text>')

    def box(x: float, width: float, style: str) -> None:
        size = f'width="{width:.1f}" height="15"'
        parts.append(f'<rect x="{x}" y="{y - 12}" {size} class="{style}"/>')

    for name, bars in groups.items():
        if not bars:
            continue
        text(10, name, "bold")
        times = [bar.ms for bar in bars]
        full = min(max(times), 12 * min(times))
        for label, ms, is_own in bars:
            y += LINE
            length = LONGEST * min(ms / full, 1)
            text(LABELS - 8, label, "bold" if is_own else "", "end")
            box(LABELS, length, "own" if is_own else "other")
            if ms > full:
                box(LABELS + LONGEST - 24, 6, "page")
            text(LABELS + length + 6, f"{ms:g} ms")
        y += LINE + 8
    text(10, caption, "faint")
    return drawing(parts, y + 10)


def drawing(parts: Sequence[str], height: int) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}">\n'
        f'<style>{STYLE}</style>\n<rect width="100%" height="100%" class="page"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )
