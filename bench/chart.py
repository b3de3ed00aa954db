#!/usr/bin/env python3
"""Draws the results of compare.py or survey.py as an SVG bar chart."""

import argparse
import json
import re
from html import escape
from pathlib import Path

from engines import Row

WIDTH, LABEL_WIDTH, LONGEST_BAR, BAR, GAP, MARGIN = 820, 270, 370, 15, 12, 16
SNUG_COLOUR, LOSS_COLOUR = "#0969da", "#cf222e"
PEER_COLOURS = ["#8c959f", "#c8d1da", "#57606a"]


def describe(row: Row, name: str) -> str:
    """An engine's median, in the unit of the row's work."""
    rate = row["engines"][name].get("median")
    if rate is None:
        return "killed" if row["engines"][name]["error"] == "killed" else "failed"
    if row["kind"] == "start":
        return f"{1 / rate:.2f} s"
    return f"{rate:.{0 if rate >= 100 else 1 if rate >= 10 else 2}f} t/s"


def text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(content)}</text>'


def box(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{BAR - 2}" rx="2" fill="{colour}"/>'


def draw_row(row: Row, top: int, colours: dict[str, str]) -> list[str]:
    """Bars are speeds, scaled to the fastest of the row."""
    rates = {name: engine.get("median", 0) for name, engine in row["engines"].items()}
    middle = top + BAR * len(rates) / 2
    shapes = [
        text(MARGIN, middle - 3, row["work"], 'font-weight="600"'),
        text(MARGIN, middle + 11, row["model"], 'fill="#57606a"'),
    ]
    for index, (name, rate) in enumerate(rates.items()):
        y, length = top + index * BAR, LONGEST_BAR * rate / (max(rates.values()) or 1)
        shapes.append(box(LABEL_WIDTH, y, length, colours[name]))
        shapes.append(text(LABEL_WIDTH + length + 6, y + 11, describe(row, name)))
    if "ratio" in row:
        style = 'text-anchor="end" font-size="16" font-weight="600"'
        style += f' fill="{LOSS_COLOUR}"' if row["ratio"]["median"] < 1 else ""
        shapes.append(text(WIDTH - MARGIN, middle + 5, f"{row['ratio']['median']:.2f}x", style))
    return shapes


def draw(results: list[Row]) -> str:
    rows = [row for result in results for row in result["rows"]]
    peers = dict.fromkeys(name for row in rows for name in row["engines"] if name != "snug")
    colours = {"snug": SNUG_COLOUR}
    colours |= {name: PEER_COLOURS[i % len(PEER_COLOURS)] for i, name in enumerate(peers)}
    title = f"{results[0]['processor']}, {results[0]['threads']} threads. Longer is faster."
    shapes = [text(MARGIN, 26, title, 'font-size="14" font-weight="600"')]
    for index, (name, colour) in enumerate(colours.items()):
        x = MARGIN + 140 * index
        shapes += [box(x, 40, BAR, colour), text(x + BAR + 6, 51, name)]
    shapes.append(text(WIDTH - MARGIN, 51, "against the fastest peer", 'text-anchor="end"'))
    top = 72
    for row in rows:
        shapes += draw_row(row, top, colours)
        top += BAR * max(2, len(row["engines"])) + GAP
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {top}" width="{WIDTH}" '
            'font-family="system-ui, sans-serif" font-size="12" fill="#1f2328">',
            '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT.svg")
    parser.add_argument("results", nargs="+", type=Path, metavar="RESULTS.json")
    parser.add_argument("--only", default="", help="a regular expression to find in 'MODEL WORK'")
    parser.add_argument("--losses", action="store_true", help="also draw every ratio below 1")
    arguments = parser.parse_args()
    if arguments.out.suffix != ".svg":
        parser.error(f"{arguments.out} does not end in .svg")

    def is_drawn(row: Row) -> bool:
        is_loss = arguments.losses and "ratio" in row and row["ratio"]["median"] < 1
        return bool(is_loss or re.search(arguments.only, f"{row['model']} {row['work']}"))

    loaded = [json.loads(path.read_bytes()) for path in arguments.results]
    chosen = [result | {"rows": [*filter(is_drawn, result["rows"])]} for result in loaded]
    arguments.out.write_text(draw(chosen), encoding="utf-8")


if __name__ == "__main__":
    main()
