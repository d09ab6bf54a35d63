"""What `plan` and `sweep` do before they read a sweep's inputs: find any earlier model, and have any teacher answer."""

from arena_ray.config.loading import Config
from arena_ray.errors import ArenaError
from arena_ray.events import Done, Event
from arena_ray.lab.continuing import continued
from arena_ray.planning.sizing import sized, with_arithmetic
from arena_ray.planning.taught import Lesson
from arena_ray.report.terminal import Terminal
from arena_ray.runners import choose_runner, started
from arena_ray.store.files import Store
from arena_ray.store.usage import claim, claimed
from arena_ray.work.graph import Graph


def for_a_plan(config: Config, store: Store) -> tuple[Config, list[str], bool]:
    """Returns the sweep, what there is to say of its teacher, and whether its data is complete. It writes nothing."""
    config = with_arithmetic(continued(config, store, writes=False), store)
    lesson = Lesson.of(config, downloads=False)
    if lesson is None:
        return sized(config, store), [], True
    if lacking := lesson.lacking(store):
        return config, [lesson.request(lacking)], False
    config, said = lesson.taught(store)
    return sized(config, store), [said], True


def for_a_sweep(config: Config, store: Store, terminal: Terminal, runner: str | None) -> Config:
    config = with_arithmetic(continued(config, store, writes=True), store)
    if lesson := Lesson.of(config):
        _have_answered(lesson, store, terminal, runner)
        config, said = lesson.taught(store)
        terminal.say(said)
    return sized(config, store)


def _have_answered(lesson: Lesson, store: Store, terminal: Terminal, runner: str | None) -> None:
    lacking = lesson.lacking(store)
    if not lacking:
        return
    sweep = lesson.config.sweep
    terminal.say(lesson.request(lacking))
    store.create()
    claim(store, sweep.name, [*claimed(store, sweep.name), lesson.teacher.key])
    terminal.divert(store.local_folder(f"sweeps/{sweep.name}") / "sweep.log")
    graph = Graph(store, lesson.teacher.work(lacking))
    pieces = len(graph.pending)

    def show(event: Event) -> None:
        if isinstance(event, Done) and graph.pending:
            terminal.say(f"the teacher is {100 - 100 * len(graph.pending) // pieces}% through")

    graph.listener = show
    where = choose_runner(runner, sweep.resources, lesson.config.hardware) if lesson.teacher.local else "local"
    with started(where, store, sweep.resources) as started_runner:
        started_runner.run(graph)
    if cause := next(filter(None, graph.outcomes.values()), None):
        raise ArenaError(cause)
