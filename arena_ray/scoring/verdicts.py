"""A point's stored verdicts on one benchmark, reduced to a value for each question."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import nan
from typing import Annotated

import numpy as np
import pyarrow as pa

from arena_ray.analysis.intervals import QuestionScores, items_of, pass_at
from arena_ray.analysis.labels import Confusion, confusions, macro_f1
from arena_ray.planning.plan import PlannedBenchmark
from arena_ray.store.files import Store
from arena_ray.tasks.graders.batch import grading_failure, mean_extras
from arena_ray.work.constants import constant_scores_name
from arena_ray.work.grade import verdicts_name
from arena_ray.work.probability import probabilities_name

_COLUMNS = ["score", "answered", "extras", "error", "stop_reason", "tokens", "rounding_error", "other_score", "items"]


@dataclass(frozen=True)
class ReplyRates:
    """How often replies were cut off, held no answer, or could not be graded."""

    truncated: Annotated[float, "Percent of replies that were cut off"] = nan
    no_answer: Annotated[
        float, "Percent of replies that held no answer. A rise can mean that only the format was lost."
    ] = nan
    grader_errors: Annotated[
        float,
        "Percent of replies that the grader failed on. They have no part in the choice, or in a judge's score. "
        "In any other score they count as wrong. Past 5% there is no score.",
    ] = nan


@dataclass(frozen=True)
class OtherGrading:
    """The same replies as graded by the protocol that the sweep does not use."""

    other_protocol_score: Annotated[float, "The score of the same replies when the other `protocol` grades them"] = nan
    replies: Annotated[int | None, "How many replies both rules graded"] = None
    disagreements: Annotated[int | None, "On how many of those the two rules disagree"] = None


@dataclass(frozen=True)
class Verdicts:
    """A point's value on each question of one benchmark. An unanswered question has NaN."""

    values: np.ndarray
    """Each question's score in percent, or its mean log-probability. It is NaN where the shard is not stored."""
    cut_off: np.ndarray
    """For each question, the share of its replies that reached the token limit and scored nothing."""
    ungraded: np.ndarray
    """For each question, whether the grader failed on a reply."""
    rates: ReplyRates = ReplyRates()
    response_tokens: float = nan
    extras: dict[str, float] = field(default_factory=dict)
    """The benchmark's own side figures, such as `pass@4`."""
    rounding_error: float = nan
    failure: str | None = None
    """Set if the grader failed on so many replies that the values say nothing."""
    confusions: tuple[Confusion, ...] = ()
    probabilities: np.ndarray | None = None
    """Of each question's right answer, in percent, where that is known."""
    other: OtherGrading = OtherGrading()
    items: np.ndarray | None = None
    """For an F1, how many items each question's reply and answer have together."""
    without_answer: np.ndarray | None = None
    """For a reward, whether each question has a reply that it found no answer in, or failed on."""

    @property
    def answered(self) -> np.ndarray:
        return ~np.isnan(self.values)


def read_verdicts(store: Store, benchmark: PlannedBenchmark, point_key: str, digest: str | None) -> Verdicts:
    """From whatever shards there are."""
    values = np.full(len(benchmark.weights), nan)
    tables = []
    probabilities = values.copy()
    cut_off = values.copy()
    items = values.copy()
    ungraded = np.zeros(len(values), bool)
    without_answer = ungraded.copy()
    columns = [*_COLUMNS, "gold", "label"] if benchmark.kind.of_labels else _COLUMNS
    for number, shard in enumerate(benchmark.shards):
        if (table := store.read_table(verdicts_name(point_key, shard), columns, digest)) is not None:
            means = table["score"].to_numpy().reshape(-1, benchmark.samples).mean(1)
            is_last = number == len(benchmark.shards) - 1  # all others are of one size
            start = len(values) - len(means) if is_last else number * len(means)
            part = slice(start, start + len(means))
            by_question = (-1, benchmark.samples)
            values[part] = means * benchmark.kind.unit
            is_cut_off = (table["stop_reason"].to_numpy() == "length") & (table["score"].to_numpy() == 0)
            cut_off[part] = is_cut_off.reshape(by_question).mean(1)
            ungraded[part] = table["error"].is_valid().to_numpy().reshape(by_question).any(1)
            without_answer[part] = ungraded[part] | ~table["answered"].to_numpy().reshape(by_question).all(1)
            tables.append(table)
            if _has_items(table, benchmark):
                counts = table["items"].fill_null(0).to_numpy().reshape(by_question)
                items[part] = counts.mean(1)
                values[part] = _over_samples(table["score"].to_numpy().reshape(by_question), counts)
            probabilities[part] = _probabilities(store, benchmark, table, point_key, shard, digest)
    if not tables:
        return Verdicts(values, cut_off, ungraded)
    table = pa.concat_tables(tables, promote_options="default")
    weights = np.array(benchmark.weights)[~np.isnan(values)]
    graded = table["error"].null_count
    if benchmark.kind.needs_a_judge and (scored := ~np.isnan(values) & ~ungraded).any():
        values[ungraded] = values[scored].mean()  # which leaves the score as it is without them
    rates = ReplyRates(
        truncated=100 * float(np.mean(table["stop_reason"].to_numpy() == "length")),
        no_answer=100 * float(np.mean(~table["answered"].to_numpy())),
        grader_errors=100 * (1 - graded / len(table)),
    )
    failure = grading_failure(benchmark.grader, table["error"].to_pylist())
    tokens = float(table["tokens"].to_numpy().mean())
    rounding_error = table["rounding_error"][0].as_py()
    extras = _extras(table, benchmark, weights)
    confused: list[Confusion] = []
    if benchmark.kind.of_labels:
        golds = [json.loads(gold).get("answer") for gold in table["gold"].to_pylist()]  # a tool call has none
        pairs = [(gold, given) for gold, given in zip(golds, table["label"].to_pylist(), strict=True) if gold]
        extras["macro_f1"] = macro_f1(pairs) if pairs else nan
        extras["accuracy"] = 100 * float(table["score"].to_numpy().mean())
        confused = confusions(pairs)
    extras.pop("probability", None)
    known = None if np.isnan(probabilities).all() else probabilities
    other = _other_grading(table, weights.repeat(benchmark.samples))
    return Verdicts(
        values=values,
        cut_off=cut_off,
        ungraded=ungraded,
        rates=rates,
        response_tokens=tokens,
        extras=extras,
        rounding_error=rounding_error,
        failure=failure,
        confusions=tuple(confused),
        probabilities=known,
        other=other,
        items=None if np.isnan(items).all() else items,
        without_answer=without_answer if benchmark.kind.is_a_reward else None,
    )


def _has_items(table: pa.Table, benchmark: PlannedBenchmark) -> bool:
    return benchmark.kind.counts_items and "items" in table.column_names


def _over_samples(scores: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Returns each question's F1 in percent, from [questions, samples]."""
    return 100 * np.average(scores, 1, np.where(items.any(1, keepdims=True), items, 1))


def read_constants(store: Store, benchmark: PlannedBenchmark) -> Iterator[QuestionScores]:
    """Yields each question's score for each constant reply that has been graded."""
    for key in benchmark.constants:
        tables = [store.read_table(constant_scores_name(key, shard)) for shard in benchmark.shards]
        if None not in tables:
            table = pa.concat_tables(tables, promote_options="permissive")
            scores = {benchmark.name: 100 * table["score"].to_numpy()[None]}
            if _has_items(table, benchmark):
                scores[items_of(benchmark.name)] = table["items"].cast(pa.int64()).fill_null(0).to_numpy()[None]
            yield scores


def _other_grading(table: pa.Table, weights: np.ndarray) -> OtherGrading:
    if "other_score" not in table.column_names or table["other_score"].null_count == len(table):
        return OtherGrading()
    own = table["score"].to_numpy()
    other = table["other_score"].to_numpy()
    both = ~np.isnan(other) & table["error"].is_null().to_numpy()
    score = 100 * float(np.average(np.where(both, other, own), weights=weights))  # one that failed shows no difference
    return OtherGrading(score, int(both.sum()), int((own != other)[both].sum()))


def _probabilities(
    store: Store, benchmark: PlannedBenchmark, verdicts: pa.Table, point_key: str, shard: str, digest: str | None
) -> np.ndarray | float:
    """A harness's grader gives them with its verdicts."""
    if benchmark.kind.is_of_the_harness:
        return 100 * np.array([json.loads(text).get("probability", nan) for text in verdicts["extras"].to_pylist()])
    table = (
        store.read_table(probabilities_name(point_key, shard), digest=digest)
        if benchmark.kind.can_list_answers
        else None
    )
    return nan if table is None else 100 * table["probability"].to_numpy()


def _extras(table: pa.Table, benchmark: PlannedBenchmark, weights: np.ndarray) -> dict[str, float]:
    samples = benchmark.samples
    scores = table["score"].to_numpy().reshape(-1, benchmark.samples)
    extras = {"mean_logprob": float(scores.mean())} if benchmark.kind.is_likelihood else {}
    extras |= mean_extras([json.loads(text) for text in table["extras"].to_pylist()], weights.repeat(samples).tolist())
    for k in sorted(k for k in {1, 4, 16, samples} if k <= samples > 1):
        chances = [pass_at(k, samples, int(right)) for right in (scores >= 1).sum(1)]
        extras[f"pass@{k}"] = 100 * float(np.average(chances, weights=weights))
    return extras
