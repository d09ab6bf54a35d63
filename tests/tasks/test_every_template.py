"""The trained text under every chat template that TRL ships, against `apply_chat_template`."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

import tiny
from arena_ray import InputError
from arena_ray.checkpoints.prompting import save_as_scored
from arena_ray.models.chat import Chat, Renderer
from arena_ray.models.message import Message
from arena_ray.models.source import Source
from arena_ray.models.template import TEMPLATE_DATE
from arena_ray.models.thinking import after_thinking
from arena_ray.tasks.graders import Grader
from arena_ray.tasks.row import Row

NAMES = sorted(path.stem for path in Path(find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
ASK, REPLY = Message("user", "Capital of Portugal?"), Message("assistant", "Lisbon")
TOOL = {"name": "look_up", "description": "Finds it.", "parameters": {"type": "object", "properties": {}}}
CALL = {"id": "call12345", "type": "function", "function": {"name": "look_up", "arguments": {"land": "Portugal"}}}
ROWS = {
    "plain": [ASK, REPLY],
    "multi-turn": [Message("user", "Hello there"), Message("assistant", "Welcome"), ASK, REPLY],
    "system prompt": [Message("system", "Be brief."), ASK, REPLY],
    "thinking": [ASK, REPLY.changed(reasoning_content="On the Tagus.")],
    "tool": [
        ASK.changed(tools=[{"type": "function", "function": TOOL}]),
        Message.of("assistant", "", tool_calls=[CALL]),
    ],
}
BLOCK = r"(<think>|<\|channel>thought|\[THINK\])?\s*(On the Tagus\.)?\s*(</think>|<channel\|>|\[/THINK\])\s*|<think>\s*"


def as_parts(turns):
    return [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]


def renderer(folder, name, **settings):
    """The model's end token is the last mark that the template writes after a reply, before any next turn."""
    source, turns = tiny.real_template(name), [ASK.fields(), REPLY.fields()]
    for given in (turns, as_parts(turns)):
        try:
            ((text,), _) = render_jinja_template(
                [given], chat_template=source, bos_token="<|bos|>", eos_token="<|end|>"
            )
        except Exception:
            continue
        if "Lisbon" in text:
            break
    marks = re.findall(r"<[^<>]+>", text.partition("Lisbon")[2]) or ["<|user|>"]
    end = marks[-1] if name.startswith(("cohere2", "inkling")) else marks[0]
    tiny.save_tokenizer(folder, source, end, end)
    return Renderer(Chat(Source(str(folder)), Source(str(folder)), **settings))


def templates_own(chat, row):
    turns = [turn.fields() | ({"thinking": "On the Tagus."} if "reasoning" in turn.details else {}) for turn in row]
    options = {"tools": turns[0].pop("tools", None), "enable_thinking": row is ROWS["thinking"]}
    turns = as_parts(turns) if chat.template.takes_parts else turns
    return chat.tokenizer.apply_chat_template(turns, tokenize=False, strftime_now=TEMPLATE_DATE.strftime, **options)


@pytest.mark.parametrize("name", NAMES)
def test_the_trained_text_is_the_templates_own_or_the_row_is_refused(tmp_path, name):
    chat = renderer(tmp_path, name)
    for kind, row in ROWS.items():
        try:
            *_, transcript = chat.transcripts(row)
        except InputError as error:
            assert kind in ("system prompt", "tool") and f"leaves out its {kind}" in str(error), kind
            continue
        start, ours, theirs = transcript.spans[-1][0], chat.decode(transcript.tokens), templates_own(chat, row)
        assert all(part in ours for turn in row for part in (turn.content, turn.fields().get("reasoning_content", "")))
        if kind != "thinking":
            assert transcript.tokens[:start] == chat.prompt(row[:-1]), kind
        if not theirs.startswith(ours):  # it drops from a past turn what that turn was generated with
            dropped = "Be brief.\n\n" * ("Be brief." not in theirs)
            assert re.sub(BLOCK, "", theirs).startswith(re.sub(BLOCK, "", ours.replace(dropped, ""))), kind
            assert kind == "thinking" or not theirs.startswith(chat.text(row[:-1])), kind
        if kind != "tool":
            assert after_thinking(chat.reply(transcript.tokens[:start], transcript.tokens[start:])).strip() == "Lisbon"


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "llama3_2", "smolvlm", "mistral_large_4", "gemma4_v10", "plain"])
def test_an_exported_template_needs_no_argument(tmp_path, name):
    settings = {"system": 'Say "{{ it }}"\\ briefly, é.', "thinks": name == "gemma4_v10", "template": None}
    if name == "plain":
        name, settings["template"] = "qwen3", name
    chat = renderer(tmp_path / "base", name, **settings)
    (out := tmp_path / "out").mkdir()
    save_as_scored(chat.chat, out)
    for row in (ROWS[kind][:-1] for kind in ("multi-turn", "system prompt")):
        turns, tokenizer = [turn.fields() for turn in row], AutoTokenizer.from_pretrained(out)
        assert tuple(
            tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
        ) == chat.prompt(row)


@pytest.mark.parametrize(
    "form",
    [
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}",
        "<|channel>thought\n{}\n<channel|>{}",
        "[THINK]{}[/THINK]{}",
    ],
)
@pytest.mark.parametrize(("grader", "right", "wrong"), [("exact", "Lisbon", "Porto"), ("math", "12", "\\boxed{7}")])
def test_saved_reasoning_is_not_graded_as_the_answer(form, grader, right, wrong):
    gold = Grader.named(grader).gold(Row({"answer": right}))
    replies = form.format(wrong, right), form.format(right, wrong), form.partition("{}")[0] + right
    assert [Grader.named(grader).score(reply, gold) for reply in replies] == [1, 0, 0]


def test_start_and_end_tokens_are_written_once_whoever_adds_them(base, tmp_path):
    chat = Renderer(Chat(Source(str(base)), Source(str(base))))
    dressed = [Message("user", "<|bos|>" + ASK.content), Message("assistant", "Lisbon<|end|>")]
    assert chat.transcripts(dressed) == chat.transcripts([ASK, REPLY])
    assert chat.chat.revision_for([dressed]) and not chat.chat.revision_for([[ASK, REPLY]])
    with pytest.raises(InputError, match=r"it holds <\|end\|>"):
        chat.prompt([Message("user", "u:Hi<|end|>a:")])
    tiny.save_tokenizer(tmp_path, None, around="<|bos|> $A <|end|>")
    appending = Renderer(Chat(Source(str(tmp_path)), Source(str(tmp_path))))
    ((transcript,), prompt) = appending.transcripts([ASK, REPLY]), appending.prompt([ASK], bare_for_base=True)
    assert appending.tokenizer.decode(transcript.tokens) == f"<|bos|>Question: {ASK.content}\nAnswer: Lisbon<|end|>"
    assert appending.tokenizer.decode(prompt) == f"<|bos|>{ASK.content}"


def test_data_that_teaches_thinking_is_scored_with_it_and_trains_the_same_checkpoint(tmp_path):
    tiny.save_tokenizer(
        tiny.save_model(base := tmp_path / "base"), tiny.real_template("qwen3"), "<|im_end|>", "<|im_end|>"
    )
    rows = [{"prompt": f"tell {n}", "response": "<think>hm</think>7"} for n in range(8)]
    described = tiny.sweep(base, tmp_path) | {"data": tiny.write_rows(tmp_path / "thinking.jsonl", rows)}
    thinking, off = (tiny.inputs(described, *x) for x in ([], ["chat.arguments={enable_thinking: false}"]))
    on, silenced = (Renderer(x.bases[str(base)].chat) for x in (thinking, off))
    assert on.text([ASK]).endswith("assistant\n") and silenced.text([ASK]).endswith("</think>\n\n")
    assert on.chat.training_key == Chat(on.chat.tokenizer, on.chat.model).key != on.chat.key
    assert [x.benchmarks["custom"]["general"][0].max_tokens for x in (thinking, off)] == [1030, 6]
