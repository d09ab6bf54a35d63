"""How the PEFT-Arena release (Huang et al.) turns a question into tokens, where that is not a plain chat template.

It gives vLLM text, so a tokenizer that adds a start token adds one to those that the text has already.
"""

from collections.abc import Callable, Sequence
from typing import Any

from arena_ray.models.message import Message

AS_TEXT, MEDICAL = "as text", "medical"
_LLAMA = (
    "<|begin_of_text|><|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\n"
    "Yor are a helpful assistant.\n\n<|eot_id|>"  # so spelt there
    "<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"
)
_SYSTEM = "You are a helpful assistant."
_QWEN = f"<|im_start|>system\n{_SYSTEM}<|im_end|>\n<|im_start|>user\n{{}}<|im_end|>\n<|im_start|>assistant\n"


def framing_of(messages: Sequence[Message]) -> str | None:
    return messages[-1].fields().get("framing") if messages[-1].details else None


def release_prompt(
    messages: Sequence[Message], tokenizer: Any, templated: Callable[[Sequence[Message]], str]
) -> tuple[int, ...]:
    """The release has medical prompts for two families. Any other gets Qwen's system prompt in its own template."""
    question = Message("user", messages[-1].content)
    special = tokenizer.get_added_vocab()
    if framing_of(messages) == AS_TEXT:
        text = templated([question])
    elif form := _LLAMA if "<|start_header_id|>" in special else _QWEN if "<|im_start|>" in special else None:
        text = form.format(question.content)
    else:
        text = templated([Message("system", _SYSTEM), question])
    return tuple(tokenizer.encode(text))
