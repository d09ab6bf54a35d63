"""Applying an exported model to prompts."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.checkpoints.task_file import TaskFile
from arena_ray.engines.engine import Engine, EngineSetup, Request
from arena_ray.engines.transformers_engine import TransformersEngine
from arena_ray.methods.adapter import ADAPTER_CONFIG
from arena_ray.models.chat import Renderer
from arena_ray.models.message import Message
from arena_ray.models.source import read_json
from arena_ray.models.thinking import after_thinking
from arena_ray.models.weights import Weights
from arena_ray.updates.variants import Interpolate


class Prediction(NamedTuple):
    """A model's reply to one prompt."""

    text: str
    probability: float | None = None
    """For a label, the probability that the model writes just that."""
    is_cut_off: bool = False


def engine_for(folder: Path, base: str | None) -> Engine:
    """Returns an engine that holds the model in the folder, in its own dtype. An adapter is merged in fp32."""
    if (folder / ADAPTER_CONFIG).exists():
        checkpoint = Checkpoint.open(str(folder), base)
        engine = TransformersEngine(EngineSetup(str(checkpoint.base.folder())))
        engine.load(checkpoint.merge(Interpolate(), engine.dtype), "export")
    else:
        engine = TransformersEngine(EngineSetup(str(folder), read_json(folder / "config.json").get("dtype", "float32")))
        engine.use_own_weights(Weights.of_model(folder), "export")
    return engine


def predict(engine: Engine, renderer: Renderer, task: TaskFile, chats: Sequence[Sequence[Message]]) -> list[Prediction]:
    """Decodes greedily, as the model was scored. If a reply is not a label and should be, the likeliest is taken."""
    prompts = [renderer.prompt(chat) for chat in chats]
    completions = engine.generate([Request(prompt, task.max_tokens, renderer.stop) for prompt in prompts])
    predictions = []
    for chat, prompt, completion in zip(chats, prompts, completions, strict=True):
        text = after_thinking(renderer.reply(prompt, completion.tokens)).strip()
        if not task.labels:
            predictions.append(Prediction(text, is_cut_off=completion.truncated))
        elif text in task.labels and not completion.truncated:
            predictions.append(Prediction(text, math.exp(sum(completion.logprobs))))
        else:
            predictions.append(_likeliest_label(engine, renderer, task.labels, chat))
    return predictions


def _likeliest_label(engine: Engine, renderer: Renderer, labels: Sequence[str], chat: Sequence[Message]) -> Prediction:
    replies = [renderer.transcripts([*chat, Message("assistant", label)])[-1] for label in labels]
    scores = engine.score([reply.tokens for reply in replies], [reply.spans[-1][0] for reply in replies])
    logprob, label = max(zip((sum(scored.logprobs) for scored in scores), labels, strict=True))
    return Prediction(label, math.exp(logprob))
