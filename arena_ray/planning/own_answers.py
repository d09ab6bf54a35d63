"""The check that a grader and a token limit fit a file: its own answers, given as replies, must score full marks."""

from collections.abc import Sequence

from arena_ray.errors import InputError
from arena_ray.models.chat import Renderer
from arena_ray.models.message import Message
from arena_ray.tasks.graders import TIME_LIMIT
from arena_ray.tasks.graders.batch import answer_in
from arena_ray.tasks.grading_pool import GradingPool
from arena_ray.tasks.task import Benchmark, Example
from arena_ray.tasks.turns import read_calls

TAUGHT_SAMPLE = 64


def check_own_answers(benchmark: Benchmark, renderer: Renderer) -> None:
    """So must most of the replies that training teaches. Some of those may simply be wrong."""
    as_reply = benchmark.grader.kind.reply_for_answer.format
    answered = [(question, as_reply(question.answer)) for question in benchmark.questions if question.answer]
    taught = [(x, x.taught) for x, _ in answered if x.taught and x.taught != x.answer][:TAUGHT_SAMPLE]
    calls = [(x, _as_the_template_calls(x, renderer)) for x in benchmark.questions if x.calls_tools]
    for replies, allowed, whose in ((answered + calls, 0, "own answers"), (taught, len(taught) // 2, "own replies")):
        if len(wrong := _marked_wrong(benchmark, replies)) > allowed:
            question, reply = wrong[0]
            raise InputError(
                f"{question.origin}: the grader {benchmark.grader.name} marks {len(wrong)} of the file's {whose} "
                f"wrong, such as {reply[:200]!r}. Mend them, or set `grader` or `columns`"
            )
    shortest = [(x, min(answer, answer_in(x.gold) or answer, key=len)) for x, answer in answered]
    for replies, allowed in ((shortest + calls, 0), (taught, len(taught) // 2)):
        long = [(x, len(renderer.tokenizer.encode(text, add_special_tokens=False))) for x, text in replies]
        if len(long := [(x, tokens) for x, tokens in long if tokens > benchmark.max_tokens]) > allowed:
            question, tokens = max(long, key=lambda pair: pair[1])
            raise InputError(
                f"{question.origin}: its own answer has {tokens} tokens, and replies are cut off at "
                f"{benchmark.max_tokens}: raise max_tokens, or leave it out"
            )


def _marked_wrong(benchmark: Benchmark, replies: Sequence[tuple[Example, str]]) -> list[tuple[Example, str]]:
    grader = benchmark.grader
    if not grader.kind.may_run_long:
        return [(question, reply) for question, reply in replies if grader.score(reply, question.gold) < 1]
    open_ones = [(question, reply) for question, reply in replies if reply != question.gold.get("answer")]
    with GradingPool(1, TIME_LIMIT) as pool:
        graded = grader.grade_all(pool, [reply for _, reply in open_ones], [x.gold for x, _ in open_ones])
    return [pair for pair, (verdict, _) in zip(open_ones, graded, strict=True) if verdict.score < 1]


def _as_the_template_calls(question: Example, renderer: Renderer) -> str:
    reply = Message.of("assistant", "", tool_calls=read_calls(question.gold["calls"]))
    *_, written = renderer.transcripts([*question.messages, reply])
    return renderer.decode(written.tokens[written.spans[-1][0] :])
