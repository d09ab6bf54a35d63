"""Points of one arena against its base: changes with intervals, the front, and each trial's best point."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from arena_ray.analysis.intervals import RESAMPLES, Bootstrap, PerQuestion
from arena_ray.analysis.pareto import choose, on_front
from arena_ray.evaluation.record import ROLES, ArenaRecord
from arena_ray.tasks.loading import LIKELIHOOD

Row = dict[str, Any]


class Comparison:
    def __init__(self, arena: ArenaRecord, base: PerQuestion, tuned: Sequence[PerQuestion]) -> None:
        """`tuned` holds the final checkpoints, whose largest gain in likelihood counts as 100."""
        self._arena, self._raw_base = arena, base
        self._gains = {
            x.name: max((float((values[x.name] - base[x.name]).mean()) for values in tuned), default=0.0)
            for x in arena.benchmarks
            if x.grader == LIKELIHOOD and x.role == "target"
        }
        self._base = self.in_percent(base)
        self._parts: dict[tuple[str, str], Bootstrap] = {}
        for role in ROLES:
            chosen = [x for x in arena.benchmarks if x.role == role]
            weights = {x.name: np.array(x.weights) for x in chosen}
            seed = ROLES.index(role)
            self._parts[role, ""] = Bootstrap(weights, seed=seed)
            self._parts[role, "_select"] = Bootstrap(weights, {x.name: slice(x.selection) for x in chosen}, seed)
            self._parts[role, "_rest"] = Bootstrap(weights, {x.name: slice(x.selection, None) for x in chosen}, seed)

    @property
    def without_gain(self) -> list[str]:
        """Likelihood targets on which no fine-tune beats the base, so that a share of the gain means nothing."""
        return [name for name, gain in self._gains.items() if gain <= 0]

    def in_percent(self, values: PerQuestion) -> PerQuestion:
        """A likelihood target becomes its share of the gain; a general one its probability relative to the base's."""
        found = dict(values)
        for benchmark in (x for x in self._arena.benchmarks if x.grader == LIKELIHOOD):
            change = values[benchmark.name] - self._raw_base[benchmark.name]
            gain = self._gains.get(benchmark.name)
            found[benchmark.name] = 100 * (np.exp(change) if gain is None else change / (gain or 1))
        return found

    def mean(self, values: PerQuestion, role: str) -> float:
        return self._parts[role, ""].mean(self.in_percent(values))

    def figures(self, values: PerQuestion) -> Row:
        values, row = self.in_percent(values), {}
        for (role, part), bootstrap in self._parts.items():
            name = f"{role}{part}"
            row[name] = bootstrap.mean(values)
            if part == "_select":
                row[f"{name}_delta"] = row[name] - bootstrap.mean(self._base)
            else:
                change = bootstrap.change(values, self._base)
                row |= dict(zip((f"{name}_delta", f"{name}_delta_lo", f"{name}_delta_hi"), change, strict=True))
        return row

    def rank(self, rows: Sequence[Row], values: Sequence[PerQuestion], max_drop: float | None) -> None:
        """Add `pareto`, `front_share` and `chosen` to the rows of the scored points."""
        target, general = (np.nan_to_num([row[role] for row in rows]) for role in ROLES)
        in_percent = [self.in_percent(one) for one in values]
        draws = [np.nan_to_num([self._parts[role, ""].draws(one) for one in in_percent]) for role in ROLES]
        resamples = range(0, RESAMPLES, 4)
        shares = sum(on_front(draws[0][:, i], draws[1][:, i]) for i in resamples) / len(resamples)
        by_trial = defaultdict(list)
        for row, front, share in zip(rows, on_front(target, general), np.asarray(shares), strict=True):
            row |= {"pareto": bool(front), "front_share": float(share), "chosen": False}
            if row["algorithm"] != "base" and row["final"]:
                by_trial[row["trial"]].append(row)
        for points in by_trial.values():
            best_of(points, max_drop)["chosen"] = True


def best_of(rows: Sequence[Row], max_drop: float | None) -> Row:
    """By the selection part alone. With no target, the gain is how much of the update a point keeps."""
    changes = [(row["target_select_delta"], row["general_select_delta"]) for row in rows]
    if np.isnan(changes[0][0]):
        changes = [(row["alpha"] or 0.0, row["general_select_delta"]) for row in rows]
    return rows[choose(changes, max_drop)]
