import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pyarrow as pa
import pytest

from arena_ray import ArenaError, InputError
from arena_ray.commands.storage import open_store
from arena_ray.store.files import Store

ONE, TWO = pa.table({"x": [1] * 100}), pa.table({"x": [2]})


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    return Store(str(tmp_path / "store") if request.param == "folder" else request.getfixturevalue("s3"))


def fill(store, name, text):
    with store.new_folder(name) as folder:
        for file in "ab":
            (folder / file).write_text(text)


def test_the_first_result_stays(store):
    for table, text in ((ONE, "first"), (TWO, "second")):
        store.write_table("t.parquet", table)
        fill(store, "f", text)
    assert store.read_table("t.parquet").equals(ONE) and (store.folder("f") / "b").read_text() == "first"


def test_racing_writers_leave_one_whole_folder(store):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda n: fill(store, "f", str(n)), range(8)))
    assert (store.folder("f") / "a").read_text() == (store.folder("f") / "b").read_text()


@pytest.mark.parametrize("damage", [lambda x: x[: len(x) // 2], lambda x: b"", lambda x: x[:30] + bytes(20) + x[50:]])
def test_a_torn_table_is_no_result_and_can_be_written_again(store, damage):
    store.write_table("t.parquet", ONE)
    store.write("t.parquet", damage(store.read("t.parquet")))
    assert not store.has_table("t.parquet")
    store.write_table("t.parquet", TWO)
    assert store.read_table("t.parquet").equals(TWO)
    for _ in range(2):
        store.remove_file("t.parquet")
    assert store.read("t.parquet") is None


def test_a_torn_or_abandoned_folder_is_no_result(store):
    with pytest.raises(KeyboardInterrupt), store.new_folder("f") as folder:
        (folder / "a").write_text("half")
        raise KeyboardInterrupt
    assert not store.has_folder("f")
    fill(store, "f", "whole")
    store.write(f"{store._listing('f').folder}/b", b"wh")
    assert not store.has_folder("f")
    fill(store, "f", "again")
    assert (store.folder("f") / "b").read_text() == "again"


def test_a_full_disk_leaves_the_old_file_and_no_new_one(tmp_path, monkeypatch):
    (store := Store(str(tmp_path))).write_table("old.parquet", ONE)

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    for write in (lambda: store.write_table("old.parquet", TWO, replace=True), lambda: fill(store, "f", "x")):
        with pytest.raises(OSError, match="No space"):
            write()
    assert os.listdir(tmp_path) == ["old.parquet"] and store.read_table("old.parquet").equals(ONE)


def test_a_newer_format_and_an_unseen_store_say_what_to_do(store):
    with pytest.raises(ArenaError, match="a folder that every node mounts"):
        store.require_visible()
    store.write("store.json", b'{"format": 99}')
    with pytest.raises(InputError, match="upgrade"):
        store.create()


def test_results_never_land_in_rays_copy_of_a_jobs_folder(tmp_path, monkeypatch):
    (copy := tmp_path / "runtime_resources/working_dir_files/_ray_pkg_1").mkdir(parents=True)
    monkeypatch.chdir(copy)
    assert open_store(None).uri == str((Path.home() / "arena-results").resolve())
    assert open_store(str(tmp_path)).uri == str(tmp_path)


def test_checking_a_large_folder_on_s3_takes_a_few_requests(s3, s3_server, monkeypatch, tmp_path):
    monkeypatch.setenv("ARENA_CACHE", str(tmp_path))
    with (store := Store(s3)).new_folder("f") as folder:
        (folder / "weights").write_bytes(os.urandom(80 * 2**20))

    def recorder(action):
        request = Request(
            f"http://{s3_server}/moto-api/recorder/{action}", method="GET" if "download" in action else "POST"
        )
        return build_opener(ProxyHandler({})).open(request).read()

    recorder("reset-recording"), recorder("start-recording")
    assert store.has_folder("f")
    recorder("stop-recording")
    assert 3 <= len(recorder("download-recording").splitlines()) <= 10
