"""A repair of an adapter that stock peft over-trained on Banking77, against its rewound points.

It also draws the README's figure. With ARENA_STORAGE set it resumes.
"""

import json
import os
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

from arena_ray import run_sweep
from arena_ray.tasks.task import DataSettings
from benchmarks import stock
from benchmarks.anchors import SWEEP, against_rewinding, points
from benchmarks.inputs import LOCATIONS

STEPS, RATE, BATCH = 120, 3e-3, 16
FIGURE = Path(__file__).parents[1] / "docs/figures/repair.png"


def draw(base, rewound, repaired):
    figure = Figure((7, 3.6), layout="constrained")
    axes = figure.subplots()
    weaker = [("as trained" if x["alpha"] == 1 else f"{x['alpha']:.0%} of the update", x) for x in rewound]
    lines = {"#444444": [("base model", base)], "#D55E00": weaker, "#0072B2": [("repaired", repaired)]}
    for colour, named in lines.items():
        places = [(row["kl_general"] or 0, row["target"]) for _, row in named]
        axes.plot(*zip(*places, strict=True), "o-", color=colour, markersize=8)
        for (name, _), place in zip(named, places, strict=True):
            axes.annotate(name, place, (0, 13), textcoords="offset points", ha="center", color=colour)
    axes.set(xlim=(-0.2, 2.3), ylim=(-4, 88), ylabel="accuracy on Banking77 (%)")
    axes.set_xlabel("drift from the base on general prompts (KL per token; less is better)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(FIGURE, dpi=130)


def run(rounds):
    with tempfile.TemporaryDirectory() as scratch:
        storage = os.environ.get("ARENA_STORAGE", scratch)
        if not (adapter := Path(storage, "stock-adapter")).exists():
            seconds = stock.train("lora", DataSettings(**SWEEP["data"]), adapter, STEPS, RATE, BATCH)
            (adapter / "seconds.json").write_text(json.dumps(seconds))
        sweep = SWEEP | {"name": "repaired", "methods": [], "checkpoints": [str(adapter)]}
        sweep |= {"repair": True, "lessons": {"count": 768}}
        sweep["variants"] = [{"name": "interpolate", "alpha": [0.7, 0.85, 1.0]}]
        run_sweep(sweep, storage=storage, data_dir=LOCATIONS.data_dir)
        base, *rewound, repaired = points("repaired", storage)
        draw(base, rewound, repaired)
        history = json.loads(Path(repaired["checkpoint"], "arena.json").read_text())["history"]
        seconds = {"training_seconds": json.loads((adapter / "seconds.json").read_text())}
        seconds["repair_step_seconds"] = sum(step["seconds"] for step in history)
        return {"repair_vs_rewinding": against_rewinding(repaired, rewound) | seconds}
