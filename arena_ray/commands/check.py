"""`arena-ray check`: a gate for CI. It scores one checkpoint as it is."""

from math import isnan
from typing import Any

from arena_ray.commands.report import publish
from arena_ray.commands.sweep import compute
from arena_ray.config.loading import Config
from arena_ray.errors import ArenaError
from arena_ray.report.heartbeat import Heartbeat
from arena_ray.report.naming import interval, number
from arena_ray.report.task_only import breakage
from arena_ray.report.terminal import Terminal
from arena_ray.store.files import Store


def run(config: Config, store: Store, max_drop: float | None, runner: str | None, is_quiet: bool) -> dict[str, Any]:
    """`max_drop` limits the measured mean loss on the general benchmarks, in which a gain offsets no loss."""
    with Terminal(is_quiet) as terminal:
        plan = compute(config, store, terminal, runner)
        (results,) = publish(store, plan, terminal)
        Heartbeat.clear(store, plan.name)
        if failed := [row for row in results.rows if row.status != "ok"]:
            raise ArenaError(f"{failed[0].point_label} has no result: {failed[0].error}")
        row = results.rows[1]
        own = [x for x in results.benchmarks if x.point == row.point]
        losses = [max(0, -x.delta.value) for x in own if x.role == "general"]
        drop = sum(losses) / max(1, len(losses))
        reasons = []
        for x in own:
            before = number(x.score - x.delta.value)
            terminal.say(
                f"{x.benchmark}: {before} to {number(x.score)}, {number(x.delta.value, '+.1f')} {interval(x.delta)}"
            )
        if row.task_only:
            evidence, replies = breakage(store, plan, results, row)
            reasons.append(f"it is task-only: {evidence}")
            for question, reply in replies:
                terminal.say(f"  {question}\n    -> {reply}")
        if max_drop is not None and drop > max_drop:
            reasons.append(f"it loses {drop:.1f} general points, and {max_drop:g} are allowed")
        terminal.say(
            f"FAILED: {'; '.join(reasons)}" if reasons else f"passed, with a loss of {drop:.1f} general points"
        )
    figures = {
        x.benchmark: {"score": x.score, "change": x.delta.value, "lo": x.delta.lo, "hi": x.delta.hi} for x in own
    }
    return {
        "passed": not reasons,
        "reasons": reasons,
        "task_only": row.task_only,
        "drop": drop,
        "benchmarks": {
            name: {key: None if isnan(x) else x for key, x in scores.items()} for name, scores in figures.items()
        },
        "report": store.address(f"sweeps/{plan.name}/report.html"),
    }
