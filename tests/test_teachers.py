"""A teacher in place of answers: a tiny tuned model, and an endpoint that fails now and then."""

import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import tiny
from arena_ray import ArenaError, InputError, load_results, plan, run_sweep

SETTINGS = {
    "name": "small",
    "general": [{"name": "facts", "limit": 4, "max_tokens": 4}],
    "methods": [{"name": "lora", "rank": 8}],
    "train": {"lr": 1e-2, "steps": 48, "batch_size": 8, "anchor": "none"},
    "eval": {"everyday": False, "probe_prompts": 0, "task_only": True},
    "variants": ["interpolate"],
}


def prompts(folder, count=100):
    path = Path(folder, "prompts.csv")
    path.write_text("message\n" + "".join(f"ask {'abcdefg'[n % 7]}{n * 7919} {'xy'[n % 2]}\n" for n in range(count)))
    return str(path)


@pytest.fixture
def endpoint():
    """It answers by a prompt's last letter. The first try at some prompts fails, each in its own way."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append(request)
            prompt = request["messages"][-1]["content"]
            number = int(prompt.split()[1][1:]) // 7919
            server.tries[number] += 1
            is_cut_off = number % 25 == 3 and request["max_completion_tokens"] < 50
            text = "" if number == 4 else f"<think>So.</think> {'AB'[prompt[-1] == 'y']}"
            choice = {"message": {"content": text}, "finish_reason": "length" if is_cut_off else "stop"}
            if number == 9:
                choice["finish_reason"] = "content_filter"
            status, body = 200, json.dumps({"choices": [choice]})
            if sum(server.paid.values()) >= server.credit:
                status, body = 401, "{}"
            elif server.tries[number] == 1 and number % 5 == 0:
                status, body = ((500, "{}"), (429, "{}"), (200, "<html>busy</html>"))[number % 3]
            else:
                server.paid[number] += 1
            self.send_response(status)
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.tries, server.paid, server.credit = [], Counter(), Counter(), 10**6
        server.settings = {"model": "t", "url": f"http://127.0.0.1:{server.server_port}/v1", "max_tokens": 9}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_an_endpoints_answers_are_learnt_resume_and_are_never_paid_for_twice(base, tmp_path, endpoint, cli):
    teacher = endpoint.settings | {"instruction": "Sort it.", "at_once": 8}
    Path("small.yaml").write_text(json.dumps(SETTINGS | {"model": str(base), "data": prompts("."), "teacher": teacher}))
    said = cli("plan", "small.yaml")[1]
    assert "100 requests" in said and "at most 900 to write" in said and "The prompts leave this machine" in said
    assert not endpoint.requests and not Path("arena-results").exists()
    endpoint.credit = 8
    status, said = cli("sweep", "small.yaml")
    assert status == 1 and "teacher.key_variable" in said and "stored for a rerun" in said
    assert (
        cli("clean", "--yes")[0] == 0
        and f"{100 - len(set(endpoint.paid) - {9})} of 100 prompts" in cli("plan", "small.yaml")[1]
    )
    endpoint.paid.pop(9, None)  # a refusal is stored only once its whole piece is answered
    endpoint.credit = 10**6
    status, said = cli("sweep", "small.yaml", "--set", "train.max_length=4")
    assert status == 2 and cli("clean", "--yes")[0] == 0, said
    status, said = cli("sweep", "small.yaml", "--out", "m")
    assert status == 0 and "94 are kept; dropped" in said and "4 cut off" in said and "2 empty" in said, said
    assert (
        re.search("agreement with the teacher.*: 0% before, 100% after", said)
        and "agreement with the teacher" in Path("m/README.md").read_text()
    )
    assert set(endpoint.paid.values()) == {1} and endpoint.requests[0]["messages"][0]["content"] == "Sort it."
    assert "Sort it." not in Path("m/README.md").read_text()
    prompts(".", 110)
    assert cli("clean", "--yes")[0] == 0 and "15 of 110" not in cli("plan", "small.yaml")[1]
    assert cli("sweep", "small.yaml", "--set", "teacher.max_tokens=99", "--set", "train.steps=1")[0] == 0
    assert {number for number, times in endpoint.paid.items() if times > 1} == {3, 28, 53, 78}


def test_a_tuned_model_teaches_with_its_own_instruction_and_its_choices_can_be_run_again(base, tmp_path):
    rows = [
        {"prompt": line, "response": "AB"[line[-1] == "y"]}
        for line in Path(prompts(tmp_path)).read_text().splitlines()[1:]
    ]
    answered = tiny.write_rows(tmp_path / "answered.jsonl", rows)
    common = SETTINGS | {"model": str(base)}
    run_sweep(
        common | {"name": "big", "data": answered, "instruction": "Q:"}, storage=tmp_path / "s", out=tmp_path / "big"
    )
    taught = common | {"data": prompts(tmp_path), "teacher": str(tmp_path / "big")}
    run_sweep(taught | {"train": SETTINGS["train"] | {"lr": "auto"}}, storage=tmp_path / "s")
    replies = [
        x for x in load_results("small", storage=tmp_path / "s", table="replies").to_pylist() if x["role"] == "target"
    ]
    assert all(row["gold"] == "AB"[row["question"][-1] == "y"] for row in replies)
    assert plan(tmp_path / "s/sweeps/small/chosen.yaml", storage=tmp_path / "s")["totals"]["gpu_hours_left"] == 0
    with pytest.raises(InputError, match="has an answer already"):
        plan(taught | {"data": answered}, storage=tmp_path / "s")
    with pytest.raises(InputError, match=r"set teacher\.url"):
        plan(taught | {"teacher": "gpt-5"}, storage=tmp_path / "s")
    with pytest.raises(ArenaError, match=r"100 cut off at teacher\.max_tokens=1\. That is too few"):
        run_sweep(taught | {"teacher": {"model": str(base), "max_tokens": 1}}, storage=tmp_path / "s")
