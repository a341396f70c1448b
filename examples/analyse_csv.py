"""Analyses a CSV with pandas in a sandbox, prints the answer and brings back a chart.

Needs the `data` extra. Run it with `make demo` or `python examples/analyse_csv.py`.
"""

import random
import sys
from pathlib import Path

from stockade import Sandbox, StockadeError

CHART = Path("output/revenue.png")

# The two cells stand for code that a model wrote. The second uses the first one's variables.
ANALYSIS = """
import pandas as pd

sales = pd.read_csv("sales.csv", parse_dates=["month"])
sales["revenue"] = sales["units"] * sales["price"]
totals = sales.groupby("region")["revenue"].sum().sort_values(ascending=False)
for region, revenue in totals.items():
    print(f"{region:<6} ${revenue:>9,.0f}")
print(f"Best region: {totals.idxmax()}, with {totals.max() / totals.sum():.0%} of revenue")
"""

PLOT = """
monthly = sales.pivot(index="month", columns="region", values="revenue")[totals.index]
axes = monthly.plot(figsize=(8, 4.5), linewidth=2, title="Monthly revenue by region", xlabel="", ylim=(0, None))
axes.yaxis.set_major_formatter("${x:,.0f}")
axes.grid(axis="y", alpha=0.3)
axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False);
"""


def made_up_sales() -> str:
    noise = random.Random(7)
    start_and_growth = {"North": (420, 4), "South": (300, 31), "East": (380, -11), "West": (180, 14)}
    rows = [
        f"2025-{month:02}-01,{region},{start + growth * month + noise.randint(-25, 25)},24.50"
        for month in range(1, 13)
        for region, (start, growth) in start_and_growth.items()
    ]
    return "\n".join(["month,region,units,price", *rows, ""])


def main() -> None:
    with Sandbox() as box:
        box.files.write("sales.csv", made_up_sales())
        analysis = box.run_code(ANALYSIS)
        plot = box.run_code(PLOT)

    if error := analysis.error or plot.error:
        sys.exit(f"The analysis failed:\n{error}")
    print(analysis.text.rstrip())
    CHART.parent.mkdir(exist_ok=True)
    CHART.write_bytes(next(result.png for result in plot.results if result.png))
    print(f"Chart: {CHART}")


if __name__ == "__main__":
    try:
        main()
    except StockadeError as error:
        sys.exit(str(error))
