"""The contract of an engine: it is started once, is handed weights, and continues or scores token ids.

It takes a request at any time, and gives back each reply as it ends. Whoever uses it calls `step` in a loop.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import TYPE_CHECKING, Any

from arena_ray.engines.remembered import Reply, recall, remember

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class EngineSetup:
    """All that is needed to start an engine."""

    folder: str
    """Gives the architecture. The weights come through `Engine.load`."""
    dtype: str = "float32"
    max_length: int = 16384
    config: dict[str, Any] = field(default_factory=dict)
    """Overrides of the folder's `config.json`."""
    trainer_bytes: int = 0
    """What a trainer keeps on the same GPU while the engine is awake."""
    takes_handles: bool = False
    """Whether that trainer may be another process, which sends its tensors by CUDA's handles."""
    options: dict[str, Any] = field(default_factory=dict)
    """The user's own arguments for vLLM."""
    gpus: int = 1
    """vLLM splits each layer among so many."""

    def context(self) -> int:
        from transformers import AutoConfig

        config = AutoConfig.from_pretrained(self.folder).get_text_config()
        return min(self.max_length, getattr(config, "max_position_embeddings", None) or self.max_length)


@dataclass(frozen=True)
class Request:
    """A prompt for an engine to continue, with how to sample and when to stop."""

    prompt: tuple[int, ...]
    max_tokens: int
    stop: tuple[int, ...] = ()
    temperature: float = 0.0
    seed: int = 0
    is_remembered: bool = False
    """Whether this machine keeps the reply for later sweeps. That is for a base, on prompts that are not a user's."""


@dataclass(frozen=True)
class Completion:
    """The tokens that an engine wrote for a request, and the version of the weights that wrote them."""

    tokens: tuple[int, ...]
    """With the stop token, if there was one."""
    logprobs: tuple[float, ...]
    """Under the distribution that was sampled; at temperature 1 for greedy decoding."""
    truncated: bool
    version: str


@dataclass(frozen=True)
class Scored:
    """The log-probability of each given token, and whether greedy decoding would have written them all."""

    logprobs: list[float]
    greedy: bool
    """Whether greedy decoding would have written these tokens."""
    top: tuple[Tensor, Tensor] | None = None
    """If asked for: the likeliest tokens at each position and their log-probabilities, each [positions, k]."""


Ended = tuple[int, Sequence[int], Sequence[float]]
"""A request's ticket, with the tokens of its reply and their log-probabilities."""


class Engine(ABC):
    """A model that holds one set of weights at a time."""

    device: torch.device
    dtype: torch.dtype
    max_length: int
    takes_disk_form = False
    """Whether it takes tensors named and fused as a checkpoint's files have them, or as a loaded model has."""
    version: str | None = None
    """Names the weights. It is None before the first load and during one, and then the engine refuses work."""

    def __init__(self) -> None:
        self._tickets = count()
        self._open: dict[int, Request] = {}
        self._ended: dict[int, Completion] = {}

    def load(self, tensors: Iterable[tuple[str, Tensor]], version: str) -> None:
        """Replace every weight in place."""
        self.begin_load()
        self.receive(tensors)
        self.end_load(version)

    def begin_load(self) -> None:
        self.cancel()
        self.version = None
        self._missing = self._begin_load()

    def receive(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        self._missing -= self._receive(tensors)

    def end_load(self, version: str) -> None:
        if self._missing:
            raise RuntimeError(f"the new weights lack {len(self._missing)} tensors, such as {min(self._missing)}")
        self._end_load()
        self.version = version

    def submit(self, request: Request) -> int:
        """Returns the ticket under which `step` will give the reply."""
        self._loaded_version()
        ticket = next(self._tickets)
        if request.is_remembered and (reply := recall(self._asked(request))):
            self._end(ticket, request, reply)
        else:
            self._submit(ticket, self._fit(request))
            self._open[ticket] = request
        return ticket

    @property
    def is_busy(self) -> bool:
        """Whether `step` has yet to give the reply to some request."""
        return bool(self._open or self._ended)

    def step(self) -> dict[int, Completion]:
        """Writes about one more token of each reply. Returns those that have ended, by their tickets."""
        if self._open:
            self._advance()
        ended, self._ended = self._ended, {}
        return ended

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        """Returns the replies in order. Those to earlier requests wait for the next `step`."""
        tickets = [self.submit(request) for request in map(self._fit, requests)]
        self._finish()
        return [self._ended.pop(ticket) for ticket in tickets]

    def cancel(self) -> None:
        """Forgets every request."""
        if self._open:
            self._cancel(list(self._open))
        self._open = {}
        self._ended = {}

    def _advance(self) -> None:
        for ticket, tokens, logprobs in self._step():
            request = self._open.pop(ticket)
            if request.is_remembered:
                remember(self._asked(request), (tokens, logprobs))
            self._end(ticket, request, (tokens, logprobs))

    def _end(self, ticket: int, request: Request, reply: Reply) -> None:
        tokens, logprobs = reply
        is_truncated = tokens[-1] not in request.stop
        self._ended[ticket] = Completion(tuple(tokens), tuple(logprobs), is_truncated, self._loaded_version())

    def _asked(self, request: Request) -> object:
        """Returns all that decides a reply. A base's version names its weights, its dtype and its engine."""
        return self.version, self.device.type, vars(request)

    def _finish(self) -> None:
        try:
            while self._open:
                self._advance()
        except BaseException:
            self.cancel()
            raise

    def score(
        self, sequences: Sequence[Sequence[int]], starts: Sequence[int] | None = None, top_k: int = 0
    ) -> list[Scored]:
        """Each sequence's tokens from its start on, at temperature 1. By default those are all but the first."""
        self._loaded_version()
        for sequence in sequences:
            self._room_after(sequence)
        self._finish()
        return self._score(sequences, starts or [1] * len(sequences), top_k)

    def sleep(self) -> None:
        """Give the device's memory back. The weights are lost; the next load wakes the engine."""
        self.cancel()
        self.version = None

    def close(self) -> None:
        """Give back all that it holds, so that another engine can start in this process."""
        self.sleep()

    def _loaded_version(self) -> str:
        if self.version is None:
            raise RuntimeError("the engine holds no complete set of weights")
        return self.version

    def _room_after(self, tokens: Sequence[int]) -> int:
        if len(tokens) >= self.max_length:
            raise ValueError(f"a prompt of {len(tokens)} tokens does not fit the context of {self.max_length}")
        return self.max_length - len(tokens)

    def _fit(self, request: Request) -> Request:
        return replace(request, max_tokens=min(request.max_tokens, self._room_after(request.prompt)))

    @abstractmethod
    def _begin_load(self) -> set[str]:
        """Get ready for new weights, and name the parameters that must arrive."""

    @abstractmethod
    def _receive(self, tensors: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Take some tensors, and name the parameters that they filled."""

    @abstractmethod
    def _end_load(self) -> None: ...

    @abstractmethod
    def _submit(self, ticket: int, request: Request) -> None: ...

    @abstractmethod
    def _step(self) -> list[Ended]: ...

    @abstractmethod
    def _cancel(self, tickets: Sequence[int]) -> None: ...

    @abstractmethod
    def _score(self, sequences: Sequence[Sequence[int]], starts: Sequence[int], top_k: int) -> list[Scored]: ...
