"""A repair of an adapter that stock peft over-trained on Banking77, against its rewound points.

With ARENA_STORAGE set it resumes.
"""

import os
import tempfile
from pathlib import Path

from arena_ray import run_sweep
from arena_ray.tasks.task import DataSettings
from benchmarks import stock
from benchmarks.anchors import SWEEP, against_rewinding, points
from benchmarks.inputs import LOCATIONS

STEPS, RATE, BATCH = 120, 3e-3, 16


def run(rounds):
    with tempfile.TemporaryDirectory() as scratch:
        storage = os.environ.get("ARENA_STORAGE", scratch)
        if not (adapter := Path(storage, "stock-adapter")).exists():
            stock.train("lora", DataSettings(**SWEEP["data"]), adapter, STEPS, RATE, BATCH)
        sweep = SWEEP | {"name": "repaired", "methods": [], "checkpoints": [str(adapter)]}
        sweep |= {"repair": True, "lessons": {"count": 768}}
        sweep["variants"] = [{"name": "interpolate", "alpha": [0.7, 0.85, 1.0]}]
        run_sweep(sweep, storage=storage, data_dir=LOCATIONS.data_dir)
        _, *rewound, repaired = points("repaired", storage)
        return {"repair_vs_rewinding": against_rewinding(repaired, rewound)}
