"""Tool calls: the reply calls the gold functions, in any order, with equal arguments, and no other."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from arena_ray.models.thinking import after_thinking
from arena_ray.tasks.graders.json import same, values_in
from arena_ray.tasks.graders.verdict import Verdict
from arena_ray.tasks.names import ANSWERS
from arena_ray.tasks.row import Row
from arena_ray.tasks.turns import read_calls

Call = tuple[str, dict[str, Any]]

_NAME_BEFORE_JSON = re.compile(
    r"(?:\[TOOL_CALLS\]|<function=|to=functions\.|tool\u2581sep\uff5c>|tool\u2581call\u2581begin\uff5c>(?!function<))([\w.-]+)[^{]{0,80}\Z"
)
_TAGGED = (  # what opens and closes a call, what opens an argument, what ends its name, and what ends its value
    ("<function=", "</function>", "<parameter=", ">", "</parameter>"),
    ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "</arg_value>"),
)
_OPENINGS = ("<tool_call>", "<function=", "[TOOL_CALLS]", "<|tool_call_start|>", "<function_calls>")


class _Untyped(str):
    """A value between tags, which does not show whether it is text or JSON."""


def gold(row: Row) -> dict[str, Any]:
    """With no calls, the right reply calls nothing."""
    return {
        "calls": [
            call["function"] for call in read_calls(row.first("tool_calls", *ANSWERS, "answers"), row.file.pads_records)
        ]
    }


def _in_tags(text: str) -> Iterator[Call]:
    """As Qwen3.5 and GLM write them."""
    for opening, closing, argument_opening, name_end, value_end in _TAGGED:
        for call in (part.partition(closing)[0] for part in text.split(opening)[1:] if closing in part):
            name, *arguments = call.split(argument_opening)
            if re.fullmatch(r"[\w.-]+", name := name.strip().removesuffix(">")):
                pairs = (argument.partition(value_end)[0].partition(name_end) for argument in arguments)
                yield name, {key: _Untyped(_value(value)) for key, _, value in pairs}


def _value(text: str) -> str:
    return text.split("<arg_value>", 1)[-1].removeprefix("\n").removesuffix("\n")


def _in_json(text: str) -> Iterator[Call]:
    """As Qwen, Hermes and Llama write them; or with the name before the arguments, as Mistral and DeepSeek do."""
    for start, value in values_in(text):
        if isinstance(value, dict) and (named := _NAME_BEFORE_JSON.search(text[max(0, start - 200) : start])):
            yield named[1], value
            continue
        for record in value if isinstance(value, list) else [value]:
            record = record.get("function", record) if isinstance(record, dict) else None
            if isinstance(record, dict) and isinstance(record.get("name"), str):
                arguments = record.get("arguments", record.get("parameters", {} if len(record) == 1 else None))
                with suppress(ValueError):
                    if isinstance(
                        arguments := json.loads(arguments) if isinstance(arguments, str) else arguments, dict
                    ):
                        yield record["name"], arguments


def _in_python(text: str) -> Iterator[Call]:
    """As LFM2 and OLMo write them. The text is parsed, never run."""
    text = re.split(r"<\|tool_call_start\|>|<function_calls>", text, maxsplit=1)[-1]
    text = re.split(r"<\|tool_call_end\|>|</function_calls>", text, maxsplit=1)[0]
    calls = []
    with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
        tree = ast.parse(text.strip())
        for statement in tree.body:
            value = getattr(statement, "value", None)
            for node in value.elts if isinstance(value, ast.List) else [value]:
                if not isinstance(node, ast.Call) or node.args:
                    return
                calls.append((ast.unparse(node.func), {str(x.arg): _literal(x.value) for x in node.keywords}))
        yield from calls


def _literal(node: ast.expr) -> Any:
    return json.loads(node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)


def _calls_in(response: str) -> list[Call]:
    return next(filter(None, (list(read(response)) for read in (_in_tags, _in_python, _in_json))), [])


def _typed(given: Any, is_text: bool) -> Any:
    if not isinstance(given, _Untyped):
        return given
    if not is_text:
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
                return parse(given)
    return str(given)


def calls_to(tools: Sequence[Mapping[str, Any]], reply: str) -> list[Call]:
    """Returns the calls that a reply makes after any reasoning.

    With no mark of a call, JSON or code is one only if it names a tool. Otherwise it is the model's answer.
    """
    parameters = {tool["function"]["name"]: tool["function"]["parameters"]["properties"] for tool in tools}
    said = after_thinking(reply)
    is_marked = any(opening in said for opening in _OPENINGS)
    calls = []
    for name, arguments in _calls_in(said):
        if is_marked or name in parameters:
            types = {key: schema.get("type") for key, schema in parameters.get(name, {}).items()}
            calls.append((name, {key: _typed(x, types.get(key) == "string") for key, x in arguments.items()}))
    return calls


def text_before_calls(reply: str) -> str:
    """It is empty if no mark shows where the calls begin."""
    return reply[: min((reply.find(opening) for opening in _OPENINGS if opening in reply), default=0)].strip()


def _equal(given: Any, expected: Any) -> bool:
    return same(_typed(given, isinstance(expected, str)), expected)


def _matches(call: Call, expected: dict[str, Any]) -> bool:
    (name, given), arguments = call, expected["arguments"]
    return (
        name == expected["name"]
        and given.keys() == arguments.keys()
        and all(_equal(given[x], arguments[x]) for x in given)
    )


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    calls = _calls_in(response)
    if max(map(response.count, _OPENINGS)) > len(calls):  # one is broken or cut off
        return Verdict(0.0, bool(calls), {"right_function": 0.0})
    if not gold["calls"]:
        return Verdict(
            float(not calls and bool(response.strip())), bool(response.strip()), {"right_function": float(not calls)}
        )
    unmatched = list(calls)
    for expected in gold["calls"]:
        if match := next((call for call in unmatched if _matches(call, expected)), None):
            unmatched.remove(match)
    right_function = sorted(name for name, _ in calls) == sorted(call["name"] for call in gold["calls"])
    return Verdict(float(right_function and not unmatched), bool(calls), {"right_function": float(right_function)})
