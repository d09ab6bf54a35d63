"""Loads an exported model for `mlflow.pyfunc`. MLflow keeps a copy of this file with it, so it needs no arena-ray."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig


class ChatModel:
    """Asks the model as it was scored. `serving.json` holds the chat to send, with a `{slot}` for the caller's text."""

    def __init__(self, folder: Path) -> None:
        self._serving = json.loads((folder / "serving.json").read_bytes())
        dtype = self._serving["dtype"]
        options = {"gguf_file": "model.gguf"} if (folder / "model.gguf").exists() else {}
        self._tokenizer = AutoTokenizer.from_pretrained(folder, **options)
        if (folder / "adapter_config.json").exists():
            from peft import PeftModel

            name, revision = self._serving["base"], self._serving["revision"]
            base = AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype=dtype, device_map="auto")
            base.generation_config = GenerationConfig.from_pretrained(folder)
            self._model = PeftModel.from_pretrained(base, folder)
        else:
            self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map="auto", **options)

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> list[str]:
        """Takes a text, a list of texts, or a DataFrame with a column for each slot. Returns a reply to each."""
        if hasattr(model_input, "to_dict"):
            model_input = model_input.to_dict("records")
        rows = [model_input] if isinstance(model_input, str | dict) else model_input
        limit = (params or {}).get("max_new_tokens", self._serving["max_new_tokens"])
        return [self._reply(self._chat(row), limit) for row in rows]

    def _chat(self, row: str | dict[str, Any]) -> list[dict[str, str]]:
        slots = self._serving["slots"]
        cells = row if isinstance(row, dict) else {"": row}
        if len(cells) == len(set(slots)) == 1:
            cells = {slots[0]: next(iter(cells.values()))}
        if missing := set(slots) - set(cells):
            raise ValueError(f"each row needs the columns {', '.join(sorted(missing))}")
        *earlier, user = self._serving["turns"]
        text, rest = "", user["content"]
        for slot in slots:
            before, _, rest = rest.partition(f"{{{slot}}}")
            text += before + str(cells[slot])
        return [*earlier, {"role": "user", "content": text + rest}]

    def _reply(self, chat: list[dict[str, str]], limit: int) -> str:
        prompt = self._tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = self._model.generate(**prompt.to(self._model.device), max_new_tokens=limit, do_sample=False)
        return str(self._tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))


def _load_pyfunc(path: str) -> ChatModel:
    return ChatModel(Path(path))
