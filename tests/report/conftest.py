import shutil

import pytest

import tiny
from arena_ray.commands.report import run
from arena_ray.store.files import Store


@pytest.fixture(scope="session")
def moved(base, tmp_path_factory):
    """A sweep that was raced and reported in one folder, which is gone. Returns where its store is now, and its results."""
    folder = tmp_path_factory.mktemp("report")
    described = tiny.sweep(
        base,
        folder,
        methods=[{"name": "lora", "rank": 4}, {"name": "oft", "block_size": 8, "train": {"lr": 5e-3}}],
        variants=[{"name": "interpolate", "alpha": [0.1, 0.2, 0.35, 1.0]}],
        eval={"max_tokens": 6, "probe_prompts": 2, "probe_tokens": 3, "shard_size": 8, "race": True, "task_only": True},
        analysis={"modules": ["down_proj"]},
    )
    tiny.write_rows(folder / "letters.jsonl", [{"prompt": f"name {n}", "answer": "not seven"} for n in range(40)])
    described["general"][0]["grader"] = "own_graders:no_label"
    tiny.write_rows(folder / "sevens.jsonl", [{"prompt": f"say {n}", "answer": 7} for n in range(48)])
    results, _ = tiny.swept(described, folder / "store")
    run("tiny", Store(str(folder / "store")))
    return shutil.move(folder / "store", folder / "someone's laptop"), results
