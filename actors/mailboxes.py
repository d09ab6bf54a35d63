"""How the driver, Tune's trials and the workers tell each other things. The actor itself imports only Ray."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import ray

DRIVER = "driver"


class _Mailboxes:
    """A queue of messages for each recipient."""

    def __init__(self) -> None:
        self._boxes: dict[str, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)

    async def put(self, letter: Any, boxes: Sequence[str]) -> None:
        for box in boxes:
            self._boxes[box].put_nowait(letter)

    async def take(self, box: str) -> Any:
        return await self._boxes[box].get()


class Mailboxes:
    """Named queues, which any process of the job can write to. A letter goes to the driver unless it says otherwise."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._actor = ray.remote(_Mailboxes).options(**options).remote()

    def put(self, letter: Any, boxes: Sequence[str] = (DRIVER,)) -> None:
        ray.get(self._actor.put.remote(letter, boxes))

    async def put_async(self, letter: Any) -> None:
        await self._actor.put.remote(letter, [DRIVER])

    def take(self, box: str = DRIVER) -> Any:
        """Waits for the box's next letter."""
        return ray.get(self._actor.take.remote(box))

    def close(self) -> None:
        ray.kill(self._actor)
