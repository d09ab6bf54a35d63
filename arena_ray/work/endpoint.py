"""A model behind an OpenAI-compatible endpoint."""

import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing import TimeoutError as NoReplyError
from multiprocessing.pool import ThreadPool
from typing import Any, cast
from urllib.parse import urlsplit

from arena_ray.config.schema import AskedModel
from arena_ray.errors import ArenaError
from arena_ray.models.message import Message

RETRIES = 8
REQUEST_SECONDS = 300
LONGEST_SILENCE = 600
SILENCE_PAST_A_BUDGET = 20
QUOTED_CHARACTERS = 300
OPENAI_URL = "https://api.openai.com/v1"
_NEUTRAL_HEADERS = ("Accept", "Content-Type", "User-Agent")


@dataclass(frozen=True)
class Answer:
    """What a model wrote to one prompt, or why it wrote nothing that can be used."""

    text: str = ""
    failure: str | None = None
    is_cut_off: bool = False
    is_refused: bool = False
    """Whether the failure is one that asking again would repeat."""


class Endpoint:
    """Asks several prompts at a time. After the endpoint has once gone silent, it is not waited for again."""

    def __init__(self, settings: AskedModel, schema: dict[str, Any] | None = None, deadline: float = math.inf) -> None:
        """Replies are asked to follow any JSON `schema`. `deadline` is the time at which a sweep's budget ends."""
        import openai

        self._settings = settings
        self._deadline = deadline
        self._silence: str | None = None
        self._wishes: dict[str, Any] = {"temperature": 0}
        """Sent for as long as the endpoint takes them. Reasoning models refuse a temperature."""
        if schema:
            form = {"name": "reply", "strict": True, "schema": schema}
            self._wishes["response_format"] = {"type": "json_schema", "json_schema": form}
        is_openais = _origin(str(settings.url)) == _origin(os.environ.get("OPENAI_BASE_URL") or OPENAI_URL)
        variable = settings.key_variable or ("OPENAI_API_KEY" if is_openais else None)
        self._key = os.environ.get(variable) if variable else None
        self._client = openai.OpenAI(
            base_url=settings.url, api_key=self._key or "none", max_retries=RETRIES, timeout=REQUEST_SECONDS
        )
        self._headers: dict[str, Any] = {}
        if not is_openais:  # the client also takes an organisation, a project and further headers from the environment
            self._headers = {name: openai.omit for name in self._client.default_headers if name not in _NEUTRAL_HEADERS}
            self._headers["Authorization"] = f"Bearer {self._key or 'none'}"

    def ask(self, chats: Mapping[str, Sequence[Message]]) -> Iterator[tuple[str, Answer]]:
        """Yields each chat's key with its answer, as that arrives. Ctrl-C does not wait for those under way.

        After an error nothing more is asked. The answers under way are paid for, so they are still yielded.
        """
        if self._silence:
            raise self._failed(self._silence)
        errors: list[ArenaError] = []

        def answer(key: str) -> tuple[str, Answer] | None:
            try:
                return None if errors else (key, self._answer(chats[key]))
            except ArenaError as error:
                errors.append(error)
                return None

        with ThreadPool(self._settings.at_once) as threads:
            answers = threads.imap_unordered(answer, chats)
            for _ in chats:
                patience = min(LONGEST_SILENCE, max(SILENCE_PAST_A_BUDGET, self._deadline - time.time()))
                try:
                    answered = answers.next(patience)
                except NoReplyError:
                    self._silence = f"it has not answered for {patience:.0f} s"
                    raise self._failed(self._silence) from None
                if answered:
                    yield answered
        if errors:
            raise errors[0]

    def _answer(self, chat: Sequence[Message]) -> Answer:
        """The client itself waits and tries again after a rate limit or a server's error."""
        import openai

        wishes = dict(self._wishes)
        try:
            response = self._client.chat.completions.with_raw_response.create(
                model=self._settings.model,
                messages=cast(Any, [{"role": turn.role, "content": turn.content} for turn in chat]),
                max_completion_tokens=self._settings.max_tokens,
                extra_headers=self._headers,
                **wishes,
            )
            return self._read(response.http_response)
        except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
            if refused := _refused(wishes, error.response.text):
                self._wishes.pop(refused, None)
                return self._answer(chat)
            # It may be one long row, which should not stop the others.
            return Answer(failure=f"the endpoint refused it: {self._quoted(error.response.text)}", is_refused=True)
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:  # whose text may quote the key
            setting = f"{self._settings.role}.key_variable"
            advice = "it rejected the key" if self._key else f"it wants a key: name its variable in {setting}"
            failure = f"{advice} ({error.status_code})"
        except openai.OpenAIError as error:
            failure = self._quoted(str(error))
        raise self._failed(failure)

    def _read(self, response: Any) -> Answer:
        """Proxies answer with a page of HTML, or with an error, under the status 200."""
        try:
            body = response.json()
            choice = body["choices"][0]
            text = choice["message"].get("content") or ""
            ending = choice.get("finish_reason") or "stop"
            is_a_completion = isinstance(text, str) and not (body.get("error") or choice.get("error"))
        except (ValueError, LookupError, TypeError, AttributeError):
            is_a_completion = False
        if not is_a_completion:
            return Answer(failure=f"the endpoint sent no completion, but {self._quoted(response.text)}")
        if ending in ("content_filter", "error", "abort"):
            failure = f"the endpoint stopped it, with the reason {ending}"
            return Answer(failure=failure, is_refused=ending == "content_filter")
        return Answer(text, is_cut_off=ending == "length")

    def _quoted(self, text: str) -> str:
        hidden = text.replace(self._key, "[the key]") if self._key else text
        return " ".join(hidden.split())[:QUOTED_CHARACTERS]

    def _failed(self, failure: str) -> ArenaError:
        role, url = self._settings.role, self._settings.url
        return ArenaError(f"the {role} at {url} failed: {failure}. What it has written so far is stored for a rerun")


def _refused(wishes: dict[str, Any], error: str) -> str | None:
    """Returns the wish that an error names, if any."""
    spellings = {"temperature": ("temperature",), "response_format": ("response_format", "json_schema")}
    return next((wish for wish in wishes if any(spelling in error for spelling in spellings[wish])), None)


def _origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.lower()
