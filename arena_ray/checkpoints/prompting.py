"""Writing, beside a checkpoint's or an export's weights, how it is to be prompted."""

import shutil
from pathlib import Path

from arena_ray.models.chat import PLAIN, Chat, Renderer
from arena_ray.models.source import PROCESSOR_FILES, TOKENIZER_FILES, matching, read_json, write_json


def save_chat(chat: Chat, folder: Path) -> None:
    """The tokenizer's files as they are, the template in use, and a generation config that names the stop tokens."""
    sources = matching(chat.model.folder(weights=False), ("generation_config.json", *PROCESSOR_FILES))
    for file in sources + matching(chat.tokenizer.folder(weights=False), TOKENIZER_FILES):
        shutil.copyfile(file, folder / file.name)
    if chat.template not in (None, PLAIN):
        (folder / "chat_template.jinja").write_text(str(chat.template), encoding="utf-8")
    if not (folder / "generation_config.json").exists():
        write_json({"eos_token_id": chat.declared_stops() or None}, folder / "generation_config.json")


def stop_at_the_end_token(chat: Chat, folder: Path) -> None:
    """Scoring stops at the tokenizer's end token, and `generate` only at those of the generation config."""
    if not matching(folder, ("tokenizer.*", "vocab.*")):
        return
    end, declared, path = (
        Renderer(chat).tokenizer.eos_token_id,
        chat.declared_stops(),
        folder / "generation_config.json",
    )
    stops = declared if end in (None, *declared) else [end, *declared]
    if (config := read_json(path)).get("eos_token_id") not in (stops, *stops[: len(stops) == 1]):
        write_json(config | {"eos_token_id": stops}, path)
