"""`python docs/make_reference.py` writes `settings.md` and `columns.md` from the types that declare them."""

import ast
import inspect
import json
from itertools import pairwise
from pathlib import Path
from typing import Literal, get_args, get_origin

from arena_ray.config import schema
from arena_ray.methods import METHODS, Method
from arena_ray.methods.lora import Lora
from arena_ray.scoring.replies import ReplyRow
from arena_ray.scoring.rows import BenchmarkRow, PilotRow, PointRow, PooledRow, RolloutRow, SpectrumRow, StepRow
from arena_ray.scoring.stages import StageRow
from arena_ray.settings import Settings
from arena_ray.store.columns import columns_of
from arena_ray.tasks.task import BenchmarkSettings, DataSettings, EnvironmentSettings, TaskSettings
from arena_ray.training.settings import Anchor, Grpo, Repair, Sft, Train
from arena_ray.updates.variants import VARIANTS

SETTINGS = """# Settings

Every setting of a sweep file. [Sweeps](sweeps.md) explains the file, with its keys `extends`, `profiles` and `train`.
A profile overrides some of the defaults below, and each sweep's `config.json` records the values that it used.
`python docs/make_reference.py` writes this page from the code.
"""
COLUMNS = """# Columns

Every column of a sweep's tables. [Reading results](results.md) explains them.
`python docs/make_reference.py` writes this page from the code.
"""


def meanings(kind):
    """The docstring under each field, with those of the classes that it extends."""
    found = {}
    for ancestor in reversed(kind.__mro__[: kind.__mro__.index(Settings)]):
        (definition,) = ast.parse(inspect.getsource(ancestor)).body
        for field, text in pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr):
                found[field.target.id] = " ".join(text.value.value.split())
    return found


def code(value):
    return f"`{value}`" if isinstance(value, str) else f"`{json.dumps(value)}`"


def default_of(field):
    """Blank where the meaning has to say it."""
    value = field.default
    if isinstance(value, Anchor):
        value = value.model_dump(exclude_none=True)
    elif not isinstance(value, str | int | float):
        return ""
    return code(value)


def settings_section(title, kind, beyond=Settings):
    """The fields of `kind`, other than those that it takes unchanged from `beyond`."""
    rows, meaning = "", meanings(kind)
    for name, field in kind.model_fields.items():
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        is_inherited = name in beyond.model_fields and beyond.model_fields[name].default == field.default
        if not (is_inherited or len(choices) == 1):
            unnamed = any(code(choice) not in meaning[name] for choice in choices)
            listed = f" One of {', '.join(map(code, choices))}." if unnamed else ""
            rows += f"| `{name}` | {default_of(field)} | {meaning[name]}{listed} |\n"
    return rows and f"\n## {title}\n\n| Setting | Default | Meaning |\n|---|---|---|\n{rows}"


def method_section(name, kind):
    if kind is Lora:
        heirs = (code(other) for other, heir in METHODS.items() if heir is not Lora and issubclass(heir, Lora))
        return settings_section(f"The method `lora`, and also {', '.join(heirs)}", kind, Method)
    if issubclass(kind, Lora):
        return settings_section(f"The method `{name}`, beyond `lora`'s settings", kind, Lora)
    return settings_section(f"The method `{name}`", kind, Method)


def settings_page():
    sections = [
        settings_section("The top level", schema.Sweep),
        settings_section("`data`, and each entry of `target` and `general`", TaskSettings),
        settings_section("`data` only", DataSettings, TaskSettings),
        settings_section("`target` and `general` only", BenchmarkSettings, TaskSettings),
        settings_section("`train`, for both algorithms", Train),
        settings_section("`train` and `sft`, for SFT", Sft, Train),
        settings_section("`train` and `grpo`, for GRPO", Grpo, Train),
        settings_section("`train.anchor`", Anchor),
        settings_section("`grpo.environment`, and a task's `environment`", EnvironmentSettings),
        settings_section("`teacher`", schema.TeacherSettings),
        settings_section("`after`", schema.After),
        settings_section("`repair`, where it differs from `sft`", Repair, Sft),
        settings_section("`lessons`", schema.LessonSettings),
        settings_section("`eval`", schema.Evaluation),
        settings_section("`demo`", schema.Demo),
        settings_section("`chat`", schema.ChatSettings),
        settings_section("Each entry of `checkpoints`", schema.CheckpointSettings),
        settings_section("`judge`", schema.JudgeSettings),
        settings_section("`analysis`", schema.Analysis),
        settings_section("`resources`", schema.Resources),
        settings_section("Every method but `full`", Method),
        *(method_section(name, kind) for name, kind in METHODS.items()),
        *(settings_section(f"The variant `{name}`", kind) for name, kind in VARIANTS.items()),
    ]
    return SETTINGS + "".join(sections)


def columns_section(title, columns):
    rows = "".join(f"| `{column.name}` | {column.type} | {column.meaning} |\n" for column in columns)
    return f"\n## {title}\n\n| Column | Type | Meaning |\n|---|---|---|\n{rows}"


def columns_page():
    added = [column for column in columns_of(PooledRow) if column not in columns_of(PointRow)]
    return (
        COLUMNS
        + columns_section("`results.parquet`", columns_of(PointRow))
        + columns_section("`pooled.parquet` has those, and also", added)
        + columns_section("`benchmarks.parquet`", columns_of(BenchmarkRow))
        + columns_section("`spectra.parquet`", columns_of(SpectrumRow))
        + columns_section('`load_results(table="replies")`', columns_of(ReplyRow))
        + columns_section('`load_results(table="stages")`', columns_of(StageRow))
        + columns_section('`load_results(table="pilots")`', columns_of(PilotRow))
        + columns_section(
            '`load_results(table="rollouts")`, which also has a column for each of several rewards',
            columns_of(RolloutRow),
        )
        + columns_section(
            '`load_results(table="history")`, which also has a column for each training metric', columns_of(StepRow)
        )
    )


PAGES = {"settings.md": settings_page, "columns.md": columns_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        Path(__file__).with_name(name).write_text(page(), encoding="utf-8")
