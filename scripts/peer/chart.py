#!/usr/bin/env python3
"""Reads Markdown with compare.py's table from stdin, and prints its ratios as an SVG bar chart."""

import sys
from html import escape

COLUMNS = 8
PANELS = [("decode", 3, "#2563eb"), ("prefill", 7, "#0d9488")]  # the title, the table's column, the colour
NAMES_WIDTH, PANEL_WIDTH, LONGEST_BAR, ROW_HEIGHT, TOP = 240, 290, 230, 24, 36  # pixels


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def main() -> None:
    lines = ([cell.strip() for cell in line.strip(" |\n").split("|")] for line in sys.stdin)
    rows = [cells for cells in lines if len(cells) == COLUMNS and cells[4].endswith("%")]
    if not rows:
        sys.exit("stdin has no table from compare.py")
    unit = LONGEST_BAR / max(1, *(float(row[column]) for row in rows for _, column, _ in PANELS))
    width, bottom = NAMES_WIDTH + len(PANELS) * PANEL_WIDTH, TOP + len(rows) * ROW_HEIGHT
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 26}" font-family="sans-serif"')
    print('font-size="12"><rect width="100%" height="100%" fill="white"/>')
    for index, row in enumerate(rows):
        print(text(NAMES_WIDTH - 10, TOP + index * ROW_HEIGHT + 15, row[0], 'text-anchor="end"'))
    for panel, (title, column, colour) in enumerate(PANELS):
        left = NAMES_WIDTH + panel * PANEL_WIDTH
        print(text(left, TOP - 12, f"{title}, as a multiple of llama.cpp's speed", 'font-weight="bold"'))
        for index, row in enumerate(rows):
            top, length = TOP + index * ROW_HEIGHT, float(row[column]) * unit
            print(f'<rect x="{left}" y="{top + 3}" width="{length:.0f}" height="16" fill="{colour}"/>')
            print(text(left + max(length, unit) + 5, top + 15, f"{row[column]}×"))
        print(f'<path d="M{left + unit:.0f} {TOP - 4}V{bottom + 2}" stroke="black" stroke-dasharray="3"/>')
        print(text(left + unit, bottom + 16, "llama.cpp", 'text-anchor="middle"'))
    print("</svg>")


if __name__ == "__main__":
    main()
