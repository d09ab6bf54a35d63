"""What the teachers of anchors and repairs are given to read. None of it is a question that reports a result."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import zip_longest

from arena_ray.errors import InputError
from arena_ray.models.message import Message, without_reply
from arena_ray.planning.finder import Finder
from arena_ray.tasks.lookalikes import without_instruction
from arena_ray.tasks.overlap import asking
from arena_ray.tasks.suite import everyday, facts, instructions, puzzles
from arena_ray.tasks.task import Benchmark, DataSettings, Example, selection_half
from arena_ray.work.teach import Conversations


@dataclass(frozen=True)
class Material:
    """Conversations for a teacher."""

    conversations: Conversations
    remark: str | None = None
    """What its user should know."""
    is_read: bool = True
    """Whether a teacher reads it whole."""


@cache
def built_in_questions() -> Conversations:
    """Returns the questions that the base must not write as an anchor's text.

    They are simple enough for it to hit on. They do not depend on the sweep, so another benchmark retrains nothing.
    """
    suites = (everyday.rows(), facts.rows(), instructions.rows(), puzzles.rows())
    questions = {row.get("prompt") or row["question"] for rows in suites for row in rows}
    return Conversations(tuple((Message("user", text),) for text in sorted(questions)))


def anchor_material(finder: Finder, domain: str, data: DataSettings | None) -> Material:
    """Returns the anchor's own data. Without any, it returns the questions that the base must not write."""
    if data is None:
        return Material(built_in_questions(), is_read=False)
    questions = [x.question for benchmark in _benchmarks(finder, domain) for x in benchmark.questions + benchmark.spare]
    rows = finder.conversations(data)
    kept = _apart_from(questions, rows, f"the anchor's data {data.name or data.path}")
    remark = f"{data.name or data.path}: {len(rows) - len(kept)} rows ask a benchmark's question, and anchor nothing"
    chats = tuple(row.messages for row in kept[: finder.sweep.lessons.count])
    return Material(Conversations(chats), remark if len(kept) < len(rows) else None)


def task_prompts(finder: Finder, domain: str, prompts: DataSettings | None) -> Material:
    """The given ones, else the sweep's `data`, else the targets' rows that are not asked."""
    questions = [x.question for benchmark in _benchmarks(finder, domain) for x in benchmark.questions]
    remark = None
    targets = finder.benchmarks(domain)["target"]
    if not targets:
        raise InputError("a repair needs a target, to show how much of the gain it keeps")
    if data := prompts or (finder.domain(domain).data if finder.sweep.methods or finder.sweep.data else None):
        rows = _apart_from(questions, finder.conversations(data), f"{data.name or data.path}")
    else:
        rows, remark = _of_targets(targets)
    chats = [without_reply(row.messages) for row in rows[: finder.sweep.lessons.count]]
    return Material(Conversations(tuple(chats)), remark, is_read=bool(finder.sweep.repair))


def bare_prompts(finder: Finder, domain: str, instruction: str) -> Material:
    """Returns the task's prompts without its instruction. The base's replies to them show where the task ends."""
    chats = task_prompts(finder, domain, None).conversations.chats
    return Material(Conversations(tuple(without_instruction(chat, instruction) for chat in chats)))


def _benchmarks(finder: Finder, domain: str) -> list[Benchmark]:
    return [benchmark for role, group in finder.benchmarks(domain).items() if role != "shown" for benchmark in group]


def _of_targets(targets: Sequence[Benchmark]) -> tuple[list[Example], str | None]:
    if any(target.grader.kind.is_of_the_harness for target in targets):
        raise InputError("a repair cannot take its prompts from a harness task: give --prompts, or repair.prompts")
    by_target, reporting, remark = [], [], None
    for target in targets:
        half = selection_half(len(target.questions), target.groups)
        reporting += [question.question for question in target.questions[half:]]
        by_target.append(target.spare if len(target.spare) >= half else target.spare + target.questions[:half])
        if len(target.spare) < half:
            remark = (
                f"{target.name} has few rows to spare, so the repair also trains on the prompts that choose the "
                "winner, without their answers. The reported gain is on the other questions. --prompts avoids this."
            )
    in_turn = [row for turn in zip_longest(*by_target) for row in turn if row]
    return _apart_from(reporting, in_turn, "the target"), remark


def _apart_from(questions: Iterable[str], rows: Sequence[Example], what: str) -> list[Example]:
    asked = asking(questions, [row.question for row in rows])
    if len(asked) == len(rows):
        raise InputError(f"every row of {what} is also a benchmark's question, so none can be trained on")
    return [row for place, row in enumerate(rows) if place not in asked]
