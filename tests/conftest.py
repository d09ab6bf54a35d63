import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from uuid import uuid4

import pytest
import torch

import nodes
import pages
import tiny
from arena_ray.cluster.connection import connect

os.environ.update(AWS_EC2_METADATA_DISABLED="true", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
os.environ.update(AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="test")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
for name in ("ARENA_PROFILE", "ARENA_STORAGE", "MLFLOW_TRACKING_URI", "RAY_ADDRESS"):
    os.environ.pop(name, None)
signal.signal(signal.SIGINT, signal.default_int_handler)  # or a background job's children would ignore Ctrl-C too
LONGEST = {"ray start", "test_faults", "test_on_ray", "test_slots", "test_scaling", "test_serving", "test_runners"}
torch.set_num_threads(1)  # tiny models gain nothing from more, and on a busy machine threads wait for each other


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """In CI, where everything is installed, a skipped test is a failed one."""
    report = yield
    if report.skipped and os.environ.get("ARENA_TESTS_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Run in parallel, a file's tests share a process, and with it their fixtures. The longest are handed out first."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
    items.sort(key=lambda item: item.get_closest_marker("xdist_group").args[0] not in LONGEST)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """No test reads what an earlier run left on this machine."""
    os.environ["ARENA_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def families(tmp_path_factory, base):
    """Tied with no bias; untied with biases on q, k and v; and tied with normed heads and a bias on attention."""
    return {
        "llama": base,
        "qwen2": tiny.save_model(tmp_path_factory.mktemp("qwen2"), "qwen2", tied=False),
        "qwen3": tiny.save_model(tmp_path_factory.mktemp("qwen3"), "qwen3", attention_bias=True),
    }


@pytest.fixture(scope="module")
def cluster():
    """While it lasts, sweeps run on it by default."""
    with connect():
        yield


@pytest.fixture(scope="session")
def real_data():
    """Real benchmarks and other people's graded outputs, which the project may not carry."""
    folder = Path(os.environ.get("ARENA_TEST_DATA", Path(__file__).parents[2] / "shared/data"))
    if not folder.is_dir():
        pytest.skip(f"{folder} is absent")
    return folder


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs the command line in this process and in a scratch folder. Returns its status and all that it printed."""
    from arena_ray.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(list(map(str, arguments)))
        captured = capsys.readouterr()
        return exit.value.code, captured.out + captured.err

    return run


@pytest.fixture(scope="module")
def browser():
    with pages.chromium() as opened:
        yield opened


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """In a process of its own, since vLLM cannot start in one that has imported Flask."""
    port = nodes.free_port()
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    folder = tmp_path_factory.mktemp("s3")  # for what it records
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as server:
        next(line for line in server.stderr if "Running on" in line)
        threading.Thread(target=server.stderr.read, daemon=True).start()
        yield f"127.0.0.1:{port}"
        server.kill()
        server.wait()


@pytest.fixture
def s3(s3_server):
    """The URI of an empty store in a bucket of a local S3 server."""
    from pyarrow import fs

    uri = f"s3://{uuid4().hex}/store?scheme=http&endpoint_override={s3_server}&region=us-east-1"
    files, root = fs.FileSystem.from_uri(uri + "&allow_bucket_creation=true")
    files.create_dir(root)
    return uri


@pytest.fixture(scope="session")
def looker(tmp_path_factory):
    return tiny.save_looker(tmp_path_factory.mktemp("looker"))
