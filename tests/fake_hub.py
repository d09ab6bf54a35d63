"""A small Hub on loopback, which the real clients talk to. It serves a folder of `owner/name/commit/...`."""

import hashlib
import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote, urlparse

API = r"/api/(?:models|datasets)/(?P<name>[^/]+/[^/]+)(?:/(?P<call>revision|tree|paths-info)/(?P<revision>[^/]+)/?(?P<path>.*))?"
FILE = r"(?:/datasets)?/(?P<name>[^/]+/[^/]+)/(?P<call>resolve)/(?P<revision>[^/]+)/(?P<path>.+)"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, content=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(content)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(content if self.command != "HEAD" else b"")

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlparse(self.path).path)
        if not (asked := re.fullmatch(API, path) or re.fullmatch(FILE, path)):
            return self.answer(404)
        if "gated" in asked["name"]:
            return self.answer(401, X_Error_Code="GatedRepo")
        if not (repository := self.server.root / asked["name"]).is_dir():
            return self.answer(404, X_Error_Code="RepoNotFound")
        commit = max(x.name for x in repository.iterdir()) if asked["revision"] in (None, "main") else asked["revision"]
        if not (folder := repository / commit).is_dir():
            return self.answer(404, X_Error_Code="RevisionNotFound")
        files = {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}
        digests = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if asked["call"] == "resolve":
            if asked["path"] not in files:
                return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
            return self.answer(200, files[asked["path"]], X_Repo_Commit=commit, ETag=digests[asked["path"]])
        listed = [{"type": "file", "path": x, "size": len(files[x]), "oid": digests[x]} for x in files]
        described = {"id": asked["name"], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        found = [x for x in listed if x["path"].startswith(asked["path"] or "")]
        return self.answer(200, json.dumps(found if asked["call"] in ("tree", "paths-info") else described).encode())

    do_HEAD = do_POST = do_GET


@contextmanager
def serving(root):
    """Yields its address. The newest commit of a repository is the last in the alphabet."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root = root
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
