"""`arena-ray rewind` and `repair`: a race of the points of one checkpoint, and the export of its winner."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.checkpoints.export import require_dtype
from arena_ray.cluster.hardware import hardware_at_hand
from arena_ray.commands.export import Export
from arena_ray.commands.outputs import require_exportable
from arena_ray.commands.report import announce, publish
from arena_ray.commands.sweep import compute
from arena_ray.config.loading import Config, load_config
from arena_ray.config.parsing import parse
from arena_ray.errors import ArenaError
from arena_ray.report.heartbeat import Heartbeat
from arena_ray.report.recommendation import export_command
from arena_ray.report.terminal import Terminal
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of

TARGET_QUESTIONS = 256
FIRST_BLOCK = 32


def describe(
    path: str,
    base: str | None,
    target: Sequence[str],
    general: Sequence[str],
    max_drop: float | None,
    profile: str | None,
    overrides: Sequence[str],
    data_dir: Path | None,
    repair: dict[str, Any] | None = None,
) -> Config:
    """The sweep that a rewind is. With `repair`, the repaired checkpoint is one more entrant. With no `max_drop` it
    is a check, which scores the checkpoint only as it is.
    """
    command = "check" if max_drop is None else "rewind" if repair is None else "repair"
    checkpoint = Checkpoint.open(path, base, data_dir)
    chat = checkpoint.chat()
    profile = profile or os.environ.get("ARENA_PROFILE")
    sweep: dict[str, Any] = {
        "name": f"{command}-{key_of(checkpoint.source.path)[:8]}",
        "model": checkpoint.base.name,
        "domain": "rewind",
        "checkpoints": [{"path": path, "base": checkpoint.base.name, "name": checkpoint.method_name}],
        "target": _entries(target, "--target"),
        "chat": {
            "tokenizer": chat.tokenizer.name,
            "template": chat.template,
            "system": chat.system,
            "arguments": chat.arguments | ({"enable_thinking": True} if chat.thinks else {}),
        },
        "variants": [{"name": "interpolate", "alpha": [x / 10 for x in range(1, 11)]}, "safe_rho", "min_rho"],
        "eval": {"max_drop": max_drop, "race": True, "shard_size": FIRST_BLOCK, "probe_prompts": 0},
        "demo": {"limit": TARGET_QUESTIONS},
        "analysis": {"spectra": False},
    }
    if max_drop is None:
        sweep |= {"variants": ["interpolate"], "eval": {"probe_prompts": 0, "probabilities": False}}
    if general:
        sweep["general"] = _entries(general, "--general")
    if repair is not None:
        sweep["repair"] = repair
        del sweep["eval"]["probe_prompts"]  # of points that tie, the one that drifts least wins
    config = load_config(sweep, profile, overrides, data_dir, hardware_at_hand())
    flags = [("--base", base), *(("--target", x) for x in target), *(("--general", x) for x in general)]
    flags += [
        ("--max-drop", "" if max_drop is None else f"{max_drop:g}"),
        ("--profile", profile),
        ("--data-dir", str(data_dir or "")),
    ]
    flags += [*(("--set", x) for x in overrides), ("--out", "repaired")]
    words = [word for flag, value in flags if value for word in (flag, value)]
    return replace(config, command=("rewind" if repair is None else "repair", path, *words))


def repair_settings(prompts: str | None, steps: int | None, lr: float | None, weight: float | None) -> dict[str, Any]:
    given: dict[str, Any] = {"steps": steps, "lr": lr, "anchor": None if weight is None else {"weight": weight}}
    given["prompts"] = prompts and (parse(prompts, "--prompts") if prompts.lstrip().startswith("{") else prompts)
    return {name: value for name, value in given.items() if value is not None}


def _entries(given: Sequence[str], flag: str) -> list[Any]:
    """Each is a path, names with commas between them, or YAML as in a sweep file."""
    entries: list[Any] = []
    for text in given:
        if os.path.exists(text):
            entries.append(text)
        elif text.lstrip().startswith(("{", "[")):
            parsed = parse(text, flag)
            entries += parsed if isinstance(parsed, list) else [parsed]
        else:
            entries += [name.strip() for name in text.split(",")]
    return entries


def run(config: Config, store: Store, out: Path, dtype: str | None, runner: str | None = None) -> None:
    require_dtype(dtype)
    require_exportable(out, store)
    if dtype:  # what is written is what was scored
        config = replace(config, sweep=config.sweep.model_copy(update={"engine_dtype": dtype}))
    with Terminal() as terminal:
        plan = compute(config, store, terminal, runner)
        (results,) = publish(store, plan, terminal)
        Heartbeat.clear(store, plan.name)
        if failed := [row for row in results.rows if row.status != "ok"]:
            raise ArenaError(f"{failed[0].point_label} has no result: {failed[0].error}")
        for row in (row for row in results.rows if row.anchor == "repair" and not row.recommended):
            terminal.say(f"the repaired model did not win; to export it anyway: {export_command(store, plan, row)}")
        announce(store, plan, [results], terminal, will_export=True)
        Export(out, store, terminal.say, data_dir=config.locations.data_dir).recommended(plan, results)
