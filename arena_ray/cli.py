"""The command line. A command imports its work when it runs, so that `--help` is quick."""

import json
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from arena_ray.errors import ArenaError, InputError, printable
from arena_ray.models.allocator import collecting_seldom, keep_freed_memory

app = typer.Typer(
    help="Which method, setting and amount of an update gains the most on a task and forgets the least?",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Sweep = Annotated[
    str, Argument(metavar="SWEEP", help="A data file, a YAML file, or the name of a built-in sweep such as quickstart.")
]
Checkpoint = Annotated[
    str, Argument(help="A checkpoint from a sweep, a peft adapter's folder, a model's folder or a Hub id.")
]
Profile = Annotated[
    str | None,
    Option(help="cpu, gpu, paper or a YAML file of defaults. [default: ARENA_PROFILE, else gpu if there is one]"),
]
Sets = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting, as in eval.limit=48. Repeatable.")
]
Storage = Annotated[
    str | None,
    Option(help="Where results are kept: a folder or an s3:// URI. [default: ARENA_STORAGE, else ./arena-results]"),
]
DataDir = Annotated[Path | None, Option(help="A folder in which to look for data and models before the Hub.")]
Base = Annotated[
    str | None,
    Option(help="The model that was fine-tuned. Give it if the checkpoint does not name it, or if it has moved."),
]
Runner = Annotated[
    str | None,
    Option(help="local or ray. [default: local, unless there is a cluster, several GPUs or several workers]"),
]
Model = Annotated[str | None, Option(help="The base model: a folder or a Hub id. [default: the profile's]")]
TimeBudget = Annotated[str | None, Option(help="How long the sweep may take, such as 30m or 2h.")]
Methods = Annotated[
    str | None,
    Option(help="Methods that compete, such as lora,oft,dora. Each gets its own rates, and the best is trained whole."),
]
Instruction = Annotated[
    str | None,
    Option(help="A system prompt that marks the task's prompts. Without it, the model answers as the base does."),
]
Rewards = Annotated[
    list[str] | None,
    Option(
        metavar="FILE.py:NAME",
        help="Train by GRPO on this reward function, written for us, TRL or verl. Repeat it to add several up.",
    ),
]
Environment = Annotated[
    str | None,
    Option(metavar="FILE.py:CLASS", help="Train by GRPO on episodes with this class's tools, as TRL takes it."),
]
After = Annotated[
    str | None, Option(metavar="SWEEP|FOLDER", help="Go on from this sweep's model or this export, and keep its tasks.")
]
AfterData = Annotated[
    list[str] | None,
    Option(metavar="FILE", help="For an export: a file of a task that it has learnt. Prompts are enough."),
]
Teacher = Annotated[
    str | None,
    Option(metavar="MODEL", help="Have this model write the answers. For an endpoint, also set teacher.url."),
]
Algorithm = Annotated[str | None, Option(help="sft or grpo. [default: sft, or with a reward or an environment grpo]")]
Out = Annotated[Path, Option(help="The folder to write to.")]


def _config(sweep: str, profile: str | None, sets: list[str] | None, data_dir: Path | None) -> Any:
    from arena_ray.cluster.hardware import hardware_at_hand
    from arena_ray.config.loading import load_config

    return load_config(sweep, profile, sets or (), data_dir, hardware_at_hand())


def _with_flags(
    sets: list[str] | None, method: str | None, of_grpo: dict[str, Any], settings: dict[str, Any]
) -> list[str]:
    """Returns the flags as `--set` would give them, followed by the `--set`s themselves."""
    from arena_ray.config.loading import method_entries

    if method:
        settings |= {"methods": method_entries(method.replace(",", " ").split()), "halving": True}
    for name in (name for name, value in of_grpo.items() if value):
        if settings["algorithm"] not in (None, "grpo"):
            raise InputError(f"--{name} is for GRPO, and --algorithm is {settings['algorithm']}")
        settings |= {"algorithm": "grpo", f"grpo.{name}": of_grpo[name]}
    return [*(f"{key}={json.dumps(value)}" for key, value in settings.items() if value), *(sets or ())]


def _store(storage: str | None) -> Any:
    from arena_ray.commands.storage import open_store

    return open_store(storage)


def _stored_name(name: str, store: Any, profile: str | None, sets: list[str] | None, data_dir: Path | None) -> str:
    """A sweep's file says what it is called."""
    is_stored = name in store.names("sweeps") and not sets
    return name if is_stored else _config(name, profile, sets, data_dir).sweep.name


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"arena-ray {version('arena-ray')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, Option("--version", help="Print the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


@app.command()
def sweep(
    name: Sweep,
    out: Annotated[Path | None, Option(help="Export the recommended model to this folder.")] = None,
    model: Model = None,
    method: Methods = None,
    budget: TimeBudget = None,
    instruction: Instruction = None,
    reward: Rewards = None,
    environment: Environment = None,
    algorithm: Algorithm = None,
    after: After = None,
    after_data: AfterData = None,
    teacher: Teacher = None,
    profile: Profile = None,
    sets: Sets = None,
    storage: Storage = None,
    data_dir: DataDir = None,
    runner: Runner = None,
) -> None:
    """Train and score a sweep, and recommend a model.

    Given only a data file, it chooses every setting. Running it again resumes it.
    """
    from arena_ray.commands.sweep import run

    settings: dict[str, Any] = {"model": model, "budget": budget, "instruction": instruction, "algorithm": algorithm}
    settings |= {"after": after, "after.data": after_data, "teacher": teacher}
    flags = _with_flags(sets, method, {"reward": reward, "environment": environment}, settings)
    config = _config(name, profile, flags, data_dir)
    raise typer.Exit(0 if run(config, _store(storage), runner, out) else 1)


@app.command()
def plan(
    name: Sweep,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    model: Model = None,
    method: Methods = None,
    budget: TimeBudget = None,
    instruction: Instruction = None,
    reward: Rewards = None,
    environment: Environment = None,
    algorithm: Algorithm = None,
    after: After = None,
    after_data: AfterData = None,
    teacher: Teacher = None,
    profile: Profile = None,
    sets: Sets = None,
    storage: Storage = None,
    data_dir: DataDir = None,
) -> None:
    """Show what a sweep would run and cost, without running it."""
    from arena_ray.commands.plan import run

    settings: dict[str, Any] = {"model": model, "budget": budget, "instruction": instruction, "algorithm": algorithm}
    settings |= {"after": after, "after.data": after_data, "teacher": teacher}
    flags = _with_flags(sets, method, {"reward": reward, "environment": environment}, settings)
    run(_config(name, profile, flags, data_dir), _store(storage), as_json)


@app.command()
def doctor(profile: Profile = None, sets: Sets = None, storage: Storage = None, data_dir: DataDir = None) -> None:
    """Check that this machine or cluster can run a sweep.

    It checks every node, then trains and scores a small random model.
    """
    from arena_ray.commands.doctor import run

    raise typer.Exit(0 if run(profile, sets or (), data_dir, _store(storage)) else 1)


@app.command()
def report(
    name: Sweep, profile: Profile = None, sets: Sets = None, storage: Storage = None, data_dir: DataDir = None
) -> None:
    """Rebuild a sweep's tables, figures and MLflow runs."""
    from arena_ray.commands.report import run

    store = _store(storage)
    run(_stored_name(name, store, profile, sets, data_dir), store)


@app.command()
def status(name: Sweep, storage: Storage = None) -> None:
    """Show a sweep's progress, and its Pareto front so far."""
    from arena_ray.commands.status import run

    store = _store(storage)
    run(_stored_name(name, store, None, None, None) if Path(name).is_file() else name, store)


@app.command("list")
def list_sweeps(storage: Storage = None) -> None:
    """List the stored sweeps, with their disk space."""
    from arena_ray.commands import housekeeping

    housekeeping.list_sweeps(_store(storage))


@app.command()
def clean(
    name: Annotated[
        str | None, Argument(metavar="[SWEEP]", help="Delete this sweep, and the files that no other sweep uses.")
    ] = None,
    yes: Annotated[bool, Option("--yes", help="Do not ask first.")] = False,
    storage: Storage = None,
) -> None:
    """Delete stored files that no sweep uses.

    It lists them and asks first.
    """
    from arena_ray.commands import housekeeping

    housekeeping.clean(_store(storage), name, yes)


@app.command()
def compare(
    a: Annotated[str, Argument(help="SWEEP, or a trial or point in it, such as 'quickstart:lora alpha=0.5'.")],
    b: Annotated[str, Argument(help="What to compare it with. 'SWEEP:base' is the base model.")],
    as_json: Annotated[
        bool, Option("--json", help="Print one JSON object, with each question on which they differ.")
    ] = False,
    storage: Storage = None,
) -> None:
    """Compare two results on the same questions."""
    from arena_ray.commands.compare import run

    run(a, b, _store(storage), as_json)


@app.command()
def ui(
    storage: Storage = None, port: Annotated[int, Option(min=0, max=65535, help="0 picks a free port.")] = 0
) -> None:
    """Serve the results in MLflow, to this machine only."""
    from arena_ray.commands.ui import run

    run(_store(storage), port)


@app.command()
def fetch(
    name: Sweep,
    data_dir: Annotated[Path, Option(help="The folder to fill.")] = Path("arena-data"),
    profile: Profile = None,
    sets: Sets = None,
) -> None:
    """Download a sweep's models and data for offline use."""
    from arena_ray.commands.fetch import run

    data_dir.mkdir(parents=True, exist_ok=True)
    run(_config(name, profile, sets, data_dir))


Targets = Annotated[
    list[str] | None,
    Option(help="The task that it was tuned for: a benchmark, a file or {path: ..., columns: ...}. Repeatable."),
]
Generals = Annotated[
    list[str] | None,
    Option(help="A benchmark or file that it should not forget. Repeatable. [default: the profile's]"),
]
MaxDrop = Annotated[float, Option(min=0, help="How many points the general score may fall below the base model's.")]
RaceDtype = Annotated[
    str | None,
    Option(help="The precision to score and export in: float32, bfloat16 or float16. [default: engine_dtype]"),
]


@app.command()
def rewind(
    checkpoint: Checkpoint,
    out: Out,
    target: Targets = None,
    general: Generals = None,
    max_drop: MaxDrop = 5.0,
    dtype: RaceDtype = None,
    base: Base = None,
    profile: Profile = None,
    sets: Sets = None,
    storage: Storage = None,
    data_dir: DataDir = None,
    runner: Runner = None,
) -> None:
    """Find and export the best strength for a checkpoint.

    It scores weaker versions of the fine-tune on its task and on general benchmarks. Nothing is trained.
    """
    from arena_ray.commands.rewind import describe, run

    config = describe(checkpoint, base, target or [], general or [], max_drop, profile, sets or [], data_dir)
    run(config, _store(storage), out, dtype, runner)


@app.command()
def repair(
    checkpoint: Checkpoint,
    out: Out,
    target: Targets = None,
    prompts: Annotated[
        str | None, Option(help="A file of the task's prompts; no answers are needed. [default: from the target]")
    ] = None,
    general: Generals = None,
    max_drop: MaxDrop = 5.0,
    steps: Annotated[int | None, Option(min=1, help="How many steps the repair trains for. [default: 96]")] = None,
    lr: Annotated[
        float | None,
        Option(help="The learning rate. [default: a quarter of the checkpoint's, or its method's default]"),
    ] = None,
    weight: Annotated[
        float | None, Option(min=0, help="How hard to pull towards the base model. More forgets less. [default: 0.2]")
    ] = None,
    dtype: RaceDtype = None,
    base: Base = None,
    profile: Profile = None,
    sets: Sets = None,
    storage: Storage = None,
    data_dir: DataDir = None,
    runner: Runner = None,
) -> None:
    """Train a checkpoint to undo its forgetting, and export it.

    It learns to answer like itself on its task, and like the base model on everything else. If a weaker version of
    the checkpoint scores better, that is exported instead.
    """
    from arena_ray.commands.rewind import describe, repair_settings, run

    settings = repair_settings(prompts, steps, lr, weight)
    config = describe(checkpoint, base, target or [], general or [], max_drop, profile, sets or [], data_dir, settings)
    run(config, _store(storage), out, dtype, runner)


@app.command()
def check(
    checkpoint: Checkpoint,
    target: Targets = None,
    general: Generals = None,
    max_drop: Annotated[
        float | None, Option(min=0, help="Also fail if the general score falls by more points than this.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    base: Base = None,
    profile: Profile = None,
    sets: Sets = None,
    storage: Storage = None,
    data_dir: DataDir = None,
    runner: Runner = None,
) -> None:
    """Score a checkpoint as it is, and fail if it forgot too much.

    It exits with 1 if the model is task-only or past --max-drop.
    """
    from arena_ray.commands.check import run
    from arena_ray.commands.rewind import describe

    config = describe(checkpoint, base, target or [], general or [], None, profile, sets or [], data_dir)
    outcome = run(config, _store(storage), max_drop, runner, is_quiet=as_json)
    if as_json:
        print(json.dumps(outcome))
    raise typer.Exit(0 if outcome["passed"] else 1)


@app.command()
def export(
    name: Annotated[
        str,
        Argument(help="A sweep, for its recommended point; a point, as in 'tickets:lora alpha=0.5'; or a checkpoint."),
    ],
    out: Out,
    alpha: Annotated[
        float | None, Option(help="For a checkpoint: the share of the update to keep. [default: 1]")
    ] = None,
    variant: Annotated[
        str, Option(help="For a checkpoint: interpolate, safe_rho, min_rho, block_drop or layer_drop.")
    ] = "interpolate",
    sets: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="An option of the variant.")] = None,
    adapter: Annotated[bool, Option("--adapter", help="Write a peft adapter, not a whole model.")] = False,
    dtype: Annotated[
        str | None, Option(help="float32, bfloat16 or float16. [default: as it was scored, else the base's]")
    ] = None,
    format: Annotated[str, Option(help="safetensors, or gguf for llama.cpp and Ollama.")] = "safetensors",
    quantize: Annotated[
        str | None, Option(help="For gguf: Q8_0, Q6_K, Q5_K_M, Q4_K_M or Q4_0. [default: Q8_0]")
    ] = None,
    register: Annotated[
        str | None, Option(metavar="NAME", help="Add it to MLflow's model registry under this name.")
    ] = None,
    base: Base = None,
    storage: Storage = None,
    data_dir: DataDir = None,
) -> None:
    """Write a model that behaves as it was scored."""
    from arena_ray.commands.export import Export
    from arena_ray.config.parsing import parse

    assignments = list(sets or [])
    if alpha is not None:
        assignments.append(f"alpha={alpha}")
    pairs = (assignment.partition("=") for assignment in assignments)
    options = {key: parse(value, f"--set {key}") for key, _, value in pairs}
    how = base, data_dir, dtype, adapter, format, quantize, register
    Export(out, _store(storage), lambda text: print(printable(text)), *how).named(name, variant, options)


@app.command()
def predict(
    model: Annotated[Path, Argument(help="An exported model or adapter.")],
    file: Annotated[Path, Argument(help="A file of new rows, with the columns that asked in training.")],
    out: Annotated[Path, Option(help="The file to write: .csv, .tsv or .jsonl.")],
    column: Annotated[str | None, Option(help="The column of prompts. [default: as in training]")] = None,
    base: Base = None,
) -> None:
    """Apply an exported model to a file.

    For labels it always gives a valid one, with its probability.
    """
    from arena_ray.commands.predict import run

    run(model, file, out, column, base, lambda text: print(printable(text)))


@app.command()
def analyze(
    checkpoints: Annotated[list[str], Argument(metavar="CHECKPOINT...")],
    out: Out,
    layers: Annotated[str | None, Option(help="Which layers, such as 0,14,27. [default: all]")] = None,
    modules: Annotated[str | None, Option(help="Which modules, such as q_proj,down_proj. [default: all]")] = None,
    gpu: Annotated[bool, Option("--gpu", help="Give each task a GPU.")] = False,
    base: Base = None,
    storage: Storage = None,
    data_dir: DataDir = None,
) -> None:
    """Plot how checkpoints changed the base model's weights.

    Each update is measured along the singular vectors of the weight that it changed.
    """
    from arena_ray.commands.analyze import run

    run(checkpoints, base, data_dir, layers, modules, gpu, _store(storage), out)


@app.command()
def score(
    grader: Annotated[
        str, Argument(help="A built-in grader, such as math, choice, label, chrf or judge, or module:function.")
    ],
    file: Annotated[Path, Argument(help="A file whose rows each have a `response` and the right answer.")],
    out: Annotated[Path | None, Option(help="Write a JSON line for each row.")] = None,
    protocol: Annotated[
        str, Option(help="Whose grading rules: arena for ours, or release for the paper's code.")
    ] = "arena",
    judge: Annotated[str | None, Option(help="For the grader judge: its model, here or at --judge-url.")] = None,
    judge_url: Annotated[str | None, Option(help="An OpenAI-compatible endpoint.")] = None,
    judge_key_variable: Annotated[
        str | None, Option(help="The environment variable that holds the key of --judge-url.")
    ] = None,
    rubric: Annotated[str | None, Option(help="When a reply passes, in plain words.")] = None,
    storage: Storage = None,
) -> None:
    """Grade saved responses.

    If the file has a column `verdict`, it also gives the agreement with that.
    """
    from arena_ray.commands.score import run

    settings = {"model": judge, "url": judge_url, "key_variable": judge_key_variable, "rubric": rubric}
    print(json.dumps(run(grader, file, out, protocol, settings, _store(storage))))


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0 when done, 1 when some work failed, 2 on bad input and 130 when interrupted."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    keep_freed_memory()
    try:
        with collecting_seldom():
            app(arguments, prog_name="arena-ray")
    except (ArenaError, OSError) as error:
        print(f"error: {printable(error)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)


if __name__ == "__main__":
    main()
