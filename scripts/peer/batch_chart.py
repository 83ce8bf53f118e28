#!/usr/bin/env python3
"""Draws the CSV of batch_sweep.py, which it reads from stdin, as a chart. Needs matplotlib."""

import argparse
import csv
import sys

from matplotlib import pyplot


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", help="the picture to write, such as chart.png")
    args = parser.parse_args()

    (_, *engines), *rows = csv.reader(sys.stdin)
    batches = [int(row[0]) for row in rows]
    figure, axes = pyplot.subplots(figsize=(8, 4.5), layout="constrained")
    for column, engine in enumerate(engines, start=1):
        points = [(int(row[0]), int(row[column])) for row in rows if row[column]]
        axes.plot(*zip(*points, strict=True), marker="o", markersize=4, label=engine)
    axes.set_xscale("log", base=2)
    ticks = [batch for batch in batches if batch.bit_count() == 1]
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.set(xlabel="batch size (sequences)", ylabel="decode throughput (tokens a second)", ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(args.out, dpi=110)


if __name__ == "__main__":
    main()
