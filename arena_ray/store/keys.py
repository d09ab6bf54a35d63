"""Names and seeds that follow from content."""

import hashlib
import json
from typing import Any


def key_of(*parts: Any) -> str:
    """96 bits of the SHA-256 of plain data."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def seed_of(*parts: Any) -> int:
    return int(key_of(*parts)[:15], 16)
