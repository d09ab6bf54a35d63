"""Writing, beside a checkpoint's or an export's weights, how it is to be prompted."""

import shutil
from pathlib import Path

from arena_ray.models.chat import PLAIN, Chat
from arena_ray.models.source import TOKENIZER_FILES, matching, write_json


def save_chat(chat: Chat, folder: Path) -> None:
    """The tokenizer's files as they are, the template in use, and a generation config that names the stop tokens."""
    sources = matching(chat.model.folder(weights=False), ("generation_config.json",))
    for file in sources + matching(chat.tokenizer.folder(weights=False), TOKENIZER_FILES):
        shutil.copyfile(file, folder / file.name)
    if chat.template not in (None, PLAIN):
        (folder / "chat_template.jinja").write_text(str(chat.template), encoding="utf-8")
    if not (folder / "generation_config.json").exists():
        write_json({"eos_token_id": chat.declared_stops() or None}, folder / "generation_config.json")
