"""`list` and `clean`. Whatever is deleted, every sweep that is left must still have all of its work."""

import io
import shutil
from pathlib import Path

import pytest
from rich.filesize import decimal

import tiny
from arena_ray.store.files import Store
from arena_ray.work.graph import Graph, with_needs


@pytest.fixture(scope="module")
def shared_store(base, tmp_path_factory):
    """Two sweeps that share a trial and between them have every kind of work, and a trial that neither has any more."""
    folder = tmp_path_factory.mktemp("clean")
    common = tiny.sweep(
        base, folder, variants="interpolate", lessons={"count": 4, "prompt_tokens": 3, "reply_tokens": 3}
    )
    common["train"] |= {"steps": 2}
    analysed = {"analysis": {"spectra": True, "layers": [0], "modules": ["up_proj"]}}
    analysed["eval"] = {"max_tokens": 3, "probe_prompts": 1}
    anchored = {"name": "lora", "rank": 4, "train": {"anchor": "kl"}}
    sweeps = {
        "a": common | analysed | {"name": "a", "methods": [*common["methods"], anchored]},
        "b": common | {"name": "b", "algorithm": "grpo", "grpo": common["grpo"] | {"start": "sft"}},
    }
    tiny.swept(common | {"name": "a", "methods": ["ia3"]}, folder / "store")
    for described in sweeps.values():
        tiny.swept(described, folder / "store")
    return folder / "store", sweeps


@pytest.fixture
def sweeps(shared_store, cli):
    shutil.copytree(shared_store[0], "arena-results")
    return shared_store[1]


def files(folder="arena-results"):
    return {str(path.relative_to(folder)): path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()}


def alone(described, folder):
    """The files of a store in which only this sweep has run."""
    tiny.swept(described, folder)
    return set(files(folder))


def test_clean_asks_first_and_leaves_just_what_the_sweeps_would_have_made(sweeps, cli, monkeypatch):
    before = files()
    for reply, expected in (("n\n", 0), ("\n", 0), ("", 2)):
        monkeypatch.setattr("sys.stdin", io.StringIO(reply))
        status, said = cli("clean")
        assert status == expected and "nothing was deleted" in said and "checkpoints" in said and files() == before
    listed = cli("list")[1]
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    said = cli("clean")[1]
    of_a, of_b = (alone(described, name) for name, described in sweeps.items())
    assert set(files()) == of_a | of_b != set(before)
    freed = decimal(sum(before.values()) - sum(files().values()))
    assert f"freed {freed}" in said and f"{freed} belong to no sweep" in listed
    own = decimal(sum(before[name] for name in of_b - of_a))
    assert own in next(line for line in listed.splitlines() if line.split()[:1] == ["b"])
    assert cli("clean", "a", "--yes")[0] == 0 and set(files()) > of_b
    (spectrum_of_the_shared_checkpoint,) = set(files()) - of_b
    assert spectrum_of_the_shared_checkpoint.startswith("spectra/")
    assert not [path for path in Path("arena-results").glob("*/*") if path.is_dir() and not any(path.iterdir())]
    assert "nothing to delete" in cli("clean")[1] and cli("clean", "a")[0] == 2


def test_it_keeps_what_a_starting_sweep_has_claimed_and_a_checkpoint_that_another_sweep_scores(sweeps, cli):
    store = Store("arena-results")
    starting = tiny.plan(sweeps["b"] | {"name": "c", "algorithm": "sft", "methods": ["ia3"]}, store.uri)
    anchored = tiny.plan(sweeps["a"], store.uri).trials[1].checkpoints[0].stored
    outside = sweeps["b"] | {"name": "d", "methods": [], "checkpoints": [store.address(anchored)]}
    with starting.claiming(store), tiny.plan(outside, store.uri).claiming(store):
        assert "c is starting" in cli("status", "c")[1] and "stop it first" in cli("clean", "c", "--yes")[1]
        assert cli("clean", "--yes")[0] == cli("clean", "a", "--yes")[0] == 0
    assert not Graph(store, with_needs(starting.work)) and store.has_folder(anchored)


def test_it_deletes_none_of_the_users_files_and_follows_no_link(sweeps, cli):
    key, store = "0" * 24, Path("arena-results")
    own = ["sweeps/notes.txt", "sweeps/a/best-model/config.json", "sweeps/.old/sweep.json", f"checkpoints/{key}-keep/a"]
    for path in [*(store / name for name in own), Path("elsewhere/a.png")]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    for link in ("sweeps/a/figures", f"checkpoints/{key}"):
        (store / link).symlink_to(Path("elsewhere").absolute())
    assert cli("clean", "--yes")[0] == 0 and "did not write them: best-model, figures" in cli("clean", "a", "--yes")[1]
    assert set(own) <= set(files()) and files("elsewhere") == {"a.png": 4} and "\n a " not in cli("list")[1]


@pytest.mark.parametrize("text", ['{"name": "a", "are', "{}"])
def test_a_damaged_plan_blocks_only_what_depends_on_it(sweeps, cli, text):
    Path("arena-results/sweeps/a/sweep.json").write_text(text)
    before = files()
    status, listed = cli("list")
    states = {words[0]: words[1] for words in map(str.split, listed.splitlines()) if words[:1] in (["a"], ["b"])}
    assert status == 0 and states == {"a": "damaged", "b": "stopped"}
    assert "the plan of a is missing or damaged" in cli("clean", "--yes")[1] and files() == before
    assert cli("clean", "a", "--yes")[0] == cli("clean", "--yes")[0] == 0
    assert Store("arena-results").names("sweeps") == ["b"] and not tiny.swept(sweeps["b"], "arena-results")[1]


def test_a_folder_that_is_no_store_is_refused(sweeps, cli):
    assert "is not a store" in cli("clean", "--yes", "--storage", ".")[1]


def test_what_a_killed_ray_left_in_the_store_is_cleaned(sweeps, cli):
    Store("arena-results").write("ray/tune-0123abcd/tuner.pkl", b"left")
    assert cli("clean", "--yes")[0] == 0 and not Path("arena-results/ray").exists()


def test_list_goes_into_a_pipe_with_colour_forced(sweeps, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    ended = tiny.run_cli("list")
    assert ended.returncode == 0 and "of that, its own" in ended.stdout, ended.stderr


def test_a_sweep_of_the_first_release_loses_nothing(cli):
    shutil.unpack_archive(Path(__file__).parents[1] / "stores/format-1.zip", ".")
    before = files("store")
    assert "nothing to delete" in cli("clean", "--yes", "--storage", "store")[1] and files("store") == before
    assert cli("clean", "tiny", "--yes", "--storage", "store")[0] == 0
    assert not [
        name for name in files("store") if name.startswith(("checkpoints", "verdicts", "generations", "sweeps"))
    ]


def test_on_s3(shared_store, cli, s3):
    source, sweeps = shared_store
    store = Store(s3)
    for name in files(source):
        store.write(name, (source / name).read_bytes())
    assert cli("clean", "a", "--yes", "--storage", s3)[0] == cli("clean", "--yes", "--storage", s3)[0] == 0
    assert store.names("sweeps") == ["b"] and not store.sizes("lessons") and len(store.names("checkpoints")) == 2
    assert not Graph(store, with_needs(tiny.plan(sweeps["b"], s3).work))
