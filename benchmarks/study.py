"""`python -m benchmarks.study` runs or resumes the sweep `study`, and writes its figures and scores to `docs/study`."""

import argparse
from pathlib import Path

from arena_ray import run_sweep
from arena_ray.analysis import intervals
from arena_ray.commands.storage import open_store
from arena_ray.planning.plan import Plan
from arena_ray.report.formats import Table
from arena_ray.scoring.scorer import Scorer

OUT = Path(__file__).parents[1] / "docs" / "study"
FROM_THE_REPORT = {
    "tables": ("points.csv", "benchmarks.csv", "fronts.csv", "predictors.csv", "spectra.csv"),
    "figures": ("tradeoff.png", "alpha_curves.png", "spectra.png"),
}


def contrasts(rows):
    """Two groups of points for each question that the study asks."""
    base, *tuned = rows
    others = {row["method"] for row in tuned} - {"oft"}

    def at(*alphas, methods=others | {"oft"}):
        """An alpha of None is MinRho."""
        return [row for row in tuned if row["alpha"] in alphas and row["method"] in methods]

    return {
        "all methods: alpha 1 - base": (at(1), [base]),
        "all methods: alpha 0.6 - alpha 1": (at(0.6), at(1)),
        "all methods: alpha 0.3 - alpha 1": (at(0.3), at(1)),
        "all methods: MinRho - alpha 1": (at(None), at(1)),
        "alpha 1: OFT - the other methods": (at(1, methods={"oft"}), at(1, methods=others)),
        "OFT: MinRho - alpha 1": (at(None, methods={"oft"}), at(1, methods={"oft"})),
    }


def difference(store, arena, groups, role):
    """Between the groups' means, with its paired interval over questions."""
    scorer = Scorer(store, arena)
    answers = [scorer.answers(*(row["point"] for row in group)) for group in groups]
    means = [{name: values.mean(0, keepdims=True) for name, values in group.items()} for group in answers]
    found = intervals.difference(*means, scorer.terms(arena.of_role(role)))
    return [f"{found.value:+z.1f}", f"[{found.low:+z.1f}, {found.high:+z.1f}]"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--storage")
    parser.add_argument("--data-dir")
    arguments = parser.parse_args()
    rows = run_sweep("study", storage=arguments.storage, data_dir=arguments.data_dir).to_pylist()
    if any(row["status"] != "ok" for row in rows):
        raise SystemExit("the sweep is not whole; run this again")
    store = open_store(arguments.storage)
    (arena,) = Plan.load(store, "study").arenas
    found = [
        [name, *difference(store, arena, groups, "target"), *difference(store, arena, groups, "general")]
        for name, groups in contrasts(rows).items()
    ]
    table = Table("contrasts", "", ["contrast", "target", "95%", "general", "95%"], found)
    OUT.mkdir(exist_ok=True)
    (OUT / "contrasts.csv").write_bytes(table.files()["csv"])
    for folder, names in FROM_THE_REPORT.items():
        for name in names:
            (OUT / name).write_bytes(store.read(f"sweeps/study/{folder}/{name}"))


if __name__ == "__main__":
    main()
