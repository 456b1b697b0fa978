#!/usr/bin/env python3
"""Draws the ratios that compare.py saved with --json, as an SVG on standard output."""

import json
import sys
from html import escape
from pathlib import Path

LABELS, UNIT, ROW, TOP = 350, 200, 26, 44


def main() -> None:
    rows = [row for name in sys.argv[1:] for row in json.loads(Path(name).read_text())]
    speeds = [1 / row["ratio"] for row in rows]
    width, bottom = round(LABELS + UNIT * max([1, *speeds]) + 60), TOP + ROW * len(rows)
    print(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 28}" width="{width}"'
    )
    print(' font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="#fff"/>')
    print('<text x="12" y="24" font-weight="bold">Times as fast as the best peer</text>')
    for index, (row, speed) in enumerate(zip(rows, speeds, strict=True)):
        y, length = TOP + ROW * index, UNIT * speed
        label = escape(f"{row['work']}, against {row['peer']}")
        print(f'<text x="{LABELS - 8}" y="{y + 14}" text-anchor="end">{label}</text>')
        print(f'<rect x="{LABELS}" y="{y}" width="{length:.0f}" height="18" fill="#3b7dd8"/>')
        print(f'<text x="{LABELS + max(length, UNIT) + 6:.0f}" y="{y + 14}">{speed:.2f}</text>')
    print(f'<path d="M{LABELS + UNIT} {TOP - 6}V{bottom}" stroke="#222" stroke-dasharray="4 3"/>')
    print(f'<text x="{LABELS + UNIT}" y="{bottom + 16}" text-anchor="middle">the peer</text></svg>')


if __name__ == "__main__":
    main()
