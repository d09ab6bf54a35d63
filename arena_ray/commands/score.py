"""`arena-ray score`."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from arena_ray.analysis.labels import confusions, macro_f1
from arena_ray.commands.outputs import require_replaceable
from arena_ray.config.schema import JudgeSettings
from arena_ray.config.validation import validate
from arena_ray.errors import ArenaError, InputError, unknown
from arena_ray.models.source import Source
from arena_ray.planning.judges import find_judge
from arena_ray.store.files import Store
from arena_ray.store.writing import write_whole
from arena_ray.tasks.files import read_rows
from arena_ray.tasks.graders import KINDS, TIME_LIMIT, Grader, Verdict, kind_of
from arena_ray.tasks.graders.batch import grading_failure, mean_extras, weight_of
from arena_ray.tasks.graders.judge import with_question
from arena_ray.tasks.grading_pool import GradingPool
from arena_ray.tasks.marking import marking_of
from arena_ray.tasks.row import Row, RowError, as_text, is_blank
from arena_ray.tasks.schema import Schema
from arena_ray.tasks.task import BenchmarkSettings

MAX_PROCESSES = 8
ROWS_A_PROCESS = 200
_VERDICT_LINE = re.compile(rb'\{"correct": \w+, "score": [^,]+, "answered": ')
_VERDICTS = dict.fromkeys(("true", "1", "pass", "yes"), True) | dict.fromkeys(("false", "0", "fail", "no"), False)


def run(
    name: str,
    file: Path,
    out: Path | None,
    protocol: str = "arena",
    settings: Mapping[str, Any] | None = None,
    store: Store | None = None,
) -> dict[str, Any]:
    """`settings` are a judge's, with its `rubric`. Its verdicts are kept in the store."""
    of_judge = {key: value for key, value in (settings or {}).items() if value is not None}
    kind = kind_of(name)
    if of_judge and not kind.needs_a_judge:
        raise InputError(f"a judge and a rubric are for the grader judge, and not for {name}")
    rubric = of_judge.pop("rubric", None)
    if protocol not in ("arena", "release"):
        raise unknown("protocol", protocol, ("arena", "release"))
    grader = Grader.named(name, protocol == "release")
    rows = list(read_rows(file))
    replies = []
    if protocol == "release" and not grader.of_release:
        of_release = ", ".join(other for other in KINDS if KINDS[other].has_release_rule)
        raise InputError(f"the paper's code has no grader for {name}, only for {of_release}")
    if not rows:
        raise InputError(f"{file} has no rows")
    if out and (out.resolve() == file.resolve() or not out.parent.is_dir()):
        raise InputError(f"--out {out} must differ from the input, and be in a folder that exists")
    if out:
        require_replaceable(out, _holds_only_verdicts)
    if not any("response" in row for row in rows):
        raise InputError(f"{rows[0].origin}: it has no column 'response', only {', '.join(rows[0])}")
    schema = Schema.infer(rows, BenchmarkSettings(path=str(file), grader=name))
    shared = marking_of(rows, schema, name, "general", chats=dict).shared
    for row in rows:
        try:
            reply = row.get("response")
            text = reply if isinstance(reply, str) else "" if is_blank(reply) else as_text(reply, "response")
            gold = grader.gold(schema.for_grading(row).with_cells(shared))
            if kind.needs_a_judge:
                gold = with_question(gold, schema.conversation(row, with_reply=False)[0], rubric)
            replies.append((text, gold))
        except RowError as error:
            raise InputError(f"{row.origin}: {error}") from error
    if kind.needs_a_judge:
        assert store
        given = validate(JudgeSettings, of_judge, "judge") if of_judge else None
        source = Source.find(given.model) if given and not given.url else None
        grader = find_judge(given, store, None, source)
        store.create()
    with GradingPool(min(MAX_PROCESSES, os.cpu_count() or 1, 1 + len(rows) // ROWS_A_PROCESS), TIME_LIMIT) as pool:
        verdicts, errors = zip(*grader.grade_all(pool, *zip(*replies, strict=True)), strict=True)
    if failure := grading_failure(name, errors):
        raise ArenaError(f"there is no score, as {failure}")
    if out:
        lines = "".join(json.dumps(_line(*pair)) + "\n" for pair in zip(verdicts, errors, strict=True)).encode()
        if out.is_fifo() or out.is_char_device():  # such as /dev/stdout
            out.write_bytes(lines)
        else:
            write_whole(out.resolve(), lines)
    weights = [
        0 if error and kind.needs_a_judge else weight_of(gold) for (_, gold), error in zip(replies, errors, strict=True)
    ]
    items = [verdict.items or 0 for verdict in verdicts]
    accuracy = 100 * np.average([x.score for x in verdicts], weights=items if any(items) else weights)
    summary: dict[str, Any] = {"n": len(rows), "accuracy": accuracy}
    if name == "bbh" and all("task" in row for row in rows):
        by_task = defaultdict(list)
        for row, verdict in zip(rows, verdicts, strict=True):
            by_task[str(row["task"])].append(100 * verdict.score)
        tasks = {task: np.mean(scores) for task, scores in by_task.items()}
        summary |= {"accuracy": np.mean(list(tasks.values())), "tasks": tasks}
    if kind.of_labels:
        pairs = [(gold["answer"], verdict.label) for (_, gold), verdict in zip(replies, verdicts, strict=True)]
        summary |= {"macro_f1": macro_f1(pairs), "confusions": [vars(confusion) for confusion in confusions(pairs)]}
    summary |= mean_extras([x.extras for x in verdicts], weights)
    summary |= _agreement(rows, verdicts, errors)
    return summary | {"no_answer": sum(not x.answered for x in verdicts), "errors": sum(map(bool, errors))}


def _holds_only_verdicts(out: Path) -> bool:
    """Whether writing to it loses nothing: it is a stream, or each of its lines starts as this command starts them."""
    if out.is_fifo() or out.is_char_device():
        return True
    return out.is_file() and all(_VERDICT_LINE.match(line) for line in out.read_bytes().splitlines())


def _agreement(rows: Sequence[Row], verdicts: Sequence[Verdict], errors: Sequence[str | None]) -> dict[str, Any]:
    """With the verdicts in the file's column `verdict`, on the rows that have both."""
    pairs = []
    for row, verdict, error in zip(rows, verdicts, errors, strict=True):
        if not (error or is_blank(own := row.get("verdict"))):
            if (word := as_text(own, "verdict").lower()) not in _VERDICTS:
                raise InputError(f"{row.origin}: its verdict {word[:40]!r} is none of {', '.join(_VERDICTS)}")
            pairs.append((_VERDICTS[word], verdict.score >= 1))
    if not pairs:
        return {}
    from sklearn.metrics import cohen_kappa_score

    theirs, ours = np.array(pairs).T
    kappa = float(cohen_kappa_score(theirs, ours)) if len({*theirs, *ours}) > 1 else None
    return {"compared": len(pairs), "agreement": 100 * float(np.mean(theirs == ours)), "kappa": kappa}


def _line(verdict: Verdict, error: str | None) -> dict[str, Any]:
    line: dict[str, Any] = {
        "correct": verdict.score >= 1,
        "score": verdict.score,
        "answered": verdict.answered,
        "error": error,
    }
    line |= {"reason": verdict.reason} if verdict.reason is not None else {}
    return line | verdict.extras | ({"follow_instruction_list": verdict.parts} if verdict.parts else {})
