"""Shards are split and joined on their way to the engines, and what is stored stays the same."""

import random
from types import SimpleNamespace

import pytest

import tiny
from arena_ray.work.backlog import GPU_BATCH_TOKENS, Backlog, Order
from arena_ray.work.grade import Grading
from arena_ray.work.serving import Feed, Serving
from arena_ray.work.toolbox import Toolbox


def order(point, division):
    return Order(SimpleNamespace(point=point, division=division))


def backlog_of(orders):
    backlog = Backlog(on_gpu=True)
    for one in orders:
        backlog.add(one.whole())
    return backlog


def batches(backlog, engines):
    found = []
    while backlog:
        found.append(backlog.take(None, engines))
    return found


def test_aime_is_split_among_idle_engines_and_small_shards_are_joined():
    aime = backlog_of([order("a", (30, 16 * 8192))])
    assert aime.engines_wanted == 8 and [len(part.questions) for (part,) in batches(aime, 32)] == [4] * 7 + [2]
    nq = backlog_of([order("a", (256, 50)) for _ in range(14)])
    assert nq.engines_wanted == 1 and list(map(len, batches(nq, 32))) == [14]


def test_an_engine_with_parts_under_way_gets_only_what_can_join_them():
    feed = Feed(backlog_of([order("a", (30, 2**19)), order("a", None), order("b", (4, 50)), order("a", (4, 50))]))
    taken = []
    while parts := feed.take(engines=1):
        feed.begin(parts)
        taken += [(part.order.work.point, len(part.questions)) for part in parts]
    assert taken == [("a", 16), ("a", 14), ("a", 4)]
    assert len(feed.abandon()) == 3 and [part.order.work.division for part in feed.take(engines=1)] == [None]


@pytest.mark.parametrize("seed", range(20))
def test_every_question_is_served_once_in_a_batch_of_one_point(seed):
    draw = random.Random(seed)
    divisions = [draw.choice([None, (draw.randint(1, 256), draw.choice([50, 8192, 2**17]))]) for _ in range(30)]
    orders = [order(draw.choice("abc"), division) for division in divisions]
    backlog = backlog_of(orders)
    served = batches(backlog, draw.randint(1, 32))
    for batch in served:
        works = [part.order.work for part in batch]
        assert len({(work.point, work.division is None) for work in works}) == 1
        if works[0].division:
            assert sum(len(x.questions) * x.order.work.division[1] for x in batch) < GPU_BATCH_TOKENS + 2**17
        else:
            assert len(batch) == 1
    for one in orders:
        own = [part.questions for batch in served for part in batch if part.order is one]
        assert own and [number for part in own for number in part] == list(one.whole().questions)
    assert backlog.engines_wanted == 0


def test_parts_of_several_shards_give_the_replies_of_whole_ones(base, tmp_path):
    described = tiny.sweep(
        base, tmp_path, target=[{"path": f"{tmp_path}/sevens.jsonl", "samples": 3, "temperature": 1}]
    )
    store, plan = tiny.prepared(described, tmp_path / "whole")
    tiny.run(store, plan.arenas[0].work)
    other, _ = tiny.prepared(described, tmp_path / "in parts")
    sampled, greedy = (grading.needs[0] for grading in tiny.pieces(plan.arenas[0], Grading))
    with Toolbox(other) as toolbox:
        serving = Serving(other, toolbox)
        ended = serving.serve([("late", sampled, range(5, 12)), ("every", greedy, range(12))])
        assert len(toolbox.tools_for(sampled).episodes) > 0  # so the next batch joins these
        ended |= serving.serve([("early", sampled, range(5))])
        while len(ended) < 3:
            ended |= serving.serve([])
    early, late, every = (ended[ticket] for ticket in ("early", "late", "every"))
    sampled.save(other, [early, late])
    greedy.save(other, [every])
    for work in (sampled, greedy):
        whole, joined = (x.read_table(work.name).to_pydict() for x in (store, other))
        assert joined.pop("mean_logprob") == pytest.approx(whole.pop("mean_logprob"), abs=1e-5) and joined == whole
