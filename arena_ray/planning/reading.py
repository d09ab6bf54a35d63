"""What a sweep understood of its data, in words: rows, graders, unused fields, and text as the model will see it."""

from collections.abc import Iterator
from dataclasses import dataclass

from arena_ray.models.chat import Chat, Renderer
from arena_ray.models.questions import Question, question_of
from arena_ray.models.thinking import CLOSE, split_thinking
from arena_ray.planning.finder import Finder
from arena_ray.planning.inputs import Inputs
from arena_ray.tasks.task import TrainingSet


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
        training_sets = {use: data for (place, use, *_), data in inputs.training_sets.items() if place == domain}
        for algorithm, data in training_sets.items():
            grader = data.grader.name if data.grader else None
            example = shown(question_of(data.rows[0].messages, gives_replies=grader is None))
            yield Reading(domain, data.name, algorithm, len(data.rows), len(data.dropped), grader, data.unused, example)
        for role, group in by_role.items():
            for x in group:
                graders = dict.fromkeys([x.grader.name, *("tool_call" for y in x.questions if y.calls_tools)])
                grader, example = ", ".join(graders), shown(x.posed(x.questions[0]))
                yield Reading(domain, x.name, role, len(x.questions), x.dropped, grader, x.unused, example)


def choices_from_data(finder: Finder, inputs: Inputs) -> Iterator[str]:
    """How each file whose rows are held out was read."""
    for domain, by_role in inputs.benchmarks.items():
        if (data := finder.domain(domain).data) and data.path and data.holdout:
            schema, target = finder.task(data).schema, by_role["target"][0]
            asks, answers = (
                ", ".join(x) for x in (schema.chat or schema.prompt, schema.reply or schema.answer.columns)
            )
            columns = f"`{asks}` asks and `{answers}` answers; " if asks and answers and not schema.chat else ""
            limit = "" if target.grader.is_likelihood else f", with replies of up to {target.max_tokens} tokens"
            held_out = f"{len(target.questions)} rows are held out and graded by `{target.grader.name}`"
            yield f"{finder.task(data).name}: {columns}{held_out}{limit}"


def warnings_about(data: TrainingSet, chat: Chat) -> Iterator[str]:
    replies = (turn for row in data.rows for turn in row.messages if turn.is_target)
    if CLOSE in chat.think_opening and any(
        split_thinking(turn.content)[0] or "reasoning_content" in turn.fields() for turn in replies
    ):
        yield (
            f"{data.name} teaches the model to think, but it is scored with thinking turned off: "
            "set chat.arguments.enable_thinking to true"
        )
