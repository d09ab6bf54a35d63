"""`arena-ray doctor`."""

from collections.abc import Callable, Iterator, Sequence
from datetime import date
from importlib.util import find_spec
from pathlib import Path

from arena_ray.cluster.connection import connect
from arena_ray.cluster.hardware import hardware_at_hand
from arena_ray.config import grid
from arena_ray.config.loading import load_config
from arena_ray.doctor.checkup import ENGINE, SHARE_MODEL, STEP, Checkup
from arena_ray.doctor.finding import Finding, failed
from arena_ray.errors import InputError
from arena_ray.planning.finder import Finder
from arena_ray.planning.sizing import with_arithmetic
from arena_ray.report.terminal import Terminal
from arena_ray.store.files import Store
from arena_ray.versions import versions
from arena_ray.work.cost import Rates
from arena_ray.work.generator import Generator

HERE = "this machine"


def run(profile: str | None, overrides: Sequence[str], data_dir: Path | None, store: Store) -> bool:
    """Returns whether every check passed."""
    config = load_config({"name": "doctor", "methods": ["lora"]}, profile, overrides, data_dir, hardware_at_hand())
    config = with_arithmetic(config, store)
    sweep = config.sweep
    finder = Finder(config)
    models = []
    findings: list[Finding] = []
    train = grid.cells(sweep, grid.extremes)[0].train
    store.create()
    with Terminal() as terminal:

        def show(place: str, of_place: list[Finding]) -> None:
            findings.extend(of_place)
            terminal.say(
                "\n".join([place, *(f"  {'ok' if x.passed else 'FAILED':6} {x.check}: {x.text}" for x in of_place)])
            )

        log = store.local_folder() / "doctor.log"
        terminal.divert(log)
        terminal.say(f"profile {config.profile}: engine {sweep.engine}, in {store.uri}; the log is {log}")
        for name in dict.fromkeys(subject.model for subject in grid.subjects(sweep)):
            try:
                models.append(finder.source(name))
            except InputError as error:
                show(HERE, [failed(f"model {name}", error, SHARE_MODEL)])
        for place, of_place in _findings(Checkup(sweep, train, store, tuple(models), versions()), terminal.say):
            show(place, of_place)
        training, generation = ([x.flops for x in findings if x.check == check and x.flops] for check in (STEP, ENGINE))
        if training and generation and all(x.passed for x in findings if x.check == "driver"):
            origin = f"the slowest node's on a small random model, measured by `arena-ray doctor` on {date.today()}"
            Rates(min(training), min(generation), origin).save(store, config, train.dtype)
            terminal.say("`arena-ray plan` now uses these rates")
        failures = sum(not finding.passed for finding in findings)
        terminal.say(
            f"{failures} of {len(findings)} checks failed" if failures else f"all {len(findings)} checks passed"
        )
    return not failures


def _findings(checkup: Checkup, say: Callable[[str], None]) -> Iterator[tuple[str, list[Finding]]]:
    if find_spec("ray") is None:
        yield HERE, [*checkup.of_machine(works=True), *checkup.of_slot(Generator)]
        return
    with connect():
        from arena_ray.runners.checkups import check_cluster

        yield from check_cluster(checkup, say)
