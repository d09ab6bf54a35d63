"""Names and seeds that follow from content."""

import hashlib
import json
import re
from typing import Any

KEY = "[0-9a-f]{24}"


def key_of(*parts: Any) -> str:
    """96 bits of the SHA-256 of plain data."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def keys_in(text: str) -> list[str]:
    return re.findall(rf"(?<![0-9a-f]){KEY}(?![0-9a-f])", text)


def seed_of(*parts: Any) -> int:
    return int(key_of(*parts)[:15], 16)
