"""A conversation's turns, as OpenAI's API, Hugging Face's templates and ShareGPT save them."""

import json
from collections.abc import Mapping
from typing import Any

from arena_ray.models.message import Message
from arena_ray.tasks.names import REASONING
from arena_ray.tasks.row import BlankError, Row, RowError, as_structure, as_text, is_blank

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
TEXT_PARTS = ("text", "input_text", "output_text")
ARGUMENTS = ("arguments", "parameters", "args", "input")
LOSS_FLAGS = ("weight", "loss", "train")


def read_turns(turns: Any, row: Row, column: str, indented: bool) -> list[Message]:
    """The fields of a turn that it has no use for are noted on the row, under `column`."""
    if is_blank(turns) or turns == []:
        raise BlankError("its conversation is empty")
    if not isinstance(turns, list) or not all(isinstance(turn, Mapping) for turn in turns):
        raise RowError("its conversation is not a list of turns")
    messages: list[Message] = []
    for turn in map(Row, turns):
        messages += filter(None, [_message(turn, row.file.pads_records, indented)])
        row.passed_over.update(f"{column}.{field}" for field in turn.unused())
    if not messages:
        raise RowError("its conversation has no turns")
    return messages


def read_tools(row: Row) -> list[dict[str, Any]]:
    """The functions that a row offers, in the form that templates take."""
    if (column := next((column for column in ("tools", "functions") if _are_records(row.peek(column))), None)) is None:
        return []
    tools = [_without_nulls(x) if row.file.pads_records else x for x in map(as_structure, as_structure(row[column]))]
    if not all(isinstance(tool, Mapping) and _function(tool).get("name") for tool in tools):
        raise RowError("one of its tools is not a record with a name")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _are_records(value: Any) -> bool:
    """Or else a column of that name is about something else, and is named as unused."""
    return isinstance(items := as_structure(value), list) and any(isinstance(as_structure(x), Mapping) for x in items)


def read_calls(calls: Any, padded: bool = False) -> list[dict[str, Any]]:
    """With their arguments parsed, as templates take them. OpenAI's API gives those as text."""
    found = []
    calls = [] if is_blank(calls) else as_structure(calls)
    for call in calls if isinstance(calls, list) else [calls]:
        if not (isinstance(call, Mapping) and (function := _function(call)).get("name")):
            raise RowError("one of its tool calls is not a record with a name")
        given = next((function[name] for name in ARGUMENTS if function.get(name) is not None), None)
        if given is None and (others := [name for name, value in function.items() if isinstance(value, Mapping)]):
            raise RowError(f"its call of {function['name']} has '{others[0]}' where 'arguments' is expected")
        arguments = {} if is_blank(given) else as_structure(_without_nulls(given) if padded else given)
        if not isinstance(arguments, Mapping):
            raise RowError(f"the arguments of its call of {function['name']} are not a JSON object")
        known_as = {"id": call["id"]} if call.get("id") else {}
        found.append(known_as | {"type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return found


def _function(record: Mapping[str, Any]) -> Mapping[str, Any]:
    return record["function"] if isinstance(record.get("function"), Mapping) else record


def _without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _without_nulls(inner) for name, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _message(turn: Row, padded: bool, indented: bool) -> Message | None:
    """None for an empty system prompt."""
    if (name := str(turn.first("role", "from")).lower()) not in ROLES:
        raise RowError(f"it has a turn of role '{name}'; the roles are system, developer, user, assistant and tool")
    role, calls = ROLES[name], turn.get("tool_calls") or turn.get("function_call")
    if calls and role != "assistant":
        raise RowError(f"its {role} turn calls a tool, which only the assistant can")
    content = None if calls and not ("content" in turn or "value" in turn) else turn.first("content", "value")
    if name == "function_call":
        calls, content = content, None
    if role == "tool":
        return Message.of(role, _result(content), tool_call_id=turn.get("tool_call_id"), name=turn.get("name"))
    if is_blank(content := _joined(content)) and role == "system":
        return None
    text = "" if calls and is_blank(content) else as_text(content, f"{role} turn", indented)
    if role != "assistant":
        return Message(role, text)
    details = {"tool_calls": read_calls(calls or None, padded), "reasoning_content": reasoning_in(turn)}
    return Message.of(role, text, _is_supervised(turn), **details)


def reasoning_in(record: Row) -> str | None:
    column = next((column for column in REASONING if isinstance(record.peek(column), str)), None)
    return None if column is None or is_blank(record[column]) else as_text(record[column], "reasoning")


def _joined(content: Any) -> Any:
    """Parts are joined with nothing between them, as the templates that take parts do it."""
    if not isinstance(content, list):
        return content
    for part in content:
        if not _is_text(part):
            kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
            raise RowError(f"a turn has a part of type '{kind}', and only text can be read")
    return "".join(part if isinstance(part, str) else part["text"] for part in content)


def _is_text(part: Any) -> bool:
    if isinstance(part, Mapping):
        return part.get("type", "text") in TEXT_PARTS and isinstance(part.get("text"), str)
    return isinstance(part, str)


def _result(content: Any) -> str:
    if (
        isinstance(content, list)
        and content
        and all(isinstance(part, Mapping) and "type" in part and _is_text(part) for part in content)
    ):
        return _joined(content)
    return content if isinstance(content, str) else "" if content is None else json.dumps(content, ensure_ascii=False)


def _is_supervised(turn: Row) -> bool:
    flags = {name: turn[name] for name in LOSS_FLAGS if not is_blank(turn.peek(name))}
    for name, flag in flags.items():
        if flag not in (0, 1):
            raise RowError(f"a turn's {name} is {flag!r}, and can only be 0 or 1, or false or true")
    return all(flags.values())
