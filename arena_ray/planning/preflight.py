"""What the driver does before any work: tokenize the training rows, and say what is wrong with the inputs."""

from collections.abc import Callable
from importlib.util import find_spec

from arena_ray.errors import InputError
from arena_ray.models.chat import Chat, Renderer
from arena_ray.planning.arena import Arena
from arena_ray.planning.planner import Planner
from arena_ray.planning.trial import Trial
from arena_ray.tasks.overlap import overlap
from arena_ray.training.examples import length_limit, tokenize
from arena_ray.training.job import Job

LONGEST_CHECKED = 16


class Preflight:
    def __init__(self, planner: Planner, say: Callable[[str], None]) -> None:
        self._planner, self._say = planner, say
        self._renderers: dict[str, Renderer] = {}
        self._rows: dict[tuple[str, str], int] = {}

    def _renderer(self, chat: Chat) -> Renderer:
        if chat.key not in self._renderers:
            self._renderers[chat.key] = Renderer(chat)
        return self._renderers[chat.key]

    def check_arena(self, arena: Arena) -> None:
        sweep, renderer = self._planner.sweep, self._renderer(arena.model.chat)
        if sweep.engine == "vllm":
            _require("vllm", "engine: vllm")
        context = min(sweep.eval.max_length, arena.model.architecture.config.get("max_position_embeddings") or 2**30)
        for benchmark in arena.benchmarks:
            if benchmark.dropped:
                self._say(f"{benchmark.name}: dropped {benchmark.dropped} rows with an empty question or answer")
            by_length = sorted(benchmark.questions, key=lambda x: sum(len(message.content) for message in x.messages))
            for question in by_length[-LONGEST_CHECKED:]:
                if (tokens := len(renderer.prompt(question.messages, benchmark.bare_for_base))) >= context:
                    raise InputError(f"{question.origin}: its {tokens} tokens do not fit the context of {context}")

    def prepare(self, trial: Trial) -> None:
        job = trial.job
        while isinstance(job, Job) and not job.is_done():
            self._prepare(job, self._planner.arenas[trial.arena])
            job = job.start if isinstance(job.start, Job) else None

    def _prepare(self, job: Job, arena: Arena) -> None:
        settings = job.settings
        if job.method.whole_model and self._planner.sweep.resources.zero:
            _require("deepspeed", "resources.zero")
        if (arena.key, job.examples) not in self._rows:
            self._rows[arena.key, job.examples] = self._tokenize(job, arena)
        rows = self._rows[arena.key, job.examples]
        if rows < settings.batch_size:
            raise InputError(
                f"train.batch_size is {settings.batch_size}, and the training set has only {rows} usable rows"
            )
        if max(settings.eval_steps, default=0) >= (steps := settings.total_steps(rows)):
            raise InputError(f"train.eval_steps must lie before the last step, {steps}")

    def _tokenize(self, job: Job, arena: Arena) -> int:
        data, limit = self._planner.inputs.training_set(arena.domain, job.settings), length_limit(job.settings)
        if (table := job.store.read_table(job.examples, ["gold"])) is None:
            table = tokenize(data, self._renderer(job.chat), job.settings)
            job.store.write_table(job.examples, table)
        if not len(table):
            raise InputError(f"{data.name}: all {len(data.rows)} rows are longer than the limit of {limit} tokens")
        dropped = (
            f"dropped {len(data.rows) - len(table)} longer than {limit} tokens and {data.dropped} with an empty cell"
        )
        self._say(f"{data.name}: {len(table)} rows for {job.algorithm}; {dropped}")
        for name, rows in overlap(data, arena.benchmarks).items():
            self._say(f"warning: {len(rows)} training rows also occur in {name}, such as {rows[0]}")
        return len(table)


def _require(module: str, setting: str) -> None:
    if find_spec(module) is None:
        raise InputError(f"{setting} needs {module}, which is not installed: pip install '.[gpu]'")
