"""`python -m benchmarks.study` runs or resumes the study in `docs/study.md`, and writes its results to `docs/study`."""

import argparse
import json
from pathlib import Path

import pyarrow as pa
import yaml
from pyarrow import csv

import local_tasks
from arena_ray import run_sweep
from arena_ray.commands.storage import open_store
from arena_ray.planning.plan import Plan
from arena_ray.report.formats import Table
from arena_ray.scoring.scorer import Scorer
from benchmarks.claims import Curve, contrasts
from benchmarks.study_figure import draw

ROOT = Path(__file__).parents[1]
OUT = ROOT / "docs/study"
RATES = {"lora": [1e-3, 3e-3, 9e-3], "oft": [3e-4, 1e-3, 3e-3]}
SEEDS = [0, 1, 2]
ALPHAS = [0.3, 0.55, 0.8, 1.0]
FROM_THE_REPORT = {
    "study": {f"tables/{name}": name for name in ("points.csv", "benchmarks.csv", "spectra.csv")}
    | {"figures/spectra.png": "spectra.png"},
    "study-anchored": {"tables/points.csv": "anchored.csv", "tables/benchmarks.csv": "anchored_benchmarks.csv"},
    "study-ioft": {"tables/points.csv": "ioft.csv"},
}


class Study:
    """Its stages are sweeps in one store, so that a trial or a point that two of them share is computed once."""

    def __init__(self, storage, data_dir):
        self._storage, self._data_dir, self.store = storage, data_dir, open_store(storage)
        self._sweep = sweep = yaml.safe_load((ROOT / "sweeps/study.yaml").read_text())
        self.anchors = dict(zip(("none", "kl"), sweep["train"].pop("anchor"), strict=True))
        task = sweep["general"][-1]
        folder = self.store.local_folder("sweeps/study")
        task["harness"] = local_tasks.validation_set(data_dir / "harness", folder, task["harness"], None)

    def run(self, name, rates, **settings):
        """`rates` has the learning rates of each arm, which is a method and an anchor's kind."""
        methods = {method["name"]: method for method in self._sweep["methods"]}
        arms = [methods[x] | {"train": {"lr": lr, "anchor": self.anchors[kind]}} for (x, kind), lr in rates.items()]
        sweep = self._sweep | {"name": name, "methods": arms} | settings
        rows = run_sweep(sweep, storage=self._storage, data_dir=self._data_dir).to_pylist()
        if any(row["status"] != "ok" for row in rows):
            raise SystemExit(f"the sweep {name} is not whole; run this again")
        return [row for row in rows if row["algorithm"] != "base"]


def arm_of(row):
    return row["method"], row["anchor"]


def search(study, file):
    """Try each arm's learning rates with one seed, and write their scores."""
    tried = {(method, kind): rates for method, rates in RATES.items() for kind in study.anchors}
    rows = [
        {"method": row["method"], "anchor": row["anchor"], "lr": json.loads(row["params"])["lr"]}
        | {column: round(row[column], 2) for column in ("target_select", "target", "general")}
        for row in study.run("study-search", tried, analysis={"spectra": False})
    ]
    csv.write_csv(pa.Table.from_pylist(rows), file)


def best_rates(file):
    """By the target's selection half. The general benchmarks have no part in the choice."""
    return {arm_of(row): row["lr"] for row in csv.read_csv(file).sort_by("target_select").to_pylist()}


def curves(scorer, rows):
    keys = {}
    for row in sorted(rows, key=lambda row: (row["alpha"], row["seed"])):
        keys.setdefault(arm_of(row), {}).setdefault(row["alpha"], []).append(row["point"])
    return {arm: Curve({alpha: scorer.by_question(*x) for alpha, x in seeds.items()}) for arm, seeds in keys.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--storage")
    parser.add_argument("--data-dir", type=Path, required=True)
    arguments = parser.parse_args()
    study = Study(arguments.storage, arguments.data_dir.absolute())
    OUT.mkdir(exist_ok=True)
    if not (searched := OUT / "search.csv").exists():
        search(study, searched)
    rates = dict(sorted(best_rates(searched).items()))
    rewound = [{"name": "interpolate", "alpha": ALPHAS}]
    plain = {arm: rate for arm, rate in rates.items() if arm[1] == "none"}
    anchored = {arm: rate for arm, rate in rates.items() if arm not in plain}
    rows = {"study": study.run("study", plain, seed=SEEDS, variants=rewound)}
    rows["study-anchored"] = study.run("study-anchored", anchored, seed=SEEDS)
    variants = [{"name": "interpolate", "alpha": 1.0}, {"name": "safe_rho"}, {"name": "min_rho"}]
    study.run("study-ioft", {("oft", "none"): rates["oft", "none"]}, seed=SEEDS, variants=variants)

    scorers = {name: Scorer(study.store, *Plan.load(study.store, name).arenas) for name in rows}
    every = {arm: curve for name, scorer in scorers.items() for arm, curve in curves(scorer, rows[name]).items()}
    header = ["claim", "of", "alphas", "target", "95%", "general", "95%", "verdict"]
    table = Table("contrasts", "", header, list(contrasts(scorers["study"], every)))
    (OUT / "contrasts.csv").write_bytes(table.files()["csv"])
    for sweep, files in FROM_THE_REPORT.items():
        for stored, name in files.items():
            (OUT / name).write_bytes(study.store.read(f"sweeps/{sweep}/{stored}"))
    draw(OUT)


if __name__ == "__main__":
    main()
