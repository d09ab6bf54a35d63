"""Episodes: a loop that awaits the model's reply, and then the environment. One reply alone is an episode of one turn.

An episode is kept as the token ids that were sampled, with spans for what the model wrote. No reply is tokenized again.
"""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any, cast

from arena_ray.engines.engine import Completion, Engine, Request
from arena_ray.errors import InputError
from arena_ray.models.chat import Chat, Renderer, Transcript
from arena_ray.models.message import Message
from arena_ray.store.keys import seed_of
from arena_ray.tasks.forking import CrashError, Fork, ForkServer
from arena_ray.tasks.graders.environment import OWN_SECONDS, Environment, ToolResult
from arena_ray.tasks.graders.functions import ASKED
from arena_ray.tasks.graders.response import CRASHED, Played, Response
from arena_ray.tasks.graders.tool_call import calls_to, text_before_calls

MOST_ENVIRONMENTS = 256
"""So many episodes of one engine have a process at a time."""
GATHER_SECONDS = 0.25
"""An idle engine waits so long for more requests, since prompts that are read together share their prefixes."""
KILL_SECONDS = 10
"""A tool that cannot be interrupted at its limit is killed so much later, with its episode."""


@dataclass(frozen=True)
class Scene:
    """What an episode in an environment starts from."""

    environment: Environment
    tools: Sequence[Mapping[str, Any]]
    chat: Chat
    row: Mapping[str, Any]
    seed: int
    """For the environment's own chance. The episodes of a group share it, and so meet the same problem."""
    step: int = 1
    steps: int = 1


@dataclass(frozen=True)
class Opening:
    """The start of an episode. The request's `max_tokens` is for all that follows the prompt."""

    request: Request
    scene: Scene | None = None


@dataclass(frozen=True)
class Episode:
    """A finished episode: its tokens, the sampler's log-probabilities, and what its environment said."""

    transcript: Transcript
    logprobs: tuple[float, ...]
    """The sampler's, of the tokens that the model wrote."""
    truncated: bool
    version: str | None
    """Of the weights that sampled it."""
    played: Played | None = None

    @property
    def prompt(self) -> tuple[int, ...]:
        spans = self.transcript.spans
        return self.transcript.tokens[: spans[0][0] if spans else None]

    def response(self, renderer: Renderer, step: int = 1, steps: int = 1) -> Response:
        """Its text is the model's last reply, so that no grader takes a tool's result for the model's answer."""
        tokens = self.transcript.tokens
        start, end = self.transcript.spans[-1] if self.transcript.spans else (len(tokens), len(tokens))
        text = renderer.reply(tokens[:start], tokens[start:end])
        return Response.of(text, tokens[len(self.prompt) :], self.truncated, step, steps, self.played)


Loop = Generator[Request | Connection, Any, Episode]
"""It yields a request and is sent the completion, or it yields a connection and is resumed when that is ready."""


def _one_turn(request: Request) -> Loop:
    reply: Completion = yield request
    return Episode(Transcript.of_reply(request.prompt, reply.tokens), reply.logprobs, reply.truncated, reply.version)


class _Dialogue:
    """One episode between the model and an environment."""

    def __init__(self, request: Request, scene: Scene, renderer: Renderer, engine: Engine) -> None:
        self._request, self._scene, self._renderer = request, scene, renderer
        self._context = engine.max_length
        self._episode = Episode(Transcript(request.prompt, ()), (), False, engine.version)
        self._played = Played()

    def loop(self, server: ForkServer) -> Loop:
        with closing(server.fork()) as fork:
            try:
                yield from self._play(fork)
            except (CrashError, InputError) as error:
                self._played.crash = f"{CRASHED}{error}"
        return replace(self._episode, played=self._played)

    def _play(self, fork: Fork) -> Generator[Request | Connection, Any, None]:
        scene = self._scene
        yield fork.send(OWN_SECONDS, "reset", scene.row, scene.seed)
        asked = self._with_observation(fork.result())
        tokens = self._renderer.prompt([Message.of(**turn) for turn in asked])
        if len(tokens) >= self._context:
            raise CrashError(f"its prompt of {len(tokens)} tokens does not fit the context of {self._context}")
        limit = min(self._context, len(tokens) + self._request.max_tokens)
        for turn in range(scene.environment.max_turns):
            if len(tokens) >= limit:
                self._episode = replace(self._episode, truncated=True)
                break
            seed = seed_of(self._request.seed, turn)
            reply = yield replace(self._request, prompt=tokens, max_tokens=limit - len(tokens), seed=seed)
            calls = self._add_reply(tokens, reply)
            if not calls:
                break
            yield fork.send(len(calls) * scene.environment.tool_seconds + KILL_SECONDS, "call", calls)
            tokens += reply.tokens + self._add_results([name for name, _ in calls], fork.result())
        episode = replace(self._episode, played=self._played)
        yield fork.send(OWN_SECONDS, "end", asked, episode.response(self._renderer, scene.step, scene.steps))
        self._played.values, self._played.files = fork.result()

    def _with_observation(self, observation: str) -> list[dict[str, Any]]:
        *earlier, last = self._scene.row[ASKED]["turns"]
        return [*earlier, last | {"content": last["content"] + self._renderer.template.defused(observation)}]

    def _add_reply(self, prompt: tuple[int, ...], reply: Completion) -> list[tuple[str, dict[str, Any]]]:
        """Returns the calls that it makes. A reply that was cut off makes none."""
        before = self._episode
        span = len(prompt), len(prompt) + len(reply.tokens)
        transcript = Transcript(prompt + reply.tokens, (*before.transcript.spans, span))
        self._episode = Episode(transcript, before.logprobs + reply.logprobs, reply.truncated, reply.version)
        text = self._renderer.reply(prompt, reply.tokens)
        calls = [] if reply.truncated else calls_to(self._scene.tools, text)
        turn: dict[str, Any] = {"role": "assistant", "content": text}
        if calls:
            made = [{"type": "function", "function": {"name": name, "arguments": given}} for name, given in calls]
            turn |= {"content": text_before_calls(text), "tool_calls": made}
        self._played.turns.append(turn)
        return calls

    def _add_results(self, names: Sequence[str], results: Sequence[ToolResult]) -> tuple[int, ...]:
        """Returns the tokens that lie between the model's calls and its next reply."""
        named = [(name, result.text) for name, result in zip(names, results, strict=True)]
        self._played.turns += [{"role": "tool", "name": name, "content": text} for name, text in named]
        self._played.tool_errors += sum(result.has_failed for result in results)
        return self._renderer.after_calls(named)


@dataclass
class _Running:
    """An episode that is under way."""

    loop: Loop
    on_end: Callable[[Episode], None]
    has_a_process: bool


class Episodes:
    """Plays many episodes on one engine. The engine goes on with the others while an episode waits for a tool."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._renderers: dict[str, Renderer] = {}
        self._servers: dict[str, ForkServer] = {}
        self._unstarted: deque[_Running] = deque()
        self._with_the_engine: dict[int, _Running] = {}
        self._with_a_tool: dict[Connection, _Running] = {}
        self._processes = 0

    def __len__(self) -> int:
        return len(self._unstarted) + len(self._with_the_engine) + len(self._with_a_tool)

    def renderer(self, chat: Chat) -> Renderer:
        if chat.key not in self._renderers:
            self._renderers[chat.key] = Renderer(chat)
        return self._renderers[chat.key]

    def begin(self, opening: Opening, on_end: Callable[[Episode], None]) -> None:
        """A later `step` calls `on_end`."""
        scene = opening.scene
        if scene is None:
            self._resume(_Running(_one_turn(opening.request), on_end, has_a_process=False))
            return
        dialogue = _Dialogue(opening.request, scene, self.renderer(scene.chat), self._engine)
        self._unstarted.append(_Running(dialogue.loop(self._server(scene.environment)), on_end, has_a_process=True))

    def step(self) -> None:
        while self._unstarted and self._processes < MOST_ENVIRONMENTS:
            self._processes += 1
            self._resume(self._unstarted.popleft())
        for connection in self._answered():
            self._resume(self._with_a_tool.pop(connection))
        for ticket, completion in self._engine.step().items():
            self._resume(self._with_the_engine.pop(ticket), completion)

    def play(self, openings: Sequence[Opening]) -> Iterator[tuple[int, Episode]]:
        """Yields each opening's place with its episode, as soon as that ends."""
        ended: dict[int, Episode] = {}
        try:
            for place, opening in enumerate(openings):
                self.begin(opening, partial(ended.__setitem__, place))
            while self:
                self.step()
                while ended:
                    yield ended.popitem()
        finally:
            self.cancel()

    def cancel(self) -> None:
        """Drops every episode that has not ended."""
        self._engine.cancel()
        for running in (*self._with_the_engine.values(), *self._with_a_tool.values()):
            running.loop.close()
        self._unstarted.clear()
        self._with_the_engine.clear()
        self._with_a_tool.clear()
        self._processes = 0

    def close(self) -> None:
        self.cancel()
        while self._servers:
            self._servers.popitem()[1].close()

    def _server(self, environment: Environment) -> ForkServer:
        key = repr(environment)
        if key not in self._servers or not self._servers[key].is_alive:
            self._servers[key] = ForkServer(environment.session)
        return self._servers[key]

    def _answered(self) -> list[Connection]:
        """Returns the connections that are ready. It waits only if the engine has nothing to do."""
        silent = set(self._with_a_tool)
        if silent and not self._engine.is_busy:
            wait(silent)
            deadline = time.monotonic() + GATHER_SECONDS
            while silent and time.monotonic() < deadline:
                silent.difference_update(cast(list[Connection], wait(silent, deadline - time.monotonic())))
        elif silent:
            silent.difference_update(cast(list[Connection], wait(silent, 0)))
        return [connection for connection in self._with_a_tool if connection not in silent]

    def _resume(self, running: _Running, completion: Completion | None = None) -> None:
        try:
            awaited = running.loop.send(completion)
        except StopIteration as end:
            self._processes -= running.has_a_process
            running.on_end(end.value)
            return
        if isinstance(awaited, Request):
            self._with_the_engine[self._engine.submit(awaited)] = running
        else:
            self._with_a_tool[awaited] = running


def openings_of(
    request: Request,
    seeds: Sequence[int],
    environment: Environment | None,
    chat: Chat,
    row: Mapping[str, Any],
    **when: int,
) -> list[Opening]:
    """Returns an opening of the same question for each seed. `when` is a run's `step` and `steps`."""
    scene = None
    if environment:
        scene = Scene(environment, environment.tools, chat, row, seed_of(seeds[0], row), **when)
    return [Opening(replace(request, seed=seed), scene) for seed in seeds]
