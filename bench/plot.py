"""Draws docs/performance.svg from the tables of docs/performance.md, so that each figure is written down once."""

import math
import re
from collections.abc import Iterator
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
LINE, WIDTH = 17, 900
# Where a ratio of 1 lies, and how far each doubling leads.
EVEN, DOUBLING = 560, 68
TICKS = (0.25, 0.5, 1, 2, 4, 8, 16)


def rows(page: str) -> Iterator[tuple[str, float | None]]:
    """Each heading above a table with a column Ratio, and then that table's cases."""
    heading, column = "", None
    for line in page.splitlines():
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        if not line.startswith("|"):
            heading, column = line.lstrip("# ") if line.startswith("#") else heading, None
        elif "Ratio" in cells:
            column = cells.index("Ratio")
            yield heading, None
        elif column is not None and re.fullmatch(r"[\d.]+", cells[column]):
            yield cells[0].replace("`", ""), float(cells[column])


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def picture(found: list[tuple[str, float | None]]) -> Iterator[str]:
    height = (len(found) + 3) * LINE
    font = 'font-family="sans-serif" font-size="12"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" {font}>'
    yield f'<rect width="{WIDTH}" height="{height}" fill="white"/>'
    yield text(8, LINE, "The peer's time over ours. To the right of 1, Pellucid is faster.")
    for tick in TICKS:
        x = EVEN + DOUBLING * math.log2(tick)
        colour = "black" if tick == 1 else "#ddd"
        yield f'<path d="M{x:.0f} {LINE + 5}V{height - LINE}" stroke="{colour}"/>'
        yield text(x, LINE, f"{tick:g}", 'text-anchor="middle"')
    for number, (name, ratio) in enumerate(found):
        y = (number + 2.5) * LINE
        if ratio is None:
            yield text(8, y, name, 'font-weight="bold"')
            continue
        end = EVEN + DOUBLING * math.log2(ratio)
        yield text(20, y, name)
        colour = "#2a6fb0" if ratio >= 1 else "#d2691e"
        yield f'<path d="M{EVEN} {y - 4:.0f}H{end:.1f}" stroke="{colour}" stroke-width="11"/>'
        yield text(max(end, EVEN) + 5, y, f"{ratio:.2f}")
    yield "</svg>\n"


if __name__ == "__main__":
    (DOCS / "performance.svg").write_text("\n".join(picture(list(rows((DOCS / "performance.md").read_text())))))
