"""The study's result at a glance, drawn from its tables."""

from matplotlib.figure import Figure
from pyarrow import csv

METHODS = {"lora": ("LoRA", "#D55E00", "right", "left"), "oft": ("OFT", "#0072B2", "center", "right")}
"""Each one's name, its colour, and how its labels are aligned without and with an anchor."""
GREY = "#444444"


def draw(folder):
    (base, *plain), (_, *anchored) = (csv.read_csv(folder / x).to_pylist() for x in ("points.csv", "anchored.csv"))
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()

    def plot(rows, style, colour, **options):
        axes.plot([row["general"] for row in rows], [row["target"] for row in rows], style, color=colour, **options)

    def label(row, text, colour, align):
        offset = {"left": (11, 0), "center": (0, 13), "right": (-11, 0)}[align]
        place = row["general"], row["target"]
        axes.annotate(text, place, offset, textcoords="offset points", ha=align, va="center", color=colour)

    for method, (name, colour, align, align_held) in METHODS.items():
        curve = [row for row in plain if row["trial"].startswith(method)]
        (held,) = [row for row in anchored if row["trial"].startswith(method)]
        plot([base, *curve], "o-", colour, markersize=4)
        plot(curve[-1:], "o", colour, markersize=9)
        plot([held], "*", colour, markersize=15)
        label(curve[-1], name, colour, align)
        label(held, f"{name} with an anchor", colour, align_held)
    plot([base], "o", GREY, markersize=9)
    label(base, "base model", GREY, "left")
    note = "Small dots keep 80%, 55% and 30%\nof the change to the weights."
    axes.text(0.03, 0.05, note, transform=axes.transAxes, color=GREY)
    axes.margins(x=0.25, y=0.1)
    axes.set(xlabel="general score: SciQ and ARC-Easy (%)", ylabel="task score: Banking77 (%)")
    axes.set_title("Up gains more. Right forgets less.")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(folder / "tradeoff.png", dpi=130)
