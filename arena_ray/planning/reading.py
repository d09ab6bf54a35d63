"""What a sweep understood of its data, in words: rows, graders, unused fields, and text as the model will see it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from arena_ray.models.chat import Chat, Renderer
from arena_ray.models.questions import Question, question_of
from arena_ray.models.thinking import CLOSE, split_thinking
from arena_ray.planning.inputs import Inputs
from arena_ray.tasks.overlap import overlap
from arena_ray.tasks.task import Benchmark, TrainingSet


@dataclass(frozen=True)
class Reading:
    domain: str
    name: str
    role: str
    """`sft` or `grpo` for a training set, and `target`, `general` or `behaviour` for a benchmark."""
    rows: int
    dropped: int
    grader: str | None
    unused: tuple[str, ...]
    example: str | None = None
    """Its first row as the model will see it, with the supervised tokens between `MARKS`."""


def readings(inputs: Inputs, renderer: Renderer | None) -> Iterator[Reading]:
    def shown(question: Question) -> str | None:
        return question.shown(renderer) if renderer else None

    for domain, by_role in inputs.benchmarks.items():
        for algorithm, data in {
            use: x for (place, use, _), x in inputs.training_sets.items() if place == domain
        }.items():
            grader, first = (
                data.grader.name if data.grader else None,
                question_of(data.rows[0].messages, not data.grader),
            )
            yield Reading(domain, data.name, algorithm, len(data.rows), data.dropped, grader, data.unused, shown(first))
        for role, group in by_role.items():
            for x in group:
                example = shown(x.posed(x.questions[0]))
                yield Reading(domain, x.name, role, len(x.questions), x.dropped, x.grader.name, x.unused, example)


def warnings_about(data: TrainingSet, benchmarks: Iterable[Benchmark], chat: Chat) -> Iterator[str]:
    if data.odd:
        yield f"{len(data.odd)} training rows are dropped, as their answer cannot be read, such as {data.odd[0]}"
    for name, rows in overlap(data, benchmarks).items():
        yield f"{len(rows)} training rows also occur in {name}, such as {rows[0]}"
    replies = (turn for row in data.rows for turn in row.messages if turn.is_target)
    if CLOSE in chat.think_opening and any(
        split_thinking(turn.content)[0] or "reasoning_content" in turn.fields() for turn in replies
    ):
        yield (
            f"{data.name} teaches the model to think, but it is scored with thinking turned off: "
            "set chat.arguments.enable_thinking to true"
        )
