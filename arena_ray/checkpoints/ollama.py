"""A `Modelfile` with which Ollama asks a GGUF file as its model was scored.

Ollama does not run a file's Jinja template. It takes whichever of its own templates looks most alike, and so loses a
default system prompt or a closed think block. This writes the scored template in Go's syntax instead, from the text
that it puts around marked turns.
"""

import json
import re
from contextlib import suppress

from arena_ray.errors import InputError
from arena_ray.models.chat import Renderer
from arena_ray.models.message import Message

_MARK = "@turn@"
_TEMPLATE = """\
{{- if .System }}<before_system>{{ .System }}<after_system>{{ else }}<opening>{{ end }}
{{- range $place, $turn := .Messages }}
{{- $last := eq (len (slice $.Messages $place)) 1 }}
{{- if eq .Role "user" }}{{ .Content }}{{ if $last }}<before_reply>{{ else }}<before_earlier_reply>{{ end }}
{{- else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}<after_earlier_reply>{{ end }}
{{- end }}
{{- end }}"""


def modelfile(file: str, renderer: Renderer, context: int) -> str:
    """Ollama's own defaults would sample, penalise repeats, and cut a prompt that passes 4,096 tokens."""
    lines = [f"FROM ./{file}", f'TEMPLATE """{_go_template(renderer)}"""']
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1", f"PARAMETER num_ctx {context}"]
    lines += [f"PARAMETER stop {_quoted(renderer.tokenizer.decode([token]))}" for token in renderer.stop]
    return "\n".join(lines) + "\n"


def _go_template(renderer: Renderer) -> str:
    opening, before_reply = _around(renderer, "user")
    *_, before_earlier_reply, after_earlier_reply, _ = _around(renderer, "user", "assistant", "user")
    before_system, after_system = opening, "\n\n"  # where the template has no place for one
    with suppress(InputError):
        before_system, after_system, _ = _around(renderer, "system", "user")
    texts = {
        "opening": opening,
        "before_system": before_system,
        "after_system": after_system,
        "before_reply": before_reply,
        "before_earlier_reply": before_earlier_reply,
        "after_earlier_reply": after_earlier_reply,
    }
    return re.sub(r"<(\w+)>", lambda name: f"{{{{ {_quoted(texts[name[1]])} }}}}", _TEMPLATE)


def _around(renderer: Renderer, *roles: str) -> list[str]:
    """Returns the text before, between and after turns of these roles. Ollama adds the tokenizer's start itself."""
    text = renderer.text([Message(role, _MARK) for role in roles])
    return text.removeprefix(renderer.tokenizer.decode(list(renderer.start))).split(_MARK)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
