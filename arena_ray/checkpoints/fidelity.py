"""Whether an export is the model that was scored. It is loaded as a user would, and asked stored questions again."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from arena_ray.errors import ArenaError
from arena_ray.methods.adapter import ADAPTER_CONFIG
from arena_ray.models.chat import Renderer
from arena_ray.models.decoder import default_device
from arena_ray.models.message import Message

COMPARED_TOKENS = 48
TIE = {torch.float32: 0.02, torch.float16: 0.25, torch.bfloat16: 1.0}
"""Two tokens whose logits are this close may swap places under other kernels. In bf16, a tuned 135M model's tokens
have swapped at 0.5."""


@dataclass(frozen=True)
class Exchange:
    """A stored question with its greedy reply."""

    messages: tuple[Message, ...]
    prompt: str
    response: str
    tokens: int
    is_cut_off: bool

    def as_arguments(self, renderer: Renderer) -> tuple[list[dict[str, Any]], Any]:
        """Its turns and its tools, as a user would give them."""
        turns = [turn.fields() | {"content": renderer.template.cleaned(turn.content)} for turn in self.messages]
        return turns, turns[0].pop("tools", None)


def count_same_replies(folder: Path, base: Path, dtype: str, exchanges: Sequence[Exchange], renderer: Renderer) -> int:
    """Any other reply parts from the stored one at a tie, or it is an error."""
    from transformers import AutoTokenizer

    model = _loaded(folder, base, dtype)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    same = 0
    for exchange in exchanges:
        turns, tools = exchange.as_arguments(renderer)
        prompt = tokenizer.apply_chat_template(turns, tools, add_generation_prompt=True, return_dict=False)
        if (text := renderer.decode(prompt)) != exchange.prompt:
            raise ArenaError(
                f"the export would be asked {text[-200:]!r}, and what was scored {exchange.prompt[-200:]!r}"
            )
        is_whole = exchange.tokens <= COMPARED_TOKENS
        limit = exchange.tokens + 2 * (not exchange.is_cut_off) if is_whole else COMPARED_TOKENS
        asked = torch.tensor([prompt], device=model.device)
        options = {"max_new_tokens": limit, "output_logits": True, "return_dict_in_generate": True}
        output = model.generate(input_ids=asked, attention_mask=torch.ones_like(asked), **options)
        tokens = output.sequences[0, len(prompt) :].tolist()
        reply = renderer.reply(prompt, tokens)
        if reply == exchange.response or (not is_whole and exchange.response.startswith(reply.rstrip("\ufffd"))):
            same += 1
            continue
        starts = (renderer.reply(prompt, tokens[:count]).rstrip("\ufffd") for count in range(1, len(tokens) + 1))
        parting = next(
            (place for place, x in enumerate(starts) if not exchange.response.startswith(x)), len(tokens) - 1
        )
        best, second = output.logits[parting][0].topk(2).values.tolist()
        if best - second > TIE[model.dtype]:
            raise ArenaError(
                f"the export is not the model that was scored, so it was not written: to "
                f"{exchange.messages[-1].content[:80]!r} it replies {reply[:99]!r}, and not {exchange.response[:99]!r}"
            )
    return same


def _loaded(folder: Path, base: Path, dtype: str) -> Any:
    import transformers
    from peft import PeftModel

    if not (is_adapter := (folder / ADAPTER_CONFIG).exists()):
        base = folder
    is_text_only = type(transformers.AutoConfig.from_pretrained(base)) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    kind = transformers.AutoModelForCausalLM if is_text_only else transformers.AutoModelForImageTextToText
    model: Any = kind.from_pretrained(base, dtype=dtype if is_adapter else "auto")
    if is_adapter:
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        model = PeftModel.from_pretrained(model, folder)
    return model.to(default_device())
