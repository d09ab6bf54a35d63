"""A point's stored questions and replies, to be asked again of its export."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import Any

from arena_ray.checkpoints.fidelity import Exchange
from arena_ray.checkpoints.gguf import LlamaServer
from arena_ray.errors import ArenaError
from arena_ray.models.chat import Renderer
from arena_ray.models.instruction import Instruction
from arena_ray.planning.plan import Arena, PlannedBenchmark
from arena_ray.scoring.lookup import ScoredPoint
from arena_ray.store.files import Store
from arena_ray.tasks.graders import Grader
from arena_ray.work.grade import verdicts_name
from arena_ray.work.shard import required_questions, stored_questions

FROM_A_BENCHMARK = 4
MOST_ASKED = 10

Graded = tuple[Exchange, dict[str, Any], float]
"""With its gold and its verdict."""


def _graded(store: Store, scored: ScoredPoint, benchmark: PlannedBenchmark) -> Iterator[Graded]:
    """In the benchmark's order, as far as they are stored."""
    point = scored.row.point
    if benchmark.greedy_tokens:
        for shard in benchmark.shards:
            if (
                table := store.read_table(verdicts_name(point, shard), digest=scored.results.scorer.digest(point))
            ) is None:
                return
            for question, row in zip(required_questions(store, shard), table.to_pylist(), strict=True):
                reply = row["prompt"], row["response"], row["tokens"], row["stop_reason"] == "length"
                yield Exchange(question.messages, *reply), question.gold, row["score"]


def instructions(store: Store, arena: Arena) -> dict[str, Instruction]:
    """Returns what all the questions of each target were asked with, by the target's name."""
    asked = {}
    for target in (*arena.of_role("target"), *arena.of_role("earlier")):
        chats = [question.messages for shard in target.shards for question in stored_questions(store, shard) or ()]
        asked[target.name] = Instruction.of(chats, target.template)
    return asked


def some_exchanges(store: Store, scored: ScoredPoint, told: Mapping[str, Instruction]) -> list[Exchange]:
    """The task's come first. Each is asked as a user would: their own text, within what they are `told` to send."""
    asked = instructions(store, scored.results.arena)
    exchanges = []
    for benchmark in scored.results.arena.benchmarks:
        for exchange, *_ in islice(_graded(store, scored, benchmark), FROM_A_BENCHMARK):
            if benchmark.role == "target":
                own_text = asked[benchmark.name].own_text(exchange.messages)
                exchange = replace(exchange, messages=tuple(told[benchmark.name].around(own_text)))
            exchanges.append(exchange)
    return exchanges[:MOST_ASKED]


def reporting_halves(store: Store, scored: ScoredPoint) -> list[tuple[PlannedBenchmark, list[Graded]]]:
    """Of the targets that need no judge."""
    halves = (
        (x, list(_graded(store, scored, x))[x.selection :])
        for x in scored.results.arena.of_role("target")
        if not x.kind.needs_a_judge
    )
    return [(benchmark, half) for benchmark, half in halves if half]


def scores_when_served(
    server: LlamaServer, renderer: Renderer, benchmark: PlannedBenchmark, half: Sequence[Graded]
) -> tuple[float, float]:
    """In percent: as stored, and from the server."""
    grader = Grader.named(benchmark.grader)
    scores = []
    grader.prepare()
    for exchange, gold, _ in half:
        prompt = server.prompt(*exchange.as_arguments(renderer))
        if tuple(prompt) != renderer.prompt(exchange.messages):
            raise ArenaError(
                f"llama.cpp gives the file other prompt tokens than were scored, so it was not written: "
                f"{renderer.decode(prompt)[-200:]!r}, and not those of {exchange.prompt[-200:]!r}"
            )
        scores.append(grader.score(renderer.reply(prompt, server.reply(prompt, benchmark.greedy_tokens or 1)), gold))
    return 100 * fmean(score for *_, score in half), 100 * fmean(scores)
