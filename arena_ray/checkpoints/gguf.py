"""An export as one GGUF file with an Ollama `Modelfile`, and that file served by llama.cpp."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

from arena_ray.checkpoints.ollama import modelfile
from arena_ray.errors import ArenaError, InputError, unknown
from arena_ray.models.chat import Renderer

QUANTISATIONS = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0")
FILE = "model.gguf"
SERVER = "llama-server"
_CONVERT = """\
import sys
from auto_round import AutoRound

model, scheme, out = sys.argv[1:]
rounding = AutoRound(model, iters=0, scheme=f"GGUF:{scheme}", disable_opt_rtn=True)
rounding.quantize_and_save(out, format=f"gguf:{scheme.lower()}")
"""


def require_convertible(quantisation: str) -> None:
    if quantisation not in QUANTISATIONS:
        raise unknown("quantisation", quantisation, QUANTISATIONS)
    if find_spec("auto_round") is None:
        raise InputError("--format gguf needs its extra: pip install -c constraints.txt '.[gguf]'")


def write_gguf(model: Path, quantisation: str, renderer: Renderer, context: int, folder: Path) -> None:
    """The converter runs in a process of its own, since it patches transformers, and offline."""
    environment = os.environ | {"AUTO_ROUND_GGUF_AUTO_UPDATE": "0", "HF_HUB_OFFLINE": "1"}
    with TemporaryDirectory(dir=folder) as scratch:
        command = [sys.executable, "-c", _CONVERT, str(model), quantisation, scratch]
        done = subprocess.run(command, cwd=scratch, env=environment, capture_output=True, text=True, errors="replace")
        if done.returncode or not (files := list(Path(scratch).rglob("*.gguf"))):
            raise ArenaError(f"the model could not be converted to GGUF: {done.stderr.strip().splitlines()[-1:]}")
        max(files, key=lambda file: file.stat().st_size).rename(folder / FILE)
    (folder / "Modelfile").write_text(modelfile(FILE, renderer, context), encoding="utf-8")


class LlamaServer:
    """A client of a `llama-server` on loopback."""

    def __init__(self, port: int) -> None:
        self._address = f"http://127.0.0.1:{port}"
        self._opener = build_opener(ProxyHandler({}))

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        content = None if body is None else json.dumps(body).encode()
        with self._opener.open(Request(self._address + path, content, {"Content-Type": "application/json"})) as reply:
            return json.load(reply)

    def prompt(self, turns: Sequence[dict[str, Any]], tools: Any) -> list[int]:
        """As its chat endpoint would make it, from the file's own template and tokenizer."""
        text = self.call("/apply-template", {"messages": turns} | ({"tools": tools} if tools else {}))["prompt"]
        return self.call("/tokenize", {"content": text, "add_special": True})["tokens"]

    def reply(self, prompt: Sequence[int], max_tokens: int) -> list[int]:
        body = {"prompt": prompt, "n_predict": max_tokens, "temperature": 0, "return_tokens": True}
        return self.call("/completion", body)["tokens"]


@contextmanager
def served(file: Path, context: int) -> Iterator[LlamaServer]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
        server = LlamaServer(port)
    command = [SERVER, "--model", str(file), "--host", "127.0.0.1", "--port", str(port), "--offline", "--no-webui"]
    command += ["--ctx-size", str(context), "--parallel", "1"]
    with TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while not _is_ready(server):
                if process.poll() is not None:
                    log.seek(0)
                    raise ArenaError(f"{SERVER} cannot load the file: {log.read().decode(errors='replace')[-400:]}")
                time.sleep(0.2)
            yield server
        finally:
            process.terminate()


def _is_ready(server: LlamaServer) -> bool:
    with suppress(OSError):
        return bool(server.call("/health"))
    return False
