"""`arena-ray predict`."""

import csv
import io
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from tqdm import tqdm

from arena_ray.checkpoints.task_file import TaskFile
from arena_ray.commands.outputs import require_replaceable
from arena_ray.errors import InputError
from arena_ray.models.chat import Chat, Renderer
from arena_ray.models.instruction import Instruction
from arena_ray.models.message import Message
from arena_ray.models.source import Source
from arena_ray.report.formats import inert
from arena_ray.report.naming import counted
from arena_ray.store.writing import write_whole
from arena_ray.tasks.files import read_rows
from arena_ray.tasks.row import BlankError, Row, RowError, fold
from arena_ray.tasks.schema import Schema
from arena_ray.tasks.task import BenchmarkSettings
from arena_ray.work.predict import Prediction, engine_for, predict

BATCH_ROWS = 256
SUFFIXES = ".csv", ".tsv", ".jsonl"

Record = dict[str, Any]
Chats = dict[int, tuple[Message, ...]]
"""By their rows' places. A row with no prompt has none."""


def run(
    model: Path, file: Path, out: Path | None, column: str | None, base: str | None, say: Callable[[str], None]
) -> list[Record]:
    """Returns the file's rows with their predictions, and writes them to `out`."""
    if out:
        if out.suffix.lower() not in SUFFIXES or not out.parent.is_dir():
            raise InputError(f"--out {out} must end in one of {', '.join(SUFFIXES)}, and be in a folder that exists")
        require_replaceable(out, lambda _: False)
    if not any(model.glob("*config.json")):
        raise InputError(f"{model} holds no model or adapter: name the folder that --out or `export` wrote")
    task = TaskFile.read(model)
    rows = list(read_rows(file, [column] if column else list(task.reading.columns.values())))
    if not rows:
        raise InputError(f"{file} has no rows")
    for note in rows[0].file.notes:
        say(f"warning: {note}")
    if rows[0].file.unnamed:
        say(f"warning: the output leaves out {', '.join(sorted(rows[0].file.unnamed))}, which no header names")
    chats = _chats(rows, task, column)
    source = Source.find(str(model))
    renderer = Renderer(Chat(source, source))
    engine = engine_for(model, base)
    _require_room(rows, chats, renderer, engine.max_length - (task.max_tokens if task.labels else 1))
    distinct = sorted(set(chats.values()), key=lambda chat: len(chat[-1].content))
    predictions: dict[tuple[Message, ...], Prediction] = {}
    with tqdm(total=len(distinct), unit=" prompts", leave=False, disable=None) as progress:
        for start in range(0, len(distinct), BATCH_ROWS):
            batch = distinct[start : start + BATCH_ROWS]
            predictions.update(zip(batch, predict(engine, renderer, task, batch), strict=True))
            progress.update(len(batch))
    by_row = {place: predictions[chat] for place, chat in chats.items()}
    records = _records(rows, by_row, task, is_a_spreadsheet=out is not None and out.suffix.lower() != ".jsonl")
    if blank := len(rows) - len(chats):
        say(f"warning: no prompt, and so no prediction, in {counted(blank, 'row')}")
    if cut_off := sum(prediction.is_cut_off for prediction in by_row.values()):
        say(f"warning: the reply was cut off at {task.max_tokens} tokens in {counted(cut_off, 'row')}")
    if out:
        write_whole(out, _as_text(records, out.suffix.lower()).encode())
        say(f"wrote {counted(len(records), 'row')} to {out}")
    return records


def _schema(rows: Sequence[Row], task: TaskFile, column: str | None) -> Schema:
    """The prompt is the column that the user names, else that of the training file, else one with a usual name."""
    columns = {role: name for role, name in task.reading.columns.items() if name in rows[0]}
    template = task.reading.prompt if "prompt" in columns else task.template
    slots = set(Instruction(template=task.template).slots)
    if column and len(slots) > 1:
        raise InputError(f"--column cannot stand for all that this model is asked with: {', '.join(sorted(slots))}")
    if column:
        columns["prompt"] = column
        template = task.template and task.template.replace(f"{{{min(slots, default='prompt')}}}", "{prompt}")
    ignore = [name for name in task.reading.ignore if name in rows[0] and name != fold(column or "")]
    schema = Schema.infer(
        rows, BenchmarkSettings.model_validate({"path": "rows", "columns": columns, "ignore": ignore}), template
    )
    if not (schema.chat or schema.prompt or template):
        raise InputError(f"{rows[0].origin}: which of {', '.join(rows[0])} holds the prompts? Give --column NAME")
    return replace(schema, instruction=task.instruction)


def _chats(rows: Sequence[Row], task: TaskFile, column: str | None) -> Chats:
    """A row with no system prompt of its own gets the one that all of the task's rows had."""
    schema = _schema(rows, task, column)
    chats = {}
    for place, row in enumerate(rows):
        try:
            chats[place] = _with_system(schema.conversation(row, with_reply=False)[0], task)
        except BlankError:
            continue
        except RowError as error:
            raise InputError(f"{row.origin}: {error}") from error
    if not chats:
        raise InputError(f"{rows[0].origin}: its prompt is empty, and so is that of every other row")
    return chats


def _with_system(chat: tuple[Message, ...], task: TaskFile) -> tuple[Message, ...]:
    if task.system is None:
        return chat
    if chat[0].role != "system":
        return (Message("system", task.system), *chat)
    if chat[0].content == task.instruction:
        return (chat[0].changed(content=task.system), *chat[1:])
    return chat


def _require_room(rows: Sequence[Row], chats: Chats, renderer: Renderer, limit: int) -> None:
    for place, chat in chats.items():
        try:
            if tokens := renderer.tokens_past(limit, chat):
                raise InputError(f"its {tokens} tokens do not fit the model, which takes {limit}")
        except InputError as error:
            raise InputError(f"{rows[place].origin}: {error}") from error


def _records(
    rows: Sequence[Row], predictions: dict[int, Prediction], task: TaskFile, is_a_spreadsheet: bool
) -> list[Record]:
    """The file's own columns stay as they are, so a new one takes a name that is free."""
    spellings = rows[0].file.spellings
    taken = set(map(fold, spellings))

    def free(name: str) -> str:
        numbered = (name if number == 1 else f"{name}_{number}" for number in count(1))
        return next(candidate for candidate in numbered if candidate not in taken)

    answer = free("prediction")
    probability = free("probability")
    records = []
    for place, row in enumerate(rows):
        record = {spellings[name]: cell for name, cell in row.items()} | {answer: None}
        prediction = predictions.get(place)
        if prediction:
            record[answer] = inert(prediction.text) if is_a_spreadsheet and not task.labels else prediction.text
        if task.labels:
            record[probability] = prediction.probability if prediction else None
        records.append(record)
    return records


def _as_text(records: Sequence[Record], suffix: str) -> str:
    if suffix == ".jsonl":
        return "".join(json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records)
    text = io.StringIO()
    header = list(dict.fromkeys(name for record in records for name in record))
    writer = csv.DictWriter(text, header, dialect="excel-tab" if suffix == ".tsv" else "excel")
    writer.writeheader()
    for record in records:
        nested = {name: json.dumps(x, default=str) for name, x in record.items() if isinstance(x, list | dict)}
        writer.writerow(record | nested)
    return text.getvalue()
