"""Tool calls and thinking under published models' own chat templates, against `apply_chat_template`."""

import json
import random
import re

import pytest
import torch

import tiny
from arena_ray import InputError, export
from arena_ray.models.chat import Chat, Renderer
from arena_ray.models.message import Message
from arena_ray.models.source import Source
from arena_ray.report.recommendation import recommend
from arena_ray.tasks.loading import Task
from arena_ray.tasks.sources import Locations
from arena_ray.tasks.task import DataSettings
from arena_ray.training.examples import transcripts_of
from arena_ray.work.train import Training

ENDS = {
    **dict.fromkeys(
        ("qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_nothink", "qwen3_5_think", "lfm2_2_5_v4"), "<|im_end|>"
    ),
    "smollm2": "<|im_end|>",
    "llama3_1": "<|eot_id|>",
    "mistral_medium_3_5": "</s>",
    "deepseek_r1_distill": "<\uff5cend\u2581of\u2581sentence\uff5c>",
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "", "parameters": {"type": "object", "properties": {}}},
    }
    for name in ("track", "refund")
]


def model(folder, template, **options):
    tiny.save_model(folder, **options)
    tiny.save_tokenizer(folder, tiny.real_template(template), ENDS[template], ENDS[template])
    return folder


def renderer(folder, template, **arguments):
    source = Source(str(model(folder, template)))
    return Renderer(Chat(source, source, arguments=arguments))


def support_chat(number, arguments=None):
    name = ("track", "refund")[number % 2]
    call = {"id": "call12345", "type": "function", "function": {"name": name, "arguments": arguments or {"fast": True}}}
    turns = [
        {"role": "user", "content": f"{number} {name}"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "ok", "tool_call_id": "call12345"},
        {"role": "assistant", "content": "Done."},
    ]
    return {"messages": turns, "tools": TOOLS}


def task(folder, rows, **settings):
    return Task(DataSettings(path=tiny.write_rows(folder / "chats.jsonl", rows), **settings), Locations())


@pytest.mark.parametrize("template", sorted(set(ENDS) - {"smollm2", "deepseek_r1_distill"}))
def test_each_turn_has_the_templates_own_tokens_and_its_call_is_graded(tmp_path, template):
    chat, arguments = renderer(tmp_path, template), {"order": 7, "note": 'a "b"', "ids": [1, 2], "code": "12"}
    rows = [support_chat(number, arguments) for number in range(2)]
    data = task(tmp_path, rows)
    (example, _), prompts = data.training_set(False).rows, data.training_set(True)
    texts = []
    for end in (2, 4):
        *_, ours = chat.transcripts(example.messages[:end])
        theirs = chat.tokenizer.apply_chat_template(
            rows[0]["messages"][:end], tools=TOOLS, enable_thinking=False, return_dict=False
        )
        assert list(ours.tokens) == theirs[: len(ours.tokens)] and len(theirs) - len(ours.tokens) <= 1  # a last newline
        assert ours.tokens[: ours.spans[-1][0]] == chat.prompt(example.messages[: end - 1])
        texts.append(chat.reply(ours.tokens[: ours.spans[-1][0]], ours.tokens[ours.spans[-1][0] :]))
    own, other = (row.gold for row in prompts.rows)
    assert prompts.grader.name == "tool_call" and prompts.rows[0].messages == example.messages[:1]
    replies = (texts[0], own), (texts[0], other), (texts[0].replace("7", "8"), own), (texts[1], own)
    assert [prompts.grader.score(*reply) for reply in replies] == [1, 0, 0, 0]


def test_a_template_that_would_drop_the_tools_is_refused(tmp_path):
    (example,) = task(tmp_path, [support_chat(0)]).training_set(False).rows
    with pytest.raises(InputError, match="leaves out its tools"):
        renderer(tmp_path, "smollm2").transcripts(example.messages)


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "deepseek_r1_distill", "smollm2"])
def test_a_reply_has_one_think_block_however_it_was_saved(tmp_path, template, thinking):
    chat, ask = renderer(tmp_path, template, enable_thinking=thinking), Message("user", "2 + 2?")
    for reply in (
        Message("assistant", "<think>two pairs</think>4"),
        Message.of("assistant", "4", reasoning_content="two pairs"),
    ):
        (transcript,) = chat.transcripts([ask, reply])
        text, (start, _) = chat.decode(transcript.tokens), transcript.spans[0]
        assert re.findall(r"</?think>|two pairs|4\Z", text) == ["<think>", "two pairs", "</think>", "4"]
        assert "two pairs" in chat.decode(transcript.tokens[start:])
    (plain,) = chat.transcripts([ask, Message("assistant", "4")])
    assert re.findall(r"</?think>", chat.decode(plain.tokens)) in ([], ["<think>", "</think>"])
    assert plain.tokens[: plain.spans[0][0]] == chat.prompt([ask])


def test_only_rows_that_had_a_doubled_or_open_block_get_a_new_name(tmp_path):
    def revised(template, reply):
        return renderer(tmp_path / template, template).chat.revision_for([[Message("assistant", reply)]])

    assert not revised("qwen3", "4") and not revised("qwen2_5", "<think>a</think>4")
    assert revised("qwen3", "<think>a</think>4") and revised("deepseek_r1_distill", "4")


def test_a_turn_of_weight_0_is_seen_and_not_trained_on(tmp_path):
    row = support_chat(0)
    row["messages"][1]["weight"] = 0
    chat, (example,) = renderer(tmp_path, "qwen2_5"), task(tmp_path, [row]).training_set(False).rows
    (transcript,) = chat.transcripts(example.messages)
    assert "fast" in chat.decode(transcript.tokens)
    assert chat.decode([transcript.tokens[place] for place in transcript.supervised]) == "Done."


def test_chats_with_tool_calls_go_from_one_file_to_an_export_that_scores_what_the_table_says(tmp_path):
    base = model(tmp_path / "base", "qwen2_5", initializer_range=0.02)
    rows = [{"messages": support_chat(number)["messages"]} for number in random.Random(0).sample(range(1000), 120)]
    for row in rows:
        row["messages"].insert(0, {"role": "system", "content": "Help."})
    described = {
        "model": str(base),
        "data": {"path": tiny.write_rows(tmp_path / "chats.jsonl", rows), "holdout": 20},
        "methods": ["full"],
        "general": [{"name": "facts", "limit": 2, "max_tokens": 1}],
        "train": {"lr": 1e-2, "steps": 150, "batch_size": 4},
        "variants": [{"name": "interpolate", "alpha": [0.5, 1]}],
        "eval": {"max_tokens": 90, "probe_prompts": 0},
        "analysis": {"spectra": False},
    }
    results, _ = tiny.swept(described, tmp_path / "store")
    store, plan = tiny.prepared(described, tmp_path / "store")
    best = recommend(store, plan, results).point
    stock = tiny.stock(out := export(best.checkpoint, tmp_path / "out", alpha=best.alpha))
    tokenizer, right = tiny.PreTrainedTokenizerFast.from_pretrained(out), []
    for question in tiny.inputs(described).benchmarks["custom"]["target"][0].questions:
        prompt = tokenizer.apply_chat_template(
            [x.fields() for x in question.messages], add_generation_prompt=True, return_tensors="pt"
        )
        reply = tokenizer.decode(stock.generate(**prompt, max_new_tokens=90)[0, prompt.input_ids.shape[1] :])
        call = {"name": question.question.split()[1], "arguments": {"fast": True}}
        right.append(reply == f"<tool_call>\n{json.dumps(call)}\n</tool_call><|im_end|>")
    assert best.target.value == pytest.approx(100 * sum(right) / 20) and best.target.value >= 50

    (training,) = tiny.pieces(plan, Training)
    held_out, trained = store.read_table(training.trained.held_out.name), tiny.stock(best.checkpoint)
    transcripts = [one for row in range(10) for one in transcripts_of(held_out, row)]
    logprobs = [
        tiny.stock_logprobs(trained, one.tokens)[[place - 1 for place in one.supervised]] for one in transcripts
    ]
    losses = [step["validation_loss"] for step in results.histories[best.trial] if "validation_loss" in step]
    assert len(losses) == 4 and losses[-1] == pytest.approx(-float(torch.cat(logprobs).mean()), abs=1e-4)
