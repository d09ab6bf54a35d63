"""The answer in a sentence or two: the recommended point, what it gains and loses, and how to export it."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from math import isnan

from arena_ray.planning.plan import ROLES, Plan
from arena_ray.report.naming import interval, number, point_name, trial_name
from arena_ray.scoring.ranking import best_row
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rows import BenchmarkRow, PointRow
from arena_ray.scoring.scorer import Change
from arena_ray.store.files import Store
from arena_ray.updates.merge import rounding_in
from arena_ray.updates.variants import VARIANTS

MOST = 50


@dataclass(frozen=True)
class Answer:
    sentences: list[str]
    point: PointRow | None = None
    command: str | None = None

    def lines(self) -> list[str]:
        return [" ".join(self.sentences), *([f"export it: {self.command}"] if self.command else [])]


def answer(store: Store, plan: Plan, results: ArenaResults) -> Answer:
    if not (candidates := [row for row in results.pooled if not row.is_base and row.final]):
        return Answer(["No point has been scored, so there is nothing to recommend."])
    best = best_row(candidates, plan.max_drop)
    found = f"{trial_name(best)} at {point_name(best)}, which changes {_changes(best.target.delta, best.general.delta)}"
    if plan.max_drop is not None and best.general.select_delta < -plan.max_drop - 1e-9:
        return Answer([f"No point stays within {plan.max_drop:g} of the base's general score. The nearest is {found}."])
    sentences = [f"Best on the selection half of the questions: {found} on all of them (points, with 95% intervals)."]
    if held_out := _changes(best.target.rest_delta, best.general.rest_delta):
        sentences.append(f"On the other half alone: {held_out}.")
    if best.alpha == 1 and len({row.trial for row in candidates}) == 1 and len(candidates) > 1:
        sentences.insert(0, "No point is better than the checkpoint as it is.")
    sentences += _caveats(plan, results, best)
    trial = next(trial for trial in results.arena.trials if trial.key == best.trial)
    if (stored := trial.checkpoints[0].stored) and not store.has_folder(stored):
        return Answer([*sentences, "Its checkpoint is missing or damaged: run the sweep again to make it anew."], best)
    return Answer(sentences, best, export_command(best, trial.base, plan.engine_dtype))


def _generated_by_base(results: ArenaResults) -> list[BenchmarkRow]:
    return [row for row in results.benchmarks if row.labels.algorithm == "base" and row.grader != "likelihood"]


def _changes(target: Change, general: Change) -> str:
    known = [(role, change) for role, change in zip(ROLES, (target, general), strict=True) if not isnan(change.value)]
    return " and ".join(f"{role} by {number(change.value, '+.1f')} {interval(change)}" for role, change in known)


def _caveats(plan: Plan, results: ArenaResults, best: PointRow) -> Iterator[str]:
    if results.arena.warning:
        yield results.arena.warning
    if best.target.rest_delta.lo <= 0:
        yield "There its gain over the base cannot be told from noise."
    if plan.max_drop is not None and best.general.rest_delta.value < -plan.max_drop:
        yield f"There it loses more than the {plan.max_drop:g} allowed."
    if wordy := [row.benchmark for row in _generated_by_base(results) if row.rates.truncated > MOST]:
        yield f"Most of the base's replies on {', '.join(wordy)} were cut off, which can pass for a gain."
    if ungraded := dict.fromkeys(row.benchmark for row in results.benchmarks if row.rates.grader_errors):
        yield f"Some replies on {', '.join(ungraded)} could not be graded. They count as wrong until a run grades them."
    if tuple(plan.rounding) != rounding_in(plan.engine_dtype):
        yield (
            "These points were rounded to nearest, which erases small updates, and an export no longer is. "
            "Run the sweep again to score what is exported."
        )


def export_command(row: PointRow, base: str | None, dtype: str) -> str:
    """It writes the very weights that an engine of this dtype scored."""
    options = VARIANTS[row.variant].model_validate(json.loads(row.variant_options)).model_dump(exclude_defaults=True)
    options = {
        key: value for key, value in options.items() if key != "alpha" and (key != "path" or row.method == "oft")
    }
    words = ["arena-ray", "export", str(row.checkpoint)]
    words += ["--alpha", repr(row.alpha)] if row.variant == "interpolate" else ["--variant", row.variant]
    words += [word for key, value in options.items() for word in ("--set", f"{key}={json.dumps(value).strip(chr(34))}")]
    return shlex.join([*words, *(["--base", base] if base else []), "--dtype", dtype, "--out", "best-model"])
