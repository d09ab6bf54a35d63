"""What a sweep understood of its data, in words: rows, graders, unused fields, and text as the model will see it."""

from collections.abc import Iterator
from dataclasses import dataclass

from arena_ray.models.chat import Renderer
from arena_ray.models.instruction import Instruction
from arena_ray.models.questions import Question, question_of
from arena_ray.planning.finder import Finder
from arena_ray.planning.inputs import Inputs


@dataclass(frozen=True)
class Reading:
    """How one file or benchmark was read."""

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
        of_domain = (data for (place, _), data in inputs.training_sets.items() if place == domain)
        for algorithm, data in {"grpo" if data.grader else "sft": data for data in of_domain}.items():
            grader = data.grader.name if data.grader else None
            example = shown(question_of(data.rows[0].messages, gives_replies=grader is None))
            yield Reading(domain, data.name, algorithm, len(data.rows), len(data.dropped), grader, data.unused, example)
        for role, group in by_role.items():
            for x in group:
                graders = dict.fromkeys([x.grader.name, *("tool_call" for y in x.questions if y.calls_tools)])
                grader = ", ".join(graders)
                example = shown(x.posed(x.questions[0]))
                yield Reading(domain, x.name, role, len(x.questions), x.dropped, grader, x.unused, example)


def choices_from_data(finder: Finder, inputs: Inputs) -> Iterator[str]:
    """How each file whose rows are held out was read, and whether the model is asked to think."""
    if any(base.chat.thinks for base in inputs.bases.values()):
        yield "the data teaches the model to think, so it is scored and exported with thinking on"
    for domain, by_role in inputs.benchmarks.items():
        if (data := finder.domain(domain).data) and data.path and data.holdout:
            schema = finder.task(data).schema
            target = by_role["target"][0]
            asks, answers = (
                ", ".join(x) for x in (schema.chat or schema.prompt, schema.reply or schema.answer.columns)
            )
            if schema.template:
                asks = ", ".join(Instruction(template=schema.template).slots)
            columns = f"`{asks}` asks and `{answers}` answers; " if asks and answers and not schema.chat else ""
            limit = "" if target.grader.kind.is_likelihood else f", with replies of up to {target.max_tokens} tokens"
            unit = "prompts" if target.grader.kind.is_like_its_answer else "rows"
            measure = f" ({target.measure})" if target.measure else ""
            held_out = f"{len(target.questions)} {unit} are held out and graded by `{target.grader.name}`{measure}"
            yield f"{finder.task(data).name}: {columns}{held_out}{limit}"
