"""Draws a report of `bench.layer` as each shape's speed relative to the peer layer. Needs matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, help="from python -m bench.layer --json")
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    report = json.loads(args.report.read_text())
    rows = [row for row in report["rows"] if row["peer_us"]]
    if not rows:
        parser.error(f"{args.report} has no peer times")

    figure, axes = plt.subplots(figsize=(9, 3.6), layout="constrained")
    places = np.arange(len(rows))
    for shift, key, label in (-0.2, "ours_us", "best strategy"), (0.2, "nccl_us", "NCCL path"):
        bars = axes.bar(places + shift, [row["peer_us"] / row[key] for row in rows], 0.4, label=label)
        axes.bar_label(bars, fmt="%.2f", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_xticks(places, [row["shape"] for row in rows], rotation=30, ha="right")
    axes.set(ylabel="peer time / our time", title=f"One rank's layer on one {report['gpu']}, free wire")
    axes.margins(y=0.1)
    axes.legend()
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
