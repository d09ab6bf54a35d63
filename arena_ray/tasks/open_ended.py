"""Questions whose answer is free text. Every reply in a chat is one, after the turns that came before it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from arena_ray.models.message import Message, as_data
from arena_ray.models.thinking import split_thinking
from arena_ray.store.keys import key_of
from arena_ray.tasks.graders import Grader
from arena_ray.tasks.graders.text import references
from arena_ray.tasks.task import Benchmark, Example

SHOWN_QUESTIONS, SHOWN_TOKENS = 16, 128


def each_reply(example: Example) -> Iterator[Example]:
    """Those among its messages that call no tool."""
    for place, turn in enumerate(example.messages):
        if turn.is_target and not turn.calls and (text := split_thinking(turn.content)[1].strip()):
            yield replace(example, messages=example.messages[:place], gold={"answer": text}, answer=text, taught=text)


def with_earlier_replies(example: Example) -> list[Example]:
    """They are not independent of it."""
    if not (earlier := list(each_reply(example))):
        return [example]
    return [replace(turn, group=example.group or key_of(as_data(example.messages))) for turn in (*earlier, example)]


def with_all_references(questions: Iterable[Example]) -> list[Example]:
    """Rows that ask the same become one question, and a reply is held against all of their answers."""
    by_chat: dict[tuple[Message, ...], Example] = {}
    for question in questions:
        first = by_chat.setdefault(question.messages, question)
        if first is not question and not (first.calls_tools or question.calls_tools):
            answers = sorted({*references(first.gold), *references(question.gold)})
            by_chat[question.messages] = replace(first, gold={"answer": answers})
    return list(by_chat.values())


def replies_to_show(benchmark: Benchmark) -> Benchmark | None:
    """For a likelihood, which generates nothing: a few of its questions, for a person to read the replies to."""
    questions = [replace(x, answer="") for chat in benchmark.questions[:SHOWN_QUESTIONS] for x in each_reply(chat)]
    if not (questions := questions[:SHOWN_QUESTIONS]):
        return None
    decoding = 1, 0.0, min(benchmark.max_tokens, SHOWN_TOKENS)
    asked = tuple(questions), (1.0,) * len(questions), Grader.named("chrf")
    return Benchmark(f"{benchmark.name}_replies", *asked, *decoding, False, benchmark.synthetic, dropped=0)
