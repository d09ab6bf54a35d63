"""What the driver does before any work: check the questions and training rows, and put them in the store."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import pyarrow as pa

from arena_ray.errors import InputError
from arena_ray.models.chat import Chat, Renderer
from arena_ray.planning.inputs import Inputs
from arena_ray.planning.judges import check_judge
from arena_ray.planning.own_answers import check_own_answers
from arena_ray.planning.plan import Arena, Plan
from arena_ray.planning.rewards import check_rewards
from arena_ray.store.files import Store
from arena_ray.tasks.graders import Grader
from arena_ray.tasks.task import Benchmark, Example, TrainingSet
from arena_ray.training.examples import Examples, longest, tokenize
from arena_ray.training.run import Run
from arena_ray.work.graph import Graph
from arena_ray.work.judge import Judge
from arena_ray.work.shard import save_questions, shards_of
from arena_ray.work.train import Training
from arena_ray.work.validate import Validation
from arena_ray.work.work import Work

MOST_TOO_LONG = 0.1
TURN_TOKENS = 64
"""What a template is assumed to add to a turn, at most."""


class Preflight:
    """`plan` runs the same checks, and writes nothing. Its sweep may run elsewhere, with other libraries."""

    def __init__(
        self, inputs: Inputs, store: Store, say: Callable[[str], None], perform: Callable[[Work[Any]], None] | None
    ) -> None:
        """`perform` has a runner do a piece of work that a check needs. `plan` has none, and leaves such checks out."""
        self._inputs = inputs
        self._sweep = inputs.config.sweep
        self._store = store
        self._say = say
        self._perform = perform
        self._is_dry = perform is None
        self._renderers: dict[str, Renderer] = {}
        self._arenas: set[str] = set()
        self._said: set[str] = set()
        self._rows: dict[tuple[str, Examples], int] = {}
        """How many can be trained on, by the base's digest and the training set."""

    def follow(self, inputs: Inputs) -> None:
        """Takes the same inputs with other questions, which are then prepared anew."""
        if any(inputs.benchmarks[domain] != by_role for domain, by_role in self._inputs.benchmarks.items()):
            self._arenas.clear()
        self._inputs = inputs

    def prepare(self, plan: Plan, graph: Graph) -> None:
        """Checks and stores what the graph's pending work reads. Each thing is done once."""
        for arena in plan.arenas:
            if arena.key not in self._arenas:
                self._arenas.add(arena.key)
                self._prepare_arena(arena)
        for piece in graph.pending.values():
            if isinstance(piece, Training):
                self._prepare_run(piece.trained)
            elif isinstance(piece, Validation):  # whose pilot may be stored without its held-out rows
                for run in piece.runs:
                    self._prepare_run(run)

    def steps_of(self, run: Run) -> int:
        """Returns a run's steps, allowing for the rows that were found to be too long."""
        examples = run.objective[0].examples
        rows = self._rows.get((run.base_digest, examples)) if examples else None
        return run.settings.total_steps(rows) if rows else run.steps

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
        renderer = self._renderer(base.chat)
        context = min(sweep.eval.max_length, base.layout.context or 2**30)
        if arena.warning:
            self._say(f"warning: {arena.warning}")
        for benchmark in self._benchmarks(arena):
            if benchmark.dropped:
                self._say(f"{benchmark.name}: dropped {benchmark.dropped} rows with an empty question or answer")
            if benchmark.too_long:
                self._say(f"{benchmark.name}: dropped {benchmark.too_long} rows longer than {context} tokens")
            if benchmark.learnt_before:
                self._say(f"{benchmark.name}: dropped {benchmark.learnt_before} rows that an earlier stage trained on")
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
            if not self._is_dry:
                for shard, questions in shards_of(benchmark, sweep.eval, base.chat):
                    save_questions(self._store, shard.key, questions)
        if not self._is_dry and any(benchmark.rivals for benchmark in arena.benchmarks):
            self._inputs.exchanges[arena.domain].save(self._store)
        if not self._is_dry:
            for rows in self._inputs.rows_to_keep(arena.domain):
                rows.save(self._store)
        for material in (x for (domain, *_), x in self._inputs.materials.items() if domain == arena.domain):
            chats = material.conversations.chats if material.is_read else ()
            if too_long := sum(bool(renderer.tokens_past(context - 1, chat)) for chat in chats):
                problem = (
                    f"{too_long} of the {len(chats)} rows for an anchor or a repair do not fit the context of {context}"
                )
                if too_long == len(chats):
                    raise InputError(problem)
                self._say(f"warning: {problem}, and are left out")
            if not self._is_dry:
                material.conversations.save(self._store)
            if material.remark:
                self._say(f"warning: {material.remark}")

    def _check_judge(self, judge: Judge, name: str, questions: Sequence[Example]) -> None:
        if self._perform:
            self._say(check_judge(judge, name, questions, self._perform))

    def _check_rewards(self, grader: Grader, row: Example) -> None:
        if grader.key not in self._said:
            self._said.add(grader.key)
            for line in check_rewards(grader, row):
                self._say(line)

    def _prepare_run(self, run: Run) -> None:
        settings, examples = run.settings, run.objective[0].examples
        if run.method.zero_stage(self._sweep.resources.zero):
            self._require("deepspeed", "resources.zero")
        if settings.is_quantised:
            self._require("bitsandbytes", "train.quantize", extra="qlora")
        if examples is None:  # a teacher is still to write its rows
            return
        if (run.base_digest, examples) not in self._rows:
            self._rows[run.base_digest, examples] = self._tokenize(run, examples)
        rows = self._rows[run.base_digest, examples]
        if run.held_out and (run.base_digest, run.held_out) not in self._rows:
            table = self._stored_tokens(run, run.held_out, self._data(run.held_out))
            self._rows[run.base_digest, run.held_out] = len(table)
        if rows < settings.batch_size and not self._may_take_all_rows(run):
            raise InputError(
                f"train.batch_size is {settings.batch_size}, and the training set has only {rows} usable rows"
            )
        if max(settings.eval_steps, default=0) >= self.steps_of(run):
            raise InputError(f"train.eval_steps must be less than the last step, {self.steps_of(run)}")

    def _may_take_all_rows(self, run: Run) -> bool:
        """A small file is not refused for the sake of a batch size that the user never chose."""
        return bool(run.settings.steps) and run.settings.batch_size == self._inputs.config.usual_batch_size

    def _data(self, examples: Examples) -> TrainingSet:
        whole = self._inputs.training_sets.values()
        every = [*whole, *(data.held_out() for data in whole)]
        return next(data for data in every if data.digest == examples.digest)

    def _context(self, run: Run) -> int | None:
        return next(base.layout.context for base in self._inputs.bases.values() if base.start == run.base)

    def _tokenize(self, run: Run, examples: Examples) -> int:
        """Returns how many rows are left to train on."""
        data = self._data(examples)
        limit = examples.limit
        context = self._context(run)
        if isinstance(data.grader, Judge):
            self._check_judge(data.grader, data.name, data.rows)
        if data.grader and data.grader.kind.needs_whole_row:
            self._check_rewards(data.grader, data.rows[0])
        doubtful = _may_be_refused(data, min(limit, context or limit)) if self._is_dry else data
        too_long = max(0, len(doubtful.rows) - len(self._stored_tokens(run, examples, doubtful)))
        may_lose_more = not data.is_users or self._sweep.protocol == "release"
        if too_long == len(data.rows) or (too_long > MOST_TOO_LONG * len(data.rows) and not may_lose_more):
            setting = run.settings.row_limit_name
            remedy = "take a model with a longer context" if limit == context else f"raise {setting}"
            raise InputError(
                f"{data.name}: {too_long:,} of its {len(data.rows):,} rows are longer than {limit:,} tokens, "
                f"and at most a tenth may be dropped: shorten them, or {remedy}"
            )
        counts = Counter(cause for cause, _ in data.dropped)
        samples = dict(reversed(data.dropped))
        dropped = [f"{count} {cause} ({samples[cause]})" for cause, count in counts.items()]
        if too_long:
            dropped.append(f"{too_long} longer than {limit} tokens")
        kept = f"{data.name}: {len(data.rows) - too_long} rows for {run.settings.algorithm}"
        if data.repeated:
            kept += f", of which {data.repeated} repeat the rare labels"
        self._say(f"{kept}; dropped {', '.join(dropped)}" if dropped else kept)
        self._say_once(data.notes)
        if data.unused:
            self._say(f"{data.name}: unused columns: {', '.join(data.unused)}")
        return len(data.rows) - too_long

    def _stored_tokens(self, run: Run, examples: Examples, data: TrainingSet) -> pa.Table:
        """Stored ones may be another model's, with the same tokenizer and a longer context."""
        context = self._context(run)
        table = None if self._is_dry else self._store.read_table(examples.name, ["tokens"])
        if table is None or (context and longest(table) >= context):
            table = tokenize(data, self._renderer(run.chat), run.settings, context)
            if not self._is_dry:
                self._store.write_table(examples.name, table)
        return table


def _may_be_refused(data: TrainingSet, limit: int) -> TrainingSet:
    """`plan` tokenizes only the first rows, and any whose bytes could reach the limit."""
    sizes = (sum(len((turn.content + turn.details).encode()) + TURN_TOKENS for turn in x.messages) for x in data.rows)
    long = [row for place, (row, size) in enumerate(zip(data.rows, sizes, strict=True)) if place < 512 or size > limit]
    return replace(data, rows=tuple(long))
