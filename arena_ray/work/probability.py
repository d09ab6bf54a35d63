"""The probability that a point gives the right label or option. It moves long before accuracy does."""

from typing import Any

import numpy as np
import pyarrow as pa

from arena_ray.models.chat import Renderer, Transcript
from arena_ray.models.message import Message
from arena_ray.models.packing import shared_prefix
from arena_ray.store.files import Store
from arena_ray.work.cost import Cost
from arena_ray.work.generate import ShardWork
from arena_ray.work.generator import Generator
from arena_ray.work.shard import StoredQuestion

RECIPE = 1


def probabilities_name(point_key: str, shard_key: str) -> str:
    return f"probabilities/{point_key}/{shard_key}-{RECIPE}.parquet"


class AnswerProbability(ShardWork):
    """A label's is that of the whole reply. An option's is that of its letter among all, stated with no reasoning."""

    @property
    def name(self) -> str:
        return probabilities_name(self.model.key, self.shard.key)

    @property
    def cost(self) -> Cost:
        return Cost.of_engine(self.model.engine.parameters, self.shard.size * self.shard.read_tokens, 0)

    def run(self, store: Store, tools: Generator) -> None:
        renderer = tools.load(self.model)
        questions = self.shard.questions(store)
        groups = [_replies(question, renderer, tools.engine.max_length) for question in questions]
        probabilities = [
            _probability(np.array([sum(scored.logprobs) for scored in scores]), question.gold)
            for question, scores in zip(questions, tools.scored(groups), strict=True)
        ]
        store.write_table(self.name, pa.table({"probability": probabilities}), digest=self.model.digest(store))


def _replies(question: StoredQuestion, renderer: Renderer, context: int) -> list[Transcript]:
    """None if they do not fit the context, or if the right reply is a tool call."""
    if "calls" in (gold := question.gold):
        return []
    candidates = []
    for text in [f"The answer is {letter}" for letter in gold["options"]] if "options" in gold else [gold["answer"]]:
        *_, whole = renderer.transcripts([*question.messages, Message("assistant", text)])
        start, end = whole.spans[-1][0], len(whole.tokens) - ("options" in gold)  # a letter need not end the reply
        candidates.append(Transcript.of_reply(whole.tokens[:start], whole.tokens[start:end]))
    if "options" in gold:  # the words before the letter are equally likely for all
        shared = min(
            min(len(candidate.tokens) - 1, shared_prefix(candidates[0].tokens, candidate.tokens))
            for candidate in candidates
        )
        candidates = [
            Transcript.of_reply(candidate.tokens[:shared], candidate.tokens[shared:]) for candidate in candidates
        ]
    return candidates if all(len(transcript.tokens) < context for transcript in candidates) else []


def _probability(logprobs: np.ndarray, gold: dict[str, Any]) -> float:
    if not len(logprobs):
        return np.nan
    if "options" not in gold:
        return float(np.exp(logprobs[0]))
    return float(np.exp(logprobs[list(gold["options"]).index(gold["answer_idx"])] - np.logaddexp.reduce(logprobs)))
