"""A base's replies to the built-in prompts are written once on a machine, whatever the store."""

from dataclasses import replace

import pyarrow.parquet as pq
import pytest
from safetensors.torch import load_file
from transformers import AutoTokenizer

import tiny
from arena_ray.engines import remembered
from arena_ray.engines.engine import EngineSetup, Request
from arena_ray.engines.transformers_engine import TransformersEngine

REQUEST = Request((tiny.BOS, 10, 11), 6, temperature=1.0, seed=3, is_remembered=True)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ARENA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def written(monkeypatch):
    """The requests that any engine has really had to write."""
    requests, submit = [], TransformersEngine._submit

    def noting(engine, ticket, request):
        requests.append(request)
        submit(engine, ticket, request)

    monkeypatch.setattr(TransformersEngine, "_submit", noting)
    return requests


def with_a_users_text(base, requests):
    tokenizer = AutoTokenizer.from_pretrained(base)
    return [request for request in requests if "say 1" in tokenizer.decode(list(request.prompt))]


def engine_of(base, version="base"):
    engine = TransformersEngine(EngineSetup(str(base)))
    engine.load(load_file(base / "model.safetensors").items(), version)
    return engine


def test_another_engine_gives_the_same_reply_without_writing_it(base, written):
    first = engine_of(base).generate([REQUEST])
    assert engine_of(base).generate([REQUEST]) == first and written == [REQUEST]
    assert engine_of(base).generate([replace(REQUEST, is_remembered=False)]) == first


def test_whatever_could_change_the_reply_has_it_written_again(base, written, monkeypatch):
    changes = {"prompt": (tiny.BOS, 10), "max_tokens": 5, "stop": (7,), "temperature": 0.5, "seed": 4}
    engine_of(base).generate([REQUEST])
    engine_of(base).generate([replace(REQUEST, **{name: value}) for name, value in changes.items()])
    engine_of(base, "another base").generate([REQUEST])
    monkeypatch.setattr(remembered, "_platform", lambda: "newer")
    engine_of(base).generate([REQUEST])
    assert len(written) == len(changes) + 3


def test_a_torn_file_is_written_again(base, cache):
    first = engine_of(base).generate([REQUEST])
    (file,) = cache.glob("replies/*/*")
    whole = file.read_bytes()
    file.write_bytes(whole[:-1])
    assert engine_of(base).generate([REQUEST]) == first and file.read_bytes() == whole


def test_a_cache_that_cannot_be_used_stops_nothing(base, cache):
    cache.write_text("a file")
    assert engine_of(base).generate([REQUEST]) == engine_of(base).generate([replace(REQUEST, is_remembered=False)])


def test_a_rival_that_is_shown_a_users_rows_is_not_remembered_even_on_built_in_questions(base, tmp_path, written):
    described = tiny.sweep(base, tmp_path, target=[{"name": "facts", "limit": 3}])
    tiny.swept(described, tmp_path / "store", "eval.rivals=true", "train.steps=1")
    with_rows = with_a_users_text(base, written)
    assert with_rows and not any(request.is_remembered for request in with_rows)


def test_a_second_store_gets_the_same_text_and_scores_and_nothing_of_a_users_is_kept(base, tmp_path, cache, written):
    lessons = {"count": 16, "prompt_tokens": 6, "reply_tokens": 4}
    described = tiny.sweep(base, tmp_path, general=[{"name": "facts", "limit": 5}], lessons=lessons)
    settings = "train.anchor=kl", "train.steps=2", "variants=[interpolate]"
    first, _ = tiny.swept(described, tmp_path / "first", *settings)
    kept = {request for request in written if request.is_remembered}
    others = [request for request in written if not request.is_remembered]
    written.clear()
    second, _ = tiny.swept(described, tmp_path / "second", *settings)
    assert written == others and len(list(cache.glob("replies/*/*"))) == len(kept)
    assert with_a_users_text(base, others) and not with_a_users_text(base, kept)
    assert sum(request.temperature == 0 for request in kept) == 5  # the base's answers, and not the tuned model's
    assert [row.general.value for row in first.rows] == [row.general.value for row in second.rows]
    for file in (tmp_path / "first").glob("lessons/*"):
        assert pq.read_table(file).equals(pq.read_table(tmp_path / "second" / "lessons" / file.name))
