"""Setting rows aside by their content, with no duplicate and no part of one conversation on both sides."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise

import numpy as np

from arena_ray.models.message import Message
from arena_ray.store.keys import key_of
from arena_ray.tasks.overlap import occurrences, words_of

MOST_BY_DEFAULT = 512
TELLING_WORDS = 4
"""An opening of fewer words, such as a greeting, does not show that two chats are one."""
STOCK_EXCHANGE = 10
"""An opening, or a question with its answer, that more rows than this share is a stock phrase."""


def _words(turn: Message) -> tuple[str, ...]:
    return words_of(turn.content + "".join(map(str, turn.calls)))


def _histories(chat: Sequence[Message]) -> list[tuple[str, int]]:
    """For each point at which the assistant is to speak: the key of all that was said before, and its user's words."""
    turns, found, said, words = [turn for turn in chat if turn.role != "system"], [], "", 0
    for turn, following in zip(turns, [*turns[1:], None], strict=True):
        said, words = key_of(said, _words(turn)), words + len(_words(turn)) * (turn.role == "user")
        if turn.role != "assistant" and (following is None or following.role == "assistant"):
            found.append((said, words))
    return found


def _exchanges(chat: Sequence[Message]) -> set[Hashable]:
    pairs = pairwise(chat)
    return {(_words(a), _words(b)) for a, b in pairs if a.role == "user" and len(_words(a)) >= 2 * TELLING_WORDS}


def groups_of(
    chats: Sequence[Sequence[Message]], questions: Sequence[str], conversation_ids: Sequence[Sequence[Hashable]]
) -> list[list[int]]:
    """The rows that must stay together, in an order that follows from their content.

    Rows belong together if they have one id, start alike, are windows on one conversation, or if one holds the
    other's whole question.
    """
    from scipy.sparse import coo_array, csgraph

    histories, exchanges = list(map(_histories, chats)), list(map(_exchanges, chats))
    asked, counts = {history[-1][0] for history in histories}, Counter(x for own in exchanges for x in own)
    counts.update(said for history in histories for said, _ in history)
    nodes, links = dict[Hashable, int](), []
    for row, conversation in enumerate(conversation_ids):
        marks: list[Hashable] = [said for said, _ in histories[row] if said in asked]
        marks += [said for said, words in histories[row] if words >= TELLING_WORDS and counts[said] <= STOCK_EXCHANGE]
        marks += [exchange for exchange in exchanges[row] if counts[exchange] <= STOCK_EXCHANGE]
        marks += conversation
        links += [(row, nodes.setdefault(mark, len(chats) + len(nodes))) for mark in marks]
    links += [
        (row, nodes.setdefault(words, len(chats) + len(nodes))) for row, words in occurrences(questions, questions)
    ]
    size = len(chats) + len(nodes)
    graph = coo_array((np.ones(len(links)), tuple(np.array(links).T)), shape=(size, size))
    groups = defaultdict(list)
    for row, group in enumerate(csgraph.connected_components(graph, directed=False)[1][: len(chats)]):
        groups[group].append(row)
    return sorted(groups.values(), key=lambda rows: min(histories[row][-1][0] for row in rows))


def rows_to_hold_out(holdout: int | float | str, rows: int) -> int:
    """From a count, a share or `auto`."""
    if isinstance(holdout, str):
        return max(1, min(rows // 5, MOST_BY_DEFAULT))
    return holdout if isinstance(holdout, int) else max(1, round(holdout * rows))


def hold_out(groups: Sequence[Sequence[int]], count: int) -> set[int]:
    """Whole groups, as near to `count` rows as they allow."""
    held: set[int] = set()
    for group in groups:
        if len(held) + len(group) <= count:
            held.update(group)
    return held
