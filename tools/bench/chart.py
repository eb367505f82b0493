"""The README's chart: how many times as fast as each peer."""

from collections.abc import Sequence
from html import escape

from results import Row

WIDTH = 780
LABELS_WIDTH = 340
BARS_WIDTH = 300
LINE_HEIGHT = 24


def draw(rows: Sequence[Row]) -> str:
    """An SVG of the rows that have a speed-up as their target. A line marks the peer's speed."""
    speed_ups = [row for row in rows if row.target and not row.is_share and not row.lower_is_better]
    shown = [row for row in speed_ups if not row.is_beside_czero]
    scale = BARS_WIDTH / max((row.ratio for row in shown), default=1)
    height = LINE_HEIGHT * (len(shown) + 1)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"',
        '     font-family="sans-serif" font-size="13">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
    ]
    for index, row in enumerate(shown, 1):
        y, length = LINE_HEIGHT * index, round(scale * row.ratio)
        ratio = f"{row.ratio:.1f}x {row.rival}"
        lines += [
            f'<text x="{LABELS_WIDTH - 8}" y="{y + 4}" text-anchor="end">{escape(row.work)}</text>',
            f'<rect x="{LABELS_WIDTH}" y="{y - 8}" width="{length}" height="16" fill="#3572a5"/>',
            f'<text x="{LABELS_WIDTH + length + 6}" y="{y + 4}">{escape(ratio)}</text>',
        ]
    lines.append(f'<path d="M{LABELS_WIDTH + scale:.0f} 10V{height - 10}" stroke="#e08a00"/>')
    return "\n".join([*lines, "</svg>\n"])
