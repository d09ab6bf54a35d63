"""What a sweep understood of its data, in words: rows, graders, unused fields, and text as the model will see it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from arena_ray.config.grid import Candidate
from arena_ray.models.chat import Chat, Renderer, Transcript
from arena_ray.models.raw_text import is_raw
from arena_ray.models.source import matching
from arena_ray.models.thinking import CLOSE, split_thinking
from arena_ray.planning.finder import Finder
from arena_ray.tasks.graders.inference import LIKELIHOOD
from arena_ray.tasks.hub import UnreachableError
from arena_ray.tasks.overlap import overlap
from arena_ray.tasks.task import Benchmark, TrainingSet

MARKS = "«", "»"


@dataclass(frozen=True)
class Reading:
    domain: str
    name: str
    role: str
    """`sft` or `grpo` for a training set, and `target` or `general` for a benchmark."""
    rows: int
    dropped: int
    grader: str | None
    unused: tuple[str, ...]
    example: str | None = None
    """Its first row as the model will see it, with the supervised tokens between `MARKS`."""


def read_data(
    finder: Finder, candidates: Sequence[Candidate], domain: str, model: str
) -> tuple[list[Reading], list[str]]:
    """Of one domain, with the warnings about it. Data that is out of reach gives none."""
    runs = {
        run.algorithm: run for x in candidates if x.subject.domain == domain for run in (x.sft_start, x.train) if run
    }
    try:
        sets = {algorithm: finder.training_set(domain, settings) for algorithm, settings in runs.items()}
        by_role = finder.benchmarks(domain)
    except UnreachableError:
        return [], []
    chat = finder.chat(Chat(finder.source(model), finder.source(model)))
    renderer = Renderer(chat) if matching(chat.tokenizer.folder(weights=False), ("tokenizer.*", "vocab.*")) else None
    readings, warnings = [], list[str]()
    for algorithm, data in sets.items():
        grader = data.grader.name if data.grader else None
        found = Reading(domain, data.name, algorithm, len(data.rows), data.dropped, grader, data.unused)
        readings.append(replace(found, example=_shown(renderer, data) if renderer else None))
        warnings += warnings_about(data, [one for group in by_role.values() for one in group], chat)
    for role, group in by_role.items():
        for one in group:
            grader = one.grader.name if one.grader else LIKELIHOOD
            found = Reading(domain, one.name, role, len(one.questions), one.dropped, grader, one.unused)
            readings.append(replace(found, example=_shown(renderer, one) if renderer else None))
            warnings += filter(None, [one.size_warning])
    return readings, list(dict.fromkeys(warnings))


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


def _shown(renderer: Renderer, task: TrainingSet | Benchmark) -> str:
    messages = (task.rows if isinstance(task, TrainingSet) else task.questions)[0].messages
    if is_raw(messages):
        endings = messages[0].fields().get("continuations", ())
        return messages[0].content + " or ".join(rest + ending.join(MARKS) for rest, ending in endings)
    if task.grader is None:
        return "\n".join(_marked(renderer, transcript) for transcript in renderer.transcripts(messages))
    return _marked(renderer, Transcript(renderer.prompt(messages, getattr(task, "bare_for_base", False)), ()))


def _marked(renderer: Renderer, transcript: Transcript) -> str:
    """Each part is cut from the decoded whole, since a tokenizer can drop the space that starts a part."""

    def length_up_to(place: int) -> int:
        return len(renderer.tokenizer.decode(list(transcript.tokens[:place]), clean_up_tokenization_spaces=False))

    text = renderer.tokenizer.decode(list(transcript.tokens), clean_up_tokenization_spaces=False)
    for start, end in (map(length_up_to, span) for span in reversed(transcript.spans)):
        text = text[:start] + text[start:end].join(MARKS) + text[end:]
    return text
