"""Each of the paper's sweeps runs to the tables and figures that the manual names for it."""

import re
from pathlib import Path

import pytest

import tiny
from arena_ray.config.loading import SHIPPED
from arena_ray.report.writing import write_report
from arena_ray.scoring.results import collect

SWEEPS = ["table2_release", "table2_sft", "table2_grpo", "table3", "alpha_curves", "trajectories"]
SMALL = [
    "domain=math",
    "eval={limit: 2, max_tokens: 2, probe_prompts: 0}",
    "general=[facts]",
    "domains.math.data={name: word_problems, limit: 8}",
]
SMALL += ["analysis={layers: [0], modules: [o_proj]}", "train={batch_size: 2, steps: 2, max_length: 512}"]
SMALL += ["grpo={max_response_tokens: 2, group_size: 2, reward: 'own_graders:checksum'}"]
FEWER = {
    "table3": ["variants.4.layers=0"],
    "alpha_curves": ["variants.0.alpha=[0.5, 1]"],
    "trajectories": ["variants.0.alpha=[0.5, 1]", "train.eval_steps=[1]"],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The sweeps share a store. The model is wide enough for every block size of the paper's."""
    folder = tmp_path_factory.mktemp("paper")
    tiny.save_model(folder / "model", layers=1, hidden_size=128, intermediate_size=128, head_dim=64)
    (folder / "small.yaml").write_text(
        (SHIPPED / "profiles/cpu.yaml").read_text()
    )  # under another name, so that the paper's methods stay
    return folder


def promised(sweep):
    rows = [
        line for line in (Path(__file__).parents[1] / "docs/paper.md").read_text().splitlines() if line.startswith("|")
    ]
    return {file for row in rows if f"`{sweep}`" in row for file in re.findall(r"`((?:figures|tables)/.*?)`", row)}


@pytest.mark.parametrize("sweep", SWEEPS)
def test_a_sweep_of_the_paper_runs_to_its_figures(folder, sweep):
    overrides = f"model={folder / 'model'}", *SMALL, *FEWER.get(sweep, ())
    store, plan = tiny.prepared(sweep, folder / "store", *overrides, profile=str(folder / "small.yaml"))
    tiny.run(store, plan.work)
    (results,) = collect(store, plan)
    assert {row.status for row in results.rows} == {"ok"}
    assert promised(sweep) and promised(sweep) <= set(write_report(store, plan, [results]))
