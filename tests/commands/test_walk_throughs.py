"""Every command and code block of the README and of the walk-throughs, in their order, on a tiny model."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from peft import PeftModel

import tiny
from arena_ray import load_results
from arena_ray.config import grid
from arena_ray.config.loading import SHIPPED, load_config
from arena_ray.config.parsing import parse

ROOT = Path(__file__).parents[2]
TOPICS = {"card": "late", "bill": "twice"}


def blocks(page, until="\0"):
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text().partition(until)[0], re.DOTALL | re.MULTILINE)


def commands(script):
    return [shlex.split(line, comments=True) for line in script.replace("\\\n", "").splitlines()]


def write_tickets(name, numbers):
    rows = [f"no {number} {topic},{label}\n" for number in numbers for topic, label in TOPICS.items()]
    Path(name).write_text("text,category\n" + "".join(rows))


@pytest.fixture
def follow(base, cli, monkeypatch):
    """Carries out a page in a scratch folder, under the `cpu` profile made smaller. Returns what Python defined."""
    profile = parse((SHIPPED / "profiles/cpu.yaml").read_text(), "cpu") | {"model": str(base)}
    profile["demo"] |= {"sft": {"steps": 2}, "max_tokens": 4}
    profile["eval"] |= {"limit": 4, "probe_prompts": 2, "max_drop_of": "estimate"}
    profile["lessons"] |= {"count": 8, "prompt_tokens": 8, "reply_tokens": 4}
    profile |= {
        "general": [{"name": "facts", "max_tokens": 4}],
        "resources": {"cpus": 0.5, "engines": 1},
        "analysis": {"spectra": False},
    }
    Path("small.yaml").write_text(json.dumps(profile))
    monkeypatch.setenv("ARENA_PROFILE", str(Path("small.yaml").absolute()))

    def run(program, *arguments, more):
        if program == "arena-ray":
            status, said = cli(*arguments, *more.get(arguments[0], ()))
            assert status == 0, said
        else:
            assert program in ("make", "source")  # they install the product, and start these tests

    def follow(page, until="\0", **more):
        """`more` gives further arguments for a command."""
        names = {}
        for language, text in blocks(page, until):
            if language == "yaml":
                Path(text.partition("\n")[0].removeprefix("# ")).write_text(text)
            elif language == "python":
                exec(text, names)
            elif language == "sh":
                for words in commands(text):
                    run(*words, more=more)
        return names

    return follow


def test_the_readme_and_then_ones_own_data(follow):
    write_tickets("tickets.csv", range(1000, 1100))
    Path("new.csv").write_text("text\nno 1 card\nno 2 bill\n")
    assert blocks("README.md")[0][1].partition("  ")[0] in (ROOT / "docs/automatic.md").read_text()
    names = follow("docs/automatic.md")
    assert len(set(load_results("tickets")["method"].to_pylist()) - {"base"}) == 1  # the winner of `--method`
    rows = load_results("tickets.2").to_pylist()
    assert {row["method"] for row in rows} == {"base", "lora", "oft"} and max(row["target"] for row in rows) > 90
    assert [line.split(",")[1] for line in Path("labelled.csv").read_text().splitlines()[1:]] == ["late", "twice"]
    asked = [{"role": "user", "content": "no 1234 bill"}]
    assert names["route"](asked)[0]["generated_text"][-1]["content"] == "twice"


def test_a_checkpoint_that_one_already_has(follow, base):
    write_tickets("test.csv", range(1000, 1016))
    write_tickets("prompts.csv", range(1016, 1100))
    train = {"lr": 1e-2, "steps": 60, "batch_size": 8}
    (ready,) = tiny.runs(tiny.sweep(base, ".", data="prompts.csv", train=train), "trained")
    ready.train()
    shutil.copytree(ready.checkpoint().source.location, "my-adapter")
    small = "--set=eval.limit=32", "--set=eval.everyday=false"
    follow("docs/checkpoints.md", until="## Python", rewind=small, repair=(*small, "--steps=2"))
    assert Path("rewound/README.md").exists()
    before, *after = (tiny.logits(tiny.stock(x)) for x in (base, "rewound", "repaired"))
    after.append(tiny.logits(PeftModel.from_pretrained(tiny.stock(base), "gentler-adapter")))
    assert not any(logits.equal(before) for logits in after)


def test_the_trial_that_the_papers_walk_through_runs_first_is_one_of_the_table():
    (words,) = [x for _, text in blocks("docs/paper.md") for x in commands(text) if "--set" in x]
    settings = [words[place + 1] for place, word in enumerate(words) if word == "--set"]
    (first,) = grid.cells(load_config("table2_release", "paper", settings).sweep)
    table = grid.cells(load_config("table2_release", "paper").sweep)
    assert (first.subject, first.method, first.train) in [(x.subject, x.method, x.train) for x in table]
