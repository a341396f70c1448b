"""Draws the benchmarks page's chart: stockade bench --json | python docs/plot_benchmarks.py docs/benchmarks.svg"""

import json
import sys

import matplotlib.pyplot as plt

ROWS = ("start", "pandas", "cell")
OURS, THEIRS = "#17654f", "#a9b1ad"


def main() -> None:
    rows = [row for row in json.load(sys.stdin)["rows"] if row["name"] in ROWS and row["measurement"]]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "stockade", "font.size": 9})
    heights = [len(row["measurement"]["peers"]) + 1 for row in rows]
    figure, panels = plt.subplots(len(rows), sharex=True, figsize=(7.5, 5.6), height_ratios=heights, layout="tight")
    for panel, row in zip(panels, rows, strict=True):
        times = {"Stockade": row["measurement"]["figure"]}
        times |= {peer["name"]: peer["figure"] for peer in row["measurement"]["peers"]}
        names = sorted(times, key=times.__getitem__, reverse=True)
        colours = [OURS if name == "Stockade" else THEIRS for name in names]
        bars = panel.barh(names, [times[name] for name in names], color=colours, log=True)
        panel.bar_label(bars, fmt=lambda time: f"{time:,.0f}" if time >= 100 else f"{time:.3g}", padding=3)
        panel.set_title(row["work"], loc="left", fontweight="bold")
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set(xlabel="milliseconds, on a logarithmic scale", xlim=(0.3, 6000))
    figure.savefig(sys.argv[1], metadata={"Date": None})


if __name__ == "__main__":
    main()
