"""A stand-in for the Hugging Face hub, on this machine."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

TOKEN = "hf_granted"
_API = re.compile(r"/api/models/([^/]+/[^/?]+)(?:/(revision|tree)/([^/?]+))?")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/([^?]+)")


def _digest(data):
    return hashlib.sha1(data).hexdigest()


class Hub:
    def __init__(self):
        self.models = {}  # By name and revision, a folder. The owner "gated" wants the token.
        self.downloads = []

    def answer(self, path, authorization):
        """The status, the headers and the body."""
        api, file = _API.match(path), _FILE.match(path)
        name, revision = (api[1], api[3] or "main") if api else file.group(1, 2)
        if name not in self.models:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        commits = {_digest(label.encode()): folder for label, folder in self.models[name].items()}
        if (commit := revision if revision in commits else _digest(revision.encode())) not in commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = {str(own.relative_to(commits[commit])): own for own in commits[commit].rglob("*") if own.is_file()}
        if api:
            tree = [{"type": "file", "path": own, "size": 1, "oid": commit} for own in files]
            about = {"id": name, "sha": commit, "siblings": [{"rfilename": own} for own in files]}
            return 200, {}, json.dumps(tree if api[2] == "tree" else about).encode()
        if name.startswith("gated/") and authorization != f"Bearer {TOKEN}":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if file[3] not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        self.downloads.append(file[3])
        return 200, {"X-Repo-Commit": commit, "ETag": _digest(body := files[file[3]].read_bytes())}, body


@contextlib.contextmanager
def serving(monkeypatch, cache):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(self.path, self.headers["Authorization"])
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    hub = Hub()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(cache / "token"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        try:
            yield hub
        finally:
            server.shutdown()
