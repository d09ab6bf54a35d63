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

app = typer.Typer(
    help="Which method, setting and amount of an update gains the most on a task and forgets the least?",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Sweep = Annotated[str, Argument(metavar="SWEEP", help="A shipped sweep's name, or a YAML file.")]
Checkpoint = Annotated[str, Argument(help="One of ours, a peft adapter's folder, a model's folder or a Hub id.")]
Profile = Annotated[str | None, Option(help="cpu, gpu, paper or a YAML file. [default: ARENA_PROFILE, else cpu]")]
Sets = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a setting; may be repeated.")]
Storage = Annotated[str | None, Option(help="A folder or s3:// URI. [default: ARENA_STORAGE, else ./arena-results]")]
DataDir = Annotated[Path | None, Option(help="A folder of data and models to read before the Hub.")]
Base = Annotated[str | None, Option(help="The model that it was tuned from, if it does not say or has moved.")]
Out = Annotated[Path, Option(help="A folder to write.")]


def _config(sweep: str, profile: str | None, sets: list[str] | None, data_dir: Path | None) -> Any:
    from arena_ray.config.loading import load_config

    return load_config(sweep, profile, sets or (), data_dir)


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
    name: Sweep, profile: Profile = None, sets: Sets = None, storage: Storage = None, data_dir: DataDir = None
) -> None:
    """Run or resume a sweep."""
    from arena_ray.commands.sweep import run

    raise typer.Exit(0 if run(_config(name, profile, sets, data_dir), _store(storage)) else 1)


@app.command()
def plan(
    name: Sweep,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    profile: Profile = None,
    sets: Sets = None,
    storage: Storage = None,
    data_dir: DataDir = None,
) -> None:
    """Show what a sweep would run, what is stored, and the cost."""
    from arena_ray.commands.plan import run

    run(_config(name, profile, sets, data_dir), _store(storage), as_json)


@app.command()
def doctor(profile: Profile = None, sets: Sets = None, storage: Storage = None, data_dir: DataDir = None) -> None:
    """Check every node, and run a small random model through each path that the profile uses."""
    from arena_ray.commands.doctor import run

    raise typer.Exit(0 if run(profile, sets or (), data_dir, _store(storage)) else 1)


@app.command()
def report(
    name: Sweep, profile: Profile = None, sets: Sets = None, storage: Storage = None, data_dir: DataDir = None
) -> None:
    """Rebuild a sweep's tables, figures and MLflow view from the store."""
    from arena_ray.commands.report import run

    store = _store(storage)
    run(_stored_name(name, store, profile, sets, data_dir), store)


@app.command()
def status(name: Sweep, storage: Storage = None) -> None:
    """Show how far a sweep is, and its front so far."""
    from arena_ray.commands.status import run

    store = _store(storage)
    run(_stored_name(name, store, None, None, None) if Path(name).is_file() else name, store)


@app.command("list")
def list_sweeps(storage: Storage = None) -> None:
    """Show a store's sweeps, and the disk that each takes."""
    from arena_ray.commands import housekeeping

    housekeeping.list_sweeps(_store(storage))


@app.command()
def clean(
    name: Annotated[
        str | None, Argument(metavar="[SWEEP]", help="Delete this sweep, with the work that only it uses.")
    ] = None,
    yes: Annotated[bool, Option("--yes", help="Do not ask first.")] = False,
    storage: Storage = None,
) -> None:
    """Delete the work that no sweep uses. It shows what that is, and asks first."""
    from arena_ray.commands import housekeeping

    housekeeping.clean(_store(storage), name, yes)


@app.command()
def compare(
    a: Annotated[str, Argument(help="SWEEP, or a trial or point in it, such as 'quickstart:lora alpha=0.5'.")],
    b: Annotated[str, Argument(help="Another. 'SWEEP:base' is the base model.")],
    as_json: Annotated[bool, Option("--json", help="Print one JSON object, with every question that flipped.")] = False,
    storage: Storage = None,
) -> None:
    """Compare two points, trials or sweeps on the questions that they share."""
    from arena_ray.commands.compare import run

    run(a, b, _store(storage), as_json)


@app.command()
def ui(storage: Storage = None, port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 0) -> None:
    """Open MLflow on the store, on loopback."""
    from arena_ray.commands.ui import run

    run(_store(storage), port)


@app.command()
def fetch(
    name: Sweep,
    data_dir: Annotated[Path, Option(help="The folder to fill.")] = Path("arena-data"),
    profile: Profile = None,
    sets: Sets = None,
) -> None:
    """Download a sweep's models and data, for nodes without a network."""
    from arena_ray.commands.fetch import run

    data_dir.mkdir(parents=True, exist_ok=True)
    run(_config(name, profile, sets, data_dir))


Targets = Annotated[
    list[str] | None,
    Option(help="A benchmark, file or {path: ..., columns: ...} that it was tuned for; may be repeated."),
]
Generals = Annotated[list[str] | None, Option(help="One that it should not forget. [default: ifeval,nq_open,bbh]")]
MaxDrop = Annotated[float, Option(min=0, help="Points of general score that may be lost to the base.")]
RaceDtype = Annotated[
    str | None, Option(help="To score and write: float32, bfloat16 or float16. [default: engine_dtype]")
]
RaceProfile = Annotated[str | None, Option(help="For its engine and resources. [default: a GPU if there is one]")]


@app.command()
def rewind(
    checkpoint: Checkpoint,
    out: Out,
    target: Targets = None,
    general: Generals = None,
    max_drop: MaxDrop = 1.0,
    dtype: RaceDtype = None,
    base: Base = None,
    profile: RaceProfile = None,
    sets: Sets = None,
    storage: Storage = None,
    data_dir: DataDir = None,
) -> None:
    """Trace a checkpoint's trade-off, and export its best point."""
    from arena_ray.commands.rewind import describe, run

    config = describe(checkpoint, base, target or [], general or [], max_drop, profile, sets or [], data_dir)
    run(config, _store(storage), out, dtype)


@app.command()
def repair(
    checkpoint: Checkpoint,
    out: Out,
    target: Targets = None,
    prompts: Annotated[
        str | None, Option(help="A file of the task's prompts; no answers are needed. [default: from the target]")
    ] = None,
    general: Generals = None,
    max_drop: MaxDrop = 1.0,
    steps: Annotated[int | None, Option(min=1, help="How many steps the repair trains for. [default: 96]")] = None,
    lr: Annotated[
        float | None, Option(help="The learning rate. [default: a quarter of the checkpoint's, else by its method]")
    ] = None,
    weight: Annotated[
        float | None, Option(min=0, help="How much the base counts against the tuned model. [default: 0.2]")
    ] = None,
    dtype: RaceDtype = None,
    base: Base = None,
    profile: RaceProfile = None,
    sets: Sets = None,
    storage: Storage = None,
    data_dir: DataDir = None,
) -> None:
    """Train a checkpoint back towards its base on all but its task. Export that, or a rewound point that beats it."""
    from arena_ray.commands.rewind import describe, repair_settings, run

    settings = repair_settings(prompts, steps, lr, weight)
    config = describe(checkpoint, base, target or [], general or [], max_drop, profile, sets or [], data_dir, settings)
    run(config, _store(storage), out, dtype)


@app.command()
def export(
    checkpoint: Checkpoint,
    out: Out,
    alpha: Annotated[float | None, Option(help="0 is the base and 1 the tuned model. [default: 1]")] = None,
    variant: Annotated[str, Option(help="interpolate, safe_rho, min_rho, block_drop or layer_drop.")] = "interpolate",
    sets: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="An option of the variant.")] = None,
    adapter: Annotated[bool, Option("--adapter", help="Write a stock peft adapter.")] = False,
    dtype: Annotated[str | None, Option(help="To write: float32, bfloat16 or float16. [default: the base's]")] = None,
    base: Base = None,
    data_dir: DataDir = None,
) -> None:
    """Write one point of a checkpoint as a plain Hugging Face model."""
    from arena_ray.commands.export import run

    options = (sets or []) + ([] if alpha is None else [f"alpha={alpha}"])
    run(checkpoint, base, data_dir, variant, options, out, dtype, adapter)


@app.command()
def analyze(
    checkpoints: Annotated[list[str], Argument(metavar="CHECKPOINT...")],
    out: Out,
    layers: Annotated[str | None, Option(help="Such as 0,14,27. [default: all]")] = None,
    modules: Annotated[str | None, Option(help="Such as q_proj,down_proj. [default: all]")] = None,
    gpu: Annotated[bool, Option("--gpu", help="Give each task a GPU.")] = False,
    base: Base = None,
    storage: Storage = None,
    data_dir: DataDir = None,
) -> None:
    """Take the spectra of checkpoints' updates, and draw them."""
    from arena_ray.commands.analyze import run

    run(checkpoints, base, data_dir, layers, modules, gpu, _store(storage), out)


@app.command()
def score(
    grader: Annotated[
        str, Argument(help="math, choice, label, exact, json, tool_call, nq, bbh, ifeval or module:function.")
    ],
    file: Annotated[Path, Argument(help="Rows with `response` and the grader's gold fields.")],
    out: Annotated[Path | None, Option(help="Write a JSON line for each row.")] = None,
    protocol: Annotated[str, Option(help="arena for our rules, or release for those of the paper's code.")] = "arena",
) -> None:
    """Grade saved responses."""
    from arena_ray.commands.score import run

    print(json.dumps(run(grader, file, out, protocol)))


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0 when done, 1 when some work failed, 2 on bad input and 130 when interrupted."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        app(arguments, prog_name="arena-ray")
    except (ArenaError, OSError) as error:
        print(f"error: {printable(error)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
