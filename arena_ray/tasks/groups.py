"""Rows that are not independent: repeats, near-duplicates, and parts of one conversation or passage.

A group is held out whole, lies in one half of a benchmark, and counts once in an interval.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np
from scipy.sparse import coo_array, csgraph, csr_matrix

from arena_ray.models.message import Message
from arena_ray.store.keys import key_of
from arena_ray.tasks.overlap import TELLING_LENGTH
from arena_ray.tasks.row import with_progress
from arena_ray.tasks.shapes import are_uneven
from arena_ray.tasks.task import Example
from arena_ray.tasks.words import words_of

MOST_BY_DEFAULT = 512
FEWEST_WORDS = 4
"""Fewer, such as a greeting, do not show that two rows are one."""
PASSAGE_WORDS = 20
STOCK_EXCHANGE = 10
"""An opening, or a question with its answer, that more rows than this share is a stock phrase."""
SIMILARITY = 0.7
MOST_PRODUCTS = 10**9

Words = tuple[str, ...]
Groups = dict[str, list[int]]
"""The places of each group's rows, by its key."""
Mark = tuple[Hashable, float]
"""Something that rows can share, and the most rows that it joins. Past that it is a part of the task itself."""


def groups_of(examples: Sequence[Example], ids: Sequence[Sequence[Hashable]]) -> Groups:
    """The rows' places, by a key that follows from a group's content and not from its size."""
    histories = [_histories(example.messages) for example in with_progress(examples, "comparing")]
    asked = {history[-1][0] for history in histories}
    questions = [words_of(x.question) for x in examples]
    marks = [
        {*_marks(example, question, history, asked, len(examples)), *((x, np.inf) for x in own)}
        for example, question, history, own in zip(examples, questions, histories, ids, strict=True)
    ]
    counts = Counter(mark for own in marks for mark in own)
    firsts: dict[Mark, int] = {}
    links = [(row, firsts.setdefault(x, row)) for row, own in enumerate(marks) for x in own if 1 < counts[x] <= x[1]]
    links += [(a, b) for a, b in _near_duplicates(questions) if not _are_other_problems(examples[a], examples[b])]
    rows, others = np.array([(0, 0), *links]).T
    graph = coo_array((np.ones(len(rows)), (rows, others)), shape=(len(examples),) * 2)
    members = defaultdict(list)
    for row, group in enumerate(csgraph.connected_components(graph, directed=False)[1]):
        members[group].append(row)
    keyed = ((min(histories[row][-1][0] for row in group), group) for group in members.values())
    return dict(sorted((key if len(group) == 1 else key_of(key), group) for key, group in keyed))


def _are_other_problems(first: Example, second: Example) -> bool:
    """Prompts with no answer are problems for a reward, and one with other numbers is another problem."""
    if first.taught or first.answer:
        return False
    return re.findall(r"\d+", first.question) != re.findall(r"\d+", second.question)


def _words(turn: Message) -> Words:
    if not turn.details:
        return words_of(turn.content)
    return words_of(turn.content + "".join(map(str, turn.calls)))


def _histories(chat: Sequence[Message]) -> list[tuple[str, int]]:
    """For each point at which the assistant is to speak: the key of all that was said before, and its user's words."""
    turns = [turn for turn in chat if turn.role != "system"]
    histories = []
    said = ""
    count = 0
    for turn, following in zip(turns, [*turns[1:], None], strict=True):
        if following or turn.role != "assistant":
            words = _words(turn)
            said = key_of(said, words)
            count = count + len(words) * (turn.role == "user")
        if turn.role != "assistant" and (following is None or following.role == "assistant"):
            histories.append((said, count))
    return histories


def _marks(
    example: Example, question: Words, history: Sequence[tuple[str, int]], asked: set[str], rows: int
) -> Iterator[Mark]:
    for said, count in history:
        if said in asked or count >= FEWEST_WORDS:
            yield said, np.inf if said in asked else STOCK_EXCHANGE
    for turn, reply in pairwise(example.messages):
        if turn.role == "user" and len(words := _words(turn)) >= TELLING_LENGTH:
            yield (words, _words(reply)), STOCK_EXCHANGE
    if len(question) > PASSAGE_WORDS:
        for paragraph in example.question.split("\n"):
            if len(words := words_of(paragraph)) >= PASSAGE_WORDS:
                yield words, max(STOCK_EXCHANGE, rows / 10)
    # Tickets that differ only in an order number have one answer. Sums that differ in their numbers do not,
    # and nothing says that prompts with no answer do.
    numbers = {word for word in question if not word.isalpha() and any(map(str.isdigit, word))}
    has_answer = example.taught or example.answer
    if has_answer and numbers and sum(word not in numbers for word in question) >= FEWEST_WORDS:
        answer = words_of(example.taught or example.answer)
        masked = tuple("#" if word in numbers and len(answer) > FEWEST_WORDS else word for word in answer)
        yield (tuple("#" if word in numbers else word for word in question), masked, "#"), rows / 2


def _near_duplicates(questions: Sequence[Words]) -> Iterator[tuple[int, int]]:
    """By the cosine of their words and pairs of words, each weighted by how rare it is in the file."""
    import torch
    from sklearn.feature_extraction.text import HashingVectorizer
    from sklearn.preprocessing import normalize
    from sparse_dot_topn import sp_matmul_topn

    distinct = {words: row for row, words in enumerate(questions)}
    terms = HashingVectorizer(analyzer=lambda x: [*x, *map(" ".join, pairwise(x))], binary=True, norm=None)
    vectors = csr_matrix(terms.transform(distinct), dtype=np.float32)
    counts = np.bincount(vectors.indices)
    vectors.data = np.log(len(distinct) / counts[vectors.indices], dtype=np.float32)
    vectors = normalize(vectors)
    ordered = np.sort(counts)  # The commonest terms cost the most products and add the least, so they may be left out.
    vectors.data[counts[vectors.indices] > ordered[np.cumsum(ordered**2) <= MOST_PRODUCTS][-1]] = 0
    vectors.eliminate_zeros()
    pairs = sp_matmul_topn(vectors, vectors.T.tocsr(), top_n=8, threshold=SIMILARITY, n_threads=torch.get_num_threads())
    rows = list(distinct.values())
    return ((rows[a], rows[b]) for a, b in zip(*pairs.nonzero(), strict=True) if a != b)


def rows_to_hold_out(holdout: int | float | str, rows: int) -> int:
    """From a count, a share or `auto`."""
    if isinstance(holdout, str):
        return max(1, min(rows // 5, MOST_BY_DEFAULT))
    return holdout if isinstance(holdout, int) else max(1, round(holdout * rows))


def hold_out(groups: Groups, count: int, labels: Mapping[int, Sequence[str]]) -> Groups:
    """Returns the first groups, as near to `count` rows as they allow. `labels` has each row's, if it has any.

    Every label keeps a training row. If the labels are uneven, each gives its share of the rows.
    """
    in_training = Counter(label for own in labels.values() for label in own)
    held: Groups = {}

    def take(candidates: Groups, room: int) -> None:
        for key, group in candidates.items():
            needed = Counter(label for place in group for label in labels.get(place, ()))
            if len(group) <= room and key not in held and all(in_training[x] > needed[x] for x in needed):
                held[key] = group
                room -= len(group)
                in_training.subtract(needed)

    if all(len(own) <= 1 for own in labels.values()) and are_uneven(list(in_training.elements())):
        by_label: dict[str, Groups] = defaultdict(dict)
        for key, group in groups.items():
            by_label["".join(labels.get(group[0], ()))][key] = group
        share = count / sum(map(len, groups.values()))
        for label, size in sorted(in_training.items(), key=lambda pair: (pair[1], pair[0])):
            take(by_label[label], min(max(1, round(share * size)), count - sum(map(len, held.values()))))
    take(groups, count - sum(map(len, held.values())))
    return held
