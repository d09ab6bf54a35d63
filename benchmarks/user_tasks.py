"""Seven tasks as users bring them: a file of about 500 rows, other rows to test on, and the measure of their field.

The measures are written here apart from the product's graders, so that they can check those.
"""

import csv
import json
import random
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from statistics import fmean

from sacrebleu import sentence_chrf

from benchmarks.inputs import LOCATIONS, write_csv

FILE_ROWS = 500
MOST_LABELS = 20
TEST_QUESTIONS = 200
URGENT_INTENTS = "compromised_card", "lost_or_stolen_card", "lost_or_stolen_phone"


def exact_match(replies, references):
    return 100 * fmean(reply.split() == own[0].split() for reply, own in zip(replies, references, strict=True))


def balanced_accuracy(replies, references):
    by_label = defaultdict(list)
    for reply, (label, *_) in zip(replies, references, strict=True):
        by_label[label].append(reply.strip() == label)
    return 100 * fmean(map(fmean, by_label.values()))


@cache
def _sentence_chrf(reply, *references):
    return sentence_chrf(reply, references).score


def chrf(replies, references):
    return fmean(_sentence_chrf(reply, *own) for reply, own in zip(replies, references, strict=True))


def _entities(text):
    """A reply that is not a list of entities has found none."""
    with suppress(ValueError, TypeError, KeyError):
        return Counter((entity["text"], entity["type"]) for entity in json.loads(text))
    return Counter()


def entity_f1(replies, references):
    pairs = [(_entities(reply), _entities(own[0])) for reply, own in zip(replies, references, strict=True)]
    shared = sum((given & right).total() for given, right in pairs)
    return 200 * shared / sum(given.total() + right.total() for given, right in pairs)


@dataclass(frozen=True)
class UserTask:
    rows: list[dict]
    test_rows: list[dict]
    asks: str
    answers: str
    measure: Callable
    settings: dict = field(default_factory=dict)
    """What a user has to say of its columns."""

    def reply_of(self, row):
        answer = row[self.answers]
        return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)

    def is_its_reply(self, reply):
        """Says whether a reply has the task's form, right or wrong. Any prose has the form of a task of prose."""
        if self.measure is chrf:
            return bool(reply.strip())
        taught = {self.reply_of(row) for row in self.rows}
        if len(taught) <= MOST_LABELS:
            return reply.strip() in taught
        return reply.startswith(tuple(text.split()[0] for text in taught))

    def questions(self):
        """Returns each test input with all of its references."""
        references = defaultdict(list)
        for row in self.test_rows:
            references[row[self.asks]].append(self.reply_of(row))
        return dict(references)

    def write(self, folder, name):
        if isinstance(self.rows[0][self.answers], str):
            return write_csv(Path(folder, f"{name}.csv"), self.rows[0], [row.values() for row in self.rows])
        path = Path(folder, f"{name}.jsonl")
        path.write_text("".join(f"{json.dumps(row)}\n" for row in self.rows))
        return str(path)


def _shuffled(path):
    with LOCATIONS.find(path).open(newline="") as file:
        rows = list(csv.DictReader(file) if path.endswith(".csv") else map(json.loads, file))
    random.Random(0).shuffle(rows)
    return rows


def _from_splits(pattern, *description):
    rows = _shuffled(pattern.format("train"))[:FILE_ROWS]
    return UserTask(rows, _shuffled(pattern.format("test"))[:TEST_QUESTIONS], *description)


def sql():
    return _from_splits("tasks/advising/{}.csv", "question", "sql", exact_match)


def sentiment():
    return _from_splits("tasks/nusax/sentiment_{}.csv", "text", "label", exact_match)


def translation():
    columns = {"data.columns": {"prompt": "indonesian", "response": "english"}}
    return _from_splits("tasks/nusax/translation_{}.csv", "indonesian", "english", chrf, columns)


def note_kinds():
    columns = {"data.columns": {"prompt": "dialogue", "answer": "section_header"}}
    return _from_splits("tasks/mts_dialog/{}.csv", "dialogue", "section_header", balanced_accuracy, columns)


def restaurants():
    """Three references of each input. E2E's test file is about other restaurants, so both parts are of its devset."""
    by_input = defaultdict(list)
    for row in _shuffled("tasks/e2e/devset.csv"):
        by_input[row["mr"]].append(row)
    rows = [row for own in by_input.values() if len(own) >= 3 for row in own[:3]]
    columns = {"data.columns": {"prompt": "mr", "response": "ref"}}
    return UserTask(rows[:501], rows[501 : 501 + 3 * TEST_QUESTIONS], "mr", "ref", chrf, columns)


def entities():
    """WNUT's test file is from other sites by design, so both parts are of its training file."""
    rows = _shuffled("tasks/wnut17/train.jsonl")
    return UserTask(rows[:FILE_ROWS], rows[FILE_ROWS : FILE_ROWS + 2 * TEST_QUESTIONS], "text", "entities", entity_f1)


def _one_in_twenty(split, count):
    """Banking77's messages, of which those about a theft are `urgent` and the rest are `fine`."""
    by_label = defaultdict(list)
    for row in _shuffled(f"support/banking77/{split}.csv"):
        label = "urgent" if row["category"] in URGENT_INTENTS else "fine"
        by_label[label].append({"text": row["text"], "priority": label})
    rows = by_label["urgent"][: count // 20] + by_label["fine"][: count - count // 20]
    random.Random(0).shuffle(rows)
    return rows


def uneven():
    return UserTask(
        _one_in_twenty("train", FILE_ROWS), _one_in_twenty("test", 800), "text", "priority", balanced_accuracy
    )


TASKS = {task.__name__: task for task in (uneven, sentiment, sql, restaurants, entities, translation, note_kinds)}
