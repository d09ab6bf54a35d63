"""A conversation's turns, as OpenAI's API, Hugging Face's templates and ShareGPT save them."""

import json
from collections.abc import Mapping
from typing import Any

from arena_ray.models.message import Message
from arena_ray.tasks.names import REASONING
from arena_ray.tasks.row import BlankError, Row, RowError, as_structure, as_text, fold, is_blank

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
TEXT_PARTS = ("text", "input_text", "output_text")
ARGUMENTS = ("arguments", "parameters", "args", "input")
LOSS_FLAGS = ("weight", "loss", "train")


def are_turns(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping) and "role" in value[0]


def unused_fields(turn: Mapping[str, Any]) -> set[str]:
    used = {"role", "from", "content", "value", "tool_calls", "function_call", "tool_call_id", *REASONING, *LOSS_FLAGS}
    used |= {"name"} if ROLES.get(str(turn.get("role", turn.get("from")))) == "tool" else set()
    return {fold(name) for name, value in turn.items() if not is_blank(value)} - used


def read_history(history: Any, padded: bool, indented: bool) -> list[Message]:
    """Earlier turns, or as in Alpaca's files, earlier pairs of a prompt and its reply."""
    if is_blank(history := as_structure(history)) or history == []:
        return []
    if isinstance(history, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        history = [{"role": x, "content": y} for pair in history for x, y in zip(("user", "gpt"), pair, strict=True)]
    return read_turns(history, padded, indented)


def read_turns(turns: Any, padded: bool, indented: bool) -> list[Message]:
    if is_blank(turns) or turns == []:
        raise BlankError("its conversation is empty")
    if not isinstance(turns, list) or not all(isinstance(turn, Mapping) for turn in turns):
        raise RowError("its conversation is not a list of turns")
    if not (messages := [message for turn in turns if (message := _message(Row(turn), padded, indented))]):
        raise RowError("its conversation has no turns")
    return messages


def read_tools(offered: Any, padded: bool) -> list[dict[str, Any]]:
    """The functions that a row offers, in the form that templates take."""
    if not are_records(offered):
        return []
    tools = [_without_nulls(tool) if padded else tool for tool in map(as_structure, as_structure(offered))]
    if not all(isinstance(tool, Mapping) and _function(tool).get("name") for tool in tools):
        raise RowError("one of its tools is not a record with a name")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def are_records(value: Any) -> bool:
    items = as_structure(value)
    return isinstance(items, list) and any(isinstance(as_structure(item), Mapping) for item in items)


def read_calls(calls: Any, padded: bool = False) -> list[dict[str, Any]]:
    """With their arguments parsed, as templates take them. OpenAI's API gives those as text."""
    read = []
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
        read.append(known_as | {"type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return read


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
    role = ROLES[name]
    calls = turn.get("tool_calls") or turn.get("function_call")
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
    text = next((text for text in map(record.get, REASONING) if isinstance(text, str)), None)
    return None if is_blank(text) else as_text(text, "reasoning")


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
    flags = {name: turn[name] for name in LOSS_FLAGS if not is_blank(turn.get(name))}
    for name, flag in flags.items():
        if flag not in (0, 1):
            raise RowError(f"a turn's {name} is {flag!r}, and can only be 0 or 1, or false or true")
    return all(flags.values())
