"""What the driver does before any work: check the questions and training rows, and put them in the store."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec

import pyarrow as pa

from arena_ray.errors import InputError
from arena_ray.models.chat import Chat, Renderer
from arena_ray.planning.inputs import Inputs
from arena_ray.planning.judges import check_judge
from arena_ray.planning.own_answers import check_own_answers
from arena_ray.planning.plan import Arena, Plan
from arena_ray.store.files import Store
from arena_ray.tasks.task import Benchmark, Example, TrainingSet
from arena_ray.training.examples import longest, tokenize
from arena_ray.training.job import Job
from arena_ray.work.graph import Graph, with_needs
from arena_ray.work.judge import Judge
from arena_ray.work.shard import save_questions, shards_of
from arena_ray.work.train import Training

MOST_TOO_LONG = 0.1
TURN_TOKENS = 64
"""What a template is assumed to add to a turn, at most."""


class Preflight:
    """`plan` runs the same checks, and writes nothing. Its sweep may run elsewhere, with other libraries."""

    def __init__(self, inputs: Inputs, store: Store, say: Callable[[str], None], is_dry: bool = False) -> None:
        self._inputs, self._sweep, self._store, self._say = inputs, inputs.config.sweep, store, say
        self._is_dry, self._renderers, self._arenas = is_dry, dict[str, Renderer](), set[str]()
        self._said: set[str] = set()
        self.rows: dict[tuple[str, str], int] = {}
        """How many can be trained on, by the arena's key and the name of the tokenized rows."""

    def prepare(self, plan: Plan, graph: Graph) -> None:
        for arena in plan.arenas:
            if arena.key not in self._arenas:
                self._arenas.add(arena.key)
                self._prepare_arena(arena)
            for piece in with_needs(training for trial in arena.trials for training in trial.trainings):
                if isinstance(piece, Training) and piece.name in graph.pending:
                    self._prepare_job(piece.job, arena)
            for training, *validations in (pilot.work for pilot in arena.pilots):
                if isinstance(training, Training) and any(piece.name in graph.pending for piece in validations):
                    self._prepare_job(training.job, arena)

    def _require(self, module: str, setting: str, extra: str = "gpu") -> None:
        if not self._is_dry and find_spec(module) is None:
            raise InputError(f"{setting} needs {module}, which is not installed: pip install '.[{extra}]'")

    def _say_once(self, notes: Sequence[str]) -> None:
        for note in notes:
            if note not in self._said:
                self._said.add(note)
                self._say(f"warning: {note}")

    def _renderer(self, chat: Chat) -> Renderer:
        if chat.key not in self._renderers:
            self._renderers[chat.key] = Renderer(chat)
        return self._renderers[chat.key]

    def _benchmarks(self, arena: Arena) -> list[Benchmark]:
        return [benchmark for group in self._inputs.benchmarks[arena.domain].values() for benchmark in group]

    def _prepare_arena(self, arena: Arena) -> None:
        sweep, base = self._sweep, self._inputs.bases[arena.model]
        if sweep.engine == "vllm":
            self._require("vllm", "engine: vllm")
        renderer, context = self._renderer(base.chat), min(sweep.eval.max_length, base.layout.context or 2**30)
        if arena.warning:
            self._say(f"warning: {arena.warning}")
        for benchmark in self._benchmarks(arena):
            if benchmark.dropped:
                self._say(f"{benchmark.name}: dropped {benchmark.dropped} rows with an empty question or answer")
            if benchmark.too_long:
                self._say(f"{benchmark.name}: dropped {benchmark.too_long} rows longer than {context} tokens")
            self._say_once(benchmark.notes)
            if benchmark.unused:
                self._say(f"{benchmark.name}: unused columns: {', '.join(benchmark.unused)}")
            for question in benchmark.questions:
                try:
                    if tokens := benchmark.posed(question).tokens_past(context, renderer):
                        raise InputError(f"its {tokens} tokens do not fit the context of {context}")
                except InputError as error:
                    raise InputError(f"{question.origin}: {error}") from error
            if isinstance(benchmark.grader, Judge):
                self._check_judge(benchmark.grader, benchmark.name, benchmark.questions)
            elif not benchmark.grader.of_release:  # whose faults are kept
                check_own_answers(benchmark, renderer)
            for shard, questions in () if self._is_dry else shards_of(benchmark, sweep.eval, base.chat):
                save_questions(self._store, shard.key, questions)
        for material in (x for (domain, *_), x in self._inputs.materials.items() if domain == arena.domain):
            chats = material.conversations.chats if material.is_read else ()
            if too_long := sum(bool(renderer.tokens_past(context - 1, chat)) for chat in chats):
                found = (
                    f"{too_long} of the {len(chats)} rows for an anchor or a repair do not fit the context of {context}"
                )
                if too_long == len(chats):
                    raise InputError(found)
                self._say(f"warning: {found}, and are left out")
            if not self._is_dry:
                material.conversations.save(self._store)
            if material.remark:
                self._say(f"warning: {material.remark}")

    def _check_judge(self, judge: Judge, name: str, questions: Sequence[Example]) -> None:
        if not self._is_dry:
            self._say(check_judge(judge, name, questions))

    def _prepare_job(self, job: Job, arena: Arena) -> None:
        settings = job.settings
        if job.method.zero_stage(self._sweep.resources.zero):
            self._require("deepspeed", "resources.zero")
        if settings.is_quantised:
            self._require("bitsandbytes", "train.quantize", extra="qlora")
        if settings.objective.source == "teacher":  # whose rows are still to be written
            return
        if (arena.key, job.examples) not in self.rows:
            self.rows[arena.key, job.examples] = self._tokenize(job, arena)
        rows = self.rows[arena.key, job.examples]
        if rows < settings.batch_size:
            raise InputError(
                f"train.batch_size is {settings.batch_size}, and the training set has only {rows} usable rows"
            )
        if max(settings.eval_steps, default=0) >= (steps := settings.total_steps(rows)):
            raise InputError(f"train.eval_steps must be less than the last step, {steps}")

    def _tokenize(self, job: Job, arena: Arena) -> int:
        data, limit = self._inputs.training_set(arena.domain, job.settings), job.settings.objective.row_tokens
        context = self._inputs.bases[arena.model].layout.context
        if isinstance(data.grader, Judge):
            self._check_judge(data.grader, data.name, data.rows)
        doubtful = _may_be_refused(data, min(limit, context or limit)) if self._is_dry else data
        too_long = max(0, len(doubtful.rows) - len(self._stored_tokens(job.examples, doubtful, job, context)))
        if job.validation:
            self._stored_tokens(job.validation, data.held_out(), job, context)
        may_lose_more = not data.is_users or self._sweep.protocol == "release"
        if too_long == len(data.rows) or (too_long > MOST_TOO_LONG * len(data.rows) and not may_lose_more):
            setting = "grpo.max_prompt_tokens" if job.settings.objective.is_rewarded else "train.max_length"
            remedy = "take a model with a longer context" if limit == context else f"raise {setting}"
            raise InputError(
                f"{data.name}: {too_long:,} of its {len(data.rows):,} rows are longer than {limit:,} tokens, "
                f"and at most a tenth may be dropped: shorten them, or {remedy}"
            )
        counts, examples = Counter(cause for cause, _ in data.dropped), dict(reversed(data.dropped))
        dropped = [f"{count} {cause} ({examples[cause]})" for cause, count in counts.items()]
        dropped += [f"{too_long} longer than {limit} tokens"] if too_long else []
        kept = f"{data.name}: {len(data.rows) - too_long} rows for {job.settings.algorithm}"
        self._say(f"{kept}; dropped {', '.join(dropped)}" if dropped else kept)
        self._say_once(data.notes)
        if data.unused:
            self._say(f"{data.name}: unused columns: {', '.join(data.unused)}")
        return len(data.rows) - too_long

    def _stored_tokens(self, name: str, data: TrainingSet, job: Job, context: int | None) -> pa.Table:
        """Stored ones may be another model's, with the same tokenizer and a longer context."""
        table = None if self._is_dry else self._store.read_table(name, ["tokens"])
        if table is None or (context and longest(table) >= context):
            table = tokenize(data, self._renderer(job.chat), job.settings, context)
            if not self._is_dry:
                self._store.write_table(name, table)
        return table


def _may_be_refused(data: TrainingSet, limit: int) -> TrainingSet:
    """`plan` tokenizes only the first rows, and any whose bytes could reach the limit."""
    sizes = (sum(len((turn.content + turn.details).encode()) + TURN_TOKENS for turn in x.messages) for x in data.rows)
    long = [row for place, (row, size) in enumerate(zip(data.rows, sizes, strict=True)) if place < 512 or size > limit]
    return replace(data, rows=tuple(long))
