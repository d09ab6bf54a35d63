"""Exports by name, their check and their card, and `check`."""

import json
import os
import re
import shutil
import stat
from pathlib import Path

import mlflow
import pytest
import torch
from huggingface_hub import ModelCard
from mlflow import MlflowClient
from transformers import AutoTokenizer, pipeline

import tiny
from arena_ray import InputError, check, export, load_results, run_sweep
from arena_ray.checkpoints import prompting
from arena_ray.commands import export as command
from arena_ray.models.instruction import Instruction

SYSTEM = "Sevens."


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Its base is in 16 bits, samples by default, and does not name the template's closing token."""
    base = tiny.save_model((folder := tmp_path_factory.mktemp("shipping")) / "llama", dtype=torch.bfloat16)
    sampling = {"do_sample": True, "temperature": 3.0, "repetition_penalty": 9.0, "eos_token_id": tiny.EOS}
    (base / "generation_config.json").write_text(json.dumps(sampling))
    sweep = tiny.sweep(base, folder, chat={"system": SYSTEM}, engine_dtype="float32")
    run_sweep(sweep, overrides={"train.steps": 40}, storage=folder / "store")
    return folder / "store"


def stored_replies(store, label):
    rows = load_results("tiny", storage=store, table="replies").to_pylist()
    return [row for row in rows if row["point_label"] == label and row["role"] == "target"]


def run_card(folder, **texts):
    """Runs the code in an export's card, with these texts in place of its blanks."""
    code = Path(folder, "README.md").read_text().split("```python")[1].split("```")[0]
    for blank, text in (texts | {"THIS_FOLDER": folder}).items():
        code = code.replace(blank, text)
    exec(code)


def test_the_recommended_model_gives_its_stored_replies_with_no_argument(store, cli):
    mask = os.umask(0o022)
    status, said = cli("export", "tiny", "--out", "model", "--register", "sevens", "--storage", store)
    os.umask(mask)
    assert status == 0 and "8 of 8 stored replies" in said, said
    (best,) = [row for row in load_results("tiny", storage=store).to_pylist() if row["recommended"]]
    chat, replies = pipeline("text-generation", "model"), stored_replies(store, best["point_label"])
    for row in (row for row in replies if not row["truncated"]):
        assert (
            chat([{"role": "user", "content": row["question"]}])[0]["generated_text"][-1]["content"] == row["response"]
        )
    assert not all(row["truncated"] for row in replies) and chat.model.dtype == torch.float32
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path("model").iterdir()} == {0o644}

    card = ModelCard.load("model/README.md")
    assert card.data.pipeline_tag == "text-generation" and card.data.eval_results[0].metric_value == round(
        best["target"], 1
    )
    assert '"training_rows": 16' in card.text and f"{best['target_delta_lo']:+.1f}" in card.text
    assert str(store.parent) not in str(card) and "say 1" not in str(card)
    run_card("model")

    client = MlflowClient(f"sqlite:///{store}/mlflow.db")
    (version,) = client.search_model_versions("name = 'sevens'")
    assert client.get_run(version.run_id).data.tags["recommended"] == "true"
    assert Path(version.source.removeprefix("file://"), "model.safetensors").exists()


@pytest.mark.parametrize("form", ["--format=safetensors", "--adapter"])
def test_a_registered_model_loads_in_mlflow_and_gives_its_stored_replies(store, cli, form):
    assert cli("export", "tiny:lora alpha=1", form, "--out=m", "--register", form[2:8], "--storage", store)[0] == 0
    replies = {row["question"]: row["response"] for row in stored_replies(store, "alpha=1") if not row["truncated"]}
    assert replies and registered(store, form[2:8]).predict(list(replies)) == list(replies.values())


def registered(store, name):
    mlflow.set_registry_uri(f"sqlite:///{store}/mlflow.db")
    mlflow.set_tracking_uri(f"sqlite:///{store}/mlflow.db")
    try:
        return mlflow.pyfunc.load_model(f"models:/{name}/1")
    finally:
        mlflow.set_registry_uri(None)
        mlflow.set_tracking_uri(None)
        os.environ.pop("MLFLOW_TRACKING_URI", None)


ASKED_WITH = {
    "a column": (lambda text: {"system": 'Say "```".', "prompt": text}, {}),
    "a turn": (
        lambda text: {"prompt": [{"role": "system", "content": "Sort."}, {"role": "user", "content": text}]},
        {},
    ),
    "a template": (lambda text: {"text": text}, {"prompt": "Sort: {prompt}\nIt is?"}),
    "an instruction": (lambda text: {"instruction": "Sort.", "input": text}, {}),
}


@pytest.mark.parametrize("kind", ASKED_WITH)
def test_an_instruction_that_every_row_has_is_told_to_the_models_user(base, cli, capsys, monkeypatch, kind):
    row, settings = ASKED_WITH[kind]
    rows = [row(f"{n} {word}") | {"label": word[0] * 2} for n in range(20) for word in ("xis", "yen")]
    data = {"path": tiny.write_rows("rows.jsonl", rows), "holdout": 8} | settings
    tiny.swept(tiny.sweep(base, ".", data=data, target=None, variants="interpolate"), "arena-results")
    status, said = cli("export", "tiny:lora", "--out", "model")
    told = json.loads(said.partition("send this chat")[2].splitlines()[1])
    assert status == 0 and told == json.loads(Path("model/README.md").read_text().split("```json")[1].split("```")[0])

    stored = next(row for row in stored_replies("arena-results", "alpha=1") if not row["truncated"])
    own_text = re.search(r"\d+ (xis|yen)", stored["question"])[0]
    assert re.sub(r"\{\w+\}", own_text, told[-1]["content"]) == stored["question"]
    assert (told[0]["role"] == "system") == (kind in ("a column", "a turn"))
    run_card("model", **{"{prompt}": own_text, "{input}": own_text})
    assert capsys.readouterr().out.splitlines()[-1] == stored["response"]

    checkpoint = load_results("tiny")["checkpoint"][1].as_py()
    assert json.dumps(told) in cli("export", checkpoint, "--out", "by-folder")[1]
    monkeypatch.setattr(command.Export, "_instructions", lambda *_: {"rows_holdout": Instruction()})
    status, said = cli("export", "tiny:lora", "--out", "untold")
    assert status == 1 and "would be asked" in said


def test_a_server_that_turns_thinking_on_gets_the_prompt_that_was_scored(base, tmp_path):
    shutil.copytree(base, own := tmp_path / "base")
    tiny.save_tokenizer(own, tiny.real_template("qwen3"))
    tiny.stock_checkpoint(own, tmp_path / "tuned", "lora")
    tokenizer = AutoTokenizer.from_pretrained(export(tmp_path / "tuned", tmp_path / "out"))
    options = {"add_generation_prompt": True, "tokenize": False, "enable_thinking": True}
    assert tokenizer.apply_chat_template([{"role": "user", "content": "?"}], **options).endswith("</think>\n\n")


def test_any_point_by_its_name_as_a_model_or_an_adapter(store, cli):
    assert cli("export", "tiny:lora alpha=0.5", "--out", "half", "--storage", store)[0] == 0
    row = next(row for row in load_results("tiny", storage=store).to_pylist() if row["alpha"] == 0.5)
    assert tiny.logits(tiny.stock("half")).equal(tiny.logits(tiny.stock(export(row["checkpoint"], "same", alpha=0.5))))
    status, said = cli("export", "tiny:lora alpha=1", "--adapter", "--out", "adapter", "--storage", store)
    assert status == 0 and "8 of 8" in said
    run_card("adapter", BASE_FOLDER=str(store.parent / "llama"))
    for words, message in ((["tiny:base"], "needs no export"), (["tiny", "--alpha=0.5"], "name the point")):
        status, said = cli("export", *words, "--out", "none", "--storage", store)
        assert status == 2 and message in said


@pytest.mark.parametrize("fault", ["no system prompt", "other weights", "no stop token"])
def test_an_export_that_is_not_what_was_scored_is_an_error(store, cli, monkeypatch, fault):
    write, save = command.write_model, prompting.write_json
    if fault == "no system prompt":
        monkeypatch.setattr(prompting, "_with_settings", lambda source, renderer: source)
    elif fault == "other weights":
        monkeypatch.setattr(command, "write_model", lambda x, variant, *rest: write(x, type(variant)(alpha=0.1), *rest))
    else:
        monkeypatch.setattr(prompting, "write_json", lambda x, path: save(x | {"eos_token_id": tiny.EOS}, path))
    status, said = cli("export", "tiny:lora alpha=1", "--out", "model", "--storage", store)
    assert status == 1 and "scored" in said and not any(Path().iterdir())


def test_rewind_exports_with_the_system_prompt_that_it_was_given_and_the_adapters_own_template(base, store, cli):
    checkpoint = load_results("tiny", storage=store)["checkpoint"][1].as_py()
    shutil.copytree(checkpoint, "tuned", ignore=shutil.ignore_patterns("tokenizer*", "arena.json", ".*"))
    Path("tuned/chat_template.jinja").write_text(tiny.TEMPLATE.replace("a:", "{{ 'a:' }}") + "{# its own #}")
    files = (
        "--target",
        store.parent / "sevens.jsonl",
        "--general",
        f"{{path: {store.parent}/letters.jsonl, grader: nq}}",
    )
    sets = "chat.system=Sevens!", "eval={max_tokens: 6, everyday: false}", "variants=[interpolate]"
    status, said = cli("rewind", "tuned", *files, "--max-drop=100", "--out", "out", *(f"--set={x}" for x in sets))
    assert status == 0, said
    tokenizer = AutoTokenizer.from_pretrained("out")
    assert "its own" in tokenizer.chat_template
    assert "Sevens!" in tokenizer.apply_chat_template([{"role": "user", "content": "?"}], tokenize=False)


def test_every_named_template_is_exported(base, tmp_path):
    shutil.copytree(base, own := tmp_path / "base")
    tiny.save_tokenizer(own, {"default": tiny.TEMPLATE, "tool_use": "tools " + tiny.TEMPLATE})
    tiny.stock_checkpoint(own, tmp_path / "tuned", "lora")
    templates = AutoTokenizer.from_pretrained(export(tmp_path / "tuned", tmp_path / "out")).chat_template
    assert templates == {"default": tiny.TEMPLATE, "tool_use": "tools " + tiny.TEMPLATE}


def test_verls_folder_is_its_adapter_on_its_own_weights_and_no_update_is_refused(base, tmp_path):
    shutil.copytree(base, merged := tmp_path / "merged")
    tuned = tiny.stock_checkpoint(base, merged / "lora_adapter", "lora")
    out = export(merged, tmp_path / "out", base=base)
    torch.testing.assert_close(tiny.logits(tiny.stock(out)), tiny.logits(tuned), atol=1e-4, rtol=0)
    config = merged / "lora_adapter/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 0}))
    with pytest.raises(InputError, match="lora_alpha"):
        export(merged, tmp_path / "zero")
    with pytest.raises(InputError, match="changes no weight"):
        export(base, tmp_path / "same", base=base)


@pytest.mark.parametrize(
    "name", ["non_lora_trainables.bin", "extra/embeddings.safetensors", "model.safetensors", "config.json"]
)
def test_a_file_beside_an_adapter_that_would_change_the_model_is_named(base, tmp_path, name):
    tiny.stock_checkpoint(base, tuned := tmp_path / "tuned", "lora")
    for state in ("optimizer.pt", "training_args.bin", "rng_state_0.pth", "global_step9/x.pt", "adapter_model.bin"):
        (tuned / state).parent.mkdir(exist_ok=True)
        (tuned / state).touch()
    shutil.copy(base / "config.json", tuned)
    export(tuned, tmp_path / "sound")
    config = json.loads((base / "config.json").read_text())
    (tuned / name).parent.mkdir(exist_ok=True)
    (tuned / name).write_text(
        json.dumps(config | {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}})
    )
    with pytest.raises(InputError, match=name):
        export(tuned, tmp_path / "out")


def test_check_fails_a_model_that_forgot_and_passes_one_that_did_not(base, tmp_path, cli):
    """What is not to be forgotten is the base's own text."""
    tiny.stock_checkpoint(base, "gentle", "lora", size=1e-3)
    tiny.stock_checkpoint(base, "harsh", "lora", size=0.3)
    model, tokenizer, rows = tiny.stock(base), AutoTokenizer.from_pretrained(base), []
    letters = [
        token for token in range(256) if tokenizer.decode([token]).isalpha() and tokenizer.decode([token]).isascii()
    ]
    for turns in ([{"role": "user", "content": f"name {number}"}] for number in range(32)):
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        reply = model.generate(**prompt, max_new_tokens=8, prefix_allowed_tokens_fn=lambda *_: letters)[0, -8:]
        rows.append({"prompt": turns[0]["content"], "response": tokenizer.decode(reply)})
    general = tiny.write_rows("own.jsonl", rows)
    flags = "--general", general, "--set=eval.everyday=false"
    status, said = cli("check", "harsh", *flags, "--json")
    found = json.loads(said.splitlines()[0])
    assert (
        status == 1 and found["task_only"] and found["benchmarks"]["own"]["hi"] < 0 and Path(found["report"]).exists()
    )
    status, said = cli("check", "gentle", *flags)
    assert status == 0 and "passed" in said and "own: 100.0 to" in said and "Recommended" not in said
    tiny.stock_checkpoint(base, "mild", "lora", size=0.02)
    outcome = check("mild", general=general, max_drop=0.01, overrides={"eval.everyday": False})
    assert not outcome["passed"] and not outcome["task_only"] and "are allowed" in outcome["reasons"][0]
