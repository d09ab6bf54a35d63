"""The answer in a sentence or two: the recommended point, what it gains and loses, and how to export it."""

import json
import shlex
from dataclasses import dataclass

from arena_ray.evaluation.comparison import Row, best_of
from arena_ray.evaluation.record import SweepRecord
from arena_ray.evaluation.results import ArenaResults
from arena_ray.report.naming import interval, number, point_name, trial_name
from arena_ray.updates.merge import rounding_in
from arena_ray.updates.variants import VARIANTS

MOST = 50


@dataclass(frozen=True)
class Answer:
    sentences: list[str]
    point: Row | None = None
    command: str | None = None

    def lines(self) -> list[str]:
        return [" ".join(self.sentences), *([f"export it: {self.command}"] if self.command else [])]


def answer(sweep: SweepRecord, arena: ArenaResults) -> Answer:
    if not (candidates := [row for row in arena.pooled if row["algorithm"] != "base" and row["final"]]):
        return Answer(["No point has been scored, so there is nothing to recommend."])
    of_base = [row for row in arena.benchmarks if row["algorithm"] == "base" and row["grader"] != "likelihood"]
    cut = sum(row["truncated"] * row["questions"] for row in of_base) / max(1, sum(row["questions"] for row in of_base))
    if cut > MOST:
        advice = "so its scores say little and no point is recommended. Raise max_tokens."
        return Answer([f"{cut:.0f}% of the base's replies were cut off, {advice}"])
    best = best_of(candidates, sweep.max_drop)
    found = f"{trial_name(best)} at {point_name(best)}, which changes {_changes(best, '')}"
    if sweep.max_drop is not None and best["general_select_delta"] < -sweep.max_drop - 1e-9:
        return Answer(
            [f"No point stays within {sweep.max_drop:g} of the base's general score. The nearest is {found}."]
        )
    sentences = [f"Best on the selection half of the questions: {found} on all of them (points, with 95% intervals)."]
    if held_out := _changes(best, "_rest"):
        sentences.append(f"On the other half alone: {held_out}.")
    if best["alpha"] == 1 and len({row["trial"] for row in candidates}) == 1 and len(candidates) > 1:
        sentences.insert(0, "No point is better than the checkpoint as it is.")
    if number(best["target_rest_delta_lo"]) and best["target_rest_delta_lo"] <= 0:
        sentences.append("There its gain over the base cannot be told from noise.")
    if sweep.max_drop is not None and best["general_rest_delta"] < -sweep.max_drop:
        sentences.append(f"There it loses more than the {sweep.max_drop:g} allowed.")
    if wordy := [row["benchmark"] for row in of_base if row["truncated"] > MOST]:
        sentences.append(f"Most of the base's replies on {', '.join(wordy)} were cut off, which can pass for a gain.")
    if tuple(sweep.rounding) != rounding_in(sweep.engine_dtype):
        sentences.append(
            "These points were rounded to nearest, which erases small updates, and an export no longer is. "
            "Run the sweep again to score what is exported."
        )
    base = next(trial.base for trial in arena.record.trials if trial.key == best["trial"])
    return Answer(sentences, best, export_command(best, base, sweep.engine_dtype))


def _changes(row: Row, part: str) -> str:
    names = {role: f"{role}{part}_delta" for role in ("target", "general") if number(row[f"{role}{part}_delta"])}
    return " and ".join(f"{role} by {number(row[x], '+.1f')} {interval(row, x)}" for role, x in names.items())


def export_command(row: Row, base: str | None, dtype: str) -> str:
    """It writes the very weights that an engine of this dtype scored."""
    options = (
        VARIANTS[row["variant"]].model_validate(json.loads(row["variant_options"])).model_dump(exclude_defaults=True)
    )
    options = {
        key: value for key, value in options.items() if key != "alpha" and (key != "path" or row["method"] == "oft")
    }
    words = ["arena-ray", "export", row["checkpoint"]]
    words += ["--alpha", repr(row["alpha"])] if row["variant"] == "interpolate" else ["--variant", row["variant"]]
    words += [word for key, value in options.items() for word in ("--set", f"{key}={json.dumps(value).strip(chr(34))}")]
    return shlex.join([*words, *(["--base", base] if base else []), "--dtype", dtype, "--out", "best-model"])
