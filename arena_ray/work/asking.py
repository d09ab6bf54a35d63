"""Asking a model that is not under study, such as a judge or a teacher, on one of our own engines."""

import base64
from collections.abc import Mapping, Sequence

from arena_ray.engines.engine import Request
from arena_ray.models.message import Message
from arena_ray.store.keys import seed_of
from arena_ray.work.endpoint import Answer
from arena_ray.work.generator import Generator
from arena_ray.work.point_model import PointModel

ENGINE_BATCH = {"cpu": 32, "cuda": 512}
"""Answers are stored after so many."""
ATTEMPTS = 3
"""How often one run asks for an answer that does not come."""
RETRY_TEMPERATURE = 0.7


def file_name(key: str) -> str:
    """Names the stored answer to a prompt. It is in base 32, so that `clean` sees the model's key alone."""
    return f"{base64.b32encode(bytes.fromhex(key)).decode().rstrip('=')}.json"


def ask_engine(
    tools: Generator, model: PointModel, chats: Mapping[str, Sequence[Message]], max_tokens: int, attempt: int = 0
) -> dict[str, Answer]:
    """Greedy decoding would fail in the same way again, so later attempts are sampled."""
    renderer = tools.load(model)
    context = tools.engine.max_length
    temperature = RETRY_TEMPERATURE if attempt else 0.0
    answers = dict.fromkeys(chats, Answer(failure="the texts do not fit its context"))
    requests = {}
    for name, chat in chats.items():
        tokens = renderer.prompt([turn.changed(content=renderer.template.defused(turn.content)) for turn in chat])
        if len(tokens) + min(max_tokens, context // 4) < context:
            requests[name] = Request(tokens, max_tokens, renderer.stop, temperature, seed_of(name, attempt))
    for name, completion in zip(requests, tools.engine.generate(list(requests.values())), strict=True):
        answers[name] = Answer(
            renderer.reply(requests[name].prompt, completion.tokens), is_cut_off=completion.truncated
        )
    return answers
