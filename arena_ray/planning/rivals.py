"""Which rivals a target has, and what they are given of the training rows."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from statistics import median

from arena_ray.models.message import Message
from arena_ray.planning.finder import Finder
from arena_ray.tasks.graders import Grader
from arena_ray.tasks.overlap import asking
from arena_ray.tasks.shapes import are_labels
from arena_ray.tasks.task import Benchmark
from arena_ray.work.point_model import PointModel
from arena_ray.work.rivals import FewShot, Lookup
from arena_ray.work.shard import Shard
from arena_ray.work.teach import Conversations

MOST_ROWS = 20_000
CONSTANTS = 5
MOST_EXAMPLES, EXAMPLE_CHARACTERS = 8, 2400
CLASSIFIER, NEAREST_ROW, FEW_SHOT = "a linear classifier on words", "the nearest training row", "the base with examples"
EARLIER_MODEL = "the earlier model"


def training_exchanges(finder: Finder, domain: str) -> Conversations:
    """Returns each training row's last prompt with its reply. There are none unless the sweep trains on a file."""
    data = finder.domain(domain).data
    if not (data and data.path and finder.sweep.methods):
        return Conversations(())
    rows = [row for row in finder.conversations(data) if row.taught and row.messages[-2].role == "user"][:MOST_ROWS]
    scored = [question.question for target in finder.benchmarks(domain)["target"] for question in target.questions]
    asked = asking(scored, [row.question for row in rows])
    kept = [row for place, row in enumerate(rows) if place not in asked]
    return Conversations(tuple((Message("user", x.messages[-2].content), Message("assistant", x.taught)) for x in kept))


def _replies(rows: Conversations) -> list[str]:
    return [reply.content for _, reply in rows.chats]


def taught_labels(grader: Grader, rows: Conversations) -> list[str]:
    """Returns the labels, if each training reply is one and nothing more."""
    replies = _replies(rows)
    if not (grader.kind.of_labels and are_labels(replies)):
        return []
    return sorted(set(replies))


def likely_constants(rows: Conversations) -> list[str]:
    """Returns the commonest training replies. Of equally common ones, those of a usual length come first."""
    counts = Counter(_replies(rows))
    usual = median(map(len, counts.elements())) if counts else 0
    return sorted(counts, key=lambda reply: (-counts[reply], abs(len(reply) - usual), reply))[:CONSTANTS]


def rivals_on(
    target: Benchmark, shards: Sequence[Shard], rows: Conversations, base: PointModel, few_shot: bool, graders: int
) -> dict[str, Sequence[Lookup | FewShot]]:
    """Returns the work that writes each rival's replies, by the rival's name. A judge is not paid to grade them."""
    has_tools = any(turn.details for question in target.questions for turn in question.messages)
    if not (rows.chats and target.is_a_greedy_chat) or target.grader.kind.needs_a_judge or has_tools:
        return {}
    labels = taught_labels(target.grader, rows)
    lookups = [Lookup(rows.key, bool(labels), shard, base.key, graders) for shard in shards]
    rivals: dict[str, Sequence[Lookup | FewShot]] = {CLASSIFIER if labels else NEAREST_ROW: lookups}
    if few_shot:
        examples = _examples(rows, labels)
        rivals[FEW_SHOT] = [FewShot(base, shard, examples) for shard in shards]
    return rivals


def _examples(rows: Conversations, labels: Sequence[str]) -> tuple[Message, ...]:
    """Takes each distinct reply in turn, as far as there is room. The first prompt also lists any labels."""

    def size(chat: Sequence[Message]) -> int:
        return sum(len(turn.content) for turn in chat)

    by_reply = defaultdict(list)
    for chat in rows.chats:
        by_reply[chat[1].content].append(chat)
    turns: list[Message] = []
    for chat in (chat for chats in zip_longest(*by_reply.values()) for chat in chats if chat):
        has_room = size(turns) + size(chat) <= EXAMPLE_CHARACTERS and len(turns) < 2 * MOST_EXAMPLES
        if has_room and 3 * size(chat) <= EXAMPLE_CHARACTERS:
            turns += chat
    first, *others = turns if turns else sorted(rows.chats, key=size)[0]
    if labels:
        first = Message("user", f"Reply with one of these labels: {', '.join(labels)}.\n\n{first.content}")
    return (first, *others)
