"""An Ollama server of the test's own: on loopback, with a private home, and with its cloud features off."""

import json
import os
import subprocess
import time
from contextlib import suppress
from urllib.request import ProxyHandler, Request, build_opener

import psutil

import nodes


class Ollama:
    def __init__(self, home):
        self._host = f"127.0.0.1:{nodes.free_port()}"
        self._environment = os.environ | {"HOME": str(home), "OLLAMA_HOST": self._host, "OLLAMA_NO_CLOUD": "1"}
        self._log = home / "server.log"

    def __enter__(self):
        with self._log.open("w") as log:
            self._process = psutil.Popen(["ollama", "serve"], env=self._environment, stdout=log, stderr=log)
        while self._process.poll() is None:
            with suppress(OSError):
                self._call("version")
                return self
            time.sleep(0.1)
        raise AssertionError(self._log.read_text())

    def __exit__(self, *_):
        nodes.kill([*self._process.children(recursive=True), self._process])

    def _call(self, path, body=None):
        request = Request(f"http://{self._host}/api/{path}", body and json.dumps(body).encode())
        with build_opener(ProxyHandler({})).open(request) as reply:
            return json.load(reply)

    def create(self, name, modelfile):
        command = ["ollama", "create", name, "--file", modelfile]
        done = subprocess.run(command, env=self._environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    def chat(self, name, messages, **options):
        return self._call("chat", {"model": name, "messages": messages, "stream": False, "options": options})

    def prompt(self, name, messages):
        """Returns the text that the model would be given."""
        body = {"model": name, "messages": messages, "stream": False, "_debug_render_only": True}
        return self._call("chat", body)["_debug_info"]["rendered_template"]
