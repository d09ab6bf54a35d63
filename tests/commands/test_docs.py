"""The docs' examples, as they are written, on a tiny model."""

import json
import os
import re
import runpy
from pathlib import Path

import pytest

import tiny
from arena_ray.config import grid
from arena_ray.config.loading import load_config
from arena_ray.config.parsing import parse

DOCS = Path(__file__).parents[2] / "docs"


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "text",
    [x for page in ("sweeps", "data", "models") for x in examples(f"{page}.md", "yaml")]
    + examples("methods.md", "yaml")[:1],
)
def test_sweep_files_are_valid(text):
    assert grid.cells(load_config(parse(text, "docs")).sweep, grid.extremes)


@pytest.mark.parametrize("page", sorted([*DOCS.parent.glob("*.md"), *DOCS.glob("*.md")]), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], (file, anchor)


def test_the_reference_is_that_of_the_code():
    for name, page in runpy.run_path(str(DOCS / "make_reference.py"))["PAGES"].items():
        assert page() == (DOCS / name).read_text()


def test_the_method_of_ones_own_and_the_python_api(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("row_gain.py").write_text(examples("methods.md", "python")[0])
    (example,) = (text for text in examples("methods.md", "yaml") if "row_gain" in text)
    methods = parse(example, "docs")["methods"]
    described = tiny.sweep(
        base, tmp_path, methods=[methods[0] | {"scale": 10}], name="quickstart", variants="interpolate"
    )
    (ready,) = tiny.runs(described, "arena-results")
    losses = []
    ready.train(lambda step, steps, metrics, _: losses.append(metrics["loss"]))
    assert losses[-1] < losses[0] / 2
    Path("quickstart").write_text(json.dumps(described | {"methods": ["lora"]}))  # stands in for the shipped sweep
    (lora,) = tiny.runs("quickstart", "arena-results")
    lora.train()
    exec(examples("checkpoints.md", "python")[0], names := {})
    assert names["change"].any() and "model.safetensors" in os.listdir("rewound")
    names["arena_ray"].export(ready.checkpoint().source.location, "own", alpha=0.5)
    assert not tiny.logits(tiny.stock("own")).equal(tiny.logits(tiny.stock(base)))
