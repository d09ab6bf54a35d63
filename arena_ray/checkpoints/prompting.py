"""Writing, beside a checkpoint's or an export's weights, how it is to be prompted."""

import json
import re
import shutil
from pathlib import Path

from arena_ray.models.chat import Chat, Renderer
from arena_ray.models.source import (
    NAMED_TEMPLATES,
    PROCESSOR_FILES,
    TOKENIZER_FILES,
    matching,
    read_json,
    write_json,
)
from arena_ray.models.template import PLAIN, PLAIN_FORMS, TEMPLATE_DATE

_AS_PARTS = """\
{%- set given = namespace(turns=[]) -%}
{%- for turn in messages -%}
{%- set parts = [{"type": "text", "text": turn["content"]}] if turn["content"] is string else turn["content"] -%}
{%- set given.turns = given.turns + [dict(turn, content=parts)] -%}
{%- endfor -%}
{%- set messages = given.turns -%}
"""


def save_chat(chat: Chat, folder: Path) -> None:
    """The tokenizer's files as they are, the template in use, and a generation config that names the stop tokens."""
    model = chat.model.folder(weights=False)
    tokenizer = chat.tokenizer.folder(weights=False)
    for source, patterns in ((model, ("generation_config.json", *PROCESSOR_FILES)), (tokenizer, TOKENIZER_FILES)):
        for file in matching(source, patterns):
            copy = folder / file.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
    if chat.template not in (None, PLAIN):
        (folder / "chat_template.jinja").write_text(str(chat.template), encoding="utf-8")
    if not (folder / "generation_config.json").exists():
        write_json({"eos_token_id": chat.declared_stops() or None}, folder / "generation_config.json")


def save_as_scored(chat: Chat, folder: Path) -> None:
    """So that it needs no argument: greedy decoding, every stop token, and templates that hold the sweep's settings."""
    save_chat(chat, folder)
    if not chat.tokenizer.has_tokenizer():
        return
    renderer = Renderer(chat)
    path = folder / "generation_config.json"
    ids = {key: value for key, value in read_json(path).items() if key.endswith("_token_id")}
    stops = list(dict.fromkeys([renderer.end, *renderer.stop]))
    write_json(ids | {"eos_token_id": stops, "do_sample": False}, path)
    sources = _plain(renderer) if renderer.template.is_plain else chat.template or renderer.tokenizer.chat_template
    shutil.rmtree(folder / NAMED_TEMPLATES, ignore_errors=True)
    for name, source in (sources if isinstance(sources, dict) else {"default": sources}).items():
        path = folder / ("chat_template.jinja" if name == "default" else f"{NAMED_TEMPLATES}/{name}.jinja")
        path.parent.mkdir(exist_ok=True)
        path.write_text(_with_settings(source, renderer), encoding="utf-8")
    (folder / "chat_template.json").unlink(missing_ok=True)
    for path in matching(folder, ("tokenizer_config.json", "processor_config.json")):
        write_json({key: value for key, value in read_json(path).items() if key != "chat_template"}, path)


def _literal(value: object) -> str:
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _plain(renderer: Renderer) -> str:
    turns = "".join(
        f'{{%- if turn["role"] == "{role}" -%}}{{{{ {_literal(before)} + turn["content"] + {_literal(after)} }}}}'
        "{%- endif -%}\n"
        for role, (before, after) in ((role, form.split("{}")) for role, form in PLAIN_FORMS.items())
    )
    start = _literal(renderer.tokenizer.decode(list(renderer.start)))
    return (
        f"{{{{ {start} }}}}{{%- for turn in messages -%}}\n{turns}{{%- endfor -%}}\n"
        "{%- if add_generation_prompt -%}Answer:{%- endif -%}"
    )


def _with_settings(source: str, renderer: Renderer) -> str:
    """Only a caller's own system prompt wins. A date stays the one that it was scored with.

    The template's arguments are fixed, since servers define some of them unasked: llama.cpp turns thinking on.
    """
    chat = renderer.chat
    arguments = {"enable_thinking": chat.thinks} | chat.arguments
    lines = [
        f"{{%- set {name} = {_literal(value)} -%}}\n"
        for name, value in arguments.items()
        if name.isidentifier() and name in source
    ]
    if chat.system is not None:
        turn = _literal({"role": "system", "content": chat.system})
        lines.append(
            f'{{%- if messages[0]["role"] != "system" -%}}{{%- set messages = [{turn}] + messages -%}}{{%- endif -%}}\n'
        )
    lines += [_AS_PARTS] * renderer.template.takes_parts
    source = re.sub(r"""strftime_now\((["'])(.*?)\1\)""", lambda x: _literal(TEMPLATE_DATE.strftime(x[2])), source)
    if not lines:
        return source
    return "".join(lines).rstrip("\n").removesuffix("-%}") + "%}\n" + source
