"""What earlier releases stored, read as today's. `migration.py` finds their checkpoints for today's runs."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

from arena_ray.store.keys import key_of


def upgrade_plan(plan: dict[str, Any]) -> None:
    """Brings a stored plan to today's form."""
    for arena in plan["arenas"]:
        _add_templates(plan["config"], arena)
        _add_experiments(arena)
        _upgrade_pilots(arena)


def _add_experiments(arena: dict[str, Any]) -> None:
    """The first release stored no `experiment`, and for GRPO a dropout that it did not use.

    A grid lists its experiments in the same order for every seed, which tells apart those with one description.
    """
    seen: Counter[str] = Counter()
    for trial in (trial for trial in arena["trials"] if "experiment" not in trial):
        trained_here = trial["checkpoints"][0].get("stored")
        described = key_of(trial["algorithm"], trial["label"], trial["params"]) if trained_here else trial["key"]
        place = key_of(described, trial["seed"])
        seen[place] += 1
        trial["experiment"] = key_of(described, seen[place])
        if trained_here and trial["algorithm"] == "grpo" and "dropout" in trial["params"]:
            trial["params"]["dropout"] = 0.0


def _upgrade_pilots(arena: dict[str, Any]) -> None:
    """Up to f3ca4a5, a plan also listed the pilots that were still to come, and marked only the chosen one."""
    arena["pilots"] = [pilot for pilot in arena.get("pilots", ()) if pilot.get("has_ended", True)]
    for pilot in arena["pilots"]:
        pilot.setdefault("outcome", "chosen" if pilot.get("chosen") else "")


def _add_templates(config: dict[str, Any], arena: dict[str, Any]) -> None:
    """Up to f3ca4a5, only a plan's settings said which template a target's rows were asked in."""
    named = config.get("domains", {}).get(arena["domain"], {})
    data = config.get("data") or named.get("data") or {}
    has_own_target = config.get("target") is not None or (config.get("data") or {}).get("holdout")
    tasks = [data] if data.get("holdout") else []
    tasks += (config.get("target") if has_own_target else named.get("target")) or []
    targets = (benchmark for benchmark in arena["benchmarks"] if benchmark["role"] == "target")
    for benchmark, task in zip(targets, tasks, strict=False):
        benchmark.setdefault("template", task.get("prompt"))


def unlisted_kinds(plan: dict[str, Any]) -> tuple[str, ...]:
    """The folders in which a plan may use files that it does not name. The first release's recorded no `uses`."""
    if plan.get("uses"):
        return ()
    may_start_from_sft = any(trial["algorithm"] == "grpo" for arena in plan["arenas"] for trial in arena["trials"])
    return ("questions", "examples", "lessons", "searches", "bases") + ("checkpoints", "resume") * may_start_from_sft


def are_stale_verdicts(columns: Collection[str], by_users_grader: bool) -> bool:
    """The first release's misread some think blocks. Up to 91fea0e, none recorded the files that its grader read."""
    return ("grader_files" if by_users_grader else "other_score") not in columns


def weight_files(folder: Path) -> list[Path]:
    """What the first release's checkpoints know their base by: every file with one of the usual names."""
    patterns = "model*.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"
    return sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())


def second_experiment(sweep: str) -> str:
    """Where MLflow had a copy of each point's scores. It goes to the bin, as nothing keeps it current."""
    return f"{sweep} (compare)"
