"""An export's replies under stock transformers. Only the kernel that multiplies matrices is ours, to save time."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from arena_ray.models.kernels import use_fast_linear

BATCH_TOKENS = 6000


def _batches(lengths):
    """Prompts of like length go together."""
    batches = [[]]
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batches[-1] and (len(batches[-1]) + 1) * lengths[index] > BATCH_TOKENS:
            batches.append([])
        batches[-1].append(index)
    return batches


def replies(folder, prompts, max_tokens):
    """Decodes greedily, in fp32."""
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    use_fast_linear(model)
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    lengths = [len(tokens) + max_tokens // 2 for tokens in tokenizer(texts)["input_ids"]]
    written = {}
    for batch in _batches(lengths):
        encoded = tokenizer([texts[index] for index in batch], padding=True, return_tensors="pt")
        tokens = model.generate(**encoded, max_new_tokens=max_tokens, do_sample=False)
        decoded = tokenizer.batch_decode(tokens[:, encoded["input_ids"].shape[1] :], skip_special_tokens=True)
        written.update(zip(batch, decoded, strict=True))
    return [written[index] for index in range(len(prompts))]
