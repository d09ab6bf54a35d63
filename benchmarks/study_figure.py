"""The study's result at a glance, drawn from its tables."""

from matplotlib.figure import Figure
from pyarrow import csv

METHODS = {"lora": ("LoRA", "#D55E00"), "oft": ("OFT", "#0072B2")}


def draw(folder):
    (base, *plain), (_, *anchored) = (csv.read_csv(folder / x).to_pylist() for x in ("points.csv", "anchored.csv"))
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()

    def plot(rows, style, colour, **options):
        axes.plot([row["general"] for row in rows], [row["target"] for row in rows], style, color=colour, **options)

    def label(row, text, colour, side=1):
        place, align = (row["general"], row["target"]), "left" if side > 0 else "right"
        axes.annotate(text, place, (9 * side, 0), textcoords="offset points", ha=align, va="center", color=colour)

    for method, (name, colour) in METHODS.items():
        *weaker, whole = curve = [row for row in plain if row["trial"].startswith(method)]
        (held,) = [row for row in anchored if row["trial"].startswith(method)]
        plot([base, *curve], "o-", colour)
        plot([held], "*", colour, markersize=15)
        label(whole, name, colour, side=-1)
        label(held, f"{name} with an anchor", colour)
        for row in weaker:
            label(row, f"{float(row['point'].removeprefix('alpha=')):.0%}", colour, side=-1 if method == "lora" else 1)
    plot([base], "o", "#444444", markersize=9)
    label(base, "base model", "#444444")
    axes.margins(x=0.15, y=0.08)
    axes.set(xlabel="general score: SciQ and ARC-Easy (%)", ylabel="task score: Banking77 (%)")
    axes.set_title("Up and to the right is better. A percentage is the share of the update that is kept.", size=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(folder / "tradeoff.png", dpi=130)
