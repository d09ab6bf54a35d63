"""Nothing that a user made or has waited for is replaced unasked, and no rows go where they did not put them."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest
from mlflow import MlflowClient

import tiny
from arena_ray import InputError, export, load_results, plan, run_sweep, score
from arena_ray.commands import outputs
from arena_ray.runners.local import LocalRunner
from arena_ray.store.files import Store

NOTE = "mlflow.note.content"


def tickets(base, folder, answer):
    """A sweep that is called `tickets` wherever it lies, and whose model learns to say the answer."""
    described = tiny.sweep(base, folder, name="tickets", variants="interpolate")
    for name, numbers in (("train", range(100, 116)), ("sevens", range(12))):
        tiny.write_rows(Path(folder, f"{name}.jsonl"), [{"prompt": f"say {n}", "answer": answer} for n in numbers])
    described["train"]["steps"] = 30
    described["eval"]["task_only"] = True
    Path(folder, "tickets.yaml").write_text(json.dumps(described))
    return str(Path(folder, "tickets.yaml"))


@pytest.fixture(scope="module")
def finished(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run_sweep(tickets(base, folder / "a", 7), storage=folder / "store", out=folder / "model")
    return folder


@pytest.fixture
def store(finished, cli):
    """A copy of the finished sweep's store, where the command line looks by default."""
    shutil.copytree(finished / "store", "arena-results")
    return Path("arena-results").absolute()


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


def runs(store, sweep, kind):
    client = MlflowClient(f"sqlite:///{store}/mlflow.db")
    experiment = client.get_experiment_by_name(sweep).experiment_id
    return client, client.search_runs([experiment], f"tags.`arena.kind` = '{kind}'")


def test_another_sweep_of_the_same_name_keeps_the_first_with_its_notes(base, finished, store, cli):
    client, points = runs(store, "tickets", "point")
    (noted,) = [run.info.run_id for run in points if "export" in run.data.tags]
    client.set_tag(noted, NOTE, "Shipped on Monday.")
    assert cli("report", "tickets")[0] == 0 and client.get_run(noted).data.tags[NOTE] == "Shipped on Monday."

    status, said = cli("sweep", tickets(base, "b", 5), "--out", "second")
    assert status == 0 and "kept as tickets.1" in said
    assert cli("clean", "--yes")[0] == cli("export", "tickets.1", "--out", "first")[0] == 0
    assert weights("first") == weights(finished / "model") != weights("second")
    assert weights(export("tickets", "latest")) == weights("second")
    assert "arena-ray export &#39;tickets.1:" in (store / "sweeps/tickets.1/report.html").read_text()
    kept = {run.info.run_id: run.data.tags.get(NOTE) for run in runs(store, "tickets.1", "point")[1]}
    assert kept[noted] == "Shipped on Monday."

    assert "kept as" not in cli("sweep", "b/tickets.yaml")[1]
    for sweep in (finished / "a/tickets.yaml", "b/tickets.yaml"):
        assert "everything is stored already" in cli("sweep", sweep)[1]
    assert Store(str(store)).names("sweeps") == ["tickets", "tickets.1", "tickets.2"]


def test_a_sweep_that_is_changed_and_stopped_at_once_still_exports_what_it_did(finished, store, cli, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(LocalRunner, "run", interrupt)
    for seed in (1, 2):
        other = tiny.save_model(Path(f"other-{seed}"), seed=seed)
        assert cli("sweep", finished / "a/tickets.yaml", "--model", other)[0] == 130
    assert cli("clean", "--yes")[0] == 0
    status, said = cli("export", "tickets", "--out", "model")
    assert status == 0 and "last finished version, tickets.1" in said
    assert weights("model") == weights(finished / "model")
    assert set(load_results("tickets")["status"].to_pylist()) == {"pending"}


def test_rows_from_a_program_are_named_by_their_content(base):
    def name(label):
        rows = [{"text": f"say {n}", "label": (label, "other")[n % 2]} for n in range(40)]
        return plan(rows, overrides={"model": str(base)})["sweep"]

    assert name("a") == name("a") != name("b")


def test_score_replaces_only_its_own_output(tmp_path):
    rows = [{"response": "a", "answer": "a"}]
    (tmp_path / "tickets.csv").write_text("text,label\nmine,a\n")
    with pytest.raises(InputError, match="did not write it"):
        score("exact", rows, out=tmp_path / "tickets.csv")
    assert (tmp_path / "tickets.csv").read_text() == "text,label\nmine,a\n"
    for given in (rows, rows * 2):
        score("exact", given, out=tmp_path / "verdicts.jsonl")
    assert len((tmp_path / "verdicts.jsonl").read_text().splitlines()) == 2


def test_analyze_leaves_a_folder_of_figures_alone(finished, cli):
    Path("paper/figures").mkdir(parents=True)
    status, said = cli("analyze", finished / "model", "--out", "paper")
    assert status == 2 and "did not write it" in said


@pytest.mark.parametrize("place", [".", "link", "mount"])
def test_any_empty_folder_takes_an_export(finished, cli, place):
    """A mount point cannot be renamed over, and neither can the current folder, so each must keep its inode."""
    if place != ".":
        Path("mount/lost+found").mkdir(parents=True)
        Path("link").symlink_to("mount")
    inode = Path(place).stat().st_ino
    assert cli("export", "tickets", "--out", place, "--storage", finished / "store")[0] == 0
    assert weights(place) == weights(finished / "model") and Path(place).stat().st_ino == inode
    assert not Path(place, outputs.DRAFT).exists()


@pytest.mark.parametrize(("out", "cause"), [(".", "would also hold the store"), ("/dev/null/model", "cannot write")])
def test_a_folder_that_cannot_take_the_export_is_refused_before_any_work(finished, cli, out, cause):
    status, said = cli("sweep", finished / "a/tickets.yaml", "--out", out)
    assert status == 2 and cause in said and not any(Path().iterdir())


def test_a_killed_export_leaves_nothing_hidden_and_the_next_one_removes_it(finished, cli):
    arguments = "export", "tickets", "--out", "model", "--storage", finished / "store"
    kill = "import os; from arena_ray.commands.export import Export; Export._check = lambda *_: os.kill(os.getpid(), 9)"
    assert tiny.run_cli(*arguments, before=kill).returncode == -signal.SIGKILL
    assert os.listdir() == ["model"] and os.listdir("model") == [outputs.DRAFT]
    assert cli(*arguments)[0] == 0 and sorted(os.listdir("model")) == sorted(os.listdir(finished / "model"))
    with outputs.drafted(Path("busy")):
        assert "another export is writing" in cli("export", "tickets", "--out", "busy")[1]


def test_clean_frees_the_draft_of_a_checkpoint_whose_run_was_killed(store, cli):
    draft = store / f"checkpoints/.{'0' * 32}"
    draft.mkdir()
    (draft / "model.safetensors").write_bytes(b"half")
    assert cli("clean", "--yes")[0] == 0 and not draft.exists()


def has_tables(database):
    with suppress(sqlite3.Error), closing(sqlite3.connect(f"file:{database}?mode=ro", uri=True)) as connection:
        return connection.execute("SELECT count(*) FROM sqlite_master").fetchone()[0] > 20
    return False


def test_mlflow_recovers_from_a_kill_while_its_database_is_made(store, cli):
    (store / "mlflow.db").unlink()
    program = f"from mlflow import MlflowClient; MlflowClient('sqlite:///{store}/mlflow.db').search_experiments()"
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.DEVNULL) as process:
        while not has_tables(store / "mlflow.db"):
            time.sleep(0.005)
        process.kill()
    status, said = cli("report", "tickets")
    assert status == 0 and "MLflow was not written" not in said and len(runs(store, "tickets", "point")[1]) == 2


def files_that_hold(text, folder):
    return [path for path in Path(folder).rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_clean_deletes_a_sweeps_rows_from_mlflow_too(store, cli):
    assert files_that_hold("say 3", store / "mlflow")
    assert cli("clean", "tickets", "--yes")[0] == 0 and not files_that_hold("say 3", store)


def test_a_folder_to_upload_holds_no_row_and_no_local_path(base, finished, store, cli):
    checkpoint = load_results("tickets")["checkpoint"][1].as_py()
    general = f"{{path: {finished}/a/letters.jsonl, grader: nq}}"
    flags = "--target", finished / "a/sevens.jsonl", "--general", general, "--max-drop=100"
    sets = "--set=eval={max_tokens: 6, everyday: false, task_only: true}", "--set=variants=[interpolate]"
    assert cli("rewind", checkpoint, *flags, *sets, "--out", "out/rewound")[0] == 0
    assert cli("export", "tickets", "--adapter", "--out", "out/adapter")[0] == 0
    assert not files_that_hold("say 3", "out") and not files_that_hold(str(base.parent), "out")


def test_a_sweep_needs_nothing_that_windows_lacks(base, tmp_path, monkeypatch):
    """There, `os.uname` is absent and only a file that is open for writing can be flushed."""
    fcntl = pytest.importorskip("fcntl")

    def fsync(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(9, "Bad file descriptor")

    monkeypatch.setattr(os, "fsync", fsync)
    results, _ = tiny.swept(tiny.sweep(base, tmp_path, variants="interpolate"), tmp_path / "store", "train.steps=1")
    assert [row.status for row in results.rows] == ["ok", "ok"]
    root = Path(outputs.__file__).parents[2]
    assert not [path for path in root.glob("a*/**/*.py") if "os.uname" in path.read_text()]
