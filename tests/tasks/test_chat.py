import datetime

import pytest
from transformers.utils import chat_template_utils

import tiny
from arena_ray import InputError
from arena_ray.models.chat import Chat, Renderer
from arena_ray.models.message import Message
from arena_ray.models.source import Source
from arena_ray.tasks.graders import Grader
from arena_ray.tasks.task import TrainingSet
from arena_ray.training.examples import transcripts_of
from arena_ray.work.generator import Generator

ASK, REPLY = Message("user", "say 100"), Message("assistant", "sept é")


def renderer(folder, **options):
    return Renderer(Chat(source := Source(str(folder)), source, **options))


def test_a_transcript_is_the_templates_own_with_the_reply_and_its_stop_supervised(base):
    chat = renderer(base)
    assert chat.tokenizer.pad_token_id == chat.tokenizer.eos_token_id
    (found,) = chat.transcripts(messages := [ASK, REPLY, Message("user", "more"), Message("assistant", "no")])
    assert list(found.tokens) == chat.tokenizer.apply_chat_template([m.fields() for m in messages], return_dict=False)
    assert [chat.tokenizer.decode(found.tokens[a:b]) for a, b in found.spans] == ["sept é<|end|>", "no<|end|>"]
    assert found.tokens[: found.spans[0][0]] == chat.prompt([ASK])


def test_a_template_that_rewrites_history_gives_each_turn_the_prompt_it_would_see(base):
    chat = renderer(base, template=tiny.TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]"))
    messages = [ASK, Message("assistant", "<think>hm</think>7"), ASK, REPLY]
    first, second = chat.transcripts(messages)
    assert "hm" in chat.decode(first.tokens) and second.tokens[: second.spans[0][0]] == chat.prompt(messages[:3])


def test_a_reply_that_the_tokenizer_cannot_give_back_is_an_error(base, monkeypatch):
    chat = renderer(base)
    monkeypatch.setattr(chat, "_encode", lambda text: tuple(chat.tokenizer.encode(text.replace("é", ""))))
    with pytest.raises(InputError, match="encodes and decodes"):
        chat.transcripts([ASK, REPLY])


@pytest.mark.parametrize("template", ["null", "plain"])
def test_sft_grpo_and_evaluation_make_the_same_prompt_with_one_bos(base, tmp_path, template, monkeypatch):
    one = tiny.write_rows(tmp_path / "one.jsonl", [{"prompt": "say 100", "response": "7", "answer": 7}])
    described = tiny.sweep(base, tmp_path, data=one, target=[one], algorithm=["sft", "grpo"])
    settings = "train.batch_size=1", f"chat.template={template}", "chat.system=Be brief."
    monkeypatch.setattr(TrainingSet, "apart_from", lambda rows, _: rows)  # so that one row can be in all three
    sft, grpo = (transcripts_of(x.rows(), 0)[0] for x in tiny.runs(described, tmp_path / "s", *settings))
    store, plan = tiny.prepared(described, tmp_path / "s", *settings)
    (generation,) = plan.arenas[0].work[0].needs
    generator = Generator(generation.model.engine)
    asked, submit = [], generator.engine.submit
    monkeypatch.setattr(generator.engine, "submit", lambda request: asked.append(request) or submit(request))
    generation.run(store, generator)
    assert sft.tokens[: sft.spans[0][0]] == grpo.tokens == asked[0].prompt and grpo.tokens.count(tiny.BOS) == 1
    (stored,) = store.read_table(generation.name).to_pylist()
    assert "Be brief." in stored["prompt"] and stored["stop_reason"] == "length"


def test_the_clock_does_not_reach_a_prompt_and_thinking_is_off(base, monkeypatch):
    template, texts = "{{ strftime_now('%d %b %Y') }} {{ enable_thinking }}" + tiny.TEMPLATE, set()
    for year in (2030, 2031):
        clock = type("Clock", (), {"now": staticmethod(lambda year=year: datetime.datetime(year, 1, 1))})
        monkeypatch.setattr(chat_template_utils, "datetime", clock)
        chat = renderer(base, template=template)
        assert str(year) in chat.tokenizer.apply_chat_template([ASK.fields()], chat_template=template, tokenize=False)
        texts.add(chat.decode(chat.prompt([ASK])))
    assert len(texts) == 1 and texts.pop().startswith("26 Jul 2024 False")
    assert " True" in chat.decode(renderer(base, template=template, arguments={"enable_thinking": True}).prompt([ASK]))


def test_a_base_model_ends_with_its_own_eos_and_can_be_asked_without_the_template(base, tmp_path):
    bare, instruct = renderer(tiny.save_model(tmp_path, instruct=False)), renderer(base)
    assert (bare.end, bare.stop, instruct.end) == (tiny.EOS, (tiny.END, tiny.EOS), tiny.END)
    assert bare.decode(bare.prompt([ASK], bare_for_base=True)) == "<|bos|>say 100"
    assert instruct.prompt([ASK], bare_for_base=True) == instruct.prompt([ASK])


def test_thinking_that_the_template_opened_and_the_model_never_closed_is_not_graded(base):
    chat, grader = renderer(base, template=tiny.TEMPLATE + "<think>\n"), Grader.named("bbh")
    replies = [
        chat.tokenizer.encode(x, add_special_tokens=False) for x in ("the answer is 7", "</think>the answer is 7")
    ]
    assert [grader.score(chat.reply(chat.prompt([ASK]), reply), {"target": "7"}) for reply in replies] == [0, 1]
